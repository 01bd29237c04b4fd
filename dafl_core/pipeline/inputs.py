"""Loads and validates a run's teacher and datasets, before the run is created."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from dafl_core.config import limits
from dafl_core.config.metadata import ModelMetadata
from dafl_core.config.run_config import RunConfig
from dafl_core.data.dataset import ImageDataset
from dafl_core.data.dataset_factory import open_dataset
from dafl_core.data.downloads import resolve_eval_dataset
from dafl_core.errors import DaflError, Message, attribute_errors_to
from dafl_core.evaluation.evaluator import TeacherEvaluation, evaluate_teacher
from dafl_core.evaluation.normalization_check import check_normalization
from dafl_core.models.classifier import Classifier
from dafl_core.models.device import preserve_device_rng, select_device
from dafl_core.models.hooks import find_feature_layer
from dafl_core.models.inference import create_torch_predictor
from dafl_core.models.profiling import count_flops
from dafl_core.pipeline.artifacts import load_stored_models, load_stored_student
from dafl_core.storage.arrays import SelectionImages, read_optional_arrays
from dafl_core.storage.run import ModelFile, Run
from dafl_core.storage.store import RunStore
from dafl_core.teachers.input_check import check_teacher_input
from dafl_core.teachers.live_teacher import describe_module
from dafl_core.teachers.loading import load_teacher

# What one snapshot may cost during training: teacher FLOPs, and bytes of pixels.
_SNAPSHOT_FLOPS, _SNAPSHOT_BYTES = 5e9, 32e6
_ONLINE_EVALUATION_FLOPS, _FINAL_SNAPSHOT_FLOPS = 3e10, 2e11


@dataclass(frozen=True, kw_only=True)
class RunInputs:
    teacher: Classifier  # on the run's device
    metadata: ModelMetadata
    online_sample_count: int  # images in each snapshot
    final_sample_count: int  # images in the last snapshot
    teacher_evaluation: TeacherEvaluation | None
    selection_dataset: ImageDataset | None  # for --max-drop; the evaluation has the other half
    selection_hashes: np.ndarray  # of its images, and of those that selected an ancestor
    training_images: np.ndarray | None
    training_labels: np.ndarray | None
    resumed_student: Classifier | None
    warnings: list[Message]  # about the teacher's input and the datasets


def get_module_settings(module: nn.Module) -> dict[str, Any]:
    """The RunConfig fields for a teacher that is a live module."""
    return {"teacher": describe_module(module), "teacher_module": module}


def preserve_caller_rng(config: RunConfig) -> AbstractContextManager[None]:
    """Restores the generator of the run's GPU, which the run seeds."""
    return preserve_device_rng(select_device(config.device)[0])


def check_stored_input(run: Run, real_images: np.ndarray) -> list[Message]:
    """Compares `real_images` with the BatchNorm statistics of an ended run's teacher."""
    return check_teacher_input(load_stored_models(run)[0], real_images)


def load_run_inputs(
    store: RunStore,
    config: RunConfig,
    parent: Run | None = None,
    teacher_evaluation: TeacherEvaluation | None = None,
) -> RunInputs:
    """`teacher_evaluation` is reused if given; it must be of the same teacher and dataset."""
    device, notes = select_device(config.device)
    stored_weights = parent.get_model_path(ModelFile.TEACHER_WEIGHTS) if parent else None
    with attribute_errors_to("teacher"):
        teacher, metadata = load_teacher(config, stored_weights)
        resumed_student = load_stored_student(parent, config, teacher, metadata) if parent else None
        teacher.to(device)
        teacher.notes += notes
        find_feature_layer(teacher, config.features)
    teacher_flops = max(count_flops(teacher), 1)
    max_count = _SNAPSHOT_BYTES / math.prod(teacher.input_shape)
    online_sample_count, online_eval_size = (
        int(np.clip(min(flops / teacher_flops, max_count), 32, 1000))
        for flops in (_SNAPSHOT_FLOPS, _ONLINE_EVALUATION_FLOPS)
    )

    warnings: list[Message] = []
    training_images = training_labels = None
    if config.data:
        requires_labels = config.requested_recipe.source.requires_labels
        with attribute_errors_to("data"):
            dataset = open_training_dataset(store, config.data, metadata, requires_labels)
            training_images, training_labels = load_training_data(dataset, metadata)
        warnings += dataset.warnings
    selection_dataset, selection_hashes = None, np.empty(0, np.uint64)
    if parent and (stored := read_optional_arrays(parent, SelectionImages)):
        selection_hashes = stored.hashes
    eval_dataset = resolve_eval_dataset(config, store.downloads_directory)
    if eval_dataset and (teacher_evaluation is None or config.selects_on_real_data):
        with attribute_errors_to("eval"):
            dataset = open_dataset(eval_dataset, metadata, store.downloads_directory)
            if config.selects_on_real_data:
                selection_dataset = dataset.select_half()
                selection_hashes = np.union1d(selection_hashes, selection_dataset.compute_hashes())
            dataset = dataset.exclude_images(selection_hashes)
            teacher_evaluation = _evaluate_teacher(teacher, dataset, online_eval_size)
    real_images = teacher_evaluation.online_images if teacher_evaluation else None
    input_warnings = check_teacher_input(teacher, real_images)
    if teacher_evaluation and not input_warnings and not config.has_bundled_input:
        input_warnings = check_normalization(
            create_torch_predictor(teacher),
            metadata,
            teacher_evaluation.dataset,
            teacher_evaluation.teacher_predictions,
        )
    warnings += input_warnings
    warnings += teacher_evaluation.warnings if teacher_evaluation else []
    return RunInputs(
        teacher=teacher,
        metadata=metadata,
        online_sample_count=online_sample_count,
        final_sample_count=int(np.clip(_FINAL_SNAPSHOT_FLOPS / teacher_flops, 256, 4096)),
        teacher_evaluation=teacher_evaluation,
        selection_dataset=selection_dataset,
        selection_hashes=selection_hashes,
        training_images=training_images,
        training_labels=training_labels,
        resumed_student=resumed_student,
        warnings=warnings,
    )


def _evaluate_teacher(
    teacher: Classifier, dataset: ImageDataset, online_eval_size: int
) -> TeacherEvaluation:
    """If the teacher is refused for its accuracy, the error also gives the likely cause."""
    try:
        return evaluate_teacher(
            create_torch_predictor(teacher), dataset, teacher.class_count, online_eval_size
        )
    except DaflError as error:
        if causes := check_teacher_input(teacher, next(dataset.iterate_batches(64))):
            raise DaflError(t"{error.message} {causes[0]}", field=causes[0].field) from error
        raise


def open_training_dataset(
    store: RunStore, source: str, metadata: ModelMetadata, require_labels: bool
) -> ImageDataset:
    return open_dataset(
        source, metadata, store.downloads_directory, split="train", require_labels=require_labels
    )


def load_training_data(
    dataset: ImageDataset, metadata: ModelMetadata
) -> tuple[np.ndarray, np.ndarray | None]:
    """The images and labels of `dataset`, subsampled if it does not fit in memory."""
    max_count = limits.get_max_resident_image_count(metadata.input_shape)
    mask = dataset.create_subset_mask(max_count)
    return dataset.load_images(max_count), None if dataset.labels is None else dataset.labels[mask]
