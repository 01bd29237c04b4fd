"""Chooses the file of --max-drop, among the frontier's points of the teacher and the student."""

from copy import replace

import numpy as np

from dafl_core.config.choices import PRECISIONS
from dafl_core.data.dataset import ImageDataset
from dafl_core.evaluation.evaluator import compute_class_recalls, predict_labels
from dafl_core.onnx_graphs.session import create_onnx_predictor
from dafl_core.pipeline.candidate_files import CandidateFileBuilder
from dafl_core.pipeline.model_files import get_frontier
from dafl_core.search.selection import select_lowest_resolution
from dafl_core.storage.accuracy_drop import compute_drop_bound, find_harmed_class
from dafl_core.storage.run import Run
from dafl_core.storage.schema import CandidateSpec
from dafl_core.training.monitor import StageMonitor

SERIES_COUNT = 2 * len(PRECISIONS)
_CONFIDENCE = 0.95
# Weaker evidence against a class rejects a candidate than fails the run on the other images.
_CLASS_SIGNIFICANCE = 0.5


def select_within_drop(
    run: Run, dataset: ImageDataset | None, monitor: StageMonitor
) -> tuple[CandidateSpec, bytes] | None:
    """The fastest file within the limit, on `dataset` or else by the estimate; None if stopped.

    If --precision int8 leaves none, it is the quantized teacher.
    """
    builder, config, frontier = CandidateFileBuilder(run), run.config, get_frontier(run)
    max_drop, should_stop = (config.max_drop or 0) / 100, monitor.should_stop

    def exceeds_max_drop(spec: CandidateSpec) -> bool:
        if builder.is_teacher(spec):
            return False
        if should_stop() or not (graph := builder.build_possible_graphs([spec]).get(spec)):
            return True
        if dataset is None:
            # The disagreement is an upper bound of the drop.
            return 1 - builder.estimate_agreement(spec, graph).low > max_drop
        return _exceeds_on_labels(_predict(graph, dataset), teacher_predictions, dataset, max_drop)

    if dataset:
        teacher_predictions = _predict(builder.build_graph(builder.teacher), dataset)
    specs = []
    for stored in (builder.teacher, builder.student):
        for precision in (config.precision,) if config.precision else PRECISIONS:
            monitor.advance()
            start = replace(stored, precision=precision)
            specs += select_lowest_resolution(frontier, start, exceeds_max_drop)
    if should_stop():
        return None
    specs = list(dict.fromkeys(specs)) or [replace(builder.teacher, precision="int8")]
    graphs = {spec: builder.build_graph(spec) for spec in specs}
    files = [builder.build_file(spec, graph=graph) for spec, graph in graphs.items()]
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
