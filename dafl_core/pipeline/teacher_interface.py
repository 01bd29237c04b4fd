"""Records what the teacher's own file or module takes and returns."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dafl_core.config.metadata import ModelMetadata
from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError
from dafl_core.models.classifier import Classifier
from dafl_core.models.output_selection import get_outputs
from dafl_core.onnx_graphs.export_wrappers import WithOriginalInterface
from dafl_core.onnx_graphs.exporter import GraphExporter
from dafl_core.onnx_graphs.importer.network import OnnxNetwork
from dafl_core.onnx_graphs.interface import FileInterface
from dafl_core.onnx_graphs.original_file import (
    check_equal_outputs,
    locate_scores,
    read_original_file,
)
from dafl_core.pipeline.artifacts import load_stored_models
from dafl_core.storage.run import ModelFile, Run
from dafl_core.storage.schema import TeacherInterface, TensorSpec


def describe_interface(
    teacher: Classifier, metadata: ModelMetadata, config: RunConfig, stored_run: Run | None = None
) -> tuple[FileInterface, bytes | None]:
    """An ONNX teacher is exported and checked against its file; the second item is that graph.

    `stored_run` has the same teacher, and may hold its file.
    """
    if not (config.has_onnx_teacher and isinstance(teacher.network, OnnxNetwork)):
        return FileInterface(metadata, _describe_module_outputs(teacher)), None
    if stored_run and stored_run.has_model_file(ModelFile.ORIGINAL_ONNX):
        original_file = stored_run.read_model_file(ModelFile.ORIGINAL_ONNX)
    elif (path := Path(config.teacher)).is_file():
        original_file = read_original_file(path)
    else:
        raise DaflError(t"The teacher's file {path} does not exist any more.")
    names, index = teacher.network.output_names, int(teacher.output_key or 0)
    outputs = locate_scores(original_file, metadata, names, index, teacher.activation_name)
    interface = FileInterface(metadata, outputs, original_file)
    graph = GraphExporter(teacher, metadata, interface.other_output_keys).export_onnx()
    check_equal_outputs(interface.create_file(graph), original_file, metadata)
    return interface, graph


def describe_stored_interface(run: Run, **overrides: Any) -> FileInterface:
    return describe_interface(load_stored_models(run, **overrides)[0], run.metadata, run.config)[0]


def export_original_pt2(run: Run, **overrides: Any) -> tuple[bytes, TeacherInterface]:
    """The student with the interface of the teacher's module. `overrides` names any code."""
    teacher, student = load_stored_models(run, **overrides)
    outputs = _describe_module_outputs(teacher)
    wrap_model = partial(WithOriginalInterface, teacher=teacher, interface=outputs)
    metadata = replace(run.metadata, arch="")
    return GraphExporter(student, metadata, wrap_model=wrap_model).export_pt2(), outputs


@torch.no_grad()
def _describe_module_outputs(teacher: Classifier) -> TeacherInterface:
    outputs = get_outputs(teacher.compute_outputs(teacher.create_dummy_input(2))[1])
    specs = {
        key: TensorSpec(
            name=f"output_{key}" if key.isdecimal() else key or "output",
            shape=(-1, *tensor.shape[1:]),
        )
        for key, tensor in outputs.items()
    }
    return TeacherInterface(
        scores=specs.pop(teacher.output_key),
        activation=teacher.activation_name,
        has_single_logit=outputs[teacher.output_key].shape[1:].numel() == 1,
        other_outputs=specs,
    )
