"""Readers of datasets that are stored as one array: .npz, IDX, or an array in memory."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from dafl_core.config import limits
from dafl_core.config.metadata import ModelMetadata
from dafl_core.data.dataset import (
    ImageDataset,
    create_dark_images_warning,
    create_missing_channel_warning,
)
from dafl_core.data.file_validation import create_corruption_error, read_file_header
from dafl_core.data.labels import convert_labels_to_indices
from dafl_core.data.preprocessing import preprocess_for_teacher
from dafl_core.data.splits import format_split_name, list_split_warnings, parse_split, select_split
from dafl_core.errors import DaflError, Message, format_truncated_list

_CHUNK_BYTES = 8 * 1024**2
_CHANNEL_COUNTS = (1, 3, 4)
# Words of .npz keys, in order of preference.
_IMAGE_WORDS = ("images", "image", "imgs", "img", "x", "data")
_LABEL_WORDS = ("labels", "label", "y", "targets", "target")
_MIN_WHITE_LEVEL = 32  # a lower maximum indicates standardized pixels or a few gray levels
GZIP_MAGIC = b"\x1f\x8b"
IDX_UINT8_MAGIC = b"\0\0\x08"
_CORRUPTION_ERRORS = (
    EOFError,
    ValueError,
    struct.error,
    zlib.error,
    zipfile.BadZipFile,
    RuntimeError,  # an encrypted member, or an unknown compression method
    gzip.BadGzipFile,
)

type _StreamOpener = Callable[[], AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True)
class ChunkedArray:
    """An array that is read in chunks along its first axis."""

    shape: tuple[int, ...]
    dtype: np.dtype
    iterate_chunks: Callable[[int], Iterator[np.ndarray]]  # takes the rows per chunk

    @classmethod
    def from_array(cls, array: np.ndarray) -> ChunkedArray:
        def iterate_chunks(row_count: int) -> Iterator[np.ndarray]:
            return (array[start : start + row_count] for start in range(0, len(array), row_count))

        return cls(array.shape, array.dtype, iterate_chunks)

    def read_all(self) -> np.ndarray:
        return next(self.iterate_chunks(self.shape[0]))


def open_npz(
    path: Path, members: list[str], metadata: ModelMetadata, split: str, *, read_labels: bool
) -> ImageDataset:
    image_members = _group_members_by_split(members, _IMAGE_WORDS)
    if not image_members:
        keys = (member.removesuffix(".npy") for member in members)
        raise DaflError(
            t"{path.name}: expected an array named images; got {format_truncated_list(keys)}. "
            t"Save it with numpy.savez(path, images=…, labels=…)."
        )
    label_members = _group_members_by_split(members, _LABEL_WORDS)
    labeled_splits = image_members.keys() & label_members.keys()
    # The test split of a competition has no labels.
    available = labeled_splits if read_labels and labeled_splits - {"train"} else image_members
    selected_split = select_split(path.name, available, split)
    label_member = label_members.get(selected_split)
    labels = _open_npy_member(path, label_member) if read_labels and label_member else None
    images = _open_npy_member(path, image_members[selected_split])
    name = format_split_name(path.name, selected_split, image_members)
    dataset = create_array_dataset(name, images, labels, metadata)
    split_warnings = list_split_warnings(path.name, selected_split, split)
    return replace(dataset, warnings=dataset.warnings + split_warnings)


def find_idx_labels(path: Path) -> Path | None:
    """The sibling file whose name has `labels-idx1` for `images-idx3`."""
    stem = re.sub("images(.)idx3", r"labels\1idx1", path.name.removesuffix(".gz"))
    candidates = [path.with_name(stem + suffix) for suffix in ("", ".gz")]
    return next((file for file in candidates if file.is_file() and "idx1" in stem), None)


def open_idx(path: Path, metadata: ModelMetadata, *, read_labels: bool) -> ImageDataset:
    images, label_path = _open_idx_array(path), find_idx_labels(path)
    labels = _open_idx_array(label_path) if label_path and read_labels else None
    return create_array_dataset(path.name, images, labels, metadata)


def create_array_dataset(
    name: str, images: ChunkedArray, labels: ChunkedArray | None, metadata: ModelMetadata
) -> ImageDataset:
    size = images.shape[0] if images.shape else 0
    if size == 0:
        raise DaflError(t"{name} contains no images. Check the file.")
    limits.check_limit(size, limits.MAX_IMAGE_COUNT, name, "images")
    if labels is not None and labels.shape[:1] != (size,):
        raise DaflError(
            t"{name}: expected one label for each of {size:,} images; "
            t"got labels of shape {list(labels.shape)}."
        )
    to_channels_last = _infer_layout_transform(name, images.shape[1:], metadata)
    values_per_image = math.prod(images.shape[1:])
    limits.check_limit(
        values_per_image, limits.MAX_IMAGE_PIXELS, Message(t"An image in {name}"), "pixels"
    )
    max_chunk_rows = max(1, _CHUNK_BYTES // (values_per_image * images.dtype.itemsize))
    scale, warnings = None, []
    if images.dtype != np.uint8:
        scale = _infer_pixel_scale(name, images, max_chunk_rows)
    elif (maximum := _find_uint8_maximum(images, max_chunk_rows)) == 1:
        scale = 255.0  # binary images
    elif 0 < maximum < _MIN_WHITE_LEVEL:
        warnings.append(create_dark_images_warning(name, maximum))
    channel_count = to_channels_last(np.empty((0, *images.shape[1:]))).shape[3]
    if channel_count < metadata.input_shape[0] == 4:
        warnings.append(create_missing_channel_warning(name))

    def iterate_batches(batch_size: int) -> Iterator[np.ndarray]:
        for chunk in images.iterate_chunks(min(batch_size, max_chunk_rows)):
            pixels = chunk if scale is None else (chunk.astype(np.float32) * scale).round()
            batch = to_channels_last(pixels.astype(np.uint8, copy=False))
            yield preprocess_for_teacher(batch, metadata)

    class_indices = None
    if labels is not None:
        class_indices = convert_labels_to_indices(labels.read_all(), metadata, name)
    return ImageDataset(
        name=name,
        size=size,
        labels=class_indices,
        class_names=metadata.class_names,
        iterate_batches=iterate_batches,
        warnings=warnings,
    )


def _group_members_by_split(members: list[str], words: tuple[str, ...]) -> dict[str | None, str]:
    """The members whose key is one of `words`, alone or joined to a split, as in `x_val`."""
    members_by_split: dict[str | None, str] = {}
    for word in words:
        for member in members:
            key = member.removesuffix(".npy").lower()
            match = re.fullmatch(rf"{word}(?:_?([a-z]+))?|([a-z]+?)_?{word}", key)
            qualifier = match and (match[1] or match[2])
            if match and (not qualifier or parse_split(qualifier)):
                members_by_split.setdefault(parse_split(qualifier or ""), member)
    return members_by_split


def _infer_layout_transform(
    name: str, shape: tuple[int, ...], metadata: ModelMetadata
) -> Callable[[np.ndarray], np.ndarray]:
    """The function that arranges a batch of images of `shape` as [N, H, W, C]."""
    if len(shape) == 1 and (side := math.isqrt(shape[0])) > 1 and side * side == shape[0]:
        return lambda batch: batch.reshape(len(batch), side, side, 1)
    if len(shape) == 2 and 0 not in shape:
        return lambda batch: batch[..., None]
    if len(shape) == 3 and 0 not in shape:
        is_channels_first = shape[0] in _CHANNEL_COUNTS
        is_channels_last = shape[2] in _CHANNEL_COUNTS
        if is_channels_last and not is_channels_first:
            return lambda batch: batch
        if is_channels_first and not is_channels_last:
            return lambda batch: batch.transpose(0, 2, 3, 1)
    raise DaflError(
        t"{name}: cannot infer the height, width and channel axes of the image shape "
        t"{list(shape)}. Save [N, H, W] or [N, H, W, {metadata.input_shape[0]}]."
    )


def _find_uint8_maximum(images: ChunkedArray, max_chunk_rows: int) -> int:
    """Stops at the first chunk that shows the full range to be in use."""
    maximum = 0
    for chunk in images.iterate_chunks(min(max_chunk_rows, 256)):
        if (maximum := max(maximum, int(chunk.max()))) >= _MIN_WHITE_LEVEL:
            break
    return maximum


def _infer_pixel_scale(name: str, images: ChunkedArray, chunk_rows: int) -> float:
    """The factor that maps the pixels to 0..255, from one pass over them."""
    if images.dtype.kind not in "biuf":
        raise DaflError(t"{name}: expected numeric images; got {images.dtype}. Check the file.")
    minimum, maximum = 0.0, 0.0
    for chunk in images.iterate_chunks(chunk_rows):
        minimum, maximum = np.minimum(minimum, chunk.min()), np.maximum(maximum, chunk.max())
    if minimum >= -0.001 and maximum <= 1.001:
        return 255.0
    if minimum >= 0 and _MIN_WHITE_LEVEL <= maximum <= 255:
        return 1.0
    raise DaflError(
        t"The pixels in {name} range from {minimum:g} to {maximum:g}, so their scale is unknown. "
        t"Save them before normalization, from 0 to 1 or from 0 to 255."
    )


@contextmanager
def _open_reporting_corruption(name: str, open_stream: _StreamOpener) -> Iterator[IO[bytes]]:
    try:
        with open_stream() as file:
            yield file
    except _CORRUPTION_ERRORS as error:
        raise create_corruption_error(name) from error


def _create_streamed_array(
    name: str, open_stream: _StreamOpener, offset: int, shape: tuple[int, ...], dtype: np.dtype
) -> ChunkedArray:
    limits.check_limit(math.prod(shape) * dtype.itemsize, limits.MAX_UNPACKED_BYTES, name, "bytes")

    def iterate_chunks(row_count: int) -> Iterator[np.ndarray]:
        with _open_reporting_corruption(name, open_stream) as file:
            file.seek(offset)
            for start in range(0, shape[0], row_count):
                chunk_shape = (min(row_count, shape[0] - start), *shape[1:])
                content = file.read(math.prod(chunk_shape) * dtype.itemsize)
                yield np.frombuffer(content, dtype).reshape(chunk_shape)

    return ChunkedArray(shape, dtype, iterate_chunks)


def _open_npy_member(path: Path, member: str) -> ChunkedArray:
    @contextmanager
    def open_stream() -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(path) as archive, archive.open(member) as file:
            yield file

    with _open_reporting_corruption(path.name, open_stream) as file:
        npy_format = np.lib.format
        read_header = (
            npy_format.read_array_header_1_0
            if npy_format.read_magic(file) == (1, 0)
            else npy_format.read_array_header_2_0
        )
        shape, is_fortran_order, dtype = read_header(file)
        if dtype.hasobject:
            raise DaflError(
                t"{member} in {path.name} contains pickled objects, which can execute code. "
                t"Save one numeric array, or use a directory for images of different sizes."
            )
        if is_fortran_order:
            # No image is contiguous, so the array cannot be streamed.
            byte_count = math.prod(shape) * dtype.itemsize
            limits.check_limit(byte_count, limits.GIB, member, "bytes in Fortran order")
            array = np.frombuffer(file.read(), dtype).reshape(shape, order="F")
            return ChunkedArray.from_array(array)
        return _create_streamed_array(path.name, open_stream, file.tell(), shape, dtype)


def _open_idx_array(path: Path) -> ChunkedArray:
    is_gzipped = read_file_header(path, limits.MAX_DATASET_BYTES).startswith(GZIP_MAGIC)
    open_stream: _StreamOpener = partial(gzip.open if is_gzipped else open, path, "rb")  # type: ignore[assignment]
    with _open_reporting_corruption(path.name, open_stream) as file:
        magic = file.read(4)
        if len(magic) < 4 or not magic.startswith(IDX_UINT8_MAGIC):
            raise DaflError(
                t"{path.name} is not an image dataset. Use an .npz, IDX or CSV file, or a "
                t"directory or zip of images. Extract a tar archive first."
            )
        axis_count = magic[3]
        shape = struct.unpack(f">{axis_count}I", file.read(4 * axis_count))
        return _create_streamed_array(
            path.name, open_stream, file.tell(), shape, np.dtype(np.uint8)
        )
