"""Trains a generator, without a student, on a grid of loss weights."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from dafl_core.config.run_config import RunConfig
from dafl_core.evaluation.class_statistics import create_snapshot
from dafl_core.models.device import seed_generators
from dafl_core.models.inference import create_torch_predictor
from dafl_core.pipeline.run_setup import create_setup
from dafl_core.storage.previews import PreviewGrid
from dafl_core.synthesis.factory import create_source
from dafl_core.teachers.loading import load_teacher

_IMAGE_COUNT = 1000
# Coarse gray levels make the recorded files several times smaller.
_GRAY_LEVEL_COUNT = 16


def compute_preview_grid(
    config: RunConfig,
    *,
    alphas: Sequence[float],
    betas: Sequence[float],
    onehots: Sequence[float],
    update_count: int,
) -> PreviewGrid:
    """`config` gives the teacher, the recipe and the seed."""
    teacher, metadata = load_teacher(config)
    template = create_setup(teacher, metadata, config).source
    predict_teacher = create_torch_predictor(teacher)
    snapshots = []
    for alpha, beta, onehot in product(alphas, betas, onehots):
        weights = replace(config, alpha=alpha, beta=beta, onehot=onehot).generator_loss_weights
        seed_generators(config.seed, teacher.device)
        source = create_source(
            template.config, replace(template.context, initial_loss_weights=weights)
        )
        for _ in range(update_count):
            source.update_generator()
        images = source.pool.get_newest_images(_IMAGE_COUNT).images
        snapshots.append(create_snapshot(images, predict_teacher(images), metadata.class_count))

    grid_shape = len(alphas), len(betas), len(onehots)
    means = np.array([snapshot.means for snapshot in snapshots], np.float32)
    means /= means.max(axis=(2, 3, 4), keepdims=True).clip(min=1e-6)
    levels = np.round(means * (_GRAY_LEVEL_COUNT - 1)) * (255 // (_GRAY_LEVEL_COUNT - 1))
    return PreviewGrid(
        alphas=np.array(alphas, float),
        betas=np.array(betas, float),
        onehots=np.array(onehots, float),
        counts=np.array([snapshot.counts for snapshot in snapshots]).reshape(*grid_shape, -1),
        means=levels.astype(np.uint8).reshape(*grid_shape, *means.shape[1:]),
        update_count=np.array(update_count),
    )
