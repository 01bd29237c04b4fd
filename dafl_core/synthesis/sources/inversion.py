"""`inversion`: pixels optimized to match the teacher's BatchNorm statistics (DeepInversion)."""

import torch

from dafl_core.config.sources import InversionSourceConfig
from dafl_core.losses import LossTerms, compute_total_variation, compute_weighted_sum
from dafl_core.synthesis.augmentation import apply_random_affine
from dafl_core.synthesis.base import ImageSource, SynthesisContext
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


class InversionSource(ImageSource[InversionSourceConfig]):
    def __init__(self, config: InversionSourceConfig, context: SynthesisContext) -> None:
        super().__init__(config, context)
        self._restart_schedule = RestartSchedule()

    def update_generator(self) -> LossTerms:
        self._restart_schedule.begin_update(self._restart_generator)
        images = self._pixel_logits.sigmoid()
        if self._restart_schedule.is_past(self.config.discarded_fraction) or not self.pool.training:
            self.add_synthesized_images(images)
        augmented_images = apply_random_affine(images, self.config.generator_affine_strength)
        with capture_batch_norm_losses(self.teacher) as batch_norm_losses:
            logits, _ = self.compute_teacher_outputs(augmented_images)
        terms = {
            "class": self.compute_target_class_loss(logits, self._target_classes),
            "statistics": average_layer_losses(batch_norm_losses),
            "roughness": compute_total_variation(images),
        }
        weights = {"class": 1, "statistics": self.config.batch_norm_weight, "roughness": 1}
        return apply_optimizer_step(self._optimizer, compute_weighted_sum(terms, weights), terms)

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
        return self.config.updates_per_batch
