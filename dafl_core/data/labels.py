"""Maps a dataset's labels to the teacher's output indices."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from dafl_core.config.metadata import ModelMetadata
from dafl_core.errors import DaflError, format_truncated_list

_MAX_INT64_DIGITS = 18


def map_names_to_indices(
    names: Iterable[str], class_names: Sequence[str], dataset_name: str
) -> dict[str, int]:
    """Matches `names` to `class_names`, or else parses them as indices; never uses sort order."""
    aliases = [
        (alias, index) for index, name in enumerate(class_names) for alias in _list_aliases(name)
    ]
    alias_counts = Counter(alias for alias, _ in aliases)
    alias_indices = {alias: index for alias, index in aliases if alias_counts[alias] == 1}
    # An exact match takes precedence, so that the classes `a` and `A` stay distinct.
    exact_indices = {name: index for index, name in enumerate(class_names)}
    unique_names = sorted(set(names))
    indices = {
        name: index
        for name in unique_names
        if (index := exact_indices.get(name, alias_indices.get(normalize_name(name)))) is not None
    }
    if len(indices) == len(unique_names):
        return indices
    if all(name.isdecimal() for name in unique_names):
        # Zero-padded names such as `02` match numeric class names in any order.
        numbers = {name: name.lstrip("0") or "0" for name in unique_names}
        if all(number in exact_indices for number in numbers.values()):
            return {name: exact_indices[number] for name, number in numbers.items()}
        labels = np.array([int(name[:_MAX_INT64_DIGITS]) for name in unique_names])
        _check_label_range(labels, len(class_names), dataset_name)
        return {name: int(name) for name in unique_names}
    unknown_names = (name for name in unique_names if name not in indices)
    raise DaflError(
        t"{dataset_name} has classes named {format_truncated_list(unknown_names)}, and the "
        t"teacher's are {format_truncated_list(class_names)}. Give the teacher's class names in "
        t"order with --classes, or name each class by its index."
    )


def convert_labels_to_indices(
    labels: np.ndarray, metadata: ModelMetadata, dataset_name: str
) -> np.ndarray:
    """Class indices [N], or bool [N, K] for a multi-label teacher."""
    class_count = metadata.class_count
    is_matrix = labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "biuf"
    if is_matrix and ((labels == 0) | (labels == 1)).all():
        if metadata.multi_label and labels.shape[1] == class_count:
            return labels.astype(bool)
        if not _is_one_hot(labels):
            raise DaflError(
                t"{dataset_name} has {labels.shape[1]} independent labels for each image, and the "
                t"teacher is not a multi-label classifier with {labels.shape[1]} outputs. "
                t"Check the labels and the teacher's settings."
            )
    indices = _convert_single_labels(labels, metadata.class_names, dataset_name)
    return indices[:, None] == np.arange(class_count) if metadata.multi_label else indices


def _convert_single_labels(
    labels: np.ndarray, class_names: Sequence[str], dataset_name: str
) -> np.ndarray:
    """`labels` holds indices or names, as [N] or [N, 1], or one-hot rows."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 1 and labels.dtype.kind in "US":
        names = labels.tolist()
        if labels.dtype.kind == "S":
            names = _decode_labels(names, dataset_name)
        indices = map_names_to_indices(names, class_names, dataset_name)
        return np.array([indices[name] for name in names])
    is_numeric = labels.dtype.kind in "biuf"
    if is_numeric and _is_one_hot(labels):
        labels = labels.argmax(axis=1)
    if (
        not is_numeric
        or labels.ndim != 1
        or not (np.isfinite(labels) & (labels == np.floor(labels))).all()
    ):
        raise DaflError(
            t"{dataset_name}: expected one integer or class name for each image; "
            t"got {labels.dtype} labels of shape {list(labels.shape)}."
        )
    _check_label_range(labels, len(class_names), dataset_name)
    return labels.astype(np.int64)


def _decode_labels(labels: list[bytes], dataset_name: str) -> list[str]:
    try:
        return [label.decode() for label in labels]
    except UnicodeDecodeError as error:
        raise DaflError(
            t"{dataset_name}: expected UTF-8 labels; got {error.object[:40]!r}. Decode them "
            t"before saving, as in numpy.strings.decode(labels, 'cp949')."
        ) from error


def _is_one_hot(labels: np.ndarray) -> bool:
    return bool(
        labels.ndim == 2 and ((labels == 1).sum(axis=1) == 1).all() and labels.sum() == len(labels)
    )


def _check_label_range(labels: np.ndarray, class_count: int, dataset_name: str) -> None:
    if len(invalid_labels := labels[(labels < 0) | (labels >= class_count)]):
        raise DaflError(
            t"{dataset_name}: expected labels from 0 to {class_count - 1}; got the label "
            t"{int(invalid_labels[0])}. Use the indices of the teacher's outputs."
        )


def normalize_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _list_aliases(name: str) -> set[str]:
    # ImageNet's `tench (n01440764)` matches both `tench` and `n01440764`.
    imagenet_match = re.fullmatch(r"(.+) \((n\d+)\)", name)
    imagenet_names = imagenet_match.groups() if imagenet_match else ()
    # Zips from macOS and Korean Windows omit the UTF-8 flag, so zipfile decodes them as cp437.
    composed, decomposed = unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
    cp437_names = [
        text.encode(encoding, "replace").decode("cp437")
        for text, encoding in ((composed, "utf-8"), (decomposed, "utf-8"), (composed, "cp949"))
    ]
    return {normalize_name(alias) for alias in (name, *cp437_names, *imagenet_names)}
