"""Exports a classifier as an ONNX model and as a torch .pt2 program."""

import ast
import copy
import io
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir.passes.common
import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from dafl_core.config.metadata import ModelMetadata
from dafl_core.config.specs import is_factory
from dafl_core.errors import DaflError, Message, summarize_exception
from dafl_core.logging_control import suppress_logging
from dafl_core.models.classifier import Classifier
from dafl_core.models.inference import create_torch_predictor
from dafl_core.onnx_graphs.export_wrappers import WithOtherOutputs
from dafl_core.onnx_graphs.layers import WEIGHTED_OPERATORS
from dafl_core.onnx_graphs.resizing import set_resolution
from dafl_core.onnx_graphs.session import (
    ONNX_INPUT_NAME,
    ONNX_OUTPUT_NAME,
    create_onnx_predictor,
    format_output_name,
)
from dafl_core.storage.schema import PT2_METADATA_FILE, encode_json, encode_onnx_metadata

# The sizes differ, so that the parity check also tests the dynamic batch axis.
_TRACE_BATCH_SIZE, _PARITY_BATCH_SIZE = 2, 3
# ONNX Runtime reads these from version 1.14 on.
_ONNX_OPSET, _ONNX_IR_VERSION = 18, 8
_PARITY_TOLERANCE = 1e-3


class GraphExporter:
    """Each graph maps float32 pixels from 0 to 1, [N, C, H, W] with any N, to logits."""

    def __init__(
        self,
        model: Classifier,
        metadata: ModelMetadata,
        other_output_keys: Sequence[str] = (),
        wrap_model: Callable[[Classifier], nn.Module] | None = None,
    ) -> None:
        """The network's outputs under `other_output_keys` follow the logits.

        `wrap_model` gives a .pt2 program another interface.
        """
        self._model = copy.deepcopy(model).cpu().eval()
        self._model.set_memory_format(torch.contiguous_format)
        # A factory's name holds a local path.
        self._metadata = replace(metadata, arch="") if is_factory(metadata.arch) else metadata
        self._output_names = [ONNX_OUTPUT_NAME, *map(format_output_name, other_output_keys)]
        if other_output_keys:
            wrap_model = partial(WithOtherOutputs, keys=other_output_keys)
        with _report_export_errors():
            self._program: ExportedProgram = torch.export.export(
                wrap_model(self._model) if wrap_model else self._model,
                (self._model.create_dummy_input(_TRACE_BATCH_SIZE),),
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
            )
        # Stack traces contain local paths and the model's source lines.
        for node in self._program.graph.nodes:
            node.meta.pop("stack_trace", None)
            _keep_batch_axis(node)
        self._program.graph_module.recompile()

    def export_onnx(self) -> bytes:
        """One self-contained file, whose logits in ONNX Runtime are checked against torch's."""
        with _report_export_errors():
            program = torch.onnx.export(
                self._program,
                input_names=[ONNX_INPUT_NAME],
                output_names=self._output_names,
                opset_version=_ONNX_OPSET,
                verbose=False,
            )
            assert program is not None
            _name_nodes_by_layer(program.model.graph)
            onnx_ir.passes.common.ClearMetadataAndDocStringPass()(program.model)
            program.model.ir_version = _ONNX_IR_VERSION
            program.model.metadata_props.update(encode_onnx_metadata(self._metadata))
            model = program.model_proto
            if self._model.resolution != self._model.input_shape[1:]:
                model = set_resolution(model, self._model.resolution)
            model_bytes: bytes = model.SerializeToString()
        self._check_onnx_parity(model_bytes)
        return model_bytes

    def export_pt2(self) -> bytes:
        file = io.BytesIO()
        extra_files = {PT2_METADATA_FILE: encode_json(self._metadata)}
        with _report_export_errors():
            torch.export.save(self._program, file, extra_files=extra_files)
        return file.getvalue()

    def _check_onnx_parity(self, model_bytes: bytes) -> None:
        shape = (_PARITY_BATCH_SIZE, *self._metadata.input_shape)
        images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        expected = create_torch_predictor(self._model)(images)
        actual = create_onnx_predictor(model_bytes)(images)
        if not np.allclose(actual, expected, atol=_PARITY_TOLERANCE * (1 + np.abs(expected).max())):
            raise DaflError(
                t"The ONNX graph's logits differ from torch's by "
                t"{np.abs(actual - expected).max():g}. Use --safetensors instead."
            )


def check_exportable(model: Classifier, metadata: ModelMetadata) -> list[Message]:
    """The reason why `model` cannot be traced, if there is one."""
    try:
        GraphExporter(model, metadata)
    except DaflError as error:
        return [error.message]
    return []


def _name_nodes_by_layer(graph: onnx_ir.Graph) -> None:
    """So that a profile of the graph names the network's layers."""
    counts: Counter[str] = Counter()
    for node in graph:
        if node.op_type in WEIGHTED_OPERATORS and (weight := node.inputs[1]):
            # A convolution that absorbed a BatchNorm has that layer's scope, but its own weight.
            name = (weight.name or "").removesuffix(".weight")
            if name == weight.name:
                # A transposed weight has no name. The last scope is the operator's own.
                scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]")
                name = "".join(ast.literal_eval(scopes)[-2:-1]) or node.op_type
            name = name.removeprefix("classifier.").removeprefix("network.")
            counts[name] += 1
            node.name = name if counts[name] == 1 else f"{name} ({counts[name]})"


def _keep_batch_axis(node: torch.fx.Node) -> None:
    """`squeeze()` would also remove the batch axis of a single image."""
    if node.target is torch.ops.aten.squeeze.default:
        shape = node.all_input_nodes[0].meta["val"].shape
        dimensions = [
            axis for axis, size in enumerate(shape) if isinstance(size, int) and size == 1
        ]
        node.target, node.args = torch.ops.aten.squeeze.dims, (node.args[0], dimensions)


@contextmanager
def _report_export_errors() -> Iterator[None]:
    """Converts any exception to a DaflError, and suppresses the exporters' verbose output."""
    discarded_output = io.StringIO()
    try:
        with (
            suppress_logging(logging.ERROR),
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(discarded_output),
            redirect_stderr(discarded_output),
        ):
            yield
    except GuardOnDataDependentSymNode as error:
        raise DaflError(
            "The network's `forward` branches on the values of a tensor, which a graph cannot "
            "hold, so there is no ONNX or .pt2 export. Use torch.where, or export the weights."
        ) from error
    except Exception as error:
        raise DaflError(
            t"torch cannot export this network ({summarize_exception(error)}). "
            t"Use --safetensors instead."
        ) from error
