"""Stage 3: combines precisions, resolutions, blocks and widths into a frontier of candidates."""

from collections.abc import Iterator, Mapping

import numpy as np

from dafl_core.compression.width_allocation import CostModel, WidthSearch
from dafl_core.config.recipes import SearchConfig
from dafl_core.models.blocks import get_block_modules
from dafl_core.search.selection import get_costs, list_pareto_points
from dafl_core.search.sensitivity import Sensitivity
from dafl_core.search.timing import PrecisionProfile
from dafl_core.storage.schema import CandidateSpec, FrontierPoint

_REMOVED_BLOCK_COUNTS = (*range(9), 10, 12, 16)


def search_frontier(
    sensitivity: Sensitivity, precisions: Mapping[str, PrecisionProfile], config: SearchConfig
) -> list[FrontierPoint]:
    """The unpruned teacher's candidates, and each that no other of its precision dominates.

    The errors of the changes add, and their cost ratios multiply.
    """
    space, ranking, frontier = sensitivity.space, sensitivity.ranking, []
    cost_model = CostModel(ranking.teacher, space.groups, space.fixed_widths)
    for precision, profile in precisions.items():
        points = []
        networks = _iterate_networks(sensitivity, cost_model, profile, config)
        for blocks, widths, costs, network_error in networks:
            flop_ratio, parameter_ratio, latency_ratio = costs.tolist()
            is_pruned = parameter_ratio < 1
            for resolution, error in sensitivity.resolution_errors.items():
                spec = CandidateSpec(
                    model="pruned" if is_pruned else "teacher",
                    precision=precision,
                    resolution=resolution,
                    removed_blocks=blocks,
                    widths=tuple(widths.tolist()) if is_pruned else (),
                )
                scale = sensitivity.resolution_flop_ratios[resolution]
                points.append(
                    FrontierPoint(
                        spec=spec,
                        flop_ratio=scale * flop_ratio,
                        parameter_ratio=parameter_ratio,
                        latency_ratio=scale * latency_ratio * profile.latency_ratio,
                        logit_error=profile.logit_error + network_error + error,
                    )
                )
        frontier += list_pareto_points(points, lambda p: max(get_costs(p) / space.max_costs))
        frontier += [point for point in points if point.spec.model == "teacher"]
    return list(dict.fromkeys(frontier))


def _iterate_networks(
    sensitivity: Sensitivity, cost_model: CostModel, profile: PrecisionProfile, config: SearchConfig
) -> Iterator[tuple[tuple[str, ...], np.ndarray, np.ndarray, float]]:
    """The removed blocks, the widths, the costs and the error of each pruned teacher."""
    network, fractions = sensitivity.ranking.teacher.network, profile.latency_fractions
    layers = {block: get_block_modules(network, block) for block in sensitivity.block_errors}
    error_to_saving_ratios = {
        block: error / saving
        for block, error in sensitivity.block_errors.items()
        if (saving := sum(fractions.get(name, 0) for name in layers[block]))
    }
    order = sorted(error_to_saving_ratios, key=error_to_saving_ratios.__getitem__)
    for blocks in dict.fromkeys(tuple(order[:count]) for count in _REMOVED_BLOCK_COUNTS):
        model = cost_model.specialize(fractions, {name for b in blocks for name in layers[b]})
        depth_error = config.depth_error_factor * sum(sensitivity.block_errors[b] for b in blocks)
        for widths, error in _iterate_widths(sensitivity, model):
            error += config.min_pruning_error * bool((widths < model.widths).any())
            error = depth_error + config.width_error_factor * error
            yield blocks, widths, model.predict_costs(widths), error


def _iterate_widths(
    sensitivity: Sensitivity, cost_model: CostModel
) -> Iterator[tuple[np.ndarray, float]]:
    """Each with its error. Uniform widths are used only if no searched ones meet the limits."""
    space, curves = sensitivity.space, sensitivity.ranking.error_curves
    uniform_widths = np.array([space.uniform_widths.get(g, g.width) for g in space.groups], int)
    if not curves:
        yield uniform_widths, 0.0
        return
    search = WidthSearch(space.groups, curves, space.width_multiple)
    all_widths = list(search.iterate_widths(cost_model, space.max_costs))
    if not any((cost_model.predict_costs(w) <= space.max_costs).all() for w in all_widths):
        all_widths.append(uniform_widths)
    for widths in all_widths:
        yield widths, float(search.get_errors(widths).sum() * sensitivity.width_error_scale)
