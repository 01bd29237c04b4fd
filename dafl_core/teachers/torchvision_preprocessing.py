"""Selects among the resizes that torchvision publishes with an architecture's weights."""

import hashlib
import re
from pathlib import Path
from typing import Any

import torchvision

from dafl_core.errors import Message
from dafl_core.models.architectures import PRETRAINED_SUFFIX, list_torchvision_architectures
from dafl_core.teachers.metadata_resolution import MetadataDefaults


def find_published_preprocessing(
    arch: str, input_shape: tuple[int, ...], path: Path
) -> tuple[MetadataDefaults, list[Message]]:
    """Empty unless `arch` is torchvision's and has its own input size.

    Where its sets of weights differ and the file at `path` identifies none, the first is assumed
    and a note lists the others.
    """
    name = arch.removesuffix(PRETRAINED_SUFFIX)
    if name not in list_torchvision_architectures():
        return {}, []
    candidates = [
        weights
        for weights in torchvision.models.get_model_weights(name)
        if tuple(weights.transforms().crop_size) * 2 == input_shape[1:]
    ]
    if not candidates:
        return {}, []
    if len(set(map(_format_flags, candidates))) == 1:
        return _get_preprocessing(candidates[0]), []
    if identified := _identify_weights(candidates, path):
        return _get_preprocessing(identified), []
    assumed, *others = (f"{weights.name} ({_format_flags(weights)})" for weights in candidates)
    note = Message(
        t"The file does not show which of torchvision's {name} weights it started from, so images "
        t"are resized as for {assumed}. The alternatives are {', '.join(others)}."
    )
    return _get_preprocessing(candidates[0]), [note]


def _identify_weights(candidates: list[Any], path: Path) -> Any:
    """By the SHA-256 prefix in the published file's name, or else by the name of `path`."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    file_name = re.sub(r"[\W_]", "", path.name).lower()
    for weights in candidates:
        published_hash = Path(weights.url).stem.rpartition("-")[2]
        # The whole name, such as IMAGENET1K_V2: a bare v2 may be the user's own version number.
        weights_name = weights.name.replace("_", "").lower()
        if (
            digest.startswith(published_hash)
            or published_hash in file_name
            or weights_name in file_name
        ):
            return weights
    return None


def _get_preprocessing(weights: Any) -> MetadataDefaults:
    transforms = weights.transforms()
    return {
        "resize": tuple(transforms.resize_size),
        "crop": "center",
        "interpolation": transforms.interpolation.value,
    }


def _format_flags(weights: Any) -> str:
    values = _get_preprocessing(weights)
    return f"--resize {values['resize'][0]} --interpolation {values['interpolation']}"
