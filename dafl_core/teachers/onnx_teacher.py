"""Loads an ONNX teacher with the metadata that its file and the user state."""

import math
from dataclasses import replace
from pathlib import Path
from typing import cast

from torch import nn

from dafl_core.config import limits
from dafl_core.config.metadata import ImageShape, ModelMetadata
from dafl_core.config.run_config import RunConfig
from dafl_core.data.file_validation import read_file_header
from dafl_core.errors import Message
from dafl_core.onnx_graphs.importer.class_labels import iterate_class_name_lists
from dafl_core.onnx_graphs.importer.loading import OnnxTeacher, load_onnx_network
from dafl_core.onnx_graphs.importer.parity import check_parity
from dafl_core.onnx_graphs.importer.static_graph import encode_graph
from dafl_core.storage.schema import ModelConstruction, decode_onnx_metadata
from dafl_core.teachers.metadata_resolution import MetadataDefaults, resolve_metadata


def load_onnx_teacher(
    path: Path, config: RunConfig
) -> tuple[nn.Module, ModelMetadata, ModelConstruction, list[Message]]:
    """The last item holds the notes on what was assumed."""
    read_file_header(path, limits.MAX_CHECKPOINT_BYTES)
    loaded = load_onnx_network(path, cast("ImageShape | None", config.input_shape))
    defaults: MetadataDefaults = {"input_shape": loaded.input_shape}
    properties = {item.key: item.value for item in loaded.model.metadata_props}
    if exported := decode_onnx_metadata(properties):
        defaults = vars(exported)
        if properties.get("interface") != '"original"':
            # The file takes RGB pixels from 0 to 1, and normalizes them itself.
            defaults = vars(
                replace(exported, mean=(0.0,), std=(1.0,), channel_order="rgb", pixel_range=1)
            )
    metadata = resolve_metadata(config, defaults, "onnx")
    check_parity(loaded, metadata)
    notes: list[Message] = []
    if not config.classes and not metadata.class_names:
        class_names, notes = _select_class_names(loaded)
        metadata = replace(metadata, class_names=class_names)
    construction = ModelConstruction(onnx_graph=encode_graph(loaded.static_graph))
    return loaded.network, metadata, construction, notes


def _select_class_names(loaded: OnnxTeacher) -> tuple[tuple[str, ...], list[Message]]:
    """The file's first list with one name for each class of an output, or else a note."""
    graph = loaded.static_graph
    class_counts = {max(math.prod(graph.shapes[name]), 2) for name in graph.output_names}
    notes = []
    for source, class_names in iterate_class_name_lists(loaded.model):
        if len(class_names) in class_counts:
            return class_names, []
        notes.append(
            Message(
                t"{source} in {loaded.path.name} does not hold one name for each class, so the "
                t"classes are numbered. Name them with --classes."
            )
        )
    return (), notes[:1]
