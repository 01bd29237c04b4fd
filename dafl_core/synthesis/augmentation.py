"""Random augmentation of [N, C, H, W] pixels, differentiable with respect to the images."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from dafl_core.config.metadata import ImageShape
from dafl_core.config.sources import AugmentationConfig
from dafl_core.synthesis.spatial_basis import (
    create_cosine_basis,
    create_pixel_coordinates,
    sample_smooth_noise,
)

_ELASTIC_FREQUENCY_COUNT = 5  # along each axis
_ELASTIC_AMPLITUDE = 0.08
_CROP_OVERHANG = 0.2  # beyond the image, in half sides; it is filled by reflection


def augment_images(
    images: Tensor, config: AugmentationConfig, crop_shape: ImageShape | None = None
) -> Tensor:
    """A random crop has `crop_shape`, or else the shape of `images`."""
    strength = config.affine_strength
    images = apply_random_affine(images, strength, elastic_strength=config.elastic_strength)
    if config.uses_photometric_mixing:
        images = apply_photometric_mixing(images)
    if config.min_crop_area:
        size = crop_shape[1:] if crop_shape else None
        images = apply_random_crop(images, size, min_area=config.min_crop_area)
    if config.uses_flip_and_shift:
        images = apply_flip_and_shift(images)
    if config.mixup_fraction:
        is_mixed = torch.rand_like(images[:, :1, :1, :1]) < config.mixup_fraction
        images = apply_mask_mixup(images).where(is_mixed, images)
    return apply_color_jitter(images) if config.uses_color_jitter else images


def apply_random_affine(
    images: Tensor, strength: float, *, elastic_strength: float = 0.0
) -> Tensor:
    """At `strength` 1: up to 17° of rotation, 20% of scale, and translation by 10% of a side.

    `elastic_strength` adds a smooth random displacement, which `strength` also scales.
    """
    if strength == 0:
        return images
    count, _, height, width = images.shape
    magnitudes = (2 * torch.rand(6, count, device=images.device) - 1) * strength
    angle, shear, translation = 0.3 * magnitudes[0], 0.2 * magnitudes[1], 0.2 * magnitudes[2:4]
    scale_x = (0.2 * magnitudes[4]).exp()
    scale_y = scale_x * (0.15 * magnitudes[5]).exp()
    cos, sin = angle.cos(), angle.sin()
    coefficients = torch.stack(
        [scale_x * cos, scale_x * sin, shear - scale_y * sin, scale_y * cos, *translation], dim=1
    )
    if elastic_strength:
        noise = torch.randn(count, 2 * (_ELASTIC_FREQUENCY_COUNT**2 - 1), device=images.device)
        amplitude = _ELASTIC_AMPLITUDE * elastic_strength * strength
        coefficients = torch.cat([coefficients, noise * amplitude], dim=1)
    grid = coefficients @ _get_grid_basis(height, width, images.device)[: coefficients.shape[1]]
    return functional.grid_sample(
        images, grid.view(count, height, width, 2), padding_mode="border", align_corners=False
    )


def apply_random_crop(
    images: Tensor, size: tuple[int, int] | None = None, *, min_area: float = 0.6
) -> Tensor:
    """Flips half the images, and samples `size` pixels at about the original scale, or enlarged.

    Bicubic sampling keeps the fine texture that the first layers measure.
    """
    count, _, *sides = images.shape
    height, width = size or sides
    uniform = torch.rand(4, count, device=images.device)
    scale = (min_area + (1 - min_area) * uniform[0]).sqrt()
    scale_x, scale_y, zeros = scale * width / sides[1], scale * height / sides[0], 0 * scale
    translation = (2 * uniform[2:] - 1) * (1 + _CROP_OVERHANG - torch.stack([scale_x, scale_y]))
    coefficients = torch.stack(
        [scale_x.copysign(uniform[1] - 0.5), zeros, zeros, scale_y, *translation], dim=1
    )
    grid = coefficients @ _get_grid_basis(height, width, images.device)[: coefficients.shape[1]]
    return functional.grid_sample(
        images, grid.view(count, height, width, 2), "bicubic", "reflection", align_corners=False
    ).clamp(0, 1)


def apply_random_shift(images: Tensor) -> Tensor:
    """Rolls the whole batch by up to 1/16 of each side, without resampling."""
    shifts = [int(torch.randint(-(side // 16), side // 16 + 1, ())) for side in images.shape[2:]]
    return images.roll(shifts, (2, 3))


def apply_flip_and_shift(images: Tensor) -> Tensor:
    """Flips half the images, and shifts each by whole pixels, up to 1/8 of a side."""
    count, _, height, width = images.shape

    def sample_positions(side: int) -> Tensor:
        shifts = torch.randint(-(side // 8), side // 8 + 1, (count, 1), device=images.device)
        positions = (torch.arange(side, device=images.device) + shifts).abs()
        return torch.minimum(positions, 2 * (side - 1) - positions)  # reflected at both edges

    rows, columns = sample_positions(height), sample_positions(width)
    columns = columns.where(torch.rand(count, 1, device=images.device) < 0.5, columns.flip(1))
    shifted = images.gather(2, rows[:, None, :, None].expand_as(images))
    return shifted.gather(3, columns[:, None, None, :].expand_as(images))


def apply_color_jitter(images: Tensor) -> Tensor:
    """Varies saturation, and local contrast, brightness and color, over large regions."""
    logits = images.clamp(0.02, 0.98).logit()
    logits = logits.mean(dim=1, keepdim=True).lerp(
        logits, 1 + torch.rand_like(logits[:, :1, :1, :1])
    )
    contrast = 1.6 * (3 * sample_smooth_noise(images, 4) + 1).sigmoid()
    brightness, *colors = (sample_smooth_noise(images, 3) for _ in range(1 + images.shape[1]))
    return (contrast * logits + brightness + 0.6 * torch.cat(colors, dim=1)).sigmoid()


def flatten_object_textures(coverage: Tensor) -> Tensor:
    """Blends half of the objects toward their mean tone. In `coverage`, the background is 0."""
    mask = (10 * coverage).clamp(0, 1)
    mean_tone = coverage.sum(dim=(2, 3), keepdim=True) / mask.sum((2, 3), keepdim=True).clamp_min(1)
    selection, strength = torch.rand(2, len(coverage), 1, 1, 1, device=coverage.device)
    return coverage.lerp(mask * mean_tone, (0.3 + 0.6 * strength) * (selection < 0.5))


def apply_photometric_mixing(images: Tensor) -> Tensor:
    """Flips half the batch, jitters contrast and color, and mixes adjacent images by a mask."""
    images = torch.cat([images[::2].flip(3), images[1::2]])
    noise = torch.randn(3, *images.shape[:2], 1, 1, device=images.device)
    contrast = (0.2 * noise[0, :, :1] - 0.2).exp()
    color_shift = 0.05 * noise[1, :, :1] + 0.025 * noise[2]
    images = ((images - 0.5) * contrast + 0.5 + color_shift).clamp(0, 1)
    return apply_mask_mixup(images)


def apply_mask_mixup(images: Tensor) -> Tensor:
    return torch.lerp(images, images.roll(1, 0), (6 * sample_smooth_noise(images, 4)).sigmoid())


@cache
def _get_grid_basis(height: int, width: int, device: torch.device) -> Tensor:
    """[coefficients, H·W·2]. A matmul with it is several times faster than `affine_grid`."""
    y, x = torch.meshgrid(
        *(create_pixel_coordinates(side, device) for side in (height, width)), indexing="ij"
    )
    # The first column is the constant 1, which the translation multiplies.
    cosine_fields = torch.kron(
        *(create_cosine_basis(side, _ELASTIC_FREQUENCY_COUNT, device) for side in (height, width))
    )
    fields = torch.cat([x.reshape(-1, 1), y.reshape(-1, 1), cosine_fields], dim=1)
    return torch.kron(fields.T.contiguous(), torch.eye(2, device=device))
