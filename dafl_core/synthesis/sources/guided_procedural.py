"""`fast` for small images: renderer latents optimized against the teacher, and random ones."""

import torch
from torch import Tensor, nn

from dafl_core.config.metadata import ImageShape
from dafl_core.config.sources import GuidedProceduralSourceConfig
from dafl_core.losses import LossTerms
from dafl_core.synthesis.augmentation import apply_random_affine, flatten_object_textures
from dafl_core.synthesis.base import SynthesisContext
from dafl_core.synthesis.guidance import GuidedObjective
from dafl_core.synthesis.optimization import (
    RestartSchedule,
    apply_optimizer_step,
    create_generator_optimizer,
)
from dafl_core.synthesis.priors import ImagePrior
from dafl_core.synthesis.renderers import get_texture_frequency_count
from dafl_core.synthesis.sources.random_procedural import RandomProceduralSource
from dafl_core.synthesis.spatial_basis import create_cosine_basis


class LatentMixtureGenerator(nn.Module):
    """A Gaussian mixture in a renderer's latent space, with a DCT residual for each component."""

    def __init__(self, prior: ImagePrior, initial_means: Tensor, shape: ImageShape) -> None:
        super().__init__()
        self.prior = prior
        self.means = nn.Parameter(initial_means)  # [N, latent_size]
        scale, device = prior.renderer.residual_scale, initial_means.device
        count = get_texture_frequency_count(shape) if scale else 0
        attenuation = scale / (1 + torch.arange(count, device=device) / 6)
        self.row_basis, self.column_basis = (
            create_cosine_basis(side, count, device) * attenuation for side in shape[1:]
        )
        self.residual_coefficients = nn.Parameter(
            initial_means.new_zeros(len(initial_means), shape[0], count, count)
        )

    def forward(self, noise: Tensor) -> Tensor:
        """The images before the prior's colors are applied."""
        images = self.prior.renderer(self.means + noise)
        if self.prior.renderer.residual_scale:
            # In logit space, the residual changes the object and barely a saturated background.
            residual = self.row_basis @ (self.residual_coefficients @ self.column_basis.T) / 3
            pixel_logits = images.clamp(0.02, 0.98).logit() + residual
            images = (pixel_logits.sigmoid() * 1.04 - 0.02).clamp(0, 1)
        return images


class GuidedProceduralSource(RandomProceduralSource[GuidedProceduralSourceConfig]):
    def __init__(self, config: GuidedProceduralSourceConfig, context: SynthesisContext) -> None:
        super().__init__(config, context)
        self._guided_priors = context.get_priors().cycle_priors()
        self._objective = GuidedObjective(self)
        self._restart_schedule = RestartSchedule()

    def update_generator(self) -> LossTerms:
        weights, schedule = self.loss_weights, self._restart_schedule
        targeted_count = self._objective.count_targeted_samples(weights)
        schedule.begin_update(lambda: self._restart_generator(targeted_count))
        prior = self._generator.prior
        images = self._generator(
            self.config.latent_noise_std * torch.randn_like(self._generator.means)
        )
        # The first generator discards nothing, because the student has no other images yet.
        is_first_generator = len(self.pool.training) < schedule.update_count * len(images)
        if is_first_generator or schedule.is_past(self.config.discarded_fraction):
            # The class losses exaggerate the contrast within an object.
            flattens = prior.renderer.is_textured_object
            stored_images = flatten_object_textures(images.detach()) if flattens else images
            self.add_synthesized_images(prior.apply_colors(stored_images))

        target_classes = self._target_classes[:targeted_count]
        views = self._augment_images(prior.apply_colors(images))
        loss, terms = self._objective.compute_loss(views, target_classes, weights)
        return apply_optimizer_step(self._optimizer, loss, terms)

    def _augment_images(self, images: Tensor) -> Tensor:
        # The augmentation prevents adversarial patterns from lowering the loss.
        return apply_random_affine(images, self.config.generator_affine_strength)

    @torch.no_grad()
    def _restart_generator(self, targeted_count: int) -> int:
        """Initializes each targeted sample with a candidate that scores high for its class."""
        prior, batch_size = next(self._guided_priors), self.generator_batch_size
        candidates = prior.sample_latents(self.config.candidates_per_sample * batch_size)
        logits = torch.cat(
            [
                self.compute_teacher_outputs(self._augment_images(prior.render_images(latents)))[0]
                for latents in candidates.split(batch_size)
            ]
        )
        # Every sample gets a class, because β may rise before the next restart.
        class_count = self.teacher.class_count
        indices = torch.arange(batch_size, device=self.device)
        class_order = torch.randperm(class_count, device=self.device)
        self._target_classes = class_order[indices % class_count]
        indices = indices[:targeted_count]
        # [candidates, targeted_count]; the k-th sample of a class takes its k-th best candidate.
        scores = (logits / self.config.generator_temperature).log_softmax(dim=1)
        scores = scores[:, self._target_classes[:targeted_count]]
        selected = scores.argsort(dim=0, descending=True)[indices // class_count, indices]
        means = torch.cat([candidates[selected], prior.sample_latents(batch_size - targeted_count)])
        self._generator = LatentMixtureGenerator(prior, means, self.teacher.input_shape)
        self._optimizer = create_generator_optimizer(
            self._generator.parameters(), self.config.generator_learning_rate
        )
        return prior.renderer.restart_interval
