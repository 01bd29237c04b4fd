"""The changes of a teacher that a search may combine."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dafl_core.compression.pruning_groups import PruningGroup
from dafl_core.compression.structured_pruning import (
    PruningPlan,
    Widths,
    is_measurable,
    list_inner_groups,
)
from dafl_core.compression.width_allocation import list_candidate_widths
from dafl_core.config.metadata import ImageShape, Resolution
from dafl_core.errors import DaflError
from dafl_core.models.blocks import find_residual_blocks
from dafl_core.models.classifier import Classifier
from dafl_core.models.resolution import accepts_shape
from dafl_core.models.restructuring import restructure_model
from dafl_core.onnx_graphs.resizing import list_resolutions

# No candidate meets it, so the search covers every latency.
_MAX_LATENCY_RATIO = 1e-9


@dataclass(frozen=True, kw_only=True)
class SearchSpace:
    groups: list[PruningGroup]  # whose channels are ranked
    width_multiple: int  # kernels pad other widths, which saves no time
    max_costs: np.ndarray  # where the search ends, as CostModel.predict_costs returns them
    uniform_widths: Widths = field(default_factory=dict)  # for any group that is not searched
    lower_resolutions: Sequence[Resolution] = ()
    blocks: Sequence[str] = ()

    @property
    def fixed_widths(self) -> Widths:
        return {group: w for group, w in self.uniform_widths.items() if not is_measurable(group)}


def create_size_space(plan: PruningPlan) -> SearchSpace:
    """Widths alone, in multiples of an AVX2 register's float32 lanes."""
    groups = list(filter(is_measurable, plan.widths))
    return SearchSpace(
        groups=groups, width_multiple=8, max_costs=plan.max_costs, uniform_widths=plan.widths
    )


def create_latency_space(teacher: Classifier) -> SearchSpace:
    """ONNX Runtime's int8 kernels, and its float32 ones under AVX-512, take 16 channels."""
    return SearchSpace(
        groups=list_inner_groups(teacher),
        width_multiple=16,
        max_costs=np.array([np.inf, np.inf, _MAX_LATENCY_RATIO]),
        lower_resolutions=list_resolutions(teacher.resolution)[1:],
        blocks=find_residual_blocks(teacher),
    )


def create_smallest_model(teacher: Classifier) -> Classifier:
    """The narrowest widths, the fewest blocks and the lowest resolution, with no ranking."""
    space = create_latency_space(teacher)
    widths = {g: int(list_candidate_widths(g, space.width_multiple)[0]) for g in space.groups}
    model = PruningPlan(teacher, widths, space.max_costs).create_student()
    for block in space.blocks:
        model = try_restructuring(model, removed_blocks=(block,)) or model
    resized_models = (try_restructuring(model, r) for r in reversed(space.lower_resolutions))
    return next(filter(None, resized_models), model)


def try_restructuring(
    teacher: Classifier,
    resolution: Resolution | None = None,
    removed_blocks: tuple[str, ...] = (),
    crop_shape: ImageShape | None = None,
) -> Classifier | None:
    """None unless the result runs on the input and on crops of `crop_shape`."""
    try:
        model = restructure_model(teacher, resolution, removed_blocks)
    except DaflError:
        return None
    shapes = {teacher.input_shape, crop_shape or teacher.input_shape}
    return model if all(accepts_shape(model, shape) for shape in shapes) else None
