"""Prunes a large teacher on the source's images, once the source has learned some."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from dafl_core.compression.structured_pruning import PruningPlan
from dafl_core.models.classifier import Classifier
from dafl_core.synthesis.base import ImageSource
from dafl_core.training.budget import TrainingBudget

_MIN_IMAGE_COUNT, _MAX_IMAGE_COUNT, _MAX_PIXEL_COUNT = 16, 1024, 2**22
_CROPS_PER_LEARNED_IMAGE = 2
# Forward FLOPs for each second of the budget; calibration then takes about a tenth of it on a CPU.
_FLOPS_PER_SECOND = 2e9
_IMAGES_PER_STEP = 4


class StudentSelector(Protocol):
    def create_student(
        self, source: ImageSource[Any], budget: TrainingBudget, should_stop: Callable[[], bool]
    ) -> Classifier | None:
        """None if it was stopped before it had a student."""


@dataclass(frozen=True, kw_only=True)
class StudentCalibration:
    plan: PruningPlan
    allocates_widths: bool
    teacher_flops: int

    def create_student(
        self, source: ImageSource[Any], budget: TrainingBudget, should_stop: Callable[[], bool]
    ) -> Classifier:
        """It ignores `should_stop`, as a stopped run would keep a far worse student."""
        images = sample_calibration_images(source, budget, self.teacher_flops)
        return self.plan.create_calibrated_student(images, allocates_widths=self.allocates_widths)


def sample_calibration_images(
    source: ImageSource[Any], budget: TrainingBudget, teacher_flops: int
) -> Tensor:
    """As many training images as the budget affords."""
    input_shape = source.teacher.input_shape
    shape = source.context.frame_shape or input_shape
    counts = [_MAX_IMAGE_COUNT, _MAX_PIXEL_COUNT / math.prod(shape[1:])]
    if source.warmup_fraction:
        counts.append(_CROPS_PER_LEARNED_IMAGE * len(source.replay_buffer))
    if budget.max_seconds:
        image_flops = max(teacher_flops, 1) * math.prod(shape) / math.prod(input_shape)
        counts.append(_FLOPS_PER_SECOND * budget.max_seconds / image_flops)
    else:
        counts.append(_IMAGES_PER_STEP * (budget.max_steps or 0))
    return _sample_images(source, max(_MIN_IMAGE_COUNT, int(min(counts))))


def _sample_images(source: ImageSource[Any], count: int) -> Tensor:
    if source.context.frame_shape:
        # In one batch, whose halves are crops of different images.
        with torch.no_grad():
            return source.sample_batch(count).images
    batches, batch_size = [], source.context.device_config.batch_size
    for _ in range(math.ceil(count / batch_size)):
        source.update_generator()
        with torch.no_grad():
            batches.append(source.sample_batch(batch_size).images)
    return torch.cat(batches)
