"""`fast` for full-frame images: pixel pyramids that are learned from the teacher alone."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dafl_core.config.metadata import ImageShape
from dafl_core.config.recipes import GuidedSourceConfig
from dafl_core.losses import LossTerms, compute_total_variation
from dafl_core.models.profiling import has_small_input
from dafl_core.synthesis.augmentation import (
    apply_flip_and_shift,
    apply_random_affine,
    apply_random_crop,
    apply_random_lighting,
    apply_random_shift,
    mix_adjacent_images,
)
from dafl_core.synthesis.base import ImageBatch, ImageSource, SynthesisContext
from dafl_core.synthesis.guidance import Guidance, GuidedObjective, count_targeted_samples
from dafl_core.synthesis.optimization import (
    RestartSchedule,
    apply_optimizer_step,
    create_generator_optimizer,
)
from dafl_core.synthesis.replay_buffer import (
    DEFAULT_CAPACITY,
    DisplayedImages,
    ReplayBuffer,
    convert_to_uint8,
)
from dafl_core.synthesis.spatial_basis import create_interpolation_matrix

_LEARNING_RATE = 0.1
_HELD_OUT_CAPACITY = 128
_INITIAL_CHROMA_FACTOR = 0.6
# Without these two gains, an update adds pixel noise and saturates the colors.
_FINEST_LEVEL_GAIN = 0.5
_CHROMA_GAIN = 0.5
# The two finest levels start with less noise, because few updates could not remove it.
_FINE_NOISE_FACTORS = (0.55, 0.3)
_EARLY_LAYER_EMPHASIS = 5.0  # the last layers' statistics are of whole images, not of crops
_TEMPERATURE = 10.0


@dataclass(frozen=True, kw_only=True)
class PyramidSettings:
    warmup_fraction: float = 0.27
    updates_per_batch: int = 20
    update_interval: int | None = None  # in student steps, if not the recipe's
    batch_norm_weight: float = 20.0
    roughness_weight: float = 0.0
    initial_std: float = 0.22
    affine_strength: float = 0.4  # in the generator's update; 0 shifts by whole pixels instead
    min_crop_area: float | None = 0.6  # of the student's images; None shifts by whole pixels
    mixed_fraction: float = 0.0  # of the student's batch
    varies_lighting: bool = False


_PHOTOGRAPH_SETTINGS = PyramidSettings()
# Resampling blurs most of a small image's detail.
_SMALL_IMAGE_SETTINGS = PyramidSettings(
    warmup_fraction=0.12,
    update_interval=3,
    batch_norm_weight=60.0,
    initial_std=0.3,
    affine_strength=0,
    min_crop_area=None,
    mixed_fraction=0.5,
)
# The class losses alone give adversarial patterns, and fill the frame with even texture.
_NO_BATCH_NORM_SETTINGS = PyramidSettings(
    roughness_weight=2.0, affine_strength=1.0, varies_lighting=True
)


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

    def forward(self, added_logits: Tensor | float = 0.0) -> Tensor:
        total, *grids = self.grids
        grids[-1] = _FINEST_LEVEL_GAIN * grids[-1]
        for grid, (rows, columns) in zip(grids, self._upsampling_matrices, strict=True):
            total = rows @ (total @ columns.T) + grid
        logits: Tensor = total.mean(dim=1, keepdim=True).lerp(total, _CHROMA_GAIN)
        return (logits + added_logits).sigmoid()


class PyramidSource(ImageSource[GuidedSourceConfig]):
    """Optimizes one batch at a time, and adds it to the replay buffer when it is complete."""

    replay_capacity = DEFAULT_CAPACITY

    def __init__(self, config: GuidedSourceConfig, context: SynthesisContext) -> None:
        assert context.frame_shape is not None
        super().__init__(
            config, context, self.replay_capacity, context.frame_shape, stores_logits=True
        )
        self._shape = context.frame_shape
        self._settings = self._select_settings()
        self.warmup_fraction = self._settings.warmup_fraction
        self.update_interval = self._settings.update_interval
        guidance = Guidance(
            temperature=_TEMPERATURE,
            batch_norm_weight=self._settings.batch_norm_weight,
            early_layer_emphasis=_EARLY_LAYER_EMPHASIS,
        )
        self._objective = GuidedObjective(self, guidance)
        self._held_out_buffer = ReplayBuffer(self._shape, self.device, _HELD_OUT_CAPACITY)
        self._restart_schedule = RestartSchedule()
        self._pending_classes = torch.empty(0, dtype=torch.long, device=self.device)

    def update_generator(self) -> LossTerms:
        weights, schedule, settings = self.loss_weights, self._restart_schedule, self._settings
        schedule.begin_update(self._restart_generator)
        images = views = self._generate_images()
        if self.config.generator_affine_strength:
            strength = settings.affine_strength
            views = (
                apply_random_affine(images, strength) if strength else apply_random_shift(images)
            )
            views = views.flip(3) if schedule.update_count % 2 else views
        target_classes = self._target_classes[: count_targeted_samples(self, weights)]
        loss, terms = self._objective.compute_loss(views, target_classes, weights)
        if settings.roughness_weight:
            terms["roughness"] = compute_total_variation(images)
            loss = loss + settings.roughness_weight * terms["roughness"]
        terms = apply_optimizer_step(self._optimizers, loss, terms)
        if schedule.update_count == schedule.interval:
            self._store_batch()
        return terms

    def sample_batch(self, batch_size: int) -> ImageBatch:
        if not self.replay_buffer:  # the budget was too short for a complete batch
            self._store_batch()
        images, settings = self.replay_buffer.sample_images(batch_size), self._settings
        if not self.config.replay_affine_strength:
            return ImageBatch(images)
        area = settings.min_crop_area
        images = apply_random_crop(images, min_area=area) if area else apply_flip_and_shift(images)
        if settings.mixed_fraction:
            is_mixed = torch.rand_like(images[:, :1, :1, :1]) < settings.mixed_fraction
            images = mix_adjacent_images(images).where(is_mixed, images)
        return ImageBatch(apply_random_lighting(images) if settings.varies_lighting else images)

    def sample_held_out_images(self, count: int) -> Tensor:
        """Images that no student trains on. They are mixed, as each alone is an easy example."""
        if not self._held_out_buffer:
            self._store_batch()
        return mix_adjacent_images(apply_random_crop(self._held_out_buffer.sample_images(count)))

    @torch.no_grad()
    def get_newest_images(self, count: int) -> DisplayedImages:
        """The batch that is being optimized, with the logits of its last update."""
        images = convert_to_uint8(self._generate_images()[:count])
        logits = self._objective.newest_logits[:count]
        return DisplayedImages(images.cpu().numpy(), logits.cpu().numpy())

    def _select_settings(self) -> PyramidSettings:
        if not self.context.has_batch_norm:
            return _NO_BATCH_NORM_SETTINGS
        return _SMALL_IMAGE_SETTINGS if has_small_input(self.teacher) else _PHOTOGRAPH_SETTINGS

    def _generate_images(self) -> Tensor:
        images: Tensor = self._generator()
        return images

    @torch.no_grad()
    def _store_batch(self) -> None:
        held_out_images, images = self._generate_images().tensor_split([1])
        self._held_out_buffer.add_images(held_out_images)
        # Labeled once here, rather than in each snapshot.
        logits = self.context.device_config.compute_logits(self.teacher, images)
        self.replay_buffer.add_images(images, logits)

    def _restart_generator(self) -> int:
        count = self.generator_batch_size
        # Every class is targeted once before any is repeated.
        while len(self._pending_classes) < count:
            order = torch.randperm(self.teacher.class_count, device=self.device)
            self._pending_classes = torch.cat([self._pending_classes, order])
        self._target_classes, self._pending_classes = self._pending_classes.tensor_split([count])
        self._generator = PyramidGenerator(
            self._shape, count, self._settings.initial_std, self.device
        )
        self._optimizers = [
            create_generator_optimizer(self._generator.parameters(), _LEARNING_RATE)
        ]
        return self._settings.updates_per_batch
