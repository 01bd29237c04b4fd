"""Stage 1: fills the pool before the student's first step."""

import itertools
import math
from typing import Any

from dafl_core.config.recipes import SearchConfig
from dafl_core.models.profiling import count_flops
from dafl_core.storage.schema import Stage
from dafl_core.synthesis.base import ImageSource
from dafl_core.synthesis.image_pool import MAX_SPLIT_SIZE, ImagePool
from dafl_core.training.budget import TrainingBudget
from dafl_core.training.monitor import StageMonitor
from dafl_core.training.trainer import check_finite_losses

_MAX_PIXEL_COUNT = 2**22
_CROPS_PER_SYNTHESIZED_IMAGE = 2


def synthesize_images(
    source: ImageSource[Any], search: SearchConfig, monitor: StageMonitor
) -> ImagePool:
    """The generator's warmup, and then the calibration split if the run searches."""
    monitor.start_stage(Stage.SYNTHESIS)
    if source.config.warmup_fraction:
        _warm_up_generator(source, monitor)
    if search.is_enabled:
        count = _select_calibration_count(source, search, monitor.budget)
        if search.calibrates_on_priors:
            source.pool.calibration.add_batch(source.sample_priors(count))
        else:
            source.fill_calibration_split(
                count, updates_generator=not source.config.warmup_fraction
            )
    return source.pool


def _warm_up_generator(source: ImageSource[Any], monitor: StageMonitor) -> None:
    for update_count in itertools.count(1):
        terms = source.update_generator()
        fraction = monitor.budget.get_warmup_fraction(update_count, source.config.warmup_fraction)
        is_done = fraction == 1 or monitor.should_stop()
        # One update is one step of a paused run.
        if is_done or monitor.is_report_due(source.config.update_interval):
            losses = {name: float(term) for name, term in terms.items()}
            check_finite_losses(losses, step=0)
            monitor.report(losses, fraction)
        if is_done:
            return


def _select_calibration_count(
    source: ImageSource[Any], config: SearchConfig, budget: TrainingBudget
) -> int:
    """As many as the budget affords."""
    input_shape = source.teacher.input_shape
    shape = source.config.crop_shape or input_shape
    image_flops = max(count_flops(source.teacher), 1) * math.prod(shape) / math.prod(input_shape)
    counts = [MAX_SPLIT_SIZE, _MAX_PIXEL_COUNT / math.prod(shape[1:])]
    if source.config.warmup_fraction:
        counts.append(_CROPS_PER_SYNTHESIZED_IMAGE * len(source.pool.training))
    if config.calibrates_on_priors:  # they take no time to generate: one second, in any budget
        counts.append(config.calibration_flops_per_second / image_flops)
    elif budget.max_seconds:
        counts.append(config.calibration_flops_per_second * budget.max_seconds / image_flops)
    else:
        counts.append(config.calibration_images_per_step * (budget.max_steps or 0))
    return max(config.min_calibration_count, int(min(counts)))
