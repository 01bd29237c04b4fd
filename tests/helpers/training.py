"""Runs the stages in process, with no run directory."""

from dataclasses import replace

import numpy as np
import torch

from dafl_core.config.bundled import PretrainingConfig, get_sample_path
from dafl_core.config.run_config import RunConfig
from dafl_core.data.preprocessing import preprocess_images
from dafl_core.evaluation.metrics import compute_accuracy
from dafl_core.models.classifier import Classifier
from dafl_core.models.inference import create_torch_predictor
from dafl_core.pipeline.run_setup import create_setup
from dafl_core.pipeline.stages import distill_student
from dafl_core.teachers.loading import load_teacher
from dafl_core.training.monitor import StageMonitor
from dafl_core.training.supervised import train_supervised
from dafl_core.training.trainer import DistillationTrainer
from tests.helpers import user_models

_TINTED_SHAPE = (3, 16, 16)


def build_setup(*, images=None, labels=None, device="cpu", **options):
    config = RunConfig(**options)
    teacher, metadata = load_teacher(config)
    return create_setup(teacher.to(device), metadata, config, images=images, labels=labels)


def build_trainer(**options):
    """Of the initial student, with no warmup and no search."""
    setup = build_setup(**options)
    return DistillationTrainer(setup.student, setup.source, setup.recipe, setup.budget)


def train_student(trainer, on_progress=lambda _: None, **hooks):
    """Returns the reports of the steps."""
    reports = []

    def record_report(progress):
        if progress.step:
            reports.append(progress)
            on_progress(progress)

    with trainer.budget.run_timer():
        trainer.train(
            StageMonitor(trainer.budget, trainer.recipe, on_progress=record_report, **hooks)
        )
    return reports


def distill_in_process(**options):
    """The setup, with its trained student."""
    setup = build_setup(**options)
    return replace(setup, student=distill_student(setup, StageMonitor(setup.budget, setup.recipe)))


def measure_accuracy(model, images, labels):
    return compute_accuracy(create_torch_predictor(model)(images).argmax(axis=1), labels)


def are_states_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def load_sample(name, shape=(1, 32, 32)):
    with np.load(get_sample_path(name)) as sample:
        return preprocess_images(sample["images"][..., None], shape), sample["labels"]


def save_random_rgb_teacher(directory):
    """Returns the options of an untrained BatchNorm teacher with a non-square input."""
    path = directory / "teacher.pt"
    options = user_models.save_random_teacher(user_models.create_sequential_cnn, path)
    return options | {"input_shape": (3, 12, 20)}


def create_batch_norm_cnn():
    def create_block(in_channels, out_channels, stride):
        return [
            torch.nn.Conv2d(in_channels, out_channels, 3, stride, 1),
            torch.nn.BatchNorm2d(out_channels),
            torch.nn.ReLU(),
        ]

    return torch.nn.Sequential(
        *create_block(3, 12, 2),
        *create_block(12, 24, 2),
        torch.nn.Flatten(),
        torch.nn.Linear(24 * 4 * 4, 10),
    )


def train_rgb_teacher(directory):
    """Trains a BatchNorm teacher on tinted digits. Returns its options and a held-out split."""
    digits, labels = load_sample("mnist-sample", _TINTED_SHAPE)
    tints = np.random.default_rng(0).uniform(0.5, 1, size=(len(digits), 3, 1, 1))
    images = (digits * tints).astype(np.uint8)
    is_held_out = np.arange(len(images)) % 10 == 0
    torch.manual_seed(0)
    model = Classifier(create_batch_norm_cnn(), _TINTED_SHAPE, (0.5,), (0.5,))
    config = PretrainingConfig(epochs=4, learning_rate=0.02, affine_strength=0.2)
    list(train_supervised(model, images[~is_held_out], labels[~is_held_out], config))
    torch.save(model.network.state_dict(), directory / "teacher.pt")
    options = {
        "teacher": str(directory / "teacher.pt"),
        "arch": f"{__file__}:{create_batch_norm_cnn.__name__}",
        "input_shape": _TINTED_SHAPE,
        "mean": (0.5,),
        "std": (0.5,),
    }
    return options, images[is_held_out], labels[is_held_out]
