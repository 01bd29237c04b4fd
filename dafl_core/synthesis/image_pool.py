"""The images of a run. Sources fill the pool; training, the search and int8 read it."""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dafl_core.config.metadata import ImageDomain, ImageShape
from dafl_core.config.sources import SourceConfig
from dafl_core.models.device import get_replay_bytes
from dafl_core.synthesis.augmentation import apply_mask_mixup, apply_random_crop, augment_images

MAX_SPLIT_SIZE = 1024  # of the calibration and held-out splits
_STORED_PIXEL_COUNT, _MIN_STORED_COUNT, _MAX_STORED_COUNT = 2**20, 8, 256


class ImageOrigin(IntEnum):
    NOISE = 0
    PROCEDURAL = 1
    SYNTHESIZED = 2  # optimized against the teacher
    REAL = 3


class ImageBatch(NamedTuple):
    images: Tensor  # [N, C, H, W]: floats from 0 to 1, or uint8
    origins: Tensor  # [N], of ImageOrigin
    # Integers that replace the teacher's logits as targets: [N], or [N, K] if multi-label.
    labels: Tensor | None = None
    logits: Tensor | None = None  # the teacher's, if they are known


class DisplayedImages(NamedTuple):
    images: np.ndarray  # uint8 [N, C, H, W]
    logits: np.ndarray | None = None


def convert_to_uint8(images: Tensor) -> Tensor:
    if not images.is_floating_point():
        return images
    return (images.detach() * 255).round_().clamp_(0, 255).to(torch.uint8)


def create_batch(images: Tensor, origin: ImageOrigin, **columns: Tensor | None) -> ImageBatch:
    origins = images.new_full([len(images)], origin, dtype=torch.uint8)
    return ImageBatch(images.detach(), origins, **columns)


def get_stored_count(shape: ImageShape) -> int:
    """How many images of a split calibrate int8 or estimate an error, and are stored."""
    count = _STORED_PIXEL_COUNT / math.prod(shape[1:])
    return int(np.clip(count, _MIN_STORED_COUNT, _MAX_STORED_COUNT))


def pad_to_shape(images: Tensor, shape: ImageShape) -> np.ndarray:
    """uint8 [N, *shape]. Reflection keeps the scale at which a crop was learned."""
    margins = [shape[axis] - images.shape[1 + axis] for axis in (2, 1)]
    padding = [side for margin in margins for side in (margin // 2, margin - margin // 2)]
    return convert_to_uint8(functional.pad(images, padding, "reflect")).cpu().numpy()


class ImageSplit:
    """A ring buffer of uint8 pixels. `capacity` is reduced to the device's share of memory."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._added_count = capacity, 0
        self._columns: dict[str, Tensor] = {}  # by field of ImageBatch

    def __len__(self) -> int:
        return min(self._added_count, self._capacity)

    def add_batch(self, batch: ImageBatch) -> None:
        """Every batch must have the same optional fields."""
        batch = batch._replace(images=convert_to_uint8(batch.images))
        columns = {name: rows for name, rows in batch._asdict().items() if rows is not None}
        count, device = len(batch.images), batch.images.device
        if not self._columns:
            row_bytes = sum(
                rows[0].nbytes for rows in (batch.images, batch.logits) if rows is not None
            )
            self._capacity = min(self._capacity, get_replay_bytes(device) // row_bytes)
            self._columns = {
                name: rows.new_empty(self._capacity, *rows.shape[1:])
                for name, rows in columns.items()
            }
        indices = torch.arange(self._added_count, self._added_count + count, device=device)
        for name, rows in columns.items():
            self._columns[name][indices % self._capacity] = rows
        self._added_count += count

    def get_batch(self, indices: Tensor) -> ImageBatch:
        """With pixels from 0 to 1."""
        columns = {
            name: rows.index_select(0, indices.to(rows.device))
            for name, rows in self._columns.items()
        }
        return ImageBatch(columns.pop("images").float().div_(255), **columns)

    def select_images(self, max_count: int) -> Tensor:
        """Evenly spaced, in their order."""
        indices = torch.linspace(0, len(self) - 1, min(max_count, len(self)))
        return self.get_batch(indices.round().long()).images

    def sample_batch(self, count: int) -> ImageBatch:
        """Uniform, with replacement. Even indices come first, so the halves share few images."""
        indices = torch.randint(len(self), (count,), device=self._columns["images"].device)
        return self.get_batch(indices[(indices % 2).argsort(stable=True)])

    def count_images(self, origin: ImageOrigin) -> int:
        return int((self._columns["origins"][: len(self)] == origin).sum()) if self else 0

    def sample_for_display(self, max_count: int) -> DisplayedImages:
        """Without replacement. Does not use torch's RNG, so training is unaffected."""
        indices = np.random.default_rng(self._added_count).permutation(len(self))[:max_count]
        return self._get_displayed_images(torch.from_numpy(indices))

    def get_newest_images(self, count: int) -> DisplayedImages:
        """The last `count` images that were added, or all if fewer, the oldest first."""
        indices = torch.arange(self._added_count - min(count, len(self)), self._added_count)
        return self._get_displayed_images(indices % self._capacity)

    def _get_displayed_images(self, indices: Tensor) -> DisplayedImages:
        columns = (self._columns[name] for name in DisplayedImages._fields if name in self._columns)
        return DisplayedImages(*(rows[indices].cpu().numpy() for rows in columns))


class ImagePool:
    """No student trains on `held_out`. `calibration` holds samples of training batches."""

    def __init__(self, config: SourceConfig) -> None:
        self.image_domain, self.crop_shape = config.image_domain, config.crop_shape
        self._augmentation = config.augmentation
        self.training = ImageSplit(config.replay_capacity)
        self.calibration = ImageSplit(MAX_SPLIT_SIZE)
        self.held_out = ImageSplit(MAX_SPLIT_SIZE)
        # New images, which the next training batch takes unaugmented and unrounded.
        self.queued_batch: ImageBatch | None = None
        # Images that are still being optimized. They are only displayed.
        self.pending_batch: ImageBatch | None = None

    def sample_batch(self, batch_size: int) -> ImageBatch:
        """Augmented images of `training`, followed by `queued_batch`."""
        queued, self.queued_batch = self.queued_batch, None
        if queued and len(queued.images) >= batch_size:
            return queued
        batch = self.training.sample_batch(batch_size - (len(queued.images) if queued else 0))
        images = augment_images(batch.images, self._augmentation, self.crop_shape)
        if not queued:
            return ImageBatch(images, batch.origins, batch.labels)
        origins = torch.cat([batch.origins, queued.origins])
        return ImageBatch(torch.cat([images, queued.images]), origins)

    def sample_held_out_images(self, count: int) -> Tensor:
        """Photographs are mixed, as each alone is an easy example. Others may be fewer."""
        if self.image_domain is ImageDomain.PHOTOGRAPHS:
            return apply_mask_mixup(apply_random_crop(self.held_out.sample_batch(count).images))
        return self.held_out.select_images(count)

    def get_calibration_images(self, shape: ImageShape) -> np.ndarray:
        """Those that calibrate int8, in the input's `shape`. Each call gives the same."""
        return pad_to_shape(self.calibration.select_images(get_stored_count(shape)), shape)

    def sample_held_out_inputs(self, shape: ImageShape) -> np.ndarray:
        return pad_to_shape(self.sample_held_out_images(get_stored_count(shape)), shape)

    def sample_for_display(self, max_count: int) -> DisplayedImages:
        if self.training:
            return self.training.sample_for_display(max_count)
        return self.get_newest_images(max_count)

    def get_newest_images(self, count: int) -> DisplayedImages:
        if (batch := self.pending_batch) is None:
            return self.training.get_newest_images(count)
        split = ImageSplit(len(batch.images))
        split.add_batch(batch)
        return split.get_newest_images(count)
