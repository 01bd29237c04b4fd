"""Pixel coordinates and spatial bases, shared by renderers, generators and augmentation."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def create_pixel_coordinates(length: int, device: torch.device) -> Tensor:
    """[length]: the pixel centers along one axis, in the range −1 to 1."""
    return (2 * torch.arange(length, device=device) + 1) / length - 1


def create_cosine_basis(length: int, frequency_count: int, device: torch.device) -> Tensor:
    """[length, frequency_count]: the lowest frequencies of the DCT-II basis."""
    positions = (create_pixel_coordinates(length, device) + 1) / 2
    return torch.cos(math.pi * positions[:, None] * torch.arange(frequency_count, device=device))


def create_interpolation_matrix(
    input_length: int, output_length: int, device: torch.device | None = None
) -> Tensor:
    """[output_length, input_length]: linear interpolation, faster on a CPU than `interpolate`."""
    identity = torch.eye(input_length, device=device)
    return functional.interpolate(identity[None], output_length, mode="linear")[0].T


def sample_smooth_noise(images: Tensor, frequency_count: int) -> Tensor:
    """[N, 1, H, W]: a low-frequency field of about unit variance for each of `images`."""
    row_basis, column_basis = (
        create_cosine_basis(side, frequency_count, images.device) for side in images.shape[2:]
    )
    coefficients = torch.randn(
        len(images), 1, frequency_count, frequency_count, device=images.device
    )
    return row_basis @ (coefficients @ column_basis.T) * (2 / frequency_count)
