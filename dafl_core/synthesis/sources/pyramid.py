"""`fast` for photographs: pixel pyramids that are learned from the teacher alone."""

import itertools

import torch
from torch import Tensor, nn

from dafl_core.config.metadata import ImageShape
from dafl_core.config.sources import PyramidSourceConfig
from dafl_core.losses import LossTerms, compute_total_variation
from dafl_core.synthesis.augmentation import apply_random_affine, apply_random_shift
from dafl_core.synthesis.base import ImageSource, SynthesisContext
from dafl_core.synthesis.guidance import GuidedObjective
from dafl_core.synthesis.image_pool import ImageOrigin, create_batch
from dafl_core.synthesis.optimization import (
    RestartSchedule,
    apply_optimizer_step,
    create_generator_optimizer,
)
from dafl_core.synthesis.spatial_basis import create_interpolation_matrix

_INITIAL_CHROMA_FACTOR = 0.6
# Without these two gains, an update adds pixel noise and saturates the colors.
_FINEST_LEVEL_GAIN = 0.5
_CHROMA_GAIN = 0.5
# The two finest levels start with less noise, because few updates could not remove it.
_FINE_NOISE_FACTORS = (0.55, 0.3)


class PyramidGenerator(nn.Module):
    """Each image is the sigmoid of a sum of pixel grids, whose sides double from level to level."""

    def __init__(
        self, shape: ImageShape, count: int, initial_std: float, device: torch.device
    ) -> None:
        super().__init__()
        channel_count, height, width = shape
        levels = reversed(range(max(2, min(height, width).bit_length() - 1)))
        sizes = [(height >> level, width >> level) for level in levels]
        factors = (1,) * (len(sizes) - 2) + _FINE_NOISE_FACTORS

        def sample_grid(size: tuple[int, int]) -> Tensor:
            chroma = torch.randn(count, channel_count, *size, device=device)
            return torch.randn_like(chroma[:, :1]).add(chroma, alpha=_INITIAL_CHROMA_FACTOR)

        # Equal variance at each level gives the 1/f spectrum of natural images.
        self.grids = nn.ParameterList(
            initial_std * factor * sample_grid(size)
            for size, factor in zip(sizes, factors, strict=True)
        )
        self._upsampling_matrices = [
            [create_interpolation_matrix(*sides, device) for sides in zip(*pair, strict=True)]
            for pair in itertools.pairwise(sizes)
        ]

    def forward(self) -> Tensor:
        total, *grids = self.grids
        grids[-1] = _FINEST_LEVEL_GAIN * grids[-1]
        for grid, (rows, columns) in zip(grids, self._upsampling_matrices, strict=True):
            total = rows @ (total @ columns.T) + grid
        logits: Tensor = total.mean(dim=1, keepdim=True).lerp(total, _CHROMA_GAIN)
        return logits.sigmoid()


class PyramidSource(ImageSource[PyramidSourceConfig]):
    """Optimizes one batch at a time. When it is complete, its first image is held out."""

    def __init__(self, config: PyramidSourceConfig, context: SynthesisContext) -> None:
        super().__init__(config, context)
        self._objective = GuidedObjective(self)
        self._restart_schedule = RestartSchedule()
        self._pending_classes = torch.empty(0, dtype=torch.long, device=self.device)

    def update_generator(self) -> LossTerms:
        weights, schedule, config = self.loss_weights, self._restart_schedule, self.config
        schedule.begin_update(self._restart_generator)
        images = self._generator()
        views = apply_random_affine(images, config.generator_affine_strength)
        views = apply_random_shift(views) if config.generator_uses_shifts else views
        if views is not images and schedule.update_count % 2:
            views = views.flip(3)
        target_classes = self._target_classes[: self._objective.count_targeted_samples(weights)]
        loss, terms = self._objective.compute_loss(views, target_classes, weights)
        self.pool.pending_batch = create_batch(
            images, ImageOrigin.SYNTHESIZED, logits=self._objective.newest_logits
        )
        if config.total_variation_weight:
            terms["roughness"] = compute_total_variation(images)
            loss = loss + config.total_variation_weight * terms["roughness"]
        terms = apply_optimizer_step(self._optimizer, loss, terms)
        if schedule.update_count == schedule.interval:
            self._store_batch()
        return terms

    def fill_batch(self, batch_size: int) -> None:
        if not self.pool.training:  # the budget was too short for a complete batch
            self._store_batch()

    def fill_held_out_split(self, count: int) -> None:
        self.fill_batch(count)

    @torch.no_grad()
    def _store_batch(self) -> None:
        held_out_images, images = self._generator().tensor_split([1])
        self.pool.held_out.add_batch(create_batch(held_out_images, ImageOrigin.SYNTHESIZED))
        # Labeled once here, rather than in each snapshot.
        logits = self.context.device_config.compute_logits(self.teacher, images)
        self.pool.training.add_batch(create_batch(images, ImageOrigin.SYNTHESIZED, logits=logits))

    def _restart_generator(self) -> int:
        count, config = self.generator_batch_size, self.config
        # Every class is targeted once before any is repeated.
        while len(self._pending_classes) < count:
            order = torch.randperm(self.teacher.class_count, device=self.device)
            self._pending_classes = torch.cat([self._pending_classes, order])
        self._target_classes, self._pending_classes = self._pending_classes.tensor_split([count])
        shape = config.crop_shape or self.teacher.input_shape
        self._generator = PyramidGenerator(shape, count, config.initial_std, self.device)
        self._optimizer = create_generator_optimizer(
            self._generator.parameters(), config.generator_learning_rate
        )
        return config.updates_per_batch
