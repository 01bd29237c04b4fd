"""Reader of the CIFAR-10 and CIFAR-100 batch files, in their Python and binary versions."""

import io
import pickle
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dafl_core.config import limits
from dafl_core.config.metadata import ModelMetadata
from dafl_core.data.array_readers import ChunkedArray, create_array_dataset
from dafl_core.data.dataset import ImageDataset
from dafl_core.data.file_validation import create_corruption_error, read_file_header
from dafl_core.errors import DaflError

_FILE_NAME_PATTERN = re.compile(r"(data_batch_\d+|test_batch|train|test)(\.bin)?")
_IMAGE_SHAPE = (3, 32, 32)
_IMAGE_BYTES = 3 * 32 * 32
_CIFAR100_COARSE_CLASS_COUNT = 20
_NUMPY_GLOBALS = ("_reconstruct", "_frombuffer", "ndarray", "dtype")


class _PickledObject:
    """Records the arguments and the state of a NumPy object, so that NumPy never sees them."""

    def __init__(self, *arguments: object) -> None:
        self.state: Any = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


class _BatchUnpickler(pickle.Unpickler):
    """Resolves no global to the function or class that it names."""

    def find_class(self, module_name: str, global_name: str) -> Any:
        if module_name.partition(".")[0] == "numpy" and global_name in _NUMPY_GLOBALS:
            # A subclass for each use, since a pickle can set attributes on a class.
            return type(global_name, (_PickledObject,), {})
        if (module_name, global_name) == ("_codecs", "encode"):  # bytes in protocol 2
            return lambda text, _encoding: str.encode(text, "latin1")
        raise DaflError(
            t"The CIFAR batch refers to {module_name}.{global_name}, which is not loaded because "
            t"it can execute code. Save the images with numpy.savez(path, images=…, labels=…)."
        )


def is_cifar_batch(file_name: str) -> bool:
    return bool(_FILE_NAME_PATTERN.fullmatch(file_name))


def open_cifar(
    name: str, paths: Sequence[Path], metadata: ModelMetadata, *, read_labels: bool
) -> ImageDataset:
    """One batch file is in memory at a time."""
    labels = np.concatenate([_read_batch(path, metadata.class_count)[1] for path in paths])

    def iterate_chunks(row_count: int) -> Iterator[np.ndarray]:
        for path in paths:
            pixels, _ = _read_batch(path, metadata.class_count)
            yield from ChunkedArray.from_array(pixels).iterate_chunks(row_count)

    images = ChunkedArray((len(labels), *_IMAGE_SHAPE), np.dtype(np.uint8), iterate_chunks)
    label_array = ChunkedArray.from_array(labels) if read_labels else None
    return create_array_dataset(name, images, label_array, metadata)


def _read_batch(path: Path, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """uint8 [N, 3, 32, 32], and labels [N]."""
    read_file_header(path, limits.GIB)
    content, is_coarse = path.read_bytes(), class_count == _CIFAR100_COARSE_CLASS_COUNT
    try:
        if path.suffix == ".bin":
            label_bytes = 1 if "batch" in path.name else 2  # CIFAR-100: coarse, then fine
            records = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + _IMAGE_BYTES)
            pixels, labels = (
                records[:, label_bytes:],
                records[:, 0 if is_coarse else label_bytes - 1],
            )
        else:
            pixels, labels = _unpickle_batch(content, is_coarse)
        return pixels.reshape(len(labels), *_IMAGE_SHAPE), labels.astype(np.int64)
    except DaflError:
        raise
    except Exception as error:  # a malformed pickle can raise any exception
        raise create_corruption_error(path.name) from error


def _unpickle_batch(content: bytes, is_coarse: bool) -> tuple[np.ndarray, np.ndarray]:
    batch = _BatchUnpickler(io.BytesIO(content), encoding="bytes").load()
    batch = {key.decode() if isinstance(key, bytes) else key: batch[key] for key in batch}
    buffer = next(item for item in batch["data"].state if isinstance(item, bytes | bytearray))
    labels = batch.get("labels") or batch["coarse_labels" if is_coarse else "fine_labels"]
    return np.frombuffer(buffer, np.uint8), np.fromiter(labels, np.int64)
