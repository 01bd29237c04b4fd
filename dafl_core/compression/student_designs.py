"""Lists students by precision, resolution, depth and widths, with predicted latency and error."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from dafl_core.compression.structured_pruning import ChannelRanking, PruningPlan, list_inner_groups
from dafl_core.compression.width_allocation import CostModel, WidthSearch, list_candidate_widths
from dafl_core.config.metadata import Resolution
from dafl_core.models.classifier import Classifier

# ONNX Runtime's int8 kernels, and its float32 ones under AVX-512, work on blocks of 16 channels.
_WIDTH_MULTIPLE = 16
_REMOVED_BLOCK_COUNTS = (*range(9), 10, 12, 16)
# The error on real images after training, for each unit of error on generated images before it.
_DEPTH_FACTOR, _WIDTH_FACTOR = 0.8, 1.2
# A channel that no generated image excites may still respond to real ones.
_MIN_PRUNING_ERROR = 0.002


@dataclass(frozen=True, kw_only=True)
class StudentDesign:
    precision: str
    resolution: Resolution
    removed_blocks: tuple[str, ...]
    widths: tuple[int, ...]  # of each group of the ChannelRanking
    latency_ratio: float = field(compare=False)  # to the float32 teacher's
    logit_error: float = field(compare=False)


@dataclass(frozen=True, kw_only=True)
class PrecisionProfile:
    latency_ratio: float
    logit_error: float
    layer_shares: dict[str, float]  # each layer's fraction of the latency


@dataclass(frozen=True, kw_only=True)
class SearchSpace:
    """Each change of the teacher, measured alone. Errors add, and latency ratios multiply.

    Errors are mean squared logit errors, relative to the variance of the teacher's logits.
    """

    precisions: dict[str, PrecisionProfile]
    resolution_errors: dict[Resolution, float]
    resolution_flop_ratios: dict[Resolution, float]
    block_errors: dict[str, float]
    ranking: ChannelRanking
    logit_variance: float
    # The fraction of the classes that have an image. Pruning also harms the others, unmeasured.
    class_coverage: float = 1.0

    def list_designs(self) -> list[StudentDesign]:
        """For each precision, the designs that no other beats in both latency and error."""
        designs = []
        for precision, profile in self.precisions.items():
            min_error = np.inf
            for design in sorted(
                self._iterate_designs(precision, profile), key=lambda item: item.latency_ratio
            ):
                if design.logit_error < min_error:
                    designs.append(design)
                    min_error = design.logit_error
        return designs

    def _iterate_designs(
        self, precision: str, profile: PrecisionProfile
    ) -> Iterator[StudentDesign]:
        def list_shares(block: str) -> dict[str, float]:
            shares = profile.layer_shares.items()
            return {name: share for name, share in shares if name.startswith(f"{block}.")}

        prices = {
            block: error / share
            for block, error in self.block_errors.items()
            if (share := sum(list_shares(block).values()))
        }
        order = sorted(prices, key=prices.__getitem__)
        cost_model = CostModel(self.ranking.teacher, self.ranking.groups)
        for blocks in dict.fromkeys(tuple(order[:count]) for count in _REMOVED_BLOCK_COUNTS):
            removed = {name: share for b in blocks for name, share in list_shares(b).items()}
            cost_model.set_layer_costs(profile.layer_shares | dict.fromkeys(removed, 0.0))
            depth_error = sum(self.block_errors[block] for block in blocks)
            for widths, cost, width_error in self._iterate_widths(cost_model):
                ratio = profile.latency_ratio * (cost - sum(removed.values()))
                error = (
                    profile.logit_error + _DEPTH_FACTOR * depth_error + _WIDTH_FACTOR * width_error
                )
                for resolution, resolution_error in self.resolution_errors.items():
                    yield StudentDesign(
                        precision=precision,
                        resolution=resolution,
                        removed_blocks=blocks,
                        widths=widths,
                        latency_ratio=ratio * self.resolution_flop_ratios[resolution],
                        logit_error=error + resolution_error,
                    )

    def _iterate_widths(
        self, cost_model: CostModel
    ) -> Iterator[tuple[tuple[int, ...], float, float]]:
        """Ever narrower widths, each with its cost and its error."""
        widths: np.ndarray | None = cost_model.widths
        if not self.ranking.groups:
            yield (), 1.0, 0.0
            return
        search = WidthSearch(self.ranking.groups, self.ranking.error_curves, _WIDTH_MULTIPLE)
        while widths is not None:
            error = search.get_errors(widths).sum() / self.logit_variance / self.class_coverage
            error += _MIN_PRUNING_ERROR * (widths < cost_model.widths).any()
            yield tuple(widths.tolist()), float(cost_model.predict_costs(widths)[0]), float(error)
            widths = search.narrow_once(widths, cost_model.compute_channel_costs(widths)[0])


def create_narrowest_student(teacher: Classifier) -> Classifier:
    """With the smallest widths of any design. Its channels are not ranked on images."""
    groups = list_inner_groups(teacher)
    widths = {group: int(list_candidate_widths(group, _WIDTH_MULTIPLE)[0]) for group in groups}
    return PruningPlan(teacher, widths, max_costs=np.ones(2)).create_student()
