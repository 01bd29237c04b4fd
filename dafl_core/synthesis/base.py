"""The base class of the sources, which fill an ImagePool."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dafl_core.config.sources import SourceConfig
from dafl_core.losses import LossTerms, compute_generator_losses
from dafl_core.models.classifier import Classifier
from dafl_core.models.device import DeviceConfig
from dafl_core.models.hooks import HookPoint, capture_activations
from dafl_core.synthesis.image_pool import (
    MAX_SPLIT_SIZE,
    ImageBatch,
    ImageOrigin,
    ImagePool,
    ImageSplit,
    create_batch,
)
from dafl_core.synthesis.priors import PriorMixture

# By loss name: `onehot`, `activation` (α) and `entropy` (β).
type GeneratorLossWeights = Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class SynthesisContext:
    """Everything that a source can access. It holds no evaluation data."""

    teacher: Classifier
    feature_hook_point: HookPoint
    device_config: DeviceConfig
    initial_loss_weights: GeneratorLossWeights
    get_priors: Callable[[], PriorMixture]  # the first call builds the mixture
    images: np.ndarray | None = None  # uint8 [N, C, H, W], if the source `requires_images`
    labels: np.ndarray | None = None  # as in ImageBatch, if the source `requires_labels`


class ImageSource[Config: SourceConfig]:
    def __init__(self, config: Config, context: SynthesisContext) -> None:
        self.config, self.context = config, context
        self.pool = ImagePool(config)
        self.teacher, self.device = context.teacher, context.device_config.device
        self.generator_batch_size = context.device_config.batch_size
        # Another thread may assign this, so an update reads it once.
        self.loss_weights = context.initial_loss_weights

    def update_generator(self) -> LossTerms:
        """One update against the teacher; it precedes the first batch. The terms are unweighted."""
        return {}

    def generate_batch(self, count: int) -> ImageBatch:
        """New images for a training batch, if `replay_fraction` is below 1."""
        raise NotImplementedError

    @torch.no_grad()
    def fill_batch(self, batch_size: int) -> None:
        """Adds what the pool lacks for its next training batch."""
        if count := batch_size - round(batch_size * self.config.replay_fraction):
            self.pool.queued_batch = self.generate_batch(count)

    def fill_calibration_split(self, count: int, *, updates_generator: bool = False) -> None:
        """Replaces it. In a single batch, the two halves derive from different images."""
        split = self.pool.calibration = ImageSplit(MAX_SPLIT_SIZE)
        batch_size = self.context.device_config.batch_size if updates_generator else count
        while len(split) < count:
            if updates_generator:
                self.update_generator()
            self.fill_batch(size := min(batch_size, count - len(split)))
            split.add_batch(self.pool.sample_batch(size))

    @torch.no_grad()
    def fill_held_out_split(self, count: int) -> None:
        """Procedural, as a source that covers little of the input space would bias the estimate."""
        if (missing_count := count - len(self.pool.held_out)) > 0:
            self.pool.held_out.add_batch(self.sample_priors(missing_count))

    def sample_priors(self, count: int) -> ImageBatch:
        return create_batch(self.context.get_priors().sample_images(count), ImageOrigin.PROCEDURAL)

    def add_synthesized_images(self, images: Tensor) -> None:
        self.pool.training.add_batch(create_batch(images, ImageOrigin.SYNTHESIZED))

    def compute_teacher_outputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The teacher's logits and features, differentiable with respect to `images`."""
        hook_point = self.context.feature_hook_point
        # The clone protects the features from a later in-place activation.
        with capture_activations(
            self.teacher, [hook_point], lambda _, activation: activation.clone()
        ) as activations:
            logits = self.context.device_config.compute_logits(self.teacher, images)
        return logits, activations[hook_point]

    def compute_dafl_losses(self, logits: Tensor, features: Tensor) -> LossTerms:
        """The one-hot, activation and entropy terms, for the teacher's form of output."""
        return compute_generator_losses(logits, features, multi_label=self.teacher.is_multi_label)

    def compute_target_class_loss(self, logits: Tensor, classes: Tensor) -> Tensor:
        """The negative log-likelihood of `classes` [N]. Multi-label: of that label only."""
        if self.teacher.is_multi_label:
            return -functional.logsigmoid(logits.gather(1, classes[:, None])).mean()
        return functional.cross_entropy(logits, classes)
