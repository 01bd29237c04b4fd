"""`noise`: Gaussian noise, the lower baseline."""

import torch

from dafl_core.config.sources import NoiseSourceConfig
from dafl_core.synthesis.base import ImageSource
from dafl_core.synthesis.image_pool import ImageBatch, ImageOrigin, create_batch


class NoiseSource(ImageSource[NoiseSourceConfig]):
    def generate_batch(self, count: int) -> ImageBatch:
        # Standard normal after the teacher's input normalization.
        noise = torch.randn_like(self.teacher.create_dummy_input(count))
        batch = create_batch(noise * self.teacher.std + self.teacher.mean, ImageOrigin.NOISE)
        self.pool.training.add_batch(batch)
        return batch
