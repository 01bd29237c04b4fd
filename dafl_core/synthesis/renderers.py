"""Differentiable renderers: a standard normal latent vector to an image with values from 0 to 1.

They encode no class and no dataset, only generic image priors: smoothness, centering and mirror
symmetry. A generator controls a renderer by optimizing the latent vector.
"""

import math
from typing import Protocol

import torch
from torch import Tensor

from dafl_core.config.metadata import ImageShape
from dafl_core.synthesis.spatial_basis import create_cosine_basis, create_pixel_coordinates


class Renderer(Protocol):
    latent_size: int
    # The amplitude of the residual that a generator may add to the rendered image.
    residual_scale: float
    # True for a scene; False for an object on a uniform background.
    is_full_frame: bool
    is_textured_object: bool
    # Generator updates between restarts; a larger latent space needs more.
    restart_interval: int

    def __call__(self, latents: Tensor) -> Tensor:
        """[N, latent_size] to [N, C, H, W], or to [N, 1, H, W] if it has one foreground color."""
        ...


def get_texture_frequency_count(shape: ImageShape) -> int:
    return min(max(shape[1:]) * 3 // 4, 64)


class _UniformParameterSampler:
    """Each call maps the next column of normal `latents` to a uniform parameter, [N, 1, 1]."""

    def __init__(self, latents: Tensor) -> None:
        self._quantiles = iter(torch.special.ndtr(latents)[:, :, None, None].unbind(dim=1))

    def __call__(self, low: float, high: float) -> Tensor:
        quantile: Tensor = next(self._quantiles)
        return low + (high - low) * quantile


def _compute_gaussian(distance: Tensor) -> Tensor:
    """exp(−distance² / 2). The clamp avoids denormal numbers, which are slow on a CPU."""
    return (-0.5 * distance.square()).clamp_min(-30).exp()


class StrokeRenderer:
    """One smooth curve, drawn with a Gaussian brush."""

    _HARMONIC_COUNT = 7
    _POINT_COUNT = 48
    _CUTOFF_HARMONIC = 3.0
    # Lengths are in pixel coordinates, where a side spans −1 to 1.
    _ASPECT_RANGE = (0.5, 1.0)
    _SIZE_RANGE = (1.15, 1.45)
    _BRUSH_RADIUS_RANGE = (0.045, 0.1)
    _DENSITY_RANGE = (0.7, 1.5)
    _INTENSITY_RANGE = (0.65, 1.0)
    latent_size = 7 + 2 * _HARMONIC_COUNT
    residual_scale = 0.0
    is_full_frame = is_textured_object = False
    restart_interval = 9

    def __init__(self, shape: ImageShape, device: torch.device) -> None:
        harmonics = torch.arange(1, self._HARMONIC_COUNT + 1, device=device)[:, None]
        positions = torch.linspace(0, 1, self._POINT_COUNT, device=device)
        basis = torch.cos(math.pi * harmonics * positions)
        self._curve_basis = basis / (1 + (harmonics / self._CUTOFF_HARMONIC) ** 2)
        self._axes = [create_pixel_coordinates(side, device)[:, None] for side in shape[1:]]

    def __call__(self, latents: Tensor) -> Tensor:
        parameters, offset, curve = latents.split([5, 2, 2 * self._HARMONIC_COUNT], dim=1)
        sample_uniform = _UniformParameterSampler(parameters)
        points = curve.view(-1, 2, self._HARMONIC_COUNT) @ self._curve_basis  # [N, (y, x), points]
        points = points - points.mean(dim=2, keepdim=True)
        aspect = sample_uniform(*self._ASPECT_RANGE)
        points = points * torch.cat([torch.ones_like(aspect), aspect], dim=1)
        extent = (points.amax(dim=2) - points.amin(dim=2)).amax(dim=1).view(-1, 1, 1)
        points = points / extent * sample_uniform(*self._SIZE_RANGE) + 0.03 * offset[:, :, None]
        radius = sample_uniform(*self._BRUSH_RADIUS_RANGE)
        segment_lengths = (points.diff(dim=2).square().sum(dim=1, keepdim=True) + 1e-6).sqrt()
        midpoints = (points[:, :, 1:] + points[:, :, :-1]) / 2
        # A 2-D Gaussian is separable, so the sum over all segments is one matmul.
        row_weights, column_weights = (
            _compute_gaussian((axis - midpoint[:, None]) / radius)
            for axis, midpoint in zip(self._axes, midpoints.unbind(dim=1), strict=True)
        )
        segment_weights = segment_lengths / radius * sample_uniform(*self._DENSITY_RANGE)
        density = (row_weights * segment_weights) @ column_weights.mT  # [N, H, W]
        images: Tensor = (density - 0.8).clamp(0, 1) * sample_uniform(*self._INTENSITY_RANGE)
        return images[:, None]


class SilhouetteRenderer:
    """One textured object on a uniform background, or on a textured one if `is_full_frame`."""

    _OUTLINE_FREQUENCY_COUNT = 12
    # The maximum anisotropy of the spectrum, as a logarithm.
    _OBJECT_ANISOTROPY, _SCENE_ANISOTROPY = 1.2, 0.3
    _OBJECT_TEXTURE_AMPLITUDE, _SCENE_TEXTURE_AMPLITUDE = 0.8, 1.5
    # The exponent of a texture's power-law spectrum.
    _OBJECT_SLOPE_RANGE, _SCENE_SLOPE_RANGE = (1.1, 2.3), (0.6, 1.8)
    residual_scale = 0.5

    def __init__(
        self, shape: ImageShape, device: torch.device, *, is_full_frame: bool = False
    ) -> None:
        self.is_full_frame, self.is_textured_object = is_full_frame, not is_full_frame
        self.restart_interval = 40 if is_full_frame else 16
        self._channel_count = shape[0] if is_full_frame else 1
        count = max(get_texture_frequency_count(shape), self._OUTLINE_FREQUENCY_COUNT)
        self._frequency_count = count
        self._row_basis, self._column_basis = (
            create_cosine_basis(side, count, device) for side in shape[1:]
        )
        self._y = create_pixel_coordinates(shape[1], device)[:, None]
        self._x = create_pixel_coordinates(shape[2], device)
        self._frequencies = frequencies = torch.arange(count, device=device).float()
        self._non_constant_mask = frequencies[:, None] + frequencies > 0
        # Mostly horizontal frequencies, whose zero contours are near vertical.
        self._gap_spectrum = (
            -0.5 * ((frequencies[:, None] / 1.5) ** 2 + (frequencies / 4) ** 2)
        ).exp()
        outline_size = self._OUTLINE_FREQUENCY_COUNT**2
        texture_size = self._channel_count * (1 + count**2)
        # Scalar parameters, outline, foreground texture, then background texture or gaps.
        last_size = texture_size if is_full_frame else outline_size
        self._split_sizes = [10, outline_size, texture_size, last_size]
        self.latent_size = sum(self._split_sizes)

    def __call__(self, latents: Tensor) -> Tensor:
        parameters, outline, foreground, background = latents.split(self._split_sizes, dim=1)
        sample_uniform, frequencies = _UniformParameterSampler(parameters), self._frequencies
        # Attenuating the odd horizontal frequencies makes an image mirror-symmetric.
        symmetry_filter = self._non_constant_mask * (
            1 - 0.85 * (frequencies % 2) * sample_uniform(-4.8, 7.2).sigmoid()
        )
        max_anisotropy = self._SCENE_ANISOTROPY if self.is_full_frame else self._OBJECT_ANISOTROPY
        anisotropy = sample_uniform(-max_anisotropy, max_anisotropy).exp()
        radial_frequency = (
            (frequencies[:, None] * anisotropy).square()
            + (frequencies / anisotropy).square()
            + 1e-6
        ).sqrt()
        outline_spectrum = _compute_gaussian(radial_frequency / sample_uniform(2, 5))
        min_width, min_height = (0.4, 0.4) if self.is_full_frame else (0.55, 0.7)
        x, y = self._x / sample_uniform(min_width, 1), self._y / sample_uniform(min_height, 1)
        border_penalty = x.square().square() + y.square().square()
        field = self._render_field(outline, outline_spectrum * symmetry_filter)
        field = field + sample_uniform(0, 2.5) - 1.5 * border_penalty
        mask = (field * sample_uniform(3, 9)).sigmoid()[:, None]  # [N, 1, H, W]

        slope_range = self._SCENE_SLOPE_RANGE if self.is_full_frame else self._OBJECT_SLOPE_RANGE
        slope = sample_uniform(*slope_range)
        spectrum = symmetry_filter * (-slope * radial_frequency.log1p()).exp()
        spectrum = spectrum * spectrum.square().sum(dim=(1, 2), keepdim=True).rsqrt() * 2
        if self.is_full_frame:
            background_texture, foreground_texture = (
                self._render_texture(
                    texture_latents, spectrum * sample_uniform(0, self._SCENE_TEXTURE_AMPLITUDE)
                ).sigmoid()
                for texture_latents in (background, foreground)
            )
            return torch.lerp(background_texture, foreground_texture, mask)
        spectrum = spectrum * sample_uniform(0, self._OBJECT_TEXTURE_AMPLITUDE)
        texture = (0.7 + self._render_texture(foreground, spectrum)).sigmoid()
        # Thin gaps along the zero contours of a second field divide the object into parts.
        gap_field = self._render_field(background, self._gap_spectrum * symmetry_filter)
        gaps = (-25 * gap_field.square()).clamp_min(-30).exp()
        images: Tensor = (
            mask * texture * (1 - gaps * sample_uniform(-0.5, 1.2).clamp(0, 1))[:, None]
        )
        return images

    def _render_field(self, latents: Tensor, spectrum: Tensor) -> Tensor:
        """[N, H, W]: a low-frequency field with a root mean square of 1."""
        count = self._OUTLINE_FREQUENCY_COUNT
        coefficients = latents.unflatten(1, (count, count)) * spectrum[:, :count, :count]
        field = self._apply_inverse_dct(coefficients)
        return field * field.square().mean(dim=(1, 2), keepdim=True).rsqrt()

    def _render_texture(self, latents: Tensor, spectrum: Tensor) -> Tensor:
        """[N, C, H, W]: a base color plus a texture, as logits."""
        values = latents.unflatten(1, (self._channel_count, -1))
        if self._channel_count > 1:
            # The color channels of natural images are strongly correlated.
            luminance = 0.9 * values.sum(dim=1, keepdim=True) / self._channel_count**0.5
            values = luminance + 0.35 * values
        coefficients = values[:, :, 1:].unflatten(2, (self._frequency_count,) * 2)
        return self._apply_inverse_dct(coefficients * spectrum[:, None]).add(values[:, :, :1, None])

    def _apply_inverse_dct(self, coefficients: Tensor) -> Tensor:
        count = coefficients.shape[-1]
        return self._row_basis[:, :count] @ (coefficients @ self._column_basis[:, :count].T)
