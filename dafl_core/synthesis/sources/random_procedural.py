"""`fast --without generator`: random samples from the procedural priors."""

import torch
from torch import Tensor

from dafl_core.config.recipes import RandomProceduralSourceConfig
from dafl_core.losses import LossTerms
from dafl_core.synthesis.augmentation import ReplayAugmentation
from dafl_core.synthesis.base import ImageBatch, ImageSource, SynthesisContext


class RandomProceduralSource[Config: RandomProceduralSourceConfig](ImageSource[Config]):
    def __init__(self, config: Config, context: SynthesisContext) -> None:
        super().__init__(config, context)
        self.prior_mixture = context.get_priors(config.probe_priors)
        self._random_priors = self.prior_mixture.cycle_priors()
        self._augmentation = ReplayAugmentation(
            affine_strength=config.replay_affine_strength,
            elastic=config.replay_elastic,
            photometric_mixing=self.prior_mixture.is_full_frame,
        )

    def update_generator(self) -> LossTerms:
        self.replay_buffer.add_images(self._render_random_images(self.generator_batch_size))
        return {}

    def sample_batch(self, batch_size: int) -> ImageBatch:
        replay_count = round(batch_size * self.config.replay_fraction)
        images = [self._augmentation(self.replay_buffer.sample_images(replay_count))]
        if replay_count < batch_size:
            images.append(self._render_random_images(batch_size - replay_count))
        return ImageBatch(torch.cat(images))

    def _render_random_images(self, count: int) -> Tensor:
        return next(self._random_priors).sample_images(count)
