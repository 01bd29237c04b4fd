"""Converts Resize and Upsample, with each of their coordinate, rounding and filter modes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from dafl_core.onnx_graphs.importer.node_context import NodeContext, NodeConverter, Operation


@dataclass(frozen=True)
class _ResizedAxis:
    index: int
    input_size: int
    output_size: int
    scale: float  # not `output_size / input_size` if the node has `scales`


def _transform_symmetrically(x: Tensor, axis: _ResizedAxis) -> Tensor:
    scale = x.new_full((), axis.scale)
    adjustment = x.new_full((), axis.output_size) / (scale * axis.input_size)
    offset = axis.input_size / 2 * (1 - adjustment)
    return (offset + (x.double() + 0.5) / scale - 0.5).float()


# From output indices `x` to input coordinates. The order of operations is ONNX Runtime's, because
# float32 rounding decides which pixel is the nearest.
_TRANSFORMATIONS: dict[str, Callable[[Tensor, _ResizedAxis], Tensor]] = {
    "half_pixel": lambda x, axis: (x + 0.5) / axis.scale - 0.5,
    "asymmetric": lambda x, axis: x / axis.scale,
    "align_corners": lambda x, axis: x * (axis.input_size - 1) / max(axis.output_size - 1, 1),
    "half_pixel_symmetric": _transform_symmetrically,
    "pytorch_half_pixel": lambda x, axis: (
        (x + 0.5) / axis.scale - 0.5 if axis.output_size > 1 else x
    ),
    "tf_half_pixel_for_nn": lambda x, axis: (x + 0.5) / axis.scale,
}
_TIE_TOLERANCE = 1e-6  # ONNX Runtime's
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: x.floor() + (x - x.floor() > 0.5 + _TIE_TOLERANCE),
    "round_prefer_ceil": lambda x: x.floor() + (x - x.floor() >= 0.5 - _TIE_TOLERANCE),
    "floor": torch.floor,
    "ceil": torch.ceil,
}
_FILTER_RADII = {"nearest": 0, "linear": 1, "cubic": 2}
_DEFAULT_CUBIC_COEFFICIENT = -0.75  # also torch's


@dataclass(frozen=True, kw_only=True)
class _Resampler:
    """Resizes one axis after another, by gathering the pixels under the filter."""

    axes: list[int]
    scales: list[float]  # empty if the node has `sizes`
    sizes: list[int]
    aspect_ratio_policy: str
    mode: str
    transformation: str
    rounding: str | None  # None before opset 11: up for a scale below 1, otherwise down
    cubic_coefficient: float
    excludes_outside: bool
    is_antialiased: bool

    def __call__(self, inputs: Tensor) -> Tensor:
        axes = self._resolve_axes(inputs.shape)
        are_unchanged = [statically_known_true(a.input_size == a.output_size) for a in axes]
        for axis, is_unchanged in zip(axes, are_unchanged, strict=True):
            # ONNX Runtime copies in these cases, even for a scale of 1.01.
            if is_unchanged and (all(are_unchanged) or self.is_antialiased or axis.scale == 1):
                continue
            output_indices = torch.arange(axis.output_size, device=inputs.device).float()
            coordinates = _TRANSFORMATIONS[self.transformation](output_indices, axis)
            resample = self._select_nearest if self.mode == "nearest" else self._apply_filter
            inputs = resample(inputs, coordinates, axis)
        return inputs

    def _resolve_axes(self, shape: Sequence[int]) -> list[_ResizedAxis]:
        input_sizes = [shape[axis] for axis in self.axes]
        if scales := self.scales:
            sizes = list(map(scale_size, input_sizes, scales, strict=True))
        else:
            sizes = self.sizes
            scales = [new / old for new, old in zip(sizes, input_sizes, strict=True)]
            if self.aspect_ratio_policy != "stretch":
                scale = min(scales) if self.aspect_ratio_policy == "not_larger" else max(scales)
                sizes = [math.floor(size * scale + 0.5) for size in input_sizes]
                scales = [scale] * len(sizes)
        return list(map(_ResizedAxis, self.axes, input_sizes, sizes, scales, strict=True))

    def _select_nearest(self, inputs: Tensor, coordinates: Tensor, axis: _ResizedAxis) -> Tensor:
        rounding = self.rounding or ("ceil" if axis.scale < 1 else "floor")
        return _gather_clamped(inputs, _ROUNDINGS[rounding](coordinates), axis)

    def _apply_filter(self, inputs: Tensor, coordinates: Tensor, axis: _ResizedAxis) -> Tensor:
        filter_scale = min(axis.scale, 1) if self.is_antialiased else 1
        radius = math.ceil(_FILTER_RADII[self.mode] / filter_scale)
        offsets = torch.arange(1 - radius, radius + 1, device=inputs.device)
        indices = coordinates.floor()[:, None] + offsets  # [output_size, 2 * radius]
        weights = self._evaluate_filter((indices - coordinates[:, None]).abs() * filter_scale)
        if self.excludes_outside:
            weights = weights * ((indices >= 0) & (indices < axis.input_size))
        weights = (weights / weights.sum(1, keepdim=True)).to(inputs.dtype)
        weights = weights[(..., *[None] * (inputs.ndim - 1 - axis.index))]
        pixels = _gather_clamped(inputs, indices.flatten(), axis)
        weighted: Tensor = pixels.unflatten(axis.index, indices.shape) * weights
        return weighted.sum(axis.index + 1)

    def _evaluate_filter(self, distances: Tensor) -> Tensor:
        if self.mode == "linear":
            return (1 - distances).clamp_min(0)
        # Keys (1981), equation 4.
        a, x = self.cubic_coefficient, distances.clamp_max(2)
        return torch.where(x <= 1, ((a + 2) * x - a - 3) * x * x + 1, a * (x - 1) * (x - 2) ** 2)


def _gather_clamped(inputs: Tensor, indices: Tensor, axis: _ResizedAxis) -> Tensor:
    return inputs.index_select(axis.index, indices.long().clamp(0, axis.input_size - 1))


def scale_size(size: int | torch.SymInt, scale: float) -> int:
    """ONNX Runtime multiplies in float32, in which 10 × 0.7 is 7. A traced size is symbolic."""
    return math.floor(np.float32(size) * np.float32(scale) if type(size) is int else size * scale)


def _convert_resize(node: NodeContext) -> nn.Module:
    node.check_image_layout()
    is_legacy = node.opset < 11
    onnx_axes = [axis % 4 for axis in node.get_attribute("axes", range(4))]
    # By axis. One of the two is empty.
    scales, sizes = (
        dict(zip(onnx_axes, node.get_argument(name, index, []), strict=False))
        for name, index in (("scales", 1 if is_legacy else 2), ("sizes", 3))
    )
    # Of an NHWC tensor, or else of an NCHW one.
    spatial_axes = (1, 2) if node.input_shape[1] != node.output_shape[1] else (2, 3)
    for axis in {0, 1, 2, 3}.difference(spatial_axes):
        node.check_support(node.input_shape[axis] == node.output_shape[axis], f"axis={axis}")
    axes = [axis for axis in spatial_axes if axis in scales | sizes]
    # Only tf_crop_and_resize reads it.
    node.ignore_attributes("extrapolation_value")
    resampler = _Resampler(
        axes=axes,
        scales=[scales[axis] for axis in axes if scales],
        sizes=[sizes[axis] for axis in axes if sizes],
        aspect_ratio_policy=node.check_attribute(
            "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller"
        ),
        mode=node.check_attribute("mode", *_FILTER_RADII, "bilinear").removeprefix("bi"),
        transformation="asymmetric"
        if is_legacy
        else node.check_attribute("coordinate_transformation_mode", *_TRANSFORMATIONS),
        rounding=None if is_legacy else node.check_attribute("nearest_mode", *_ROUNDINGS),
        cubic_coefficient=node.get_attribute("cubic_coeff_a", _DEFAULT_CUBIC_COEFFICIENT),
        excludes_outside=bool(node.get_attribute("exclude_outside")),
        is_antialiased=bool(node.get_attribute("antialias")),
    )
    return Operation(_find_native_interpolation(resampler) or resampler)


def _find_native_interpolation(resampler: _Resampler) -> Callable[[Tensor], Tensor] | None:
    """`interpolate`, which is faster and is exported as one node, where it is equivalent."""
    scales, sizes = resampler.scales, resampler.sizes
    if (
        resampler.axes != [2, 3]
        or resampler.aspect_ratio_policy != "stretch"
        or resampler.is_antialiased
        or not all(scale.is_integer() for scale in scales)
        or 1 in sizes
    ):
        return None
    interpolate = partial(functional.interpolate, size=sizes or None, scale_factor=scales or None)
    if resampler.mode == "nearest":
        # torch multiplies by 1 / scale, which is exact only for a power of two.
        is_exact = bool(scales) and all(int(scale).bit_count() == 1 for scale in scales)
        is_floor = resampler.rounding in (None, "floor")
        is_equivalent = is_exact and is_floor and resampler.transformation == "asymmetric"
        return interpolate if is_equivalent else None
    if resampler.transformation not in ("half_pixel", "pytorch_half_pixel", "align_corners") or (
        resampler.mode == "cubic"
        and (
            resampler.excludes_outside or resampler.cubic_coefficient != _DEFAULT_CUBIC_COEFFICIENT
        )
    ):
        return None
    align_corners = resampler.transformation == "align_corners"
    return partial(interpolate, mode=f"bi{resampler.mode}", align_corners=align_corners)


RESIZE_CONVERTERS: dict[str, NodeConverter] = dict.fromkeys(("Resize", "Upsample"), _convert_resize)
