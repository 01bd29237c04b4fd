"""Evaluates an ended run on labeled images."""

import os
from copy import replace

import numpy as np
from safetensors import safe_open

from dafl_core import pipeline
from dafl_core.data.class_names import resolve_class_names
from dafl_core.data.dataset import ImageDataset
from dafl_core.data.dataset_factory import open_dataset
from dafl_core.data.downloads import resolve_eval_dataset
from dafl_core.errors import attribute_errors_to
from dafl_core.evaluation.evaluator import (
    TeacherEvaluation,
    create_evaluation,
    evaluate_student,
    run_teacher,
)
from dafl_core.evaluation.normalization_check import check_normalization
from dafl_core.pipeline.model_files import create_run_predictor
from dafl_core.storage.arrays import (
    Predictions,
    SelectionImages,
    delete_arrays,
    read_optional_arrays,
    write_arrays,
)
from dafl_core.storage.file_warnings import list_accuracy_warnings
from dafl_core.storage.quality_warnings import get_advice
from dafl_core.storage.run import ModelFile, Run
from dafl_core.storage.schema import Evaluation
from dafl_core.storage.store import RunStore

_CHECKED_IMAGE_COUNT = 128


def evaluate_run(store: RunStore, run: Run, data: str, classes: str | None = None) -> Evaluation:
    """Stores the result with the run. `classes` replaces its class names for matching labels."""
    run.check_has_student()
    student = create_run_predictor(run, run.student_graph_file)
    dataset = open_report_dataset(store, run, data, classes)
    with attribute_errors_to("eval"):
        teacher_evaluation = check_stored_teacher(run, dataset)
        predictions = evaluate_student(student, teacher_evaluation)
    evaluation = create_evaluation(predictions.student, teacher_evaluation)
    if run.is_writable:
        run.append_evaluation(evaluation)
        if run.get_primary_evaluation() == evaluation:
            write_arrays(run, predictions)
    warnings = list_accuracy_warnings(evaluation, get_advice(run.config))
    return replace(evaluation, warnings=evaluation.warnings + warnings)


def remove_evaluation(run: Run, eval_id: str) -> None:
    """Also removes its predictions, which the pages show for the primary evaluation."""
    primary = run.get_primary_evaluation()
    run.remove_evaluation(eval_id)
    if run.get_primary_evaluation() != primary:
        delete_arrays(run, Predictions)


def check_stored_teacher(run: Run, dataset: ImageDataset) -> TeacherEvaluation:
    """Scores the teacher, with the warnings of the check that precedes a run."""
    predict = create_run_predictor(run, ModelFile.TEACHER_ONNX)
    evaluation = run_teacher(predict, dataset, _CHECKED_IMAGE_COUNT)
    if run.config.has_bundled_input:
        return evaluation
    warnings = []
    if _has_batch_norm(run) and not run.config.uses_custom_factory:
        warnings = pipeline.check_stored_input(run, evaluation.online_images)
    warnings = warnings or check_normalization(
        predict, run.metadata, dataset, evaluation.teacher_predictions
    )
    return replace(evaluation, warnings=warnings + evaluation.warnings)


def open_report_dataset(
    store: RunStore, run: Run, data: str, classes: str | None = None
) -> ImageDataset:
    """Without the images on which the run's student was selected."""
    metadata = run.metadata
    if classes:
        metadata = replace(metadata, class_names=resolve_class_names(classes, metadata.class_count))
    with attribute_errors_to("eval"):
        dataset = open_dataset(data, metadata, store.downloads_directory)
        return dataset.exclude_images(_get_selection_hashes(store, run))


def open_own_dataset(store: RunStore, run: Run) -> ImageDataset | None:
    """None if the run had no labeled images, or if they have been moved."""
    data = _find_own_data(store, run)
    return open_report_dataset(store, run, data) if data else None


def _find_own_data(store: RunStore, run: Run) -> str | None:
    data = resolve_eval_dataset(run.config, store.downloads_directory)
    return None if data and os.path.isabs(data) and not os.path.exists(data) else data


def _get_selection_hashes(store: RunStore, run: Run) -> np.ndarray:
    if stored := read_optional_arrays(run, SelectionImages):
        return stored.hashes
    # Format 2 stores only the name of the images.
    if run.config.selects_on_real_data and (data := _find_own_data(store, run)):
        dataset = open_dataset(data, run.metadata, store.downloads_directory)
        return dataset.select_half().compute_hashes()
    return np.empty(0, np.uint64)


def _has_batch_norm(run: Run) -> bool:
    """From the header of the weights file, which spares other teachers the import of torch."""
    with (
        run.report_corruption(ModelFile.TEACHER_WEIGHTS),
        safe_open(run.get_model_path(ModelFile.TEACHER_WEIGHTS), "numpy") as file,
    ):
        return any(key.endswith("running_var") for key in file.keys())  # noqa: SIM118 - not a dict
