"""Builds a DistillationTrainer from a teacher and a RunConfig."""

import copy
from collections.abc import Callable
from functools import cache

import numpy as np

from dafl_core.compression.student_factory import (
    create_student,
    is_half,
    is_width_ratio,
    plan_student,
)
from dafl_core.config.metadata import ModelMetadata
from dafl_core.config.recipes import GuidedSourceConfig
from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError
from dafl_core.models.classifier import Classifier
from dafl_core.models.device import create_device_config, seed_generators, select_cpu_batch_size
from dafl_core.models.hooks import find_feature_layer, list_batch_norm_inputs
from dafl_core.models.profiling import count_flops, has_small_input, is_large_model
from dafl_core.models.resolution import select_crop_shape
from dafl_core.synthesis.base import SynthesisContext
from dafl_core.synthesis.factory import create_source
from dafl_core.synthesis.priors import PriorMixture, create_uniform_mixture, probe_priors
from dafl_core.training.budget import TrainingBudget
from dafl_core.training.calibration import StudentCalibration, StudentSelector
from dafl_core.training.trainer import DistillationTrainer, StudentInit

# A teacher below this cost is probed with two batches for each prior, and any other with one.
_TWO_BATCH_PROBE_FLOPS = 5e8
# The teacher FLOPs that the calibration of a small teacher's student may cost.
_CALIBRATION_FLOPS = 2e9


def create_trainer(
    teacher: Classifier,
    metadata: ModelMetadata,
    config: RunConfig,
    *,
    images: np.ndarray | None = None,
    labels: np.ndarray | None = None,
    resumed_student: Classifier | None = None,
    is_resumed_from_scratch: bool = False,
    create_search: Callable[[], StudentSelector] | None = None,
) -> DistillationTrainer:
    """Seeds torch and runs on the teacher's device. Probing and pruning count toward the budget."""
    recipe = config.resolved_recipe
    has_batch_norm = bool(list_batch_norm_inputs(teacher))
    if recipe.source.requires_batch_norm and not has_batch_norm:
        raise DaflError(
            t"--recipe {config.recipe}: expected a teacher with BatchNorm layers; "
            t"{config.teacher} has none. Use --recipe fast."
        )
    feature_hook_point = find_feature_layer(teacher, config.features)
    teacher_flops = count_flops(teacher)
    device_config = create_device_config(teacher.device, teacher_flops, recipe.trainer)
    budget = TrainingBudget(max_seconds=config.budget_seconds, max_steps=config.steps)

    @cache
    def get_priors(should_probe: bool) -> PriorMixture:
        if not should_probe:
            return create_uniform_mixture(teacher)
        batch_count = 2 if teacher_flops < _TWO_BATCH_PROBE_FLOPS else 1
        return probe_priors(teacher, batch_count * select_cpu_batch_size(teacher_flops))

    seed_generators(config.seed, teacher.device)
    with budget.run_timer():
        # The student precedes the source, so its weights are the same for every recipe.
        init: StudentInit = "continued"
        student, plan, is_large = resumed_student, None, is_large_model(teacher)
        calibration: StudentSelector | None = None
        if create_search:
            student, init = copy.deepcopy(teacher).requires_grad_(), "inherit"
            calibration = create_search()
        elif student is None:
            plan = plan_student(teacher, metadata, config.student)
            student, inherited = create_student(teacher, metadata, config, plan)
            init = "inherit" if inherited else "scratch"
        # A student that cannot inherit, or that once began with random weights, is from scratch.
        is_from_scratch = init == "scratch" or is_resumed_from_scratch
        recipe = config.resolve_recipe("scratch" if is_from_scratch else "inherit")
        if plan and init == "inherit" and is_large and recipe.trainer.reconstruct_weights:
            calibration = StudentCalibration(
                plan=plan,
                allocates_widths=is_half(config.student, metadata),
                teacher_flops=teacher_flops,
            )
        elif plan and init == "inherit" and not is_large:
            image_count = int(np.clip(_CALIBRATION_FLOPS / max(teacher_flops, 1), 16, 1024))
            priors = get_priors(recipe.trainer.probe_priors)
            # The ablation consumes the same random numbers, and so trains on the same images.
            calibrated = plan.create_calibrated_student(priors.sample_images(image_count))
            student = calibrated if recipe.trainer.reconstruct_weights else student

        is_guided = isinstance(recipe.source, GuidedSourceConfig)
        uses_frames = (
            is_large
            and (is_guided or recipe.source.requires_images)
            and (
                not has_small_input(teacher)
                or get_priors(recipe.trainer.probe_priors).is_full_frame
            )
        )
        context = SynthesisContext(
            teacher=teacher,
            feature_hook_point=feature_hook_point,
            device_config=device_config,
            initial_loss_weights=config.generator_loss_weights,
            get_priors=get_priors,
            has_batch_norm=has_batch_norm,
            is_from_scratch=is_from_scratch,
            frame_shape=select_crop_shape(teacher, student) if uses_frames else None,
            images=images,
            labels=labels,
        )
        source = create_source(recipe.source, context)
        device_config.prepare_model(teacher)
        return DistillationTrainer(
            teacher=teacher,
            student=student,
            source=source,
            config=recipe.trainer,
            device_config=device_config,
            budget=budget,
            init=init,
            calibration=calibration,
            trains_student=not config.keeps_teacher,
        )


def list_unused_components(
    trainer: DistillationTrainer, metadata: ModelMetadata, config: RunConfig
) -> set[str]:
    """The values of --without that would not change this run."""
    context = trainer.source.context
    is_refitted = trainer.init == "inherit" and not config.searches_student
    is_used = {
        "statistics": context.has_batch_norm,
        "mixing": not context.frame_shape,
        "probe": not context.frame_shape,
        "refit": is_refitted and is_width_ratio(config.student, metadata),
    }
    return {name for name, value in is_used.items() if not value}
