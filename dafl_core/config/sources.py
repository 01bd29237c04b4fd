"""The configs of the image sources, with every value that was tuned for them."""

import sys
from dataclasses import dataclass, replace
from typing import ClassVar

from dafl_core.config.metadata import ImageDomain, ImageShape

GENERATOR_LOSS_NAMES = ("onehot", "activation", "entropy")


@dataclass(frozen=True, kw_only=True)
class AugmentationConfig:
    """Of the images that are replayed from the pool. The defaults change nothing."""

    affine_strength: float = 0.0
    elastic_strength: float = 0.0
    uses_photometric_mixing: bool = False
    min_crop_area: float | None = None  # None: no random crop
    uses_flip_and_shift: bool = False
    mixup_fraction: float = 0.0  # of each batch
    uses_color_jitter: bool = False


CROP_AUGMENTATION = AugmentationConfig(min_crop_area=0.6)
# Resampling blurs most of a small image's detail.
SHIFT_AUGMENTATION = AugmentationConfig(uses_flip_and_shift=True)


@dataclass(frozen=True, kw_only=True)
class SourceConfig:
    """The values that every source has."""

    uses_generator: ClassVar[bool] = False  # whether --alpha, --beta and --onehot apply
    requires_images: ClassVar[bool] = False
    requires_labels: ClassVar[bool] = False
    requires_batch_norm: ClassVar[bool] = False
    image_domain: ClassVar[ImageDomain] = ImageDomain.SHAPES  # of the held-out split

    warmup_fraction: float = 0.0  # of the budget; it precedes the student's first step
    update_interval: int = 5  # student steps for each generator update
    replay_capacity: int = 20_000
    replay_fraction: float = 1.0  # of each batch; the other images are new
    augmentation: AugmentationConfig = AugmentationConfig()
    crop_shape: ImageShape | None = None  # of the training images, if they are photographs
    scores_priors: bool = True  # False: the procedural priors have equal weights

    def list_loss_names(self, beta: float) -> tuple[str, ...]:
        """The loss terms that the source reports for every teacher."""
        return GENERATOR_LOSS_NAMES if self.uses_generator else ()


@dataclass(frozen=True, kw_only=True)
class RandomProceduralSourceConfig(SourceConfig):
    replay_fraction: float = 0.65
    augmentation: AugmentationConfig = AugmentationConfig(affine_strength=0.4, elastic_strength=1)


@dataclass(frozen=True, kw_only=True)
class GuidedSourceConfig(SourceConfig):
    """The objective that `fast`'s two generators share."""

    uses_generator: ClassVar[bool] = True

    generator_learning_rate: float = 0.22
    generator_affine_strength: float = 0.15
    # Softened logits keep a gradient after the teacher is already confident.
    generator_temperature: float = 4.0
    uses_target_class_loss: bool = True
    full_target_beta: float = 5.0  # β / this is the fraction of samples with a target class
    batch_norm_weight: float = 100.0
    first_layer_weight_ratio: float = 1.0  # of the first BatchNorm layer's loss to the last one's

    def list_loss_names(self, beta: float) -> tuple[str, ...]:
        has_targets = self.uses_target_class_loss and beta > 0
        return GENERATOR_LOSS_NAMES + (("quota",) if has_targets else ())


@dataclass(frozen=True, kw_only=True)
class GuidedProceduralSourceConfig(RandomProceduralSourceConfig, GuidedSourceConfig):
    latent_noise_std: float = 0.35
    candidates_per_sample: int = 6  # rendered at a restart, to choose the initial latents
    discarded_fraction: float = 0.25  # of a restart interval, before images enter the pool


@dataclass(frozen=True, kw_only=True)
class PyramidSourceConfig(GuidedSourceConfig):
    image_domain: ClassVar[ImageDomain] = ImageDomain.PHOTOGRAPHS

    warmup_fraction: float = 0.27
    augmentation: AugmentationConfig = CROP_AUGMENTATION
    generator_learning_rate: float = 0.1
    generator_affine_strength: float = 0.4
    generator_uses_shifts: bool = False  # by whole pixels, in place of the affine transform
    generator_temperature: float = 10.0
    batch_norm_weight: float = 20.0
    first_layer_weight_ratio: float = 5.0  # the last layers' statistics are not those of crops
    total_variation_weight: float = 0.0
    updates_per_batch: int = 20
    initial_std: float = 0.22


SMALL_INPUT_PYRAMID = PyramidSourceConfig(
    warmup_fraction=0.12,
    update_interval=3,
    augmentation=replace(SHIFT_AUGMENTATION, mixup_fraction=0.5),
    generator_affine_strength=0,
    generator_uses_shifts=True,
    batch_norm_weight=60.0,
    initial_std=0.3,
)
# The class losses alone give adversarial patterns, and fill the image with even texture.
NO_BATCH_NORM_PYRAMID = PyramidSourceConfig(
    augmentation=replace(CROP_AUGMENTATION, uses_color_jitter=True),
    generator_affine_strength=1.0,
    total_variation_weight=2.0,
)


@dataclass(frozen=True, kw_only=True)
class ConvolutionalSourceConfig(SourceConfig):
    uses_generator: ClassVar[bool] = True

    update_interval: int = 3
    # Small, so that the student and the histogram follow the generator's recent distribution.
    replay_capacity: int = 5_000
    # It serves the generator's update too.
    augmentation: AugmentationConfig = AugmentationConfig(affine_strength=1, elastic_strength=1)
    generator_learning_rate: float = 0.03
    # The fractions by which each update shrinks the generator's weights before perturbing them.
    latent_restart_rate: float = 0.05
    shared_restart_rate: float = 0.02


@dataclass(frozen=True, kw_only=True)
class DcganSourceConfig(SourceConfig):
    uses_generator: ClassVar[bool] = True

    update_interval: int = 1
    replay_fraction: float = 0.0
    generator_learning_rate: float = 0.2
    reuse_batch: bool = True  # the student trains on the batch of the generator's update


@dataclass(frozen=True, kw_only=True)
class InversionSourceConfig(SourceConfig):
    requires_batch_norm: ClassVar[bool] = True

    update_interval: int = 2
    augmentation: AugmentationConfig = AugmentationConfig(
        affine_strength=0.7, uses_photometric_mixing=True
    )
    generator_learning_rate: float = 0.25
    generator_affine_strength: float = 0.15
    batch_norm_weight: float = 40.0
    updates_per_batch: int = 40
    discarded_fraction: float = 0.5  # of those updates, before images enter the pool


@dataclass(frozen=True, kw_only=True)
class NoiseSourceConfig(SourceConfig):
    replay_fraction: float = 0.0


@dataclass(frozen=True, kw_only=True)
class DatasetSourceConfig(SourceConfig):
    requires_images: ClassVar[bool] = True

    replay_capacity: int = sys.maxsize  # as many as the device holds


@dataclass(frozen=True, kw_only=True)
class LabeledDatasetSourceConfig(DatasetSourceConfig):
    requires_labels: ClassVar[bool] = True
