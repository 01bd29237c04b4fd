"""States what an exported file takes and returns, and gives code that runs it."""

from dataclasses import dataclass

import onnx
from onnx import helper

from dafl_core.config.metadata import ModelMetadata
from dafl_core.errors import Message
from dafl_core.onnx_graphs.interface import FileInterface
from dafl_core.storage.schema import TeacherInterface

_SCORE_KINDS = {
    None: Message("logits"),
    "softmax": Message("softmax probabilities"),
    "log_softmax": Message("log-probabilities"),
    "sigmoid": Message("sigmoid probabilities"),
}
_ONNX_SNIPPET = """\
import numpy, onnxruntime

session = onnxruntime.InferenceSession({path!r})
images = numpy.zeros({shape}, numpy.{dtype})  # {values}
outputs = session.run(None, {{{name!r}: images}})
print(outputs[0])"""


@dataclass(frozen=True)
class Contract:
    input: Message
    output: Message


def describe_onnx_file(content: bytes, interface: FileInterface, name: str) -> Contract:
    """`name` is the interface with which `content` was created."""
    graph, metadata = onnx.load_from_string(content).graph, interface.metadata
    input_name = interface.get_graph_input(name).name
    (port,) = (port for port in graph.input if port.name == input_name)
    teacher = interface.teacher if name == "original" else None
    scores = describe_scores(metadata, teacher)
    if teacher and [port.name for port in graph.output] != [teacher.scores.name]:
        scores = Message("as the teacher's")
    return Contract(
        Message(t"{_format_port(port)}: {describe_values(metadata, name)}"),
        Message(t"{', '.join(map(_format_port, graph.output))}: {scores}"),
    )


def describe_values(metadata: ModelMetadata, interface_name: str) -> Message:
    """The values of an input tensor."""
    is_original = interface_name == "original"
    order = metadata.channel_order.upper() if is_original else "RGB"
    channels = {1: Message("grey"), 3: order, 4: "RGBA"}[metadata.input_shape[0]]
    maximum = metadata.pixel_range if is_original else 1
    if not is_original or (set(metadata.mean), set(metadata.std)) == ({0}, {1}):
        return Message(t"{channels} pixels from 0 to {maximum}, not normalised")
    mean, std = (",".join(f"{x:g}" for x in values) for values in (metadata.mean, metadata.std))
    return Message(
        t"{channels} pixels from 0 to {maximum}, normalised by the caller with mean {mean} and "
        t"std {std}"
    )


def describe_scores(metadata: ModelMetadata, teacher: TeacherInterface | None) -> Message:
    """Without `teacher`, those of the `pixels` interface."""
    kind = _SCORE_KINDS[teacher.activation if teacher else None]
    if teacher and teacher.has_single_logit:
        return Message(t"{kind} of class 1")
    return Message(t"{kind} of {metadata.class_count} classes")


def format_onnx_snippet(interface: FileInterface, name: str, path: str) -> str:
    """Python code that runs the ONNX file at `path`, whose interface is `name`."""
    graph_input = interface.get_graph_input(name)
    return _ONNX_SNIPPET.format(
        path=path,
        shape=(graph_input.batch_size, *graph_input.shape[1:]),
        dtype=helper.tensor_dtype_to_np_dtype(graph_input.element_type),
        values=describe_values(interface.metadata, name),
        name=graph_input.name,
    )


def _format_port(port: onnx.ValueInfoProto) -> str:
    if not port.type.HasField("tensor_type"):
        return f"{port.name} ({port.type.WhichOneof('value').removesuffix('_type')})"
    tensor = port.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name.replace("object", "string")
    sizes = [
        str(axis.dim_value) if axis.dim_value > 0 else "?" if index else "N"
        for index, axis in enumerate(tensor.shape.dim)
    ]
    return f"{port.name} ({dtype} [{', '.join(sizes)}])"
