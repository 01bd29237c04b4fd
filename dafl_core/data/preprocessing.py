"""Converts decoded images to a teacher's input, as its own preprocessing does."""

import numpy as np
from PIL import Image

from dafl_core.config import limits
from dafl_core.config.metadata import ImageShape, ModelMetadata

_MODES_BY_CHANNEL_COUNT = {1: "L", 3: "RGB", 4: "RGBA"}


def preprocess_for_teacher(images: np.ndarray, metadata: ModelMetadata) -> np.ndarray:
    """Converts uint8 [N, H, W, C] to RGB [N, *input_shape] with the teacher's resize and crop.

    Images that already have the input size are not resampled.
    """
    channel_count, *input_size = metadata.input_shape
    size = images.shape[1:3]
    if metadata.crop == "none" or list(size) == input_size:
        return preprocess_images(images, metadata.input_shape, metadata.interpolation)
    height, width = _compute_resized_size(size, metadata)
    limits.check_limit(height * width, limits.MAX_IMAGE_PIXELS, "A resized image", "pixels")
    resized = preprocess_images(images, (channel_count, height, width), metadata.interpolation)
    return _crop_center(resized, metadata)


def preprocess_images(
    images: np.ndarray, shape: ImageShape, interpolation: str = "bilinear"
) -> np.ndarray:
    """Converts uint8 [N, H, W, C] to [N, *shape] by stretching."""
    channel_count, height, width = shape
    if images.shape[3] == 4 and channel_count != 4:
        images = _remove_alpha(images)
    if images.shape[3] != channel_count:
        images = _convert_color_mode(images, _MODES_BY_CHANNEL_COUNT[channel_count])
    return resize_images(images.transpose(0, 3, 1, 2), height, width, interpolation=interpolation)


def resize_images(
    images: np.ndarray, height: int, width: int, *, interpolation: str = "bilinear"
) -> np.ndarray:
    """uint8 [..., H, W]."""
    if interpolation != "bilinear" and images.shape[-2:] != (height, width):
        # These filters overshoot and clip, so the result depends on Pillow's order of the axes.
        resampling = Image.Resampling[interpolation.upper()]
        planes = map(Image.fromarray, images.reshape(-1, *images.shape[-2:]))
        resized = np.array([plane.resize((width, height), resampling) for plane in planes])
        return resized.reshape(*images.shape[:-2], height, width)
    # Resizing is separable, so a whole batch takes one call for each axis.
    for length in (width, height):
        if images.shape[-1] != length:
            rows = Image.fromarray(images.reshape(-1, images.shape[-1]))
            resized_rows = rows.resize((length, rows.height), Image.Resampling.BILINEAR)
            images = np.asarray(resized_rows).reshape(*images.shape[:-1], length)
        images = images.swapaxes(-1, -2)
    return np.array(images, order="C")


def composite_over_contrast(image: np.ndarray) -> np.ndarray:
    """uint8 RGBA [H, W, 4] to RGB: over black if the visible pixels are light, else over white."""
    is_visible = image[..., 3] > image[..., 3].max() // 2
    is_light = is_visible.any() and image[is_visible][:, :3].mean() > 160
    background = Image.new("RGBA", image.shape[1::-1], "black" if is_light else "white")
    return np.asarray(Image.alpha_composite(background, Image.fromarray(image)))[..., :3]


def _remove_alpha(images: np.ndarray) -> np.ndarray:
    """Drops the fourth channel as ImageFolder does, unless an image is drawn in that alone."""
    is_uniform = images.min(axis=(1, 2)) == images.max(axis=(1, 2))  # [image, channel]
    colors = images[..., :3].copy()
    for index in np.flatnonzero(is_uniform[:, :3].all(axis=1) & ~is_uniform[:, 3]):
        colors[index] = composite_over_contrast(images[index])
    return colors


def _compute_resized_size(size: tuple[int, ...], metadata: ModelMetadata) -> tuple[int, ...]:
    if metadata.resize is None:  # the smallest size that covers the input
        scale = max(np.divide(metadata.input_shape[1:], size))
        return tuple(int(side * scale + 1e-6) for side in size)
    if len(metadata.resize) == 2:
        return metadata.resize
    if metadata.resize_rounding == "nearest":
        return tuple(round(side * (metadata.resize[0] / min(size))) for side in size)
    return tuple(metadata.resize[0] * side // min(size) for side in size)


def _crop_center(images: np.ndarray, metadata: ModelMetadata) -> np.ndarray:
    """Pads a smaller image with zeros, as torchvision's CenterCrop does."""
    _, height, width = metadata.input_shape
    deficits = np.maximum(0, np.subtract((height, width), images.shape[2:]))
    if deficits.any():
        padding = [(deficit // 2, (deficit + 1) // 2) for deficit in deficits]
        images = np.pad(images, [(0, 0), (0, 0), *padding])
    top, left = (
        round(excess / 2) if metadata.crop_rounding == "nearest" else excess // 2
        for excess in (images.shape[2] - height, images.shape[3] - width)
    )
    return images[:, :, top : top + height, left : left + width].copy()


def _convert_color_mode(images: np.ndarray, mode: str) -> np.ndarray:
    image_count, height, width, channel_count = images.shape
    stacked = images.reshape(image_count * height, width, channel_count)
    image = Image.fromarray(stacked[..., 0] if channel_count == 1 else stacked)
    return np.asarray(image.convert(mode)).reshape(image_count, height, width, -1)
