"""Converts a RunConfig into what the stages need: a recipe, a source and an initial student."""

import copy
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from dafl_core.compression import student_factory
from dafl_core.compression.structured_pruning import PruningPlan
from dafl_core.config.metadata import ModelMetadata
from dafl_core.config.recipes import Recipe
from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError
from dafl_core.models.classifier import Classifier
from dafl_core.models.device import create_device_config, seed_generators, select_cpu_batch_size
from dafl_core.models.hooks import find_feature_layer, list_batch_norm_inputs, list_layer_names
from dafl_core.models.profiling import count_flops
from dafl_core.models.resolution import select_crop_shape
from dafl_core.pipeline.recipe_resolution import (
    StudentProfile,
    TeacherProfile,
    continue_recipe,
    resolve_recipe,
)
from dafl_core.search.constraints import Constraint, DropLimit, SizeLimit, SpeedupTarget
from dafl_core.search.timing import CandidateTimer
from dafl_core.storage.run import Run
from dafl_core.synthesis.base import ImageSource, SynthesisContext
from dafl_core.synthesis.factory import create_source
from dafl_core.synthesis.priors import PriorMixture, create_uniform_mixture, score_priors
from dafl_core.training.budget import TrainingBudget

# Below this cost, a teacher scores two batches of each prior; any other scores one.
_TWO_BATCH_SCORING_FLOPS = 5e8


@dataclass(frozen=True, kw_only=True)
class RunSetup:
    """It holds no evaluation data."""

    teacher: Classifier
    recipe: Recipe
    source: ImageSource[Any]
    budget: TrainingBudget
    student: Classifier  # provisional if there is a `constraint`: uniform widths, or the teacher
    constraint: Constraint | None
    precision: str  # unless the search selects another
    plan: PruningPlan | None  # of a width ratio
    timer: CandidateTimer | None = None  # required by a constraint on latency


def create_setup(
    teacher: Classifier,
    metadata: ModelMetadata,
    config: RunConfig,
    *,
    images: np.ndarray | None = None,
    labels: np.ndarray | None = None,
    resumed_student: Classifier | None = None,
    parent: Run | None = None,
) -> RunSetup:
    """Seeds torch and runs on the teacher's device. Its work counts toward the budget."""
    requested, has_batch_norm = config.requested_recipe, bool(list_batch_norm_inputs(teacher))
    if requested.source.requires_batch_norm and not has_batch_norm:
        raise DaflError(
            t"--recipe {config.recipe}: expected a teacher with BatchNorm layers; "
            t"{config.teacher} has none. Use --recipe fast."
        )
    feature_hook_point, flops = find_feature_layer(teacher, config.features), count_flops(teacher)
    budget = TrainingBudget(max_seconds=config.budget_seconds, max_steps=config.steps)

    @cache
    def get_priors() -> PriorMixture:
        if not requested.source.scores_priors:
            return create_uniform_mixture(teacher)
        batch_count = 2 if flops < _TWO_BATCH_SCORING_FLOPS else 1
        return score_priors(teacher, batch_count * select_cpu_batch_size(flops))

    seed_generators(config.seed, teacher.device)
    with budget.run_timer():
        # The student precedes the source, so its weights are the same for every recipe.
        student, init, plan = resumed_student, "continued", None
        if student is None:
            student, init, plan = _create_initial_student(teacher, metadata, config)
        teacher_profile = TeacherProfile(
            input_shape=teacher.input_shape,
            layer_count=len(list_layer_names(teacher)),
            has_batch_norm=has_batch_norm,
            prefers_scenes=lambda: get_priors().is_full_frame,
            get_crop_shape=cache(lambda: select_crop_shape(teacher, student)),
        )
        student_profile = StudentProfile(
            init=init,
            is_from_scratch=init == "scratch" or bool(parent and parent.is_from_scratch),
            is_width_ratio=student_factory.is_width_ratio(config.student, metadata),
            is_half=student_factory.is_half(config.student, metadata),
        )
        recipe = resolve_recipe(config, teacher_profile, student_profile)
        if parent and (stored := parent.profile.recipe):
            parent_student = replace(student_profile, init=parent.profile.init)
            previous = resolve_recipe(parent.config, teacher_profile, parent_student)
            recipe = continue_recipe(stored, previous, recipe)
        context = SynthesisContext(
            teacher=teacher,
            feature_hook_point=feature_hook_point,
            device_config=create_device_config(teacher.device, flops, recipe.trainer),
            initial_loss_weights=config.generator_loss_weights,
            get_priors=get_priors,
            images=images,
            labels=labels,
        )
        source = create_source(recipe.source, context)
        context.device_config.prepare_model(teacher)
    return RunSetup(
        teacher=teacher,
        recipe=recipe,
        source=source,
        budget=budget,
        student=student,
        constraint=_create_constraint(config, metadata, recipe, plan),
        precision=config.precision or (parent.profile.precision if parent else "float32"),
        plan=plan,
    )


def list_unused_components(setup: RunSetup) -> set[str]:
    """The values of --without that would not change this run."""
    is_used = {
        "statistics": bool(list_batch_norm_inputs(setup.teacher)),
        "mixing": not setup.recipe.source.crop_shape,
        "probe": not setup.recipe.source.crop_shape,
        "refit": setup.plan is not None and setup.recipe.trainer.init == "inherit",
    }
    return {name for name, value in is_used.items() if not value}


def _create_initial_student(
    teacher: Classifier, metadata: ModelMetadata, config: RunConfig
) -> tuple[Classifier, str, PruningPlan | None]:
    """With its `init`."""
    if config.searches_student:
        return copy.deepcopy(teacher).requires_grad_(), "inherit", None
    plan = student_factory.plan_student(teacher, metadata, config.student)
    inherits = config.requested_recipe.trainer.init == "inherit"
    student, inherits = student_factory.create_student(
        teacher, metadata, config.student, plan, inherits=inherits
    )
    if config.init == "inherit" and not inherits:
        raise DaflError(
            t"--init inherit: --student {config.student} has tensors whose names or shapes "
            t"are not in the teacher. Use --init scratch, or --student half."
        )
    return student, "inherit" if inherits else "scratch", plan


def _create_constraint(
    config: RunConfig, metadata: ModelMetadata, recipe: Recipe, plan: PruningPlan | None
) -> Constraint | None:
    if not recipe.search.is_enabled:
        return None
    if plan:
        return SizeLimit(plan.max_costs)
    if config.speedup:
        return SpeedupTarget(config.speedup)
    max_drop, domain = (config.max_drop or 0) / 100, recipe.source.image_domain
    return DropLimit(max_drop, metadata, domain, config.selects_on_real_data)
