"""Decides every value of a run's recipe once. No other module branches on the kind of teacher."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import msgspec

from dafl_core.config import sources
from dafl_core.config.metadata import ImageShape
from dafl_core.config.recipes import RECIPES, Recipe, override_recipe
from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError, summarize_exception
from dafl_core.synthesis.factory import SOURCES
from dafl_core.synthesis.image_pool import get_stored_count

_MAX_SMALL_INPUT_SIDE, _MAX_SHALLOW_LAYER_COUNT = 64, 9


@dataclass(frozen=True, kw_only=True)
class TeacherProfile:
    """What the teacher reveals. The callables measure it, and are called only where it matters."""

    input_shape: ImageShape
    layer_count: int  # of convolutions and linear layers
    has_batch_norm: bool
    prefers_scenes: Callable[[], bool]  # of the procedural priors, to one object on a background
    get_crop_shape: Callable[[], ImageShape]  # the input's, unless both networks accept a crop


@dataclass(frozen=True, kw_only=True)
class StudentProfile:
    init: str  # inherit, scratch or continued
    is_from_scratch: bool  # it began with random weights, in this run or in an ancestor
    is_width_ratio: bool
    is_half: bool


def resolve_recipe(config: RunConfig, teacher: TeacherProfile, student: StudentProfile) -> Recipe:
    requested = config.requested_recipe
    has_small_input = max(teacher.input_shape[1:]) <= _MAX_SMALL_INPUT_SIDE
    # A large teacher cannot be retrained within a budget, so its inherited weights matter most.
    is_large = teacher.layer_count > _MAX_SHALLOW_LAYER_COUNT or not has_small_input
    is_new = student.init != "continued"
    is_searched = is_new and config.searches_student
    is_finetuning = student.init != "scratch" and requested.optimizer.learning_rate_decay

    values = _select_source_values(requested.source, teacher, is_large, has_small_input) | {
        "is_enabled": is_searched or (student.init == "inherit" and student.is_width_ratio),
        "allocates_widths": is_searched or (is_large and student.is_half),
        "calibrates_on_priors": not (is_large or is_searched),
        "uses_forward_selection": not is_large,
        "refits_layers": not is_large,  # a large student trains to a worse result after it
        "forcing_fraction": 0.5 if student.init == "scratch" else 0.0,
        "updates_batch_norm": student.is_from_scratch,
        "is_finetuning": is_finetuning,
    }
    if student.is_from_scratch:
        factor = requested.trainer.scratch_temperature_factor
        values["temperature"] = factor * requested.trainer.temperature
    elif is_finetuning and is_large:
        # A budget yields many more small images, so they are overfitted later.
        values["relative_learning_rate"] = 0.7 if has_small_input else 0.3
    if is_large:  # a report copies all weights, and the images change slowly
        values |= {"report_seconds": 2.0, "max_snapshot_overhead": 0.005}
    if is_searched:  # the same images calibrate int8
        values["min_calibration_count"] = max(16, get_stored_count(teacher.input_shape))
    if config.keeps_teacher:
        values |= {"warmup_fraction": 1.0, "is_enabled": False}
    values |= config.recipe_overrides | {"init": student.init}
    return override_recipe(RECIPES[config.recipe], values)


def _select_source_values(
    source: sources.SourceConfig, teacher: TeacherProfile, is_large: bool, has_small_input: bool
) -> dict[str, Any]:
    is_guided = isinstance(source, sources.GuidedSourceConfig)
    may_crop = is_large and (is_guided or source.requires_images)
    if may_crop and (not has_small_input or teacher.prefers_scenes()):
        values: dict[str, Any] = {"crop_shape": teacher.get_crop_shape()}
        if not is_guided:  # real images, with the augmentation of `fast`
            crop, shift = sources.CROP_AUGMENTATION, sources.SHIFT_AUGMENTATION
            return values | {"augmentation": shift if has_small_input else crop}
        pyramid = sources.SMALL_INPUT_PYRAMID if has_small_input else sources.PyramidSourceConfig()
        return values | {
            "source": pyramid if teacher.has_batch_norm else sources.NO_BATCH_NORM_PYRAMID
        }
    if isinstance(source, sources.RandomProceduralSourceConfig) and teacher.prefers_scenes():
        return {"augmentation": replace(source.augmentation, uses_photometric_mixing=True)}
    return {}


def encode_recipe(recipe: Recipe) -> dict[str, Any]:
    sections = asdict(recipe)
    kinds = {config_class: kind for kind, (config_class, _) in SOURCES.items()}
    sections["source"]["kind"] = kinds[type(recipe.source)]
    return sections


def continue_recipe(stored: Mapping[str, Any], previous: Recipe, current: Recipe) -> Recipe:
    """`stored`, with each value that the continued run changes.

    `previous` and `current` are today's resolutions of the parent's config and of this run's.
    """
    sections = {}
    try:
        for name, config in vars(current).items():
            old = getattr(previous, name)
            if type(old) is type(config):
                config_class = (
                    SOURCES[stored[name]["kind"]][0] if name == "source" else type(config)
                )
                kept = msgspec.convert(stored[name], config_class)
                changes = {k: v for k, v in vars(config).items() if v != getattr(old, k)}
                config = replace(kept, **{k: v for k, v in changes.items() if k in vars(kept)})
            sections[name] = config
    except (KeyError, TypeError, msgspec.ValidationError) as error:
        raise DaflError(
            t"The run's recipe cannot be read: {summarize_exception(error)}."
        ) from error
    return Recipe(**sections)
