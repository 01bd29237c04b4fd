"""Converts float images to uint8 for display."""

import numpy as np

from dafl_core.reporting import palette


def normalize_brightness(images: np.ndarray) -> np.ndarray:
    """[..., C, H, W] to uint8, with each image's maximum mapped to white."""
    values = images.astype(np.float32).clip(0)
    maxima = values.max(axis=(-3, -2, -1), keepdims=True) + 1e-6
    return np.asarray(255 * values / maxima, np.uint8)


def apply_diverging_colormap(images: np.ndarray, limit: float) -> np.ndarray:
    """[..., C, H, W] to uint8 [..., 3, H, W]: purple at −limit, white at 0, orange at +limit."""
    values = images.astype(np.float32).mean(axis=-3) / (limit or 1)
    channel_stops = zip(palette.NEGATIVE, palette.ZERO, palette.POSITIVE, strict=True)
    channels = [np.interp(values, (-1, 0, 1), stops) for stops in channel_stops]
    return np.stack(channels, axis=-3).astype(np.uint8)
