"""Decodes image files to 8-bit arrays."""

import warnings
from typing import IO

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin

from dafl_core.config import limits
from dafl_core.errors import DaflError

# An allowlist: Pillow decodes some other formats with external programs.
IMAGE_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
# HEIC, DNG and DICOM are listed so that they raise an error instead of being skipped.
IMAGE_SUFFIXES = (
    ".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm",
    ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".j2k", ".heic", ".heif", ".dng", ".dcm",
)  # fmt: skip
_BIT_DEPTHS = (8, 10, 12, 14, 16)


def open_image(file: IO[bytes], name: str) -> Image.Image:
    """Reads and validates the header only."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(file, formats=IMAGE_FORMATS)
    except Image.DecompressionBombError as error:
        raise DaflError(
            t"{name} has over {limits.MAX_IMAGE_PIXELS:,} pixels. Resize it."
        ) from error
    except (OSError, ValueError) as error:
        raise _create_decode_error(name) from error
    limits.check_limit(image.width * image.height, limits.MAX_IMAGE_PIXELS, name, "pixels")
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        _expose_fourth_band(image)
    return image


def is_16_bit_grayscale(image: Image.Image) -> bool:
    # Pillow opens a 16-bit PGM in its 32-bit mode.
    return image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")


def is_16_bit_color(image: Image.Image) -> bool:
    """Pillow keeps only the high byte of these. `image` must not be loaded yet."""
    tiles = getattr(image, "tile", [])
    return image.mode in ("RGB", "RGBA") and any(";16" in str(tile.args) for tile in tiles[:1])


def infer_bit_depth(maximum: int) -> int:
    """The smallest sensor bit depth that holds `maximum`."""
    return next(depth for depth in _BIT_DEPTHS if maximum < 2**depth)


def read_pixels(file: IO[bytes], name: str) -> np.ndarray:
    """uint8 or uint16 [H, W, C], with the EXIF orientation applied."""
    image = open_image(file, name)
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except (OSError, ValueError, SyntaxError) as error:
        raise _create_decode_error(name) from error
    if is_16_bit_grayscale(image):
        return np.asarray(image).astype(np.uint16)[..., None]
    if image.mode in ("I", "F"):
        raise DaflError(t"{name} has 32-bit pixels of no fixed range. Save it as 8 or 16 bits.")
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode == "L" else "RGB"
    return np.atleast_3d(np.asarray(image.convert(mode)))


def decode_image(file: IO[bytes], name: str, bit_depth: int | None = None) -> np.ndarray:
    """uint8 [H, W, C]. `bit_depth` applies to a 16-bit file; by default its pixels determine it."""
    pixels = read_pixels(file, name)
    if pixels.dtype == np.uint8:
        return pixels
    white_level = 2 ** (bit_depth or infer_bit_depth(int(pixels.max()))) - 1
    lookup_table = (np.arange(2**16) * 255 / white_level).round().clip(max=255).astype(np.uint8)
    return np.asarray(lookup_table[pixels])


def _expose_fourth_band(image: TiffImagePlugin.TiffImageFile) -> None:
    """Pillow discards a fourth band that is not marked as alpha, such as near infrared."""
    tags = image.tag_v2
    if (
        image.mode == "RGB"
        and tags.get(TiffImagePlugin.SAMPLESPERPIXEL) == 4
        and tags.get(TiffImagePlugin.EXTRASAMPLES) == (0,)
    ):
        tags[TiffImagePlugin.EXTRASAMPLES] = (2,)  # unassociated alpha
        image._setup()


def _create_decode_error(name: str) -> DaflError:
    return DaflError(t"{name} is not a readable image. Remove it, or save it as PNG or JPEG.")
