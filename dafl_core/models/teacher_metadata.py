"""Combines what the user states about a teacher's input with what its own files state."""

from dataclasses import replace
from typing import Any

import torchvision

from dafl_core.config.metadata import ModelMetadata
from dafl_core.config.options import format_flag, format_value
from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError
from dafl_core.models.architectures import PRETRAINED_SUFFIX, list_torchvision_architectures

# ModelMetadata fields that a model's files supply, by name. Any may be absent.
type MetadataDefaults = dict[str, Any]

_REQUIRED_FIELDS = ("input_shape", "mean", "std")
_OPTIONAL_FIELDS = ("resize", "crop", "interpolation", "channel_order", "pixel_range")


def resolve_metadata(config: RunConfig, defaults: MetadataDefaults, arch: str) -> ModelMetadata:
    """`config` overrides `defaults`. The input shape and normalization are never inferred."""
    stated = {
        name: value
        for name in _REQUIRED_FIELDS + _OPTIONAL_FIELDS
        if (value := getattr(config, name)) is not None
    }
    if "crop" not in defaults and config.input_shape:
        defaults = _get_published_preprocessing(arch, config.input_shape) | defaults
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
    # A file's values must pass the same checks as the flags.
    replace(
        config,
        pixel_range=values.get("pixel_range"),
        **{name: values[name] for name in _REQUIRED_FIELDS},
    )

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
    _check_consistency(metadata)
    return metadata


def _check_consistency(metadata: ModelMetadata) -> None:
    channel_count, height, width = metadata.input_shape
    for name, values in (("mean", metadata.mean), ("std", metadata.std)):
        if len(values) not in (1, channel_count):
            raise DaflError(
                t"{format_flag(name)}: expected one value, or one for each of {channel_count} "
                t"channels; got {format_value(values)}."
            )
    if metadata.channel_order == "bgr" and channel_count != 3:
        raise DaflError(t"--channel-order: bgr needs 3 channels; the input has {channel_count}.")
    if (resize := metadata.resize) and (resize[0] < height or resize[-1] < width):
        raise DaflError(
            t"--resize: expected at least the input's {height},{width}; got {format_value(resize)}."
        )


def _get_published_preprocessing(arch: str, input_shape: tuple[int, ...]) -> MetadataDefaults:
    """A torchvision architecture's own resize and crop, if it is used at its own input size."""
    name = arch.removesuffix(PRETRAINED_SUFFIX)
    if name not in list_torchvision_architectures():
        return {}
    for weights in torchvision.models.get_model_weights(name):
        transforms = weights.transforms()
        if tuple(transforms.crop_size) * 2 == input_shape[1:]:
            return {
                "resize": tuple(transforms.resize_size),
                "crop": "center",
                "interpolation": transforms.interpolation.value,
            }
    return {}
