"""Training budgets that are sized from a measured step."""

import math
from typing import TYPE_CHECKING

from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.config.metadata import ImageDomain

if TYPE_CHECKING:
    from dafl_core.config.run_config import RunConfig

# With fewer steps than this, a student is usually far from its teacher.
MIN_USEFUL_STEPS = 300
MIN_CALIBRATED_STEPS = 100  # for a student that was pruned on synthesized images
_DEFAULT_STEPS = 1000
_MAX_DEFAULT_SECONDS = 900


def needs_sized_budget(config: RunConfig) -> bool:
    teacher = BUNDLED_TEACHERS.get(config.teacher)
    has_default = (
        teacher and teacher.image_domain is ImageDomain.SHAPES and not config.searches_student
    )
    return not (config.seconds or config.steps or has_default)


def compute_default_seconds(setup_seconds: float, step_seconds: float) -> float:
    seconds = _round_up(setup_seconds + _DEFAULT_STEPS * step_seconds)
    return float(min(seconds, _MAX_DEFAULT_SECONDS))


def compute_suggested_seconds(setup_seconds: float, step_seconds: float, min_steps: int) -> int:
    """The budget to suggest when the given one allows fewer than `min_steps`."""
    return _round_up(setup_seconds + 2 * min_steps * step_seconds)


def _round_up(seconds: float) -> int:
    return 10 * math.ceil(seconds / 10)
