"""`noise`: Gaussian noise, the lower baseline."""

import torch

from dafl_core.config.recipes import NoiseSourceConfig
from dafl_core.synthesis.base import ImageBatch, ImageSource


class NoiseSource(ImageSource[NoiseSourceConfig]):
    def sample_batch(self, batch_size: int) -> ImageBatch:
        # Standard normal after the teacher's input normalization.
        noise = torch.randn_like(self.teacher.create_dummy_input(batch_size))
        images = noise * self.teacher.std + self.teacher.mean
        self.replay_buffer.add_images(images)
        return ImageBatch(images)
