"""`paper`: the DCGAN generator of the DAFL authors' code, as a reference."""

import math

import torch
from torch import Tensor, nn

from dafl_core.config.metadata import ImageShape
from dafl_core.config.sources import DcganSourceConfig
from dafl_core.losses import LossTerms, compute_weighted_sum
from dafl_core.synthesis.base import ImageSource, SynthesisContext
from dafl_core.synthesis.image_pool import ImageBatch, ImageOrigin, create_batch
from dafl_core.synthesis.optimization import apply_optimizer_step

_LATENT_SIZE = 100


def create_dcgan_generator(shape: ImageShape) -> nn.Sequential:
    """Its output is in the teacher's normalized input space, not in pixels."""
    channel_count, height, width = shape
    initial_shape = (128, math.ceil(height / 4), math.ceil(width / 4))

    def create_upsampling_block(size: tuple[int, int], out_channels: int) -> list[nn.Module]:
        return [
            nn.Upsample(size),
            nn.Conv2d(128, out_channels, 3, padding=1),
            nn.BatchNorm2d(out_channels, eps=0.8),
            nn.LeakyReLU(0.2),
        ]

    return nn.Sequential(
        nn.Linear(_LATENT_SIZE, math.prod(initial_shape)),
        nn.Unflatten(1, initial_shape),
        nn.BatchNorm2d(128),
        *create_upsampling_block((2 * initial_shape[1], 2 * initial_shape[2]), 128),
        *create_upsampling_block((height, width), 64),
        nn.Conv2d(64, channel_count, 3, padding=1),
        nn.Tanh(),
        nn.BatchNorm2d(channel_count, affine=False),
    )


class DcganSource(ImageSource[DcganSourceConfig]):
    def __init__(self, config: DcganSourceConfig, context: SynthesisContext) -> None:
        super().__init__(config, context)
        self._generator = create_dcgan_generator(self.teacher.input_shape).to(self.device)
        self._optimizer = torch.optim.Adam(
            self._generator.parameters(), config.generator_learning_rate
        )

    def update_generator(self) -> LossTerms:
        images = self._generate_images(self.generator_batch_size)
        self._last_images = images.detach()
        self.add_synthesized_images(images)
        terms = self.compute_dafl_losses(*self.compute_teacher_outputs(images))
        return apply_optimizer_step(
            self._optimizer, compute_weighted_sum(terms, self.loss_weights), terms
        )

    def generate_batch(self, count: int) -> ImageBatch:
        is_reused = self.config.reuse_batch
        images = self._last_images[:count] if is_reused else self._generate_images(count)
        return create_batch(images, ImageOrigin.SYNTHESIZED)

    def _generate_images(self, count: int) -> Tensor:
        latents = torch.randn(count, _LATENT_SIZE, device=self.device)
        images: Tensor = self._generator(latents) * self.teacher.std + self.teacher.mean
        return images
