"""Trains a built-in architecture on labeled images, by the recipe of a bundled teacher."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dafl_core.config.bundled import BUNDLED_TEACHERS, BundledTeacher, PretrainingConfig
from dafl_core.config.metadata import ModelMetadata
from dafl_core.data.class_names import read_class_names
from dafl_core.data.dataset import ImageDataset
from dafl_core.data.dataset_factory import open_dataset
from dafl_core.errors import DaflError
from dafl_core.evaluation.evaluator import predict_labels
from dafl_core.evaluation.metrics import compute_accuracy
from dafl_core.models.architectures import BUILT_IN_ARCHITECTURES, create_model
from dafl_core.models.checkpoints import serialize_weights
from dafl_core.models.classifier import Classifier
from dafl_core.models.cuda_graphs import pop_fallback_notes
from dafl_core.models.device import preserve_device_rng, seed_generators, select_device
from dafl_core.models.inference import create_torch_predictor
from dafl_core.pipeline.inputs import load_training_data, open_training_dataset
from dafl_core.storage.job_directory import write_atomically
from dafl_core.storage.store import RunStore
from dafl_core.training.supervised import train_supervised


@dataclass(frozen=True, kw_only=True)
class PretrainingPlan:
    metadata: ModelMetadata
    config: PretrainingConfig
    training_set: ImageDataset
    test_set: ImageDataset | None


def plan_pretraining(
    store: RunStore,
    data: str,
    *,
    teacher: str | None,
    arch: str | None,
    classes: str | None,
    eval_dataset: str | None,
    epochs: int | None,
) -> PretrainingPlan:
    """Without `teacher`, follows the first bundled one that is like `arch` and fits the labels."""
    errors = []
    for bundled_teacher in _list_recipes(teacher, arch):
        metadata, config = bundled_teacher.metadata, bundled_teacher.pretraining
        class_names = read_class_names(classes) if classes else metadata.class_names
        metadata = replace(metadata, arch=arch or metadata.arch, class_names=class_names)
        try:
            training_set = open_training_dataset(store, data, metadata, require_labels=True)
        except DaflError as error:
            errors.append(error)
            continue
        downloads = store.downloads_directory
        return PretrainingPlan(
            metadata=metadata,
            config=replace(config, epochs=epochs or config.epochs),
            training_set=training_set,
            test_set=open_dataset(eval_dataset, metadata, downloads) if eval_dataset else None,
        )
    raise errors[0]


def pretrain_teacher(
    plan: PretrainingPlan,
    output_path: Path,
    *,
    device: str,
    seed: int,
    on_epoch_end: Callable[[], object],
) -> dict[str, Any]:
    """Returns the result that `dafl pretrain --json` prints."""
    metadata, test_set = plan.metadata, plan.test_set
    selected_device, notes = select_device(device)
    images, labels = load_training_data(plan.training_set, metadata)
    assert labels is not None
    with preserve_device_rng(selected_device):
        seed_generators(seed, selected_device)
        network = create_model(metadata.arch, metadata.input_shape[0], metadata.class_count)
        model = Classifier.from_metadata(network.to(selected_device), metadata)
        for _ in train_supervised(model, images, labels, plan.config):
            on_epoch_end()
    notes += pop_fallback_notes()

    # float16 halves the file; the accuracy below is that of the rounded weights.
    write_atomically(output_path, serialize_weights(network.half(), metadata))
    result: dict[str, Any] = {"teacher": str(output_path), "accuracy": None, "notes": notes}
    if test_set and test_set.labels is not None:
        (predictions,) = predict_labels([create_torch_predictor(model.float())], test_set)
        accuracy = compute_accuracy(predictions, test_set.labels)
        result |= {"accuracy": accuracy, "eval_name": test_set.name, "eval_size": test_set.size}
    return result


def _list_recipes(teacher: str | None, arch: str | None) -> list[BundledTeacher]:
    """The bundled teachers whose input and optimizer suit `arch`."""
    if arch is None:
        return [BUNDLED_TEACHERS[teacher or "mnist"]]
    if arch not in BUILT_IN_ARCHITECTURES:
        raise DaflError(t"--arch: expected {', '.join(BUILT_IN_ARCHITECTURES)}; got {arch}.")
    recipes = {
        name: bundled_teacher
        for name, bundled_teacher in BUNDLED_TEACHERS.items()
        if BUILT_IN_ARCHITECTURES[bundled_teacher.metadata.arch].func
        is BUILT_IN_ARCHITECTURES[arch].func
    }
    if teacher and teacher not in recipes:
        raise DaflError(t"--teacher: expected {', '.join(recipes)} for {arch}; got {teacher}.")
    return [recipes[teacher]] if teacher else list(recipes.values())
