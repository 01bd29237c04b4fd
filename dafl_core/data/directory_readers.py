"""Reader of image files that are labeled by their directories or by a table."""

from collections.abc import Iterator
from itertools import batched

import numpy as np

from dafl_core.config.metadata import ModelMetadata
from dafl_core.data.dataset import (
    ImageDataset,
    create_dark_images_warning,
    create_missing_channel_warning,
)
from dafl_core.data.file_selection import (
    FileContainer,
    FileOpener,
    FileSelection,
    find_common_prefix,
    split_path,
)
from dafl_core.data.image_decoding import (
    decode_image,
    infer_bit_depth,
    is_16_bit_color,
    is_16_bit_grayscale,
    open_image,
    read_pixels,
)
from dafl_core.data.label_table import read_table_labels
from dafl_core.data.labels import convert_labels_to_indices
from dafl_core.data.preprocessing import preprocess_for_teacher
from dafl_core.errors import DaflError, Message

# Bounds the time that opening a large dataset takes. Other files are validated when decoded.
_MAX_VALIDATED_HEADERS = 50_000
_MAX_RANGE_SAMPLES = 500


def open_image_files(
    container: FileContainer,
    selection: FileSelection,
    metadata: ModelMetadata,
    *,
    read_labels: bool,
) -> ImageDataset:
    image_names, labels = selection.image_names, None
    if read_labels and selection.label_table:
        labels = read_table_labels(selection.label_table, metadata)
    elif read_labels:
        labels = _infer_labels(container.path.name, selection, metadata)
    with container.open_files() as open_file:
        bit_depth, warnings = _inspect_images(open_file, selection, metadata)

    def read_image(open_file: FileOpener, name: str) -> np.ndarray:
        with open_file(name) as file:
            return preprocess_for_teacher(decode_image(file, name, bit_depth)[None], metadata)

    def iterate_batches(batch_size: int) -> Iterator[np.ndarray]:
        with container.open_files() as open_file:
            for names in batched(image_names, batch_size, strict=False):
                yield np.concatenate([read_image(open_file, name) for name in names])

    return ImageDataset(
        name=selection.name,
        size=len(image_names),
        labels=labels,
        class_names=metadata.class_names,
        iterate_batches=iterate_batches,
        warnings=selection.warnings + warnings,
    )


def _inspect_images(
    open_file: FileOpener, selection: FileSelection, metadata: ModelMetadata
) -> tuple[int, list[Message]]:
    """Validates the headers, and infers one bit depth for all the 16-bit files."""
    gray_16_bit: list[str] = []
    color_16_bit: list[str] = []
    other_names: list[str] = []
    has_fourth_channel = False
    for name in _sample_evenly(selection.image_names, _MAX_VALIDATED_HEADERS):
        with open_file(name) as file:
            image = open_image(file, name)
            has_fourth_channel |= image.has_transparency_data
            if is_16_bit_grayscale(image):
                gray_16_bit.append(name)
            else:
                (color_16_bit if is_16_bit_color(image) else other_names).append(name)

    if color_16_bit and _find_maximum(open_file, color_16_bit, stop_at=2**6) < 2**6:
        raise DaflError(
            t"The 16-bit color images in {selection.name} use at most 14 bits, so they would be "
            t"read as nearly black. Scale them to 8 or 16 bits."
        )
    warnings, bit_depth = [], 16
    if gray_16_bit:
        bit_depth = infer_bit_depth(_find_maximum(open_file, gray_16_bit, stop_at=2**14))
    if bit_depth < 16:
        warnings.append(
            Message(
                t"The 16-bit images in {selection.name} use only {bit_depth} bits, so "
                t"{2**bit_depth - 1:,} is read as white. If the teacher was trained on another "
                t"scale, save them as 8 bits on that scale."
            )
        )
    if other_names and 0 < (maximum := _find_maximum(open_file, other_names, stop_at=32)) < 32:
        warnings.append(create_dark_images_warning(selection.name, maximum))
    if metadata.input_shape[0] == 4 and not has_fourth_channel:
        warnings.append(create_missing_channel_warning(selection.name))
    return bit_depth, warnings


def _find_maximum(open_file: FileOpener, names: list[str], stop_at: int) -> int:
    """The largest color value in a sample of the files, or the first that reaches `stop_at`."""
    maximum = 0
    for name in _sample_evenly(names, _MAX_RANGE_SAMPLES):
        with open_file(name) as file:
            maximum = max(maximum, int(read_pixels(file, name)[..., :3].max()))
        if maximum >= stop_at:
            break
    return maximum


def _sample_evenly(names: list[str], max_count: int) -> list[str]:
    return names[:: -(-len(names) // max_count)]


def _infer_labels(
    dataset_name: str, selection: FileSelection, metadata: ModelMetadata
) -> np.ndarray:
    """An image's class is its first directory after the common prefix of all directories."""
    image_names = selection.image_names
    directories = [(dataset_name, *split_path(name)[:-1]) for name in image_names]
    unique_directories = set(directories)
    common_depth = len(find_common_prefix(unique_directories))
    # If all images are in one directory, that directory is their class.
    is_flat = len(unique_directories) == 1
    class_depth = common_depth - is_flat
    if any(len(parts) <= class_depth for parts in unique_directories):
        unlabeled_name = min(image_names, key=lambda name: len(split_path(name)))
        raise DaflError(
            t"{unlabeled_name} is outside the class directories. Move it into one, or remove it."
        )
    names = [parts[class_depth] for parts in directories]
    try:
        return convert_labels_to_indices(np.array(names), metadata, dataset_name)
    except DaflError as error:
        if not is_flat:
            raise
        raise selection.label_table_error or DaflError(
            t"The images in {names[0]} have no labels. Use one subdirectory for each class, add "
            t"a CSV file of file names and labels, or name this class in --classes."
        ) from error
