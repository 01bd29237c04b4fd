"""The dataset type that every image reader returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from dafl_core.errors import DaflError, Message

_READ_BATCH_SIZE = 256
_MIN_SPLIT_SIZE = 100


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

    def split_in_halves(self) -> tuple[ImageDataset, ImageDataset]:
        """One half to select a student on and one to report on, with classes in proportion."""
        assert self.labels is not None
        if self.size < _MIN_SPLIT_SIZE:
            raise DaflError(
                t"--max-drop: expected at least {_MIN_SPLIT_SIZE} labelled images to select on "
                t"and report on; {self.name} has {self.size}."
            )
        shuffled = np.random.default_rng(0).permutation(self.size)
        order = shuffled[np.lexsort(self.labels[shuffled].reshape(self.size, -1).T)]
        mask = np.isin(np.arange(self.size), order[::2])
        report_half = replace(self.select_images(~mask), name=f"{self.name}, held-out half")
        return self.select_images(mask), report_half

    def load_images(self, max_count: int) -> np.ndarray:
        """The images that `create_subset_mask(max_count)` selects."""
        mask = self.create_subset_mask(max_count)
        return np.concatenate(
            [batch[mask[indices]] for indices, batch in self.iterate_indexed_batches()]
        )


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
