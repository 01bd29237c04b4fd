"""`inversion`: pixels optimized to match the teacher's BatchNorm statistics (DeepInversion)."""

import torch

from dafl_core.config.recipes import InversionSourceConfig
from dafl_core.losses import LossTerms, compute_total_variation, compute_weighted_sum
from dafl_core.synthesis.augmentation import ReplayAugmentation, apply_random_affine
from dafl_core.synthesis.base import ImageBatch, ImageSource, SynthesisContext
from dafl_core.synthesis.batch_norm_statistics import (
    average_layer_losses,
    capture_batch_norm_losses,
)
from dafl_core.synthesis.optimization import (
    RestartSchedule,
    apply_optimizer_step,
    create_generator_optimizer,
)
from dafl_core.synthesis.spatial_basis import sample_smooth_noise

_LOSS_WEIGHTS = {"class": 1.0, "statistics": 40.0, "roughness": 1.0}
_WARMUP_FRACTION = 0.5  # of a restart interval, before images enter the replay buffer


class InversionSource(ImageSource[InversionSourceConfig]):
    def __init__(self, config: InversionSourceConfig, context: SynthesisContext) -> None:
        super().__init__(config, context)
        self._restart_schedule = RestartSchedule()
        self._augmentation = ReplayAugmentation(
            affine_strength=config.replay_affine_strength, photometric_mixing=True
        )

    def update_generator(self) -> LossTerms:
        self._restart_schedule.begin_update(self._restart_generator)
        images = self._pixel_logits.sigmoid()
        if self._restart_schedule.is_past(_WARMUP_FRACTION) or not self.replay_buffer:
            self.replay_buffer.add_images(images)
        augmented_images = apply_random_affine(images, self.config.generator_affine_strength)
        with capture_batch_norm_losses(self.teacher) as batch_norm_losses:
            logits, _ = self.compute_teacher_outputs(augmented_images)
        terms = {
            "class": self.compute_target_class_loss(logits, self._target_classes),
            "statistics": average_layer_losses(batch_norm_losses),
            "roughness": compute_total_variation(images),
        }
        return apply_optimizer_step(
            [self._optimizer], compute_weighted_sum(terms, _LOSS_WEIGHTS), terms
        )

    def sample_batch(self, batch_size: int) -> ImageBatch:
        return ImageBatch(self._augmentation(self.replay_buffer.sample_images(batch_size)))

    def _restart_generator(self) -> int:
        zeros = self.teacher.create_dummy_input(self.generator_batch_size)
        # Gradient steps on pixels change low frequencies slowly, so those start at random values.
        pixel_logits = sample_smooth_noise(zeros, 4) + 0.1 * torch.randn_like(zeros)
        self._pixel_logits = pixel_logits.requires_grad_()
        self._target_classes = torch.randint(
            self.teacher.class_count, (len(zeros),), device=self.device
        )
        self._optimizer = create_generator_optimizer(
            [self._pixel_logits], self.config.generator_learning_rate
        )
        return self.config.restart_interval
