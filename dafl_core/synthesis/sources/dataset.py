"""`proxy`, `real` and `labels`: the images of --data, with their labels for `labels` only."""

import torch

from dafl_core.config.recipes import DatasetSourceConfig
from dafl_core.models.profiling import has_small_input
from dafl_core.synthesis.augmentation import apply_flip_and_shift, apply_random_crop
from dafl_core.synthesis.base import ImageBatch, ImageSource, SynthesisContext


class DatasetSource(ImageSource[DatasetSourceConfig]):
    def __init__(self, config: DatasetSourceConfig, context: SynthesisContext) -> None:
        assert context.images is not None
        super().__init__(config, context, replay_capacity=len(context.images))
        self.replay_buffer.add_images(torch.from_numpy(context.images).to(self.device))
        self._labels = None
        if config.requires_labels:
            assert context.labels is not None
            self._labels = torch.from_numpy(context.labels).long().to(self.device)

    def sample_batch(self, batch_size: int) -> ImageBatch:
        indices = self.replay_buffer.sample_indices(batch_size)
        images = self.replay_buffer.get_images(indices)
        if shape := self.context.frame_shape:
            # A large image gets the crops of `fast`, so that the two differ in their images alone.
            is_small = has_small_input(self.teacher)
            images = (
                apply_flip_and_shift(images) if is_small else apply_random_crop(images, shape[1:])
            )
        return ImageBatch(images, None if self._labels is None else self._labels[indices])
