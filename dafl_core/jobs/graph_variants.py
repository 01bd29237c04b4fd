"""Derives ONNX files from a run at any precision and resolution, and measures them."""

import bisect
import math
from collections.abc import Iterable
from contextlib import suppress
from copy import replace
from functools import cached_property

import numpy as np

from dafl_core.config.run_config import PRECISIONS
from dafl_core.data.dataset import ImageDataset
from dafl_core.deployment.agreement import estimate_from_logits
from dafl_core.deployment.latency import measure_latencies
from dafl_core.deployment.resizing import list_resolutions, resize_graph, scale_resolution
from dafl_core.errors import DaflError
from dafl_core.evaluation.evaluator import predict_labels
from dafl_core.evaluation.onnx_inference import create_onnx_predictor
from dafl_core.jobs.model_files import get_model_bytes, get_probe_images
from dafl_core.storage.arrays import ProbeImages
from dafl_core.storage.run import GRAPH_FILES, Run
from dafl_core.storage.schema import AgreementEstimate, GraphVariant


class VariantBuilder:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.teacher, self.student = map(run.get_stored_variant, ("teacher", "student"))

    def get_variant(
        self, model: str, precision: str | None, longer_side: int | None
    ) -> GraphVariant:
        """The variant of `dafl export`. None keeps the stored value."""
        variant = self.teacher if model == "teacher" else self.student
        max_side = max(self.teacher.resolution)
        if longer_side is not None:
            if not 1 <= longer_side <= max_side:
                raise DaflError(
                    t"--resolution: expected a side from 1 to {max_side}; got {longer_side}."
                )
            variant = replace(
                variant, resolution=scale_resolution(self.teacher.resolution, longer_side)
            )
        return replace(variant, precision=precision or variant.precision)

    def build_graph(self, variant: GraphVariant) -> bytes:
        """The same variant always gives the same bytes."""
        graph = get_model_bytes(self._run, GRAPH_FILES[variant.model, variant.precision])
        stored = self.teacher if variant.model == "teacher" else self.student
        is_stored = variant.resolution == stored.resolution
        return graph if is_stored else resize_graph(graph, variant.resolution)

    def build_possible_graphs(self, variants: Iterable[GraphVariant]) -> dict[GraphVariant, bytes]:
        """Omits the variants that cannot be resized or quantized."""
        graphs = {}
        for variant in dict.fromkeys(variants):
            with suppress(DaflError):
                graphs[variant] = self.build_graph(variant)
        return graphs

    def estimate_agreement(self, variant: GraphVariant, graph: bytes) -> AgreementEstimate:
        return estimate_from_logits(
            create_onnx_predictor(graph)(self._images.held_out),
            self._teacher_logits,
            self._images,
            self._run.metadata,
            is_from_scratch=variant.model == "student" and self._run.is_from_scratch,
        )

    @cached_property
    def _images(self) -> ProbeImages:
        return get_probe_images(self._run)

    @cached_property
    def _teacher_logits(self) -> np.ndarray:
        return create_onnx_predictor(self.build_graph(self.teacher))(self._images.held_out)


def select_variant(run: Run, dataset: ImageDataset | None) -> tuple[GraphVariant, bytes]:
    """The fastest variant within the run's --max-drop, on `dataset` or else by the estimate."""
    builder, config = VariantBuilder(run), run.config
    fallback = replace(builder.teacher, precision=config.precision or "float32")

    def measure_correctness(graph: bytes) -> np.ndarray:
        assert dataset is not None
        is_correct = predict_labels([create_onnx_predictor(graph)], dataset)[0] == dataset.labels
        return np.asarray(is_correct.reshape(dataset.size, -1).mean(axis=1))

    if dataset:
        teacher_correctness = measure_correctness(builder.build_graph(builder.teacher))

    def exceeds_max_drop(variant: GraphVariant) -> bool:
        if not (graph := builder.build_possible_graphs([variant]).get(variant)):
            return True
        if dataset:
            # One standard error, as the fastest of several noisy results tends to be a lucky one.
            drops = teacher_correctness - measure_correctness(graph)
            drop = drops.mean() + drops.std() / math.sqrt(len(drops))
        else:
            # The disagreement is an upper bound of the drop.
            drop = 1 - builder.estimate_agreement(variant, graph).expected
        return bool(100 * drop > (config.max_drop or 0))

    variants, resolutions = [fallback], list_resolutions(builder.teacher.resolution)
    for stored in (builder.teacher, builder.student):
        for precision in (config.precision,) if config.precision else PRECISIONS:
            series = [replace(stored, precision=precision, resolution=r) for r in resolutions]
            own = replace(stored, precision=precision)
            if exceeds_max_drop(own):
                series = [item for item in series if item.resolution > own.resolution]
            else:
                variants.append(own)
                series = [item for item in series if item.resolution < own.resolution]
            # The drop grows as the resolution falls.
            variants += series[: bisect.bisect_left(series, True, key=exceeds_max_drop)][-1:]
    graphs = builder.build_possible_graphs(variants)
    latencies = measure_latencies(list(graphs.values()), run.latency_setting)
    return list(graphs.items())[np.argmin(latencies)]
