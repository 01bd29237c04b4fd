"""The objective of `fast`'s generators: DAFL's terms, a class quota and BatchNorm statistics."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from dafl_core.config.recipes import GuidedSourceConfig
from dafl_core.config.run_config import RunConfig
from dafl_core.losses import LossTerms, compute_adversarial_loss, compute_weighted_sum
from dafl_core.models.cuda_graphs import GraphedPass
from dafl_core.synthesis.base import GeneratorLossWeights, ImageSource
from dafl_core.synthesis.batch_norm_statistics import (
    average_layer_losses,
    capture_batch_norm_losses,
)

# The fraction of samples with a target class rises linearly from 0 at β = 0 to 1 at the default.
_FULL_QUOTA_BETA = RunConfig().beta
_TERM_NAMES = ("onehot", "activation", "entropy", "quota", "statistics", "adversarial")


@dataclass(frozen=True, kw_only=True)
class Guidance:
    # Softened logits keep a gradient after the teacher is already confident.
    temperature: float
    batch_norm_weight: float
    # The first BatchNorm layer's weight relative to the last one's.
    early_layer_emphasis: float = 1.0


def count_targeted_samples(
    source: ImageSource[GuidedSourceConfig], weights: GeneratorLossWeights
) -> int:
    fraction = min(1, weights["entropy"] / _FULL_QUOTA_BETA) if source.config.class_quota else 0
    return round(source.generator_batch_size * fraction)


class GuidedObjective:
    """Differentiates the teacher only as far as the images, so that generators can come and go."""

    newest_logits: Tensor

    def __init__(self, source: ImageSource[GuidedSourceConfig], guidance: Guidance) -> None:
        self._source: ImageSource[GuidedSourceConfig] = weakref.proxy(source)  # which owns this
        self._guidance = guidance
        # Without and with the adversarial term.
        self._gradient_passes = GraphedPass(), GraphedPass()

    def compute_loss(
        self, images: Tensor, target_classes: Tensor, weights: GeneratorLossWeights
    ) -> tuple[Tensor, LossTerms]:
        """The weighted sum, and its unweighted terms. The first images have `target_classes`."""
        guidance = self._guidance
        weights = {
            **weights,
            "quota": len(target_classes) / len(images),
            "statistics": guidance.batch_norm_weight * self._source.config.batch_norm_loss,
            "adversarial": self._source.adversarial_weight,
        }
        # A copy from the host would synchronize, and `new_full` rejects a weight beyond float32.
        one = images.new_ones(())
        weight_vector = torch.stack([one * weights[name] for name in _TERM_NAMES])
        gradient_pass = self._gradient_passes[self._source.student_copy is not None]
        terms = gradient_pass.run(
            self._compute_image_gradient, images.detach(), target_classes, weight_vector
        )
        self.newest_logits = terms.pop("logits")
        linearization = (images * terms.pop("gradient")).sum()
        return terms.pop("loss") + (linearization - linearization.detach()), terms

    def _compute_image_gradient(
        self, images: Tensor, target_classes: Tensor, weight_vector: Tensor
    ) -> dict[str, Tensor]:
        source, weights = self._source, dict(zip(_TERM_NAMES, weight_vector, strict=True))
        images = images.detach().requires_grad_()
        with capture_batch_norm_losses(source.teacher) as batch_norm_losses:
            logits, features = source.compute_teacher_outputs(images)
        terms = self._compute_class_losses(logits, features, target_classes)
        if batch_norm_losses:
            emphasis = self._guidance.early_layer_emphasis
            terms["statistics"] = average_layer_losses(batch_norm_losses, emphasis)
        if source.student_copy is not None:
            student_logits = source.context.device_config.compute_logits(
                source.student_copy, images
            )
            terms["adversarial"] = compute_adversarial_loss(
                student_logits, logits, multi_label=source.teacher.is_multi_label
            )
        loss = compute_weighted_sum(terms, weights)
        # FlopCounterMode's module hooks reject `autograd.grad` with respect to a leaf.
        loss.backward(inputs=[images])
        assert images.grad is not None
        return terms | {"loss": loss, "gradient": images.grad, "logits": logits}

    def _compute_class_losses(
        self, logits: Tensor, features: Tensor, target_classes: Tensor
    ) -> LossTerms:
        source, logits = self._source, logits / self._guidance.temperature
        terms = source.compute_dafl_losses(logits, features)
        if count := len(target_classes):
            # The entropy loss has almost no gradient toward a class that no image is close to.
            terms["quota"] = source.compute_target_class_loss(logits[:count], target_classes)
            if source.teacher.class_count > len(logits) and not source.teacher.is_multi_label:
                # Among many classes, the arg max of the first update would outgrow every target.
                labels = torch.cat([target_classes, logits[count:].argmax(dim=1)])
                terms["onehot"] = source.compute_target_class_loss(logits, labels)
        return terms
