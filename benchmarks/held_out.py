"""Trains teachers unlike the bundled ones, and writes each with its test set.

python -m benchmarks.held_out NAME --train PATH --test PATH --out DIRECTORY
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from dafl_core.config.bundled import BUNDLED_TEACHERS, PretrainingConfig
from dafl_core.config.metadata import ImageShape, ModelMetadata, create_numeric_class_names
from dafl_core.data.dataset_factory import open_dataset
from dafl_core.models.architectures import create_model
from dafl_core.models.checkpoints import serialize_weights
from dafl_core.models.classifier import Classifier
from dafl_core.storage.store import get_default_store
from dafl_core.training.supervised import train_supervised


def create_small_network() -> nn.Module:
    """A tutorial's network for 28×28 digits, with dropout and log-softmax."""
    stages = [
        layer
        for sizes in ((1, 10), (10, 20))
        for layer in (nn.Conv2d(*sizes, 5), nn.MaxPool2d(2), nn.ReLU())
    ]
    head = [nn.Linear(320, 50), nn.ReLU(), nn.Dropout(0.2), nn.Linear(50, 10), nn.LogSoftmax(1)]
    return nn.Sequential(*stages, nn.Flatten(), *head)


def create_parity_network() -> nn.Module:
    """Odd or even, from a 24×40 image, with BatchNorm."""
    stages = [
        layer
        for in_channels, out_channels in ((1, 12), (12, 24), (24, 48))
        for layer in (
            nn.Conv2d(in_channels, out_channels, 3, 2, 1),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
        )
    ]
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(720, 64), nn.ReLU(), nn.Linear(64, 2))


@dataclass(frozen=True)
class HeldOutTeacher:
    arch: str
    input_shape: ImageShape
    epochs: int
    background_color: tuple[float, ...] = (0.0,)
    foreground_color: tuple[float, ...] = (1.0,)
    class_count: int = 10
    uses_dataset_statistics: bool = True  # if False, mean and std are 0.5


_CREAM, _NAVY = (0.95, 0.9, 0.75), (0.1, 0.2, 0.45)
_TEAL, _ORANGE = (0.2, 0.5, 0.6), (0.9, 0.65, 0.2)
TEACHERS = {
    "small": HeldOutTeacher("benchmarks/held_out.py:create_small_network", (1, 28, 28), 4),
    "parity": HeldOutTeacher(
        "benchmarks/held_out.py:create_parity_network", (1, 24, 40), 2, (1.0,), (0.0,), 2, False
    ),
    "tinted": HeldOutTeacher("lenet5", (3, 32, 32), 8, _TEAL, _ORANGE),
    "deep": HeldOutTeacher("examples/cifar_resnet.py:resnet32", (3, 32, 32), 1, _CREAM, _NAVY),
}


def load_recolored_images(
    teacher: HeldOutTeacher, source: str, split: str
) -> tuple[np.ndarray, np.ndarray]:
    grayscale_metadata = replace(
        BUNDLED_TEACHERS["mnist"].metadata, input_shape=(1, *teacher.input_shape[1:])
    )
    download_directory = get_default_store().downloads_directory
    dataset = open_dataset(source, grayscale_metadata, download_directory, split=split)
    assert dataset.labels is not None
    lookup_table = np.linspace(
        teacher.background_color, teacher.foreground_color, 256
    ).T  # [channel, gray level]
    pixels = (
        (255 * lookup_table).round().astype(np.uint8)[:, dataset.load_images(dataset.size)[:, 0]]
    )
    return np.ascontiguousarray(pixels.swapaxes(0, 1)), dataset.labels % teacher.class_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=TEACHERS)
    for option in ("--train", "--test", "--out"):
        parser.add_argument(option, required=True)
    arguments = parser.parse_args()
    teacher, output_stem = TEACHERS[arguments.name], Path(arguments.out, arguments.name)
    images, labels = load_recolored_images(teacher, arguments.train, "train")
    mean, std = (
        tuple(map(float, statistic(images[:5000] / 255, axis=(0, 2, 3))))
        if teacher.uses_dataset_statistics
        else (0.5,)
        for statistic in (np.mean, np.std)
    )
    torch.manual_seed(7)
    network = create_model(teacher.arch, teacher.input_shape[0], teacher.class_count)
    model = Classifier(network, teacher.input_shape, mean, std)
    config = PretrainingConfig(epochs=teacher.epochs, learning_rate=4e-3, affine_strength=0)
    list(train_supervised(model, images, labels, config))
    metadata = ModelMetadata(
        arch=teacher.arch,
        input_shape=teacher.input_shape,
        mean=mean,
        std=std,
        class_names=create_numeric_class_names(teacher.class_count),
    )
    output_stem.parent.mkdir(parents=True, exist_ok=True)
    output_stem.with_suffix(".safetensors").write_bytes(serialize_weights(network, metadata))
    images, labels = load_recolored_images(teacher, arguments.test, "test")
    np.savez(output_stem.with_suffix(".npz"), images=images, labels=labels)
    print(f"teacher={output_stem}.safetensors arch={teacher.arch} --data {output_stem}.npz")


if __name__ == "__main__":
    main()
