"""Avoids repeated work in the hundreds of exports that the tests make."""

import hashlib
from functools import cache

from torch._export import utils as export_utils
from torch.onnx._internal.exporter._registration import ONNXRegistry

from dafl_core.models.architectures import LeNet5
from dafl_core.onnx_graphs.exporter import GraphExporter
from dafl_core.pipeline import artifacts

_exporters = {}


def cache_exports():
    # torch rebuilds these constant tables for each export: most of a small network's time.
    ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))
    export_utils._materialize_cpp_cia_ops = cache(export_utils._materialize_cpp_cia_ops)
    artifacts.GraphExporter = _get_exporter


def _get_exporter(model, metadata, other_output_keys=()):
    """A LeNet-5 with equal weights and metadata is exported once in each process."""
    if type(model.network) is not LeNet5:
        return GraphExporter(model, metadata, other_output_keys)
    content = b"".join(tensor.cpu().numpy().tobytes() for tensor in model.state_dict().values())
    key = hashlib.sha256(content).digest(), metadata
    if key not in _exporters:
        exporter = _exporters[key] = GraphExporter(model, metadata)
        exporter.export_onnx = cache(exporter.export_onnx)
    return _exporters[key]
