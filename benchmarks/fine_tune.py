"""Fine-tunes a pretrained timm model on a labeled dataset, to serve as a benchmark's teacher.

python -m benchmarks.fine_tune mobilenetv2_100.ra_in1k --train PATH --shape 3,160,160 --out FILE
"""

import argparse
from pathlib import Path

import timm
import torch

from dafl_core.config.bundled import PretrainingConfig
from dafl_core.config.metadata import ModelMetadata
from dafl_core.config.options import parse_integers
from dafl_core.models.checkpoints import serialize_weights
from dafl_core.models.classifier import Classifier
from dafl_core.models.device import select_device
from dafl_core.pipeline.inputs import load_training_data, open_training_dataset
from dafl_core.storage.store import get_default_store
from dafl_core.training.supervised import train_supervised


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="a timm model with its pretrained tag")
    parser.add_argument("--train", type=Path, required=True, help="one directory for each class")
    parser.add_argument("--shape", type=parse_integers, default=(3, 224, 224))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--rate", type=float, default=1e-3)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    class_names = tuple(sorted(path.name for path in arguments.train.iterdir()))
    channel_count = arguments.shape[0]
    torch.manual_seed(0)
    network = timm.create_model(
        arguments.name, pretrained=True, num_classes=len(class_names), in_chans=channel_count
    )
    pretrained_config = timm.get_pretrained_cfg(arguments.name)
    assert pretrained_config is not None
    metadata = ModelMetadata(
        arch=f"timm:{pretrained_config.architecture}",
        input_shape=arguments.shape,
        mean=pretrained_config.mean[:channel_count],
        std=pretrained_config.std[:channel_count],
        class_names=class_names,
    )
    dataset = open_training_dataset(get_default_store(), str(arguments.train), metadata, True)
    images, labels = load_training_data(dataset, metadata)
    assert labels is not None
    config = PretrainingConfig(
        epochs=arguments.epochs, learning_rate=arguments.rate, affine_strength=0.5, batch_size=32
    )
    model = Classifier.from_metadata(network.to(select_device("auto")[0]), metadata)
    for loss in train_supervised(model, images, labels, config):
        print(f"loss {loss:.3f}", flush=True)
    arguments.out.write_bytes(serialize_weights(network, metadata))


if __name__ == "__main__":
    main()
