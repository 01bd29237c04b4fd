"""A residual teacher with a large input, trained on colored gratings in a few seconds."""

from functools import cache

import numpy as np
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

from dafl_core.config.bundled import PretrainingConfig
from dafl_core.models.classifier import Classifier
from dafl_core.training.supervised import train_supervised

SHAPE = (3, 72, 72)
_INPUT_OPTIONS = {"input_shape": SHAPE, "mean": (0.5,), "std": (0.25,)}


def create_residual_network(class_count=4):
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 4, 4), nn.BatchNorm2d(16), nn.ReLU(), nn.AvgPool2d(2)),
        *(BasicBlock(16, 16) for _ in range(3)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, class_count)),
    )


def create_gratings(count, seed):
    """The class is the orientation (horizontal or vertical) and the period (4 or 32 pixels)."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 4
    coordinates = np.indices(SHAPE[1:])[labels % 2][:, None]
    frequency = np.where(labels < 2, np.pi / 2, np.pi / 16).reshape(-1, 1, 1, 1)
    waves = np.sin(frequency * coordinates + rng.uniform(0, 7, (count, 1, 1, 1)))
    images = rng.uniform(0.3, 0.7, (count, 3, 1, 1)) + 0.2 * waves
    images += 0.05 * rng.standard_normal(images.shape)
    return (255 * images.clip(0, 1)).astype(np.uint8), labels


@cache
def _train_state_dict():
    torch.manual_seed(0)
    model = Classifier(create_residual_network(), SHAPE, (0.5,), (0.25,))
    config = PretrainingConfig(epochs=10, learning_rate=0.01, affine_strength=0, batch_size=32)
    list(train_supervised(model, *create_gratings(256, seed=0), config))
    return model.network.state_dict()


def save_photograph_teacher(directory):
    """Returns the teacher's options."""
    torch.save(_train_state_dict(), directory / "teacher.pt")
    return {
        "teacher": str(directory / "teacher.pt"),
        "arch": f"{__file__}:{create_residual_network.__name__}",
        **_INPUT_OPTIONS,
    }


def save_onnx_teacher(directory):
    """The same teacher as an ONNX file."""
    network, path = create_residual_network().eval(), directory / "teacher.onnx"
    network.load_state_dict(_train_state_dict())
    torch.onnx.export(network, (torch.zeros(1, *SHAPE),), path, external_data=False, verbose=False)
    return {"teacher": str(path), **_INPUT_OPTIONS}
