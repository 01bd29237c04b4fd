"""States what an exported file takes and returns, and gives code that runs it."""

from dataclasses import dataclass

import onnx
from onnx import helper

from dafl_core.config.metadata import ModelMetadata
from dafl_core.deployment.interface import FileInterface

_SCORE_KINDS = {
    None: "logits",
    "softmax": "softmax probabilities",
    "log_softmax": "log-probabilities",
    "sigmoid": "sigmoid probabilities",
}
_ONNX_SNIPPET = """\
import numpy, onnxruntime

session = onnxruntime.InferenceSession({path!r})
images = numpy.zeros({shape}, numpy.{dtype})  # {values}
outputs = session.run(None, {{{name!r}: images}})
print(outputs[0])"""


@dataclass(frozen=True)
class Contract:
    input: str
    output: str


def describe_onnx_file(content: bytes, interface: FileInterface, name: str) -> Contract:
    """`name` is the interface with which `content` was created."""
    graph, metadata = onnx.load_from_string(content).graph, interface.metadata
    input_name = interface.get_graph_input(name).name
    (port,) = (port for port in graph.input if port.name == input_name)
    outputs = ", ".join(map(_format_port, graph.output))
    scores = describe_scores(None, metadata.class_count)
    if name == "original" and (teacher := interface.teacher):
        scores = describe_scores(
            teacher.activation, 1 if teacher.has_single_logit else metadata.class_count
        )
        if [port.name for port in graph.output] != [teacher.scores.name]:
            scores = "as the teacher's"
    return Contract(
        f"{_format_port(port)}: {describe_values(metadata, name)}", f"{outputs}: {scores}"
    )


def describe_values(metadata: ModelMetadata, interface_name: str) -> str:
    """The values of an input tensor."""
    is_original = interface_name == "original"
    order = metadata.channel_order.upper() if is_original else "RGB"
    channels = {1: "grey", 3: order, 4: "RGBA"}[metadata.input_shape[0]]
    text = f"{channels} pixels from 0 to {metadata.pixel_range if is_original else 1}"
    if not is_original or (set(metadata.mean), set(metadata.std)) == ({0}, {1}):
        return f"{text}, not normalised"
    mean, std = (",".join(f"{x:g}" for x in values) for values in (metadata.mean, metadata.std))
    return f"{text}, normalised by the caller with mean {mean} and std {std}"


def describe_scores(activation: str | None, width: int) -> str:
    return f"{_SCORE_KINDS[activation]} of " + ("class 1" if width == 1 else f"{width} classes")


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
