"""The objective of `fast`'s generators: DAFL's terms, target classes and BatchNorm statistics."""

import weakref
from typing import Any

import torch
from torch import Tensor

from dafl_core.config.sources import GuidedSourceConfig
from dafl_core.losses import LossTerms, compute_weighted_sum
from dafl_core.models.cuda_graphs import GraphedPass
from dafl_core.synthesis.base import GeneratorLossWeights, ImageSource
from dafl_core.synthesis.batch_norm_statistics import (
    average_layer_losses,
    capture_batch_norm_losses,
)

_TERM_NAMES = ("onehot", "activation", "entropy", "quota", "statistics")


class GuidedObjective:
    """Differentiates the teacher only as far as the images, so that generators can come and go."""

    newest_logits: Tensor

    def __init__(self, source: ImageSource[Any]) -> None:
        self._source: ImageSource[Any] = weakref.proxy(source)  # which owns this
        self._config: GuidedSourceConfig = source.config
        self._gradient_pass = GraphedPass()

    def count_targeted_samples(self, weights: GeneratorLossWeights) -> int:
        fraction = min(1, weights["entropy"] / self._config.full_target_beta)
        return round(
            self._source.generator_batch_size * fraction * self._config.uses_target_class_loss
        )

    def compute_loss(
        self, images: Tensor, target_classes: Tensor, weights: GeneratorLossWeights
    ) -> tuple[Tensor, LossTerms]:
        """The weighted sum, and its unweighted terms. The first images have `target_classes`."""
        weights = {
            **weights,
            "quota": len(target_classes) / len(images),
            "statistics": self._config.batch_norm_weight,
        }
        # A copy from the host would synchronize, and `new_full` rejects a weight beyond float32.
        one = images.new_ones(())
        weight_vector = torch.stack([one * weights[name] for name in _TERM_NAMES])
        terms = self._gradient_pass.run(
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
            ratio = self._config.first_layer_weight_ratio
            terms["statistics"] = average_layer_losses(batch_norm_losses, ratio)
        loss = compute_weighted_sum(terms, weights)
        # FlopCounterMode's module hooks reject `autograd.grad` with respect to a leaf.
        loss.backward(inputs=[images])
        assert images.grad is not None
        return terms | {"loss": loss, "gradient": images.grad, "logits": logits}

    def _compute_class_losses(
        self, logits: Tensor, features: Tensor, target_classes: Tensor
    ) -> LossTerms:
        source, logits = self._source, logits / self._config.generator_temperature
        terms = source.compute_dafl_losses(logits, features)
        if count := len(target_classes):
            # The entropy loss has almost no gradient toward a class that no image is close to.
            terms["quota"] = source.compute_target_class_loss(logits[:count], target_classes)
            if source.teacher.class_count > len(logits) and not source.teacher.is_multi_label:
                # Among many classes, the arg max of the first update would outgrow every target.
                labels = torch.cat([target_classes, logits[count:].argmax(dim=1)])
                terms["onehot"] = source.compute_target_class_loss(logits, labels)
        return terms
