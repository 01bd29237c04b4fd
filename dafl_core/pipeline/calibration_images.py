"""The calibration and held-out images that a run stores, for int8 and for estimates."""

import copy
from typing import Any

import numpy as np
import torch

from dafl_core.config.metadata import ImageDomain, ModelMetadata
from dafl_core.config.run_config import RunConfig
from dafl_core.models.classifier import Classifier
from dafl_core.pipeline.run_setup import create_setup
from dafl_core.storage.arrays import ImageSplits
from dafl_core.synthesis.base import ImageSource
from dafl_core.synthesis.image_pool import get_stored_count


def create_image_splits(
    source: ImageSource[Any], *, keeps_calibration: bool = False
) -> ImageSplits:
    """Without `keeps_calibration`, that split is sampled again from the training images."""
    pool, shape = source.pool, source.teacher.input_shape
    if not (keeps_calibration and pool.calibration):
        source.fill_calibration_split(get_stored_count(shape))
    source.fill_held_out_split(get_stored_count(shape))
    return ImageSplits(
        calibration=pool.get_calibration_images(shape),
        held_out=pool.sample_held_out_inputs(shape),
        is_photographic=np.array(pool.image_domain is ImageDomain.PHOTOGRAPHS),
    )


def synthesize_calibration_images(
    teacher: Classifier, metadata: ModelMetadata, update_count: int = 60
) -> ImageSplits:
    """With `fast`'s generator, for a run whose own images may be noise or real."""
    with torch.random.fork_rng(devices=[]):
        student = copy.deepcopy(teacher)
        source = create_setup(teacher, metadata, RunConfig(), resumed_student=student).source
        for _ in range(update_count):
            source.update_generator()
        return create_image_splits(source)
