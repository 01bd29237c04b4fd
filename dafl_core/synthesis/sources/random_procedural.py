"""`fast --without generator`: random samples from the procedural priors."""

from dafl_core.config.sources import RandomProceduralSourceConfig
from dafl_core.losses import LossTerms
from dafl_core.synthesis.base import ImageSource, SynthesisContext
from dafl_core.synthesis.image_pool import ImageBatch, ImageOrigin, create_batch


class RandomProceduralSource[Config: RandomProceduralSourceConfig](ImageSource[Config]):
    def __init__(self, config: Config, context: SynthesisContext) -> None:
        super().__init__(config, context)
        self._random_priors = context.get_priors().cycle_priors()

    def update_generator(self) -> LossTerms:
        self.pool.training.add_batch(self.generate_batch(self.generator_batch_size))
        return {}

    def generate_batch(self, count: int) -> ImageBatch:
        return create_batch(next(self._random_priors).sample_images(count), ImageOrigin.PROCEDURAL)
