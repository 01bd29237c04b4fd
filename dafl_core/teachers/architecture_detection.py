"""Detects an architecture from the keys and shapes of a state dict."""

import hashlib
import json
from collections.abc import Mapping
from functools import cache

from torch import Tensor

from dafl_core.config.bundled import ASSETS_DIRECTORY
from dafl_core.errors import DaflError, Message, format_truncated_list
from dafl_core.models.architectures import INPUT_TRANSFORMING_ARCHITECTURES, PRETRAINED_SUFFIX
from dafl_core.teachers.fastai_layout import (
    has_fastai_layout,
    has_timm_body,
    iterate_library_layouts,
)
from dafl_core.teachers.head_replacement import AUXILIARY_HEAD_NAMES, HEAD_NAMES

# Precomputed by `make index`, because constructing a thousand networks takes minutes.
INDEX_PATH = ASSETS_DIRECTORY / "architectures.json"


def compute_fingerprint(state_dict: Mapping[str, Tensor]) -> str:
    """The key of the index. Invariant to the class count and the input channel count."""
    layout = sorted(
        (key, _get_invariant_shape(tensor))
        for key, tensor in state_dict.items()
        if "num_batches_tracked" not in key
    )
    return hashlib.sha256(repr(layout).encode()).hexdigest()[:12]


def _get_invariant_shape(tensor: Tensor) -> tuple[int, ...]:
    # A stem convolution omits its input channels; any other tensor omits its output size.
    if tensor.ndim == 4 and tensor.shape[1] <= 4:
        return (tensor.shape[0], *tensor.shape[2:])
    return tuple(tensor.shape[1:])


def compute_body_fingerprint(state_dict: Mapping[str, Tensor]) -> str:
    """Also invariant to a replaced head, and to the auxiliary heads of GoogLeNet and Inception."""
    head_names = HEAD_NAMES + AUXILIARY_HEAD_NAMES
    body = {key: value for key, value in state_dict.items() if key.split(".")[0] not in head_names}
    return f"body:{compute_fingerprint(body)}"


def list_architectures(state_dict: Mapping[str, Tensor]) -> list[str]:
    if not has_fastai_layout(state_dict):
        return _look_up_architectures(state_dict)
    names = next(filter(None, map(_look_up_architectures, iterate_library_layouts(state_dict))), [])
    if has_timm_body(state_dict):
        return [name for name in names if name.startswith("timm:") or f"timm:{name}" in names]
    return [name for name in names if not name.startswith("timm:")]


def _look_up_architectures(state_dict: Mapping[str, Tensor]) -> list[str]:
    index = _load_index()
    return index.get(compute_fingerprint(state_dict)) or index.get(
        compute_body_fingerprint(state_dict), []
    )


def detect_architecture(state_dict: Mapping[str, Tensor]) -> tuple[str, list[Message]]:
    """The architecture's name, and a note if timm has others with the same tensors."""
    all_names = list_architectures(state_dict)
    # timm duplicates torchvision's networks.
    names = [name for name in all_names if not name.startswith("timm:")] or all_names
    if not names:
        raise DaflError(
            t"The weights ({format_truncated_list(state_dict)}) match no built-in, torchvision or "
            t"timm architecture. Specify it with --arch FILE.py:FACTORY.",
            field="arch",
        )
    if len(names) > 1:
        raise DaflError(
            t"The weights match several architectures with different forward passes: "
            t"{', '.join(names)}. Select one with --arch.",
            field="arch",
        )
    (name,) = names
    if name in INPUT_TRANSFORMING_ARCHITECTURES:
        raise DaflError(
            t"torchvision's {name} rescales its input if it started from ImageNet weights, which "
            t"a checkpoint does not record. Set --arch to {name + PRETRAINED_SUFFIX} if it did, or "
            t"to {name} if it was trained from scratch.",
            field="arch",
        )
    if alternatives := [
        other for other in all_names if other.removeprefix("timm:") != name and other != name
    ]:
        note = Message(
            t"The architecture is assumed to be {name}. The same weights fit "
            t"{', '.join(alternatives)}, which compute differently; choose with --arch."
        )
        return name, [note]
    return name, []


@cache
def _load_index() -> dict[str, list[str]]:
    return dict(json.loads(INDEX_PATH.read_text()))
