"""Reads the class names that an ONNX file holds in its operators or its metadata."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

# Without case and separators: `class_names`, `ClassNames` and `class-names` are one key.
_METADATA_KEY_PATTERN = re.compile(
    r"names|classes|labels|categories|(class|label|category)(names|labels|map|indices)"
    r"|(id|idx|index)(2|to)(class|label|name)|(class|label|name)(2|to)(id|idx|index)"
)


def iterate_class_name_lists(model: onnx.ModelProto) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each source's name and its class names, empty if unreadable; the most reliable first."""
    node_labels = [
        (operator, _convert_to_names(labels)) for operator, labels in _iterate_node_labels(model)
    ]
    # Integer labels are used only if nothing else names the classes.
    yield from (item for item in node_labels if not "".join(item[1]).isdecimal())
    for item in model.metadata_props:
        if _METADATA_KEY_PATTERN.fullmatch(re.sub(r"[ _-]", "", item.key.lower())):
            yield item.key, _convert_to_names(_parse_literal(item.value))
    yield from (item for item in node_labels if "".join(item[1]).isdecimal())


def _iterate_node_labels(model: onnx.ModelProto) -> Iterator[tuple[str, Any]]:
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        match (
            node.op_type,
            {item.name: helper.get_attribute_value(item) for item in node.attribute},
        ):
            case "Constant", {"value": tensor}:
                tensors[node.output[0]] = tensor
            case "Constant", {"value_strings": labels}:
                yield node.op_type, labels
            case _, (
                {"classlabels_strings": labels}
                | {"classlabels_int64s": labels}
                | {"classes_strings": labels}
            ):
                yield node.op_type, labels
            case _, (
                {"cats_int64s": indices, "cats_strings": labels}
                | {"keys_int64s": indices, "values_strings": labels}
                | {"keys_int64s": indices, "values_int64s": labels}
            ):
                yield node.op_type, dict(zip(indices, labels, strict=True))
    # A table of strings that a Gather or an ArrayFeatureExtractor looks the label up in.
    for name, tensor in tensors.items():
        if tensor.data_type == onnx.TensorProto.STRING:
            yield name, list(tensor.string_data)


def _parse_literal(text: str) -> Any:
    """JSON, a Python literal as Ultralytics writes, or names on lines or between commas."""
    text = text.strip()
    if not text.startswith(("[", "{", "(", "'", '"')):
        return text.splitlines() if "\n" in text else text.split(",")
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
            continue
    return None


def _convert_to_names(labels: Any) -> tuple[str, ...]:
    """From a list, or from a map between names and the indices from 0; otherwise empty."""
    if isinstance(labels, Mapping):
        by_key = {str(key): name for key, name in labels.items()}
        by_value = {str(index): name for name, index in labels.items()}
        indices = [str(index) for index in range(len(labels))]
        table = by_key if by_key.keys() == set(indices) else by_value
        labels = [table.get(index) for index in indices]
    if isinstance(labels, str) or not isinstance(labels, Sequence):
        return ()
    if not all(isinstance(label, str | bytes | int) for label in labels):
        return ()
    # Encoding replaces the lone surrogates that an escape sequence can produce.
    encoded = (
        label if isinstance(label, bytes) else str(label).encode(errors="replace")
        for label in labels
    )
    names = tuple(label.decode(errors="replace").strip() for label in encoded)
    return names if all(names) else ()
