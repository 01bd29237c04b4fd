"""Reads the teacher's own ONNX file: where its class scores are, and whether a file equals it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from dafl_core.config.metadata import ModelMetadata
from dafl_core.errors import DaflError, Message, summarize_exception
from dafl_core.onnx_graphs.graph_input import resolve_graph_input
from dafl_core.onnx_graphs.interface import FileInterface
from dafl_core.onnx_graphs.layers import list_required_nodes
from dafl_core.onnx_graphs.legacy_operators import upgrade_legacy_operators
from dafl_core.onnx_graphs.port_restoration import ACTIVATION_OPERATORS
from dafl_core.onnx_graphs.session import create_session
from dafl_core.storage.schema import TeacherInterface, TensorSpec

_RESHAPING_OPERATORS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "Dropout")
_TEST_IMAGE_COUNT = 2
# Relative to the largest value. It allows for an original file that computes in float16.
_TOLERANCE = 3e-2


def read_original_file(path: Path) -> bytes:
    """With any external data and local functions inside it, in a form that ONNX Runtime runs."""
    try:
        model = onnx.load_model(path, format="protobuf")
        return bytes(upgrade_legacy_operators(model).SerializeToString())
    except Exception as error:  # protobuf and onnx have no common base class
        raise DaflError(t"{path.name} cannot be copied: {summarize_exception(error)}.") from error


def locate_scores(
    content: bytes,
    metadata: ModelMetadata,
    output_names: Sequence[str],
    scores_index: int,
    activation: str | None,
) -> TeacherInterface:
    """`output_names` are the tensors that the imported network returns, after `activation`."""
    model = onnx.load_from_string(content)
    graph = model.graph

    def follows_from(source_name: str, name: str) -> bool:
        return list_required_nodes(graph, name, {source_name}) is not None

    # A file may also return its logits, or reshape by the size of an earlier tensor.
    scores_name, activation = max(
        _iterate_score_tensors(graph, output_names[scores_index], activation),
        key=lambda item: sum(follows_from(item[0], port.name) for port in graph.output),
    )
    other_names = {
        str(index): name
        for index, name in enumerate(output_names)
        if not follows_from(scores_name, name)
    }
    names = [scores_name, *other_names.values()]
    ports = {port.name: port for port in graph.output}
    graph.output.extend(helper.make_empty_tensor_value_info(n) for n in names if n not in ports)
    batch_size = resolve_graph_input(graph, metadata.input_shape).batch_size
    arrays = run_file(model.SerializeToString(), metadata, "original", batch_size)[0]
    specs = {
        name: TensorSpec(
            name=name,
            shape=(-1, *arrays[name].shape[1:])[: arrays[name].ndim],
            element_type=helper.np_dtype_to_tensor_dtype(arrays[name].dtype),
        )
        for name in names
    }
    return TeacherInterface(
        scores=specs[scores_name],
        activation=activation,
        has_single_logit=arrays[scores_name].size == batch_size,
        other_outputs={key: specs[name] for key, name in other_names.items()},
    )


def create_test_feeds(
    content: bytes, metadata: ModelMetadata, interface: str, image_count: int
) -> list[dict[str, np.ndarray]]:
    """Batches of seeded images, in the form that a file with `interface` takes."""
    graph_input = resolve_graph_input(onnx.load_from_string(content).graph, metadata.input_shape)
    # A file may declare a dynamic batch axis, and yet reshape for one image.
    batch_count = -(-image_count // graph_input.batch_size)
    shape = (batch_count * graph_input.batch_size, *metadata.input_shape)
    rng = np.random.default_rng(0)
    images = (rng.integers(128, size=shape) + rng.integers(128, size=(*shape[:2], 1, 1))) / 255
    if interface == "original":
        mean, std = (np.reshape(values, (-1, 1, 1)) for values in (metadata.mean, metadata.std))
        images = (images * metadata.pixel_range - mean) / std
    return list(map(graph_input.create_feed, np.split(images, batch_count)))


def run_file(
    content: bytes, metadata: ModelMetadata, interface: str, image_count: int = _TEST_IMAGE_COUNT
) -> list[dict[str, Any]]:
    """Each test batch's outputs by name."""
    session = create_session(content)
    feeds = create_test_feeds(content, metadata, interface, image_count)
    names = [port.name for port in session.get_outputs()]
    try:
        return [dict(zip(names, session.run(None, feed), strict=True)) for feed in feeds]
    except Exception as error:  # the runtime's exception classes have no common base class
        raise DaflError(
            t"ONNX Runtime cannot run the file: {summarize_exception(error)}."
        ) from error


def check_equal_outputs(content: bytes, original_file: bytes, metadata: ModelMetadata) -> None:
    """`content` holds the unchanged teacher. Labels follow from scores, and are not compared."""
    batches = (run_file(file, metadata, "original") for file in (content, original_file))
    for outputs, expected_outputs in zip(*batches, strict=True):
        for name, output in outputs.items():
            actual, expected = map(_convert_to_array, (output, expected_outputs[name]))
            is_equal = (actual.shape, actual.dtype.kind) == (expected.shape, expected.dtype.kind)
            if is_equal and expected.dtype.kind == "f":
                is_equal = np.allclose(actual, expected, atol=_TOLERANCE * np.abs(expected).max())
            if not is_equal:
                raise DaflError(
                    t"The output {name} of the exported teacher differs from that of your file."
                )


def list_size_warnings(interface: FileInterface, teacher_graph: bytes) -> list[Message]:
    """Repeats `check_equal_outputs` at another size, if the user's file takes one."""
    metadata, original_file = interface.metadata, interface.original_file
    if not original_file or not any(dynamic_sides := interface.get_graph_input().dynamic_sides):
        return []
    channel_count, *size = metadata.input_shape
    height, width = (side * (1 + flag) for side, flag in zip(size, dynamic_sides, strict=True))
    larger = replace(metadata, input_shape=(channel_count, height, width))
    try:
        run_file(original_file, larger, "original")
    except DaflError:
        return []  # the size is dynamic only in its declaration
    try:
        check_equal_outputs(interface.create_file(teacher_graph), original_file, larger)
    except DaflError:
        return [
            Message(
                t"The exported teacher equals your file at {size[0]}×{size[1]} pixels, but not at "
                t"{height}×{width}. Give the student images of the first size."
            )
        ]
    return []


def list_checked_outputs(content: bytes, metadata: ModelMetadata, interface: str) -> list[str]:
    """The names of a file's outputs. Raises DaflError unless it runs and they are finite."""
    (outputs,) = run_file(content, metadata, interface, image_count=1)
    for name, array in zip(outputs, map(_convert_to_array, outputs.values()), strict=True):
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise DaflError(
                t"The file's output {name} is not finite, so it is not written. "
                t"Use --precision float32, or start a new run."
            )
    return list(outputs)


def _convert_to_array(output: Any) -> np.ndarray:
    """ZipMap returns a list of dictionaries."""
    if isinstance(output, list) and output and isinstance(output[0], dict):
        return np.array([list(item.values()) for item in output])
    return np.asarray(output)


def _iterate_score_tensors(
    graph: onnx.GraphProto, name: str, activation: str | None
) -> Iterator[tuple[str, str | None]]:
    """`name`, then each earlier form of it, with the activation that gives it from the logits."""
    producers = {output: node for node in graph.node for output in node.output}
    while True:
        yield name, activation
        if (node := producers.get(name)) is None:
            return
        if node.op_type == ACTIVATION_OPERATORS.get(activation or ""):
            activation = None
        elif node.op_type not in _RESHAPING_OPERATORS:
            return
        name = node.input[0]
