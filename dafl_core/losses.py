"""The loss functions of training and of the Losses page.

Losses on probabilities return one term for each class, [N, K]. `reduce_batch_mean` sums over the
classes and averages over the batch.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from dafl_core.models.channel_moments import compute_channel_moments

type LossTerms = dict[str, Tensor]

EPSILON = 1e-8
_VARIANCE_EPSILON = 1e-3


def reduce_batch_mean(terms: Tensor) -> Tensor:
    return terms.sum(dim=-1).mean()


def compute_squared_error(predictions: Tensor, targets: Tensor) -> Tensor:
    return 0.5 * (predictions - targets).square()


def compute_cross_entropy(predictions: Tensor, targets: Tensor, epsilon: float = EPSILON) -> Tensor:
    return -torch.xlogy(targets, predictions.clamp_min(epsilon))


def compute_kl_divergence(predictions: Tensor, targets: Tensor) -> Tensor:
    """KL(targets ‖ predictions): the cross entropy minus the entropy of `targets`."""
    return compute_cross_entropy(predictions, targets) - compute_cross_entropy(targets, targets)


def compute_reverse_kl_divergence(predictions: Tensor, targets: Tensor) -> Tensor:
    return compute_kl_divergence(predictions=targets, targets=predictions)


def compute_binary_cross_entropy(predictions: Tensor, targets: Tensor) -> Tensor:
    positive_terms = compute_cross_entropy(predictions, targets)
    return positive_terms + compute_cross_entropy(1 - predictions, 1 - targets)


def compute_onehot_loss(logits: Tensor) -> Tensor:
    """Cross entropy against the argmax class; low when each prediction is confident."""
    return functional.cross_entropy(logits, logits.argmax(dim=1))


def compute_activation_loss(features: Tensor) -> Tensor:
    """The negative mean magnitude of `features`."""
    return -features.float().abs().mean()


def compute_entropy_loss(logits: Tensor) -> Tensor:
    """The negative entropy of the batch's mean prediction. Base 10, as in the authors' code."""
    probabilities = logits.softmax(dim=1).mean(dim=0)  # [K]
    return (probabilities * probabilities.clamp_min(EPSILON).log10()).sum()


def compute_generator_losses(
    logits: Tensor, features: Tensor, *, multi_label: bool = False
) -> LossTerms:
    """DAFL's three terms, unweighted."""
    return {
        "onehot": compute_onehot_loss(_split_labels(logits) if multi_label else logits),
        "activation": compute_activation_loss(features),
        "entropy": compute_entropy_loss(logits),
    }


def compute_weighted_sum(terms: LossTerms, weights: Mapping[str, float | Tensor]) -> Tensor:
    return torch.stack([weights[name] * term for name, term in terms.items()]).sum()


def compute_distillation_loss(
    student_logits: Tensor, teacher_logits: Tensor, temperature: float, *, multi_label: bool = False
) -> Tensor:
    """KL(teacher ‖ student) at `temperature` T. The factor T² keeps the gradient's scale."""
    if multi_label:
        student_logits, teacher_logits = map(_split_labels, (student_logits, teacher_logits))
    student, teacher = ((z / temperature).log_softmax(1) for z in (student_logits, teacher_logits))
    divergence = functional.kl_div(student, teacher, log_target=True, reduction="batchmean")
    return divergence * temperature**2


def compute_feature_loss(student_features: Tensor, teacher_features: Tensor) -> Tensor:
    """Squared error divided by the teacher's squared norm, so that layers have equal weight."""
    targets = teacher_features.to(student_features.dtype)
    error = functional.mse_loss(student_features, targets, reduction="sum")
    norm: Tensor = torch.linalg.vector_norm(targets)
    return error.float() / (norm.float().square() + EPSILON)


def compute_fsp_matrix(earlier_features: Tensor, later_features: Tensor) -> Tensor:
    """The FSP matrix (Yim et al., 2017): each channel pair's mean product, [N, C, D]."""
    earlier, later = (
        features if features.ndim == 4 else features[..., None, None]
        for features in (earlier_features, later_features)
    )
    earlier = functional.adaptive_avg_pool2d(earlier, (later.shape[2], later.shape[3]))
    return earlier.flatten(2) @ later.flatten(2).mT / later[0, 0].numel()


def compute_batch_norm_loss(inputs: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """The standardized distance of `inputs`' channel moments from BatchNorm running statistics."""
    batch_mean, batch_variance = compute_channel_moments(inputs)
    regularized_variance = variance + _VARIANCE_EPSILON
    mean_error = (batch_mean - mean).square() / regularized_variance
    variance_ratio = (batch_variance + _VARIANCE_EPSILON) / regularized_variance
    variance_error = variance_ratio.log().square() / 2
    return ((mean_error + variance_error).mean() + EPSILON).sqrt()


def compute_total_variation(images: Tensor) -> Tensor:
    """The mean absolute vertical difference plus the mean absolute horizontal difference."""
    return images.diff(dim=2).abs().mean() + images.diff(dim=3).abs().mean()


def _split_labels(logits: Tensor) -> Tensor:
    """[N, K] sigmoid logits as [N·K, 2] softmax logits: each label is a two-class problem."""
    return functional.pad(logits.reshape(-1, 1), (1, 0))
