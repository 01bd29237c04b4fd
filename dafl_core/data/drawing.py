"""Preprocesses a drawn or photographed object in the way that MNIST's digits were."""

import numpy as np
from scipy import ndimage

from dafl_core.config.bundled import get_object_scale
from dafl_core.config.metadata import ImageShape, ModelMetadata
from dafl_core.data.preprocessing import (
    composite_over_contrast,
    preprocess_for_teacher,
    preprocess_images,
    resize_images,
)

_CANVAS_SIDE = 28
_MAX_WORKING_SIDE = 448
_MIN_CONTRAST = 24
_FOREGROUND_THRESHOLD = 0.15
# MNIST's stroke width, as a fraction of the digit's height.
_STROKE_WIDTH_FRACTION = 0.11
# Anything wider than this fraction of a photograph's shorter side is background, not a stroke.
_MAX_STROKE_FRACTION = 0.2
_THUMBNAIL_SIDE = 48
_FILL_BRIGHTNESS = 0.75


def preprocess_user_image(
    image: np.ndarray, metadata: ModelMetadata, teacher_name: str
) -> np.ndarray | None:
    """Converts uint8 [H, W, C] to [1, C, H, W].

    For a bundled grey teacher, also reproduces the preprocessing of its training data, and returns
    None if `image` is blank.
    """
    if object_scale := get_object_scale(teacher_name):
        return _normalize_drawing(image, metadata.input_shape, object_scale)
    return preprocess_for_teacher(image[None], metadata)


def _normalize_drawing(
    image: np.ndarray, shape: ImageShape, object_scale: float
) -> np.ndarray | None:
    """Makes the object light on black, scales it to `object_scale` of the canvas and centers it."""
    scale = min(1, _MAX_WORKING_SIDE / max(image.shape[:2]))
    height, width = (max(1, round(side * scale)) for side in image.shape[:2])
    if image.shape[2] == 4:
        resized_image = resize_images(image.transpose(2, 0, 1), height, width)
        image = composite_over_contrast(resized_image.transpose(1, 2, 0))
    gray = preprocess_images(image[None], (1, height, width))[0, 0].astype(np.float32)
    is_stroke_drawing, is_large = object_scale < 1, max(height, width) > 2 * _CANVAS_SIDE
    foreground = _extract_strokes(gray) if is_stroke_drawing and is_large else None
    if foreground is None:
        foreground = _subtract_border_level(gray)
    if foreground.max() < _MIN_CONTRAST:
        return None
    foreground /= foreground.max()
    if is_stroke_drawing:
        if is_large:
            # Removes paper texture, which has less contrast than a stroke.
            foreground = np.clip((foreground - 0.25) / 0.5, 0, 1)
        foreground = _dilate_strokes(_crop_to_foreground(foreground.clip(0)))
    elif is_large:
        foreground = _fill_outline(foreground)
    cropped = _crop_to_foreground(foreground.clip(0))
    size = (
        max(1, round(side * object_scale * _CANVAS_SIDE / max(cropped.shape)))
        for side in cropped.shape
    )
    resized = resize_images((255 * cropped).astype(np.uint8), *size)
    canvas = _center_on_canvas(resized, use_center_of_mass=is_stroke_drawing)
    return preprocess_images(canvas[None, :, :, None], shape)


def _subtract_border_level(gray: np.ndarray) -> np.ndarray:
    background = np.median(_get_border(gray))
    is_light_on_dark = gray.max() - background > background - gray.min()
    return np.asarray(gray - background if is_light_on_dark else background - gray)


def _extract_strokes(gray: np.ndarray) -> np.ndarray | None:
    """Contrast against a local background, which follows shadows and the edge of a desk.

    None if the background is uniform, where strokes of any width are found without this.
    """
    border = _get_border(gray)
    is_uniform = np.ptp(border) <= 0.1 * np.ptp(gray) or np.ptp(border) < _MIN_CONTRAST / 2
    has_sheet = _is_sheet(gray - np.median(border) > 0.3 * np.ptp(gray))
    if is_uniform and not has_sheet:
        return None
    width = max(3, round(_MAX_STROKE_FRACTION * min(gray.shape)))
    # Padding makes a narrow strip of desk along the border wider than any stroke.
    padded, interior = np.pad(gray, width, mode="edge"), (slice(width, -width),) * 2
    dark_strokes = ndimage.black_tophat(padded, width)[interior]
    light_strokes = ndimage.white_tophat(padded, width)[interior]
    # The gaps between strokes look like strokes of the other polarity, but equal the local median.
    step = max(1, max(gray.shape) // _THUMBNAIL_SIDE)
    thumbnail = gray[::step, ::step]
    median = ndimage.median_filter(thumbnail, max(3, min(thumbnail.shape) // 2), mode="nearest")
    median = median.repeat(step, axis=0).repeat(step, axis=1)[: gray.shape[0], : gray.shape[1]]
    candidates = [
        (_remove_border_components(strokes), residual)
        for strokes, residual in ((dark_strokes, median - gray), (light_strokes, gray - median))
    ]
    scores = [(np.minimum(*pair).clip(0) ** 2).sum() for pair in candidates]
    if scores[1] > scores[0] and not has_sheet:
        return candidates[1][0]
    # A shadow scales the paper and the ink alike.
    background = gray + dark_strokes
    illumination = np.maximum(background / max(background.max(), 1), 1 / 3)
    return np.asarray(candidates[0][0] / illumination)


def _is_sheet(is_light: np.ndarray) -> bool:
    """True if the pixels that are lighter than the border form a large, nearly solid rectangle."""
    return bool(is_light.mean() > 0.25 and _crop_to_foreground(is_light).mean() > 0.7)


def _remove_border_components(strokes: np.ndarray) -> np.ndarray:
    """Keeps the largest groups of strokes. A group that touches the border counts for less."""
    is_stroke = strokes > 0.3 * strokes.max()
    components, _ = ndimage.label(ndimage.maximum_filter(is_stroke, max(strokes.shape) // 25))
    areas = np.bincount(components[is_stroke], minlength=components.max() + 1).astype(float)
    areas[np.unique(_get_border(components))] /= 10
    # Detached parts of the digit are kept, and specks are not.
    return np.asarray(strokes * (areas > 0.2 * areas.max())[components])


def _fill_outline(foreground: np.ndarray) -> np.ndarray:
    """The teacher was trained on solid garments, so a line drawing becomes a silhouette."""
    gap = max(foreground.shape) // 25 | 1  # the widest opening that is closed
    is_line = np.pad(foreground > 0.5, gap)
    closed = ndimage.binary_fill_holes(ndimage.maximum_filter(is_line, gap))
    silhouette = ndimage.minimum_filter(closed, gap)[gap:-gap, gap:-gap]
    is_empty = foreground < _FOREGROUND_THRESHOLD
    if (silhouette & is_empty).sum() < 0.5 * silhouette.sum():
        return foreground
    return np.asarray((silhouette | ~is_empty) * _FILL_BRIGHTNESS)


def _get_border(image: np.ndarray) -> np.ndarray:
    return np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])


def _crop_to_foreground(foreground: np.ndarray) -> np.ndarray:
    rows, columns = np.nonzero(foreground > _FOREGROUND_THRESHOLD)
    return foreground[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]


def _dilate_strokes(foreground: np.ndarray) -> np.ndarray:
    """Widens thin strokes, which downsampling would otherwise erase."""
    perimeter = np.hypot(*np.gradient(np.pad(foreground, 1))).sum()
    stroke_width = 2 * foreground.sum() / perimeter
    cross = ndimage.generate_binary_structure(2, 1)
    for _ in range(int((_STROKE_WIDTH_FRACTION * max(foreground.shape) - stroke_width) / 2)):
        foreground = ndimage.maximum_filter(np.pad(foreground, 1), footprint=cross)
    return foreground


def _center_on_canvas(image: np.ndarray, *, use_center_of_mass: bool) -> np.ndarray:
    weights = image + 1e-6 if use_center_of_mass else np.ones(image.shape)
    slices = []
    for axis, side in enumerate(image.shape):
        center = np.average(np.arange(side), weights=weights.sum(axis=1 - axis))
        offset = int(np.clip(round(_CANVAS_SIDE / 2 - center), 0, _CANVAS_SIDE - side))
        slices.append(slice(offset, offset + side))
    canvas = np.zeros((_CANVAS_SIDE, _CANVAS_SIDE), np.uint8)
    canvas[tuple(slices)] = image
    return canvas
