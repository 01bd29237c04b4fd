"""Derives a model's preprocessing by running its library's own processor on synthetic images.

Each result is returned only if it reproduces the processor's output, so no processor's
configuration is interpreted, and an unknown processor cannot be misread.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
from PIL import Image

from dafl_core.config import limits
from dafl_core.config.metadata import ModelMetadata, Resolution
from dafl_core.data.preprocessing import preprocess_for_teacher
from dafl_core.teachers.metadata_resolution import INTERPOLATIONS, MetadataDefaults

type ImageProcessor = Callable[[Image.Image], np.ndarray]  # returns the network's input, [C, H, W]
type _ArrayProcessor = Callable[[np.ndarray], np.ndarray]  # uint8 [H, W, C] to [C, H, W]

# In levels from 0 to 255. Implementations of one filter differ by rounding; on noise, another
# filter or a shift by one pixel gives several levels.
_MAX_ERROR = 0.75
_TEST_COLOR = (200, 120, 40, 160)
_ROUNDING_MODES = ("floor", "nearest")


class _ProcessorError(Exception):
    """The processor raised, or did not return an image."""


def infer_preprocessing(processor: ImageProcessor, channel_count: int) -> MetadataDefaults:
    """The ModelMetadata fields that reproduce `processor`; any that cannot are left out.

    `crop` is present only if the resize and the crop are reproduced for every aspect ratio.
    """

    def process_array(image: np.ndarray) -> np.ndarray:
        try:
            output = processor(Image.fromarray(image[..., 0] if channel_count == 1 else image))
        except Exception as error:
            raise _ProcessorError from error
        if output.ndim != 3 or len(output) != channel_count or not np.isfinite(output).all():
            raise _ProcessorError
        return output.astype(np.float64)

    values: MetadataDefaults = {}
    with suppress(_ProcessorError):
        shapes = {
            process_array(np.zeros((side, side, channel_count), np.uint8)).shape
            for side in (160, 288)
        }
        if len(shapes) == 1:
            values["input_shape"] = shapes.pop()
        values |= _infer_normalization(process_array, channel_count)
        if {"input_shape", "mean"} <= values.keys():
            values |= _infer_geometry(
                process_array, ModelMetadata(arch="", class_names=(), **values)
            )
    return values


def _infer_normalization(process: _ArrayProcessor, channel_count: int) -> MetadataDefaults:
    """Solves output = (pixel − mean) / std from black and white, and checks a third color."""
    color = np.array(_TEST_COLOR[:channel_count])
    outputs = (
        process(np.full((160, 160, channel_count), value, np.uint8)) for value in (0, 255, color)
    )
    black, white, colored = (out[:, out.shape[1] // 2, out.shape[2] // 2] for out in outputs)
    if (white <= black).any():
        return {}
    std = 1 / (white - black)
    mean = -black * std
    for channel_order, expected in (("rgb", color), ("bgr", color[::-1])):
        if np.abs(255 * (colored * std + mean) - expected).max() <= _MAX_ERROR:
            # float32 outputs determine six digits. Adding 0 removes the sign of −0.
            return {
                "mean": tuple(round(value, 6) + 0 for value in mean.tolist()),
                "std": tuple(float(f"{value:.6g}") for value in std),
                "channel_order": channel_order,
            }
    return {}


def _infer_geometry(process: _ArrayProcessor, metadata: ModelMetadata) -> MetadataDefaults:
    channel_count, *input_size = metadata.input_shape
    if not all(4 <= side <= limits.MAX_INPUT_SIDE for side in input_size):
        return {}
    mean, std = (np.reshape(values, (-1, 1, 1)) for values in (metadata.mean, metadata.std))
    random = np.random.default_rng(0)

    def compute_pixels(image: np.ndarray) -> np.ndarray:
        pixels: np.ndarray = 255 * (process(image) * std + mean)
        return pixels[::-1] if metadata.channel_order == "bgr" else pixels

    def find_candidate(sizes: list[Resolution]) -> MetadataDefaults:
        images = [random.integers(256, size=(*s, channel_count), dtype=np.uint8) for s in sizes]
        outputs = list(map(compute_pixels, images))
        if any(output.shape != metadata.input_shape for output in outputs):
            return {}
        for values in _iterate_candidates(
            _estimate_resized_size(compute_pixels, metadata, sizes[0])
        ):
            candidate = replace(metadata, **values)
            if all(map(partial(_is_reproduced, candidate), images, outputs, strict=True)):
                return values
        return {}

    # Consecutive lengths cover each way of rounding the longer side and the crop's offset.
    side = 7 * max(input_size) // 4 + 1
    lengths = range(4 * side // 3, 4 * side // 3 + 8)
    sizes = [(side, length) if length % 2 else (length, side) for length in lengths]
    if values := find_candidate([*sizes, (side // 3 + 1, side // 2 + 1)]):
        return values
    # A processor that pads, or keeps the aspect ratio, still shows its filter on a square.
    values = find_candidate([(side, side)])
    return {"interpolation": values["interpolation"]} if values else {}


def _is_reproduced(metadata: ModelMetadata, image: np.ndarray, expected: np.ndarray) -> bool:
    errors = np.abs(preprocess_for_teacher(image[None], metadata)[0] - expected)
    # Pillow and torch choose different neighbors for the few samples that are exactly between two.
    error = np.quantile(errors, 0.8) if metadata.interpolation == "nearest" else errors.mean()
    return bool(error <= _MAX_ERROR)


def _estimate_resized_size(
    compute_pixels: _ArrayProcessor, metadata: ModelMetadata, size: Resolution
) -> tuple[int, ...]:
    """The size before the crop, from the slopes with which a linear ramp leaves the processor."""
    amplitudes = np.array([113.0, 127.0])  # in levels, over the height and the width
    ramp = np.tensordot(amplitudes / size, np.indices(size), axes=1).round().astype(np.uint8)
    output = compute_pixels(ramp[..., None].repeat(metadata.input_shape[0], axis=2))[0]
    # The central half excludes any padding.
    top, left = (side // 4 for side in output.shape)
    center = output[top:-top, left:-left]
    slopes = [
        np.polyfit(np.arange(len(profile)), profile, 1)[0]
        for profile in (center.mean(axis=1), center.mean(axis=0))
    ]
    sides = amplitudes / np.maximum(slopes, amplitudes / (4 * np.array(output.shape)))
    return tuple(max(2, round(side)) for side in sides.tolist())


def _iterate_candidates(estimated_size: tuple[int, ...]) -> Iterator[MetadataDefaults]:
    """The likeliest first: a stretch, the estimated size, and then sizes that differ by 1."""
    for interpolation in INTERPOLATIONS:
        yield {"resize": None, "crop": "none", "interpolation": interpolation}
    height, width = estimated_size
    offsets = (0, -1, 1)
    resizes = dict.fromkeys(
        resize
        for row_offset, column_offset in product(offsets, offsets)
        for resize in (
            (min(height, width) + column_offset,),
            (height + row_offset, width + column_offset),
        )
    )
    for resize, resize_rounding, crop_rounding, interpolation in product(
        resizes, _ROUNDING_MODES, reversed(_ROUNDING_MODES), INTERPOLATIONS
    ):
        if len(resize) == 1 or resize_rounding == "floor":
            yield {
                "resize": resize,
                "crop": "center",
                "interpolation": interpolation,
                "resize_rounding": resize_rounding,
                "crop_rounding": crop_rounding,
            }
