"""Combines what the user states about a teacher's input with what its own files state."""

import math
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

from dafl_core.config import limits
from dafl_core.config.metadata import ModelMetadata
from dafl_core.config.options import format_flag, format_value
from dafl_core.config.run_config import OPTIONS, RunConfig
from dafl_core.errors import DaflError

# ModelMetadata fields that a model's files supply, by name. Any may be absent.
type MetadataDefaults = dict[str, Any]

INTERPOLATIONS = OPTIONS["interpolation"].choices or ()
_REQUIRED_FIELDS = ("input_shape", "mean", "std")
_OPTIONAL_FIELDS = ("resize", "crop", "interpolation", "channel_order", "pixel_range")


def resolve_metadata(config: RunConfig, defaults: MetadataDefaults, arch: str) -> ModelMetadata:
    """`config` overrides `defaults`. The input shape and normalization are never inferred."""
    stated = {
        name: value
        for name in _REQUIRED_FIELDS + _OPTIONAL_FIELDS
        if (value := getattr(config, name)) is not None
    }
    values: dict[str, Any] = {"class_names": (), **defaults, **stated, "arch": arch}
    if stated.get("pixel_range", defaults.get("pixel_range", 1)) != defaults.get("pixel_range", 1):
        values |= {name: stated.get(name) for name in ("mean", "std")}
    if missing_names := [name for name in _REQUIRED_FIELDS if not values.get(name)]:
        flags = ", ".join(map(format_flag, missing_names))
        raise DaflError(
            t"Specify the teacher's training input: {flags}. For example, --input-shape 3,32,32 "
            t"--mean 0.5 --std 0.5; without normalization, --mean 0 --std 1.",
            field=missing_names[0],
        )
    _check_file_values({name: value for name, value in values.items() if name not in stated})

    if "resize" in stated:
        values["crop"] = stated.get("crop", "center")
    elif stated.get("crop") == "none":
        values["resize"] = None
    elif values.get("resize") and "input_shape" in defaults:
        # At another input size, the crop keeps the same fraction of the image.
        scale = values["input_shape"][1] / defaults["input_shape"][1]
        values["resize"] = tuple(round(side * scale) for side in values["resize"])
    metadata = ModelMetadata(**values)
    if config.task:
        metadata = replace(metadata, multi_label=config.task == "multi-label")
    _check_consistency(metadata, stated)
    return metadata


def require_reproduced_preprocessing(config: RunConfig, defaults: MetadataDefaults) -> None:
    """Raises unless `config` states what could not be derived from a model's own processor."""
    stated_names = {name for name in _REQUIRED_FIELDS if getattr(config, name)}
    if config.crop or config.resize:
        stated_names.add("crop")
    known_names = stated_names | defaults.keys()
    if missing_names := [name for name in (*_REQUIRED_FIELDS, "crop") if name not in known_names]:
        flags = ", ".join(map(format_flag, missing_names))
        raise DaflError(
            t"The teacher's own image processor cannot be reproduced as a resize, a centre crop to "
            t"one size and a normalization. State the closest preprocessing with {flags}. "
            t"--crop center keeps an image's aspect ratio, and --crop none stretches it.",
            field=missing_names[0],
        )


def _check_file_values(values: MetadataDefaults) -> None:
    """Unlike a flag, a file may state a mean outside the pixel range, or a resize that pads."""
    max_side = limits.MAX_INPUT_SIDE
    predicates: dict[str, Callable[[Any], bool]] = {
        "input_shape": lambda shape: (
            len(shape) == 3 and shape[0] in (1, 3, 4) and all(4 <= s <= max_side for s in shape[1:])
        ),
        "mean": lambda mean: all(map(math.isfinite, mean)),
        "std": lambda std: all(0 < value < math.inf for value in std),
        "resize": lambda size: len(size) <= 2 and all(0 < side <= 4 * max_side for side in size),
        "pixel_range": lambda value: value in (1, 255),
        "interpolation": lambda name: name in INTERPOLATIONS,
    }
    for name, is_valid in predicates.items():
        if (value := values.get(name)) is not None and not is_valid(value):
            raise _create_file_value_error(name, value)


def _check_consistency(metadata: ModelMetadata, stated_names: Container[str]) -> None:
    channel_count, height, width = metadata.input_shape
    for name, values in (("mean", metadata.mean), ("std", metadata.std)):
        if len(values) not in (1, channel_count):
            if name not in stated_names:
                raise _create_file_value_error(name, values)
            raise DaflError(
                t"{format_flag(name)}: expected one value, or one for each of {channel_count} "
                t"channels; got {format_value(values)}."
            )
    if metadata.channel_order == "bgr" and channel_count != 3:
        if "channel_order" not in stated_names:
            raise _create_file_value_error("channel_order", "bgr")
        raise DaflError(t"--channel-order: bgr needs 3 channels; the input has {channel_count}.")
    resize = metadata.resize
    if "resize" in stated_names and resize and (resize[0] < height or resize[-1] < width):
        raise DaflError(
            t"--resize: expected at least the input's {height},{width}; got {format_value(resize)}."
        )


def _create_file_value_error(name: str, value: object) -> DaflError:
    return DaflError(
        t"The teacher's own files give {name} = {format_value(value)}, which cannot be used with "
        t"this input. Override it with {format_flag(name)}.",
        field=name,
    )
