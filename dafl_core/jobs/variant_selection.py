"""Chooses the file of --max-drop, among the teacher's and the trained student's variants."""

import bisect
from collections.abc import Callable
from copy import replace

import numpy as np

from dafl_core.config.run_config import PRECISIONS
from dafl_core.data.dataset import ImageDataset
from dafl_core.deployment.resizing import list_resolutions
from dafl_core.evaluation.evaluator import compute_class_recalls, predict_labels
from dafl_core.evaluation.onnx_inference import create_onnx_predictor
from dafl_core.jobs.graph_variants import VariantBuilder
from dafl_core.storage.accuracy_drop import compute_drop_bound, find_harmed_class
from dafl_core.storage.run import Run
from dafl_core.storage.schema import GraphVariant

_CONFIDENCE = 0.95
# Weaker evidence against a class rejects a variant than fails the run on the other images.
_CLASS_SIGNIFICANCE = 0.5


def select_variant(
    run: Run, dataset: ImageDataset | None, should_stop: Callable[[], bool]
) -> tuple[GraphVariant, bytes] | None:
    """The fastest variant within the limit, on `dataset` or else by the estimate; None if stopped.

    If --precision int8 leaves none, it is the quantized teacher.
    """
    builder, config = VariantBuilder(run), run.config
    max_drop = (config.max_drop or 0) / 100

    def exceeds_max_drop(variant: GraphVariant) -> bool:
        if builder.is_teacher(variant):
            return False
        if should_stop() or not (graph := builder.build_possible_graphs([variant]).get(variant)):
            return True
        if dataset is None:
            # The disagreement is an upper bound of the drop.
            return 1 - builder.estimate_agreement(variant, graph).low > max_drop
        return _exceeds_on_labels(_predict(graph, dataset), teacher_predictions, dataset, max_drop)

    if dataset:
        teacher_predictions = _predict(builder.build_graph(builder.teacher), dataset)
    variants, resolutions = [], list_resolutions(builder.teacher.resolution)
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
    if should_stop():
        return None
    variants = list(dict.fromkeys(variants)) or [replace(builder.teacher, precision="int8")]
    graphs = {variant: builder.build_graph(variant) for variant in variants}
    files = [builder.build_file(variant, graph=graph) for variant, graph in graphs.items()]
    return list(graphs.items())[np.argmin(builder.measure_latencies(files))]


def _predict(graph: bytes, dataset: ImageDataset) -> np.ndarray:
    return np.asarray(predict_labels([create_onnx_predictor(graph)], dataset)[0])


def _exceeds_on_labels(
    predictions: np.ndarray, teacher_predictions: np.ndarray, dataset: ImageDataset, max_drop: float
) -> bool:
    """By an upper confidence bound, as taking the fastest of several has a selection bias."""
    is_correct, is_teacher_correct = (
        p == dataset.labels for p in (predictions, teacher_predictions)
    )
    lost_count = int((is_teacher_correct & ~is_correct).sum())
    gained_count = int((is_correct & ~is_teacher_correct).sum())
    if compute_drop_bound(lost_count, gained_count, is_correct.size, _CONFIDENCE) > max_drop:
        return True
    recalls = compute_class_recalls(predictions, teacher_predictions, dataset)
    return find_harmed_class(recalls, lambda _: max_drop, _CLASS_SIGNIFICANCE) is not None
