"""Loads the teacher that a RunConfig names, as a frozen Classifier."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import nn

from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.config.metadata import ModelMetadata, create_numeric_class_names
from dafl_core.config.run_config import RunConfig
from dafl_core.config.specs import ModelKind, ModelSpec, is_factory, parse_teacher_spec
from dafl_core.data.class_names import read_class_names, resolve_class_names
from dafl_core.errors import DaflError, Message
from dafl_core.models.canonicalization import canonicalize_layers
from dafl_core.models.checkpoints import convert_to_finite_float32, read_checkpoint
from dafl_core.models.classifier import Classifier
from dafl_core.models.foreign_formats import reject_foreign_directory
from dafl_core.storage.schema import ModelConstruction
from dafl_core.teachers import hub_teachers
from dafl_core.teachers.architecture_detection import detect_architecture, list_architectures
from dafl_core.teachers.checkpoint_entries import (
    CheckpointEntry,
    check_ignored_tensors,
    find_state_dict,
    select_entry,
)
from dafl_core.teachers.fastai_layout import has_fastai_layout
from dafl_core.teachers.live_teacher import copy_module
from dafl_core.teachers.metadata_resolution import (
    MetadataDefaults,
    require_reproduced_preprocessing,
    resolve_metadata,
)
from dafl_core.teachers.network_building import NetworkBuilder
from dafl_core.teachers.onnx_teacher import load_onnx_teacher
from dafl_core.teachers.torchvision_preprocessing import find_published_preprocessing


@dataclass(frozen=True)
class _LoadedNetwork:
    network: nn.Module
    metadata: ModelMetadata
    construction: ModelConstruction = field(default_factory=ModelConstruction)
    notes: list[Message] = field(default_factory=list)
    entry: CheckpointEntry | None = None


def load_teacher(
    config: RunConfig, stored_weights: Path | None = None
) -> tuple[Classifier, ModelMetadata]:
    """`stored_weights` is a run's copy of the teacher, and is read instead of `config.teacher`."""
    loaded = _load_network(config, stored_weights)
    metadata = loaded.metadata
    if config.classes not in (None, "alphabetical") and not metadata.class_names:
        # Their count tells which of several outputs holds the class scores.
        metadata = replace(metadata, class_names=read_class_names(str(config.classes)))
    teacher = Classifier.from_metadata(
        loaded.network, metadata, config.output, loaded.construction.resolution
    )
    teacher.notes, teacher.construction = loaded.notes, loaded.construction

    class_names = metadata.class_names
    if config.classes:
        class_names = resolve_class_names(config.classes, teacher.class_count)
    elif len(class_names) != teacher.class_count:
        class_names = create_numeric_class_names(teacher.class_count)
    metadata = replace(metadata, class_names=class_names, multi_label=teacher.is_multi_label)
    if loaded.entry:
        check_ignored_tensors(loaded.entry, metadata)
    return teacher.requires_grad_(False), metadata


def _load_network(config: RunConfig, stored_weights: Path | None) -> _LoadedNetwork:
    spec = parse_teacher_spec(config.teacher)
    if spec.kind == ModelKind.MODULE:
        return _load_module_teacher(config)
    if stored_weights:
        return _load_weights_file(stored_weights, replace(config, entry=None))
    if spec.kind in (ModelKind.TIMM, ModelKind.TRANSFORMERS):
        return _load_hub_teacher(spec, config)
    if spec.path is None:
        raise DaflError(
            t"--teacher: expected {', '.join(BUNDLED_TEACHERS)}, the path of a weights file, "
            t"timm:NAME or hf:NAME; got {spec.name!r}."
        )
    if spec.kind == ModelKind.ONNX:
        return _LoadedNetwork(*load_onnx_teacher(spec.path, config))
    return _load_weights_file(spec.path, config)


def _load_hub_teacher(spec: ModelSpec, config: RunConfig) -> _LoadedNetwork:
    if spec.path:
        reject_foreign_directory(spec.path)
    is_timm = spec.kind == ModelKind.TIMM
    load_model = hub_teachers.load_timm_model if is_timm else hub_teachers.load_transformers_model
    model = load_model(spec.name)
    if model.has_processor:
        require_reproduced_preprocessing(config, model.defaults)
    canonicalize_layers(model.network)
    metadata = resolve_metadata(config, model.defaults, model.defaults["arch"])
    return _LoadedNetwork(model.network, metadata, model.construction)


def _load_module_teacher(config: RunConfig) -> _LoadedNetwork:
    if config.teacher_module is None:
        raise DaflError(
            t"--teacher: {config.teacher} is a live module. Pass it as `teacher=` in Python."
        )
    metadata = resolve_metadata(config, {}, config.teacher)
    return _LoadedNetwork(copy_module(config.teacher_module), metadata)


def _load_weights_file(path: Path, config: RunConfig) -> _LoadedNetwork:
    checkpoint = read_checkpoint(path)
    defaults: MetadataDefaults = vars(checkpoint.metadata) if checkpoint.metadata else {}
    # A file is untrusted input, so its metadata cannot name a factory.
    stored_arch = defaults.get("arch", "")
    is_code = is_factory(stored_arch) or stored_arch.startswith("module:")
    arch = config.arch or ("" if is_code else stored_arch)
    arch_notes: list[Message] = []
    if not arch:
        entry, _ = select_entry(
            checkpoint.tensors, lambda tensors: bool(list_architectures(tensors)), config.entry
        )
        arch, arch_notes = detect_architecture(entry.state_dict)
    fastai_state_dict = (
        None if is_factory(arch) else find_state_dict(checkpoint.tensors, has_fastai_layout)
    )
    resize_notes: list[Message] = []
    if not defaults and fastai_state_dict:
        defaults = {"crop": "center"}  # as fastai's Resize does for validation
    elif not defaults and config.input_shape:
        defaults, resize_notes = find_published_preprocessing(arch, config.input_shape, path)
        if config.resize or config.crop == "none":
            resize_notes = []
    metadata = resolve_metadata(config, defaults, arch)
    builder = NetworkBuilder(arch, metadata.input_shape, checkpoint.construction, fastai_state_dict)
    entry, notes = select_entry(checkpoint.tensors, builder.has_matching_keys, config.entry)
    state_dict = convert_to_finite_float32(entry.state_dict, path.name)
    network, head_notes = builder.build_network(state_dict)
    notes += arch_notes + head_notes + resize_notes
    return _LoadedNetwork(network, metadata, checkpoint.construction, notes, entry)
