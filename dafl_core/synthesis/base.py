"""The interface between the trainer and a source of images."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor
from torch.nn import functional

from dafl_core.config.metadata import ImageShape
from dafl_core.config.recipes import SourceConfig
from dafl_core.losses import LossTerms, compute_generator_losses
from dafl_core.models.classifier import Classifier
from dafl_core.models.device import DeviceConfig
from dafl_core.models.hooks import HookPoint, capture_activations
from dafl_core.synthesis.replay_buffer import DEFAULT_CAPACITY, DisplayedImages, ReplayBuffer

if TYPE_CHECKING:
    from dafl_core.synthesis.priors import PriorMixture

# By loss name: `onehot`, `activation` (α) and `entropy` (β).
type GeneratorLossWeights = Mapping[str, float]


@dataclass(frozen=True)
class ImageBatch:
    images: Tensor  # [N, C, H, W], pixels
    # Integers that replace the teacher's logits as targets: [N], or [N, K] if multi-label.
    labels: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class SynthesisContext:
    """Everything that a source can access. It holds no evaluation data."""

    teacher: Classifier
    feature_hook_point: HookPoint
    device_config: DeviceConfig
    initial_loss_weights: GeneratorLossWeights
    # The argument is `probe_priors`. The first call builds the mixture; later ones share it.
    get_priors: Callable[[bool], PriorMixture]
    has_batch_norm: bool
    is_from_scratch: bool = False  # whether the student started with random weights
    # The shape of training images if they are crops of full-frame images, and otherwise None.
    frame_shape: ImageShape | None = None
    images: np.ndarray | None = None  # uint8 [N, C, H, W], if the source `requires_images`
    labels: np.ndarray | None = None  # as in ImageBatch, if the source `requires_labels`


class ImageSource[Config: SourceConfig](ABC):
    """Keeps recent images in `replay_buffer`, which the histogram and class means describe."""

    # The part of the budget in which it learns images, before the student's first step.
    warmup_fraction = 0.0
    update_interval: int | None = None  # in student steps, if not the recipe's
    adversarial_weight = 0.0  # if positive, the trainer calls `set_student_copy`

    def __init__(
        self,
        config: Config,
        context: SynthesisContext,
        replay_capacity: int = DEFAULT_CAPACITY,
        image_shape: ImageShape | None = None,
        stores_logits: bool = False,
    ) -> None:
        self.config = config
        self.context = context
        self.teacher = context.teacher
        self.device = context.device_config.device
        self.generator_batch_size = context.device_config.batch_size
        # Another thread may assign this, so an update reads it once.
        self.loss_weights = context.initial_loss_weights
        self.student_copy: Classifier | None = None
        self.replay_buffer = ReplayBuffer(
            image_shape or self.teacher.input_shape,
            self.device,
            replay_capacity,
            self.teacher.class_count if stores_logits else 0,
        )

    def set_student_copy(self, student: Classifier) -> None:
        """Takes ownership of `student`. Later ones are copied in place, as a CUDA graph needs."""
        if self.student_copy is None:
            self.student_copy = student.requires_grad_(False)
        else:
            self.student_copy.load_state_dict(student.state_dict())

    def update_generator(self) -> LossTerms:
        """One update against the teacher; it precedes the first batch. The terms are unweighted."""
        return {}

    @abstractmethod
    def sample_batch(self, batch_size: int) -> ImageBatch:
        """A training batch for the student. Called with gradients disabled."""

    def sample_held_out_images(self, count: int) -> Tensor:
        """For measuring the student. By default they are procedural, so that a source that covers
        little of the input space cannot certify its own student."""
        return self.context.get_priors(True).sample_images(count)

    def get_newest_images(self, count: int) -> DisplayedImages:
        return DisplayedImages(self.replay_buffer.get_newest_images(count))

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
