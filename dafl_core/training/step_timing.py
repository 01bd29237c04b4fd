"""Measures a training step on copies, for a dry run and for sizing a budget."""

import copy
import math
from dataclasses import replace

import torch

from dafl_core.config.recipes import Recipe
from dafl_core.models.classifier import Classifier
from dafl_core.models.profiling import measure_median_latency
from dafl_core.synthesis.base import SynthesisContext
from dafl_core.synthesis.factory import create_source
from dafl_core.training.budget import TrainingBudget
from dafl_core.training.trainer import DistillationTrainer

_MIN_BATCH_SIZE, _MAX_PIXEL_COUNT = 8, 2**17
_MIN_SECONDS = 0.02


def measure_step_seconds(student: Classifier, recipe: Recipe, context: SynthesisContext) -> float:
    """The mean duration of a step. Changes neither `student` nor the RNG state."""
    device, batch_size = context.device_config.device, context.device_config.batch_size
    affordable_count = _MAX_PIXEL_COUNT // math.prod(student.input_shape[1:])
    size = min(batch_size, max(_MIN_BATCH_SIZE, affordable_count))
    images, labels = (None if x is None else x[:size] for x in (context.images, context.labels))
    device_config = replace(context.device_config, batch_size=size)
    context = replace(context, device_config=device_config, images=images, labels=labels)
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        source, budget = create_source(recipe.source, context), TrainingBudget(max_steps=2**62)
        trainer = DistillationTrainer(copy.deepcopy(student), source, recipe, budget)

        def measure_step(step: int) -> float:
            return measure_median_latency(
                lambda: trainer.train_step(trainer.prepare_batch(step)), device, _MIN_SECONDS
            )

        # Step 0 updates the generator; the other steps of an interval do not.
        interval, seconds = recipe.source.update_interval, measure_step(0)
        if interval > 1:
            seconds += (interval - 1) * measure_step(1)
    return seconds / interval * batch_size / size
