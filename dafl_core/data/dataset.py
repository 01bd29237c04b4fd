"""The dataset type that every image reader returns."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from dafl_core.config.limits import MIN_CONCLUSIVE_IMAGE_COUNT
from dafl_core.errors import DaflError, Message

_READ_BATCH_SIZE = 256


@dataclass(frozen=True, kw_only=True)
class ImageDataset:
    """Images that are streamed from disk in order, one batch at a time."""

    name: str
    size: int
    labels: np.ndarray | None  # class indices [N], or bool [N, K] for a multi-label teacher
    class_names: tuple[str, ...] = ()  # the teacher's, which `labels` index
    # Takes a maximum batch size; yields uint8 [N, C, H, W] in the teacher's input shape.
    iterate_batches: Callable[[int], Iterator[np.ndarray]]
    warnings: list[Message] = field(default_factory=list)

    def iterate_indexed_batches(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yields each batch with its slice of the dataset."""
        start = 0
        for batch in self.iterate_batches(_READ_BATCH_SIZE):
            yield slice(start, start + len(batch)), batch
            start += len(batch)

    def create_subset_mask(self, count: int) -> np.ndarray:
        """Selects `count` images with a fixed seed; a prefix might hold only one class."""
        mask = np.zeros(self.size, dtype=bool)
        mask[np.random.default_rng(0).permutation(self.size)[:count]] = True
        return mask

    def select_images(self, mask: np.ndarray) -> ImageDataset:
        def iterate_batches(_batch_size: int) -> Iterator[np.ndarray]:
            batches = (batch[mask[indices]] for indices, batch in self.iterate_indexed_batches())
            return filter(len, batches)

        labels = None if self.labels is None else self.labels[mask]
        return replace(self, size=int(mask.sum()), labels=labels, iterate_batches=iterate_batches)

    def select_half(self) -> ImageDataset:
        """The images to select a student on, with classes in proportion."""
        assert self.labels is not None
        if self.size < MIN_CONCLUSIVE_IMAGE_COUNT:
            raise DaflError(
                t"--max-drop: expected at least {MIN_CONCLUSIVE_IMAGE_COUNT} labelled images to "
                t"select on and report on; {self.name} has {self.size}."
            )
        shuffled = np.random.default_rng(0).permutation(self.size)
        order = shuffled[np.lexsort(self.labels[shuffled].reshape(self.size, -1).T)]
        return self.select_images(np.isin(np.arange(self.size), order[::2]))

    def compute_hashes(self) -> np.ndarray:
        return np.concatenate([hash_images(batch) for _, batch in self.iterate_indexed_batches()])

    def exclude_images(self, selection_hashes: np.ndarray) -> ImageDataset:
        """Without the images on which a student was selected, whatever their file or position."""
        if not len(selection_hashes):
            return self
        if (mask := ~np.isin(self.compute_hashes(), selection_hashes)).all():
            return self
        if not mask.any():
            raise DaflError(
                t"--max-drop selected the student on every image of {self.name}. Give other images."
            )
        part = "half" if abs(mask.mean() - 0.5) < 0.05 else "part"
        return replace(self.select_images(mask), name=f"{self.name}, held-out {part}")

    def load_images(self, max_count: int) -> np.ndarray:
        """The images that `create_subset_mask(max_count)` selects."""
        mask = self.create_subset_mask(max_count)
        return np.concatenate(
            [batch[mask[indices]] for indices, batch in self.iterate_indexed_batches()]
        )


def hash_images(images: np.ndarray) -> np.ndarray:
    """uint64 [N], from the pixels of each image."""
    digests = (hashlib.sha256(image.tobytes()).digest()[:8] for image in images)
    return np.frombuffer(b"".join(digests), "<u8")


def create_dark_images_warning(dataset_name: str, maximum: int) -> Message:
    return Message(
        t"No pixel in {dataset_name} exceeds {maximum} of 255, so the images are nearly black. "
        t"If {maximum} is white, scale them to 255."
    )


def create_missing_channel_warning(dataset_name: str) -> Message:
    return Message(
        t"The teacher takes 4 channels, and the images in {dataset_name} have fewer, so the "
        t"fourth is constant at 255. Use 4-channel images."
    )
