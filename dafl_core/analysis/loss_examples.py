"""The numbers on the Losses page, from the loss functions that training uses."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dafl_core import losses
from dafl_core.data.probability_table import ProbabilityTable
from dafl_core.evaluation.metrics import compute_accuracy

LOSS_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "square": losses.compute_squared_error,
    "cross_entropy": losses.compute_cross_entropy,
    "kl": losses.compute_kl_divergence,
    "reverse_kl": losses.compute_reverse_kl_divergence,
    "binary_cross_entropy": losses.compute_binary_cross_entropy,
}


def _create_example(predictions: list[list[float]], targets: list[list[float]]) -> ProbabilityTable:
    return ProbabilityTable(
        classes=("0", "1", "2", "3"),
        predictions=np.array(predictions, float),
        targets=np.array(targets, float),
    )


EXAMPLES = {
    "first": _create_example([[0.1, 0.1, 0.6, 0.2]], [[0, 0, 1, 0]]),
    "sure_and_wrong": _create_example([[0.97, 0.01, 0.01, 0.01]], [[0, 0, 1, 0]]),
    "soft": _create_example([[0.1, 0.1, 0.6, 0.2]], [[0.02, 0.08, 0.7, 0.2]]),
    "batch": _create_example(
        [[0.1, 0.1, 0.6, 0.2], [0.3, 0.5, 0.1, 0.1], [0.05, 0.05, 0.1, 0.8]],
        [[0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 1]],
    ),
}


def compute_class_terms(predictions: np.ndarray, targets: np.ndarray) -> dict[str, np.ndarray]:
    """Each loss's term for each class, averaged over the batch. The terms sum to the loss."""
    tensors = torch.tensor(predictions), torch.tensor(targets)
    # Here and below, adding 0.0 turns -0.0 into 0.0.
    return {name: loss(*tensors).mean(dim=0).numpy() + 0.0 for name, loss in LOSS_FUNCTIONS.items()}


def compute_totals(predictions: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    tensors = torch.tensor(predictions), torch.tensor(targets)
    return {
        name: float(losses.reduce_batch_mean(loss(*tensors))) + 0.0
        for name, loss in LOSS_FUNCTIONS.items()
    }


def convert_to_onehot(targets: np.ndarray) -> np.ndarray:
    return np.asarray(targets.argmax(axis=1)[:, None] == np.arange(targets.shape[1]), float)


def compute_loss_curves() -> tuple[np.ndarray, dict[str, tuple[np.ndarray, np.ndarray]]]:
    """Probabilities of the true class, and each loss's values and gradients at them."""
    probabilities = torch.linspace(0.02, 0.99, 98, dtype=torch.float64, requires_grad=True)
    curves = {}
    for name in ("square", "cross_entropy", "binary_cross_entropy"):
        values = LOSS_FUNCTIONS[name](*_create_batch(probabilities)).sum(dim=1)
        (gradients,) = torch.autograd.grad(values.sum(), probabilities)
        curves[name] = values.detach().numpy(), gradients.numpy()
    return probabilities.detach().numpy(), curves


def compute_epsilon_rows() -> list[tuple[float, float, float]]:
    """The true class's probability, and the cross entropy without and with clamping at ε."""
    probabilities = torch.tensor([0.1, 1e-4, 1e-12, 0], dtype=torch.float64)
    batch = _create_batch(probabilities)
    unclamped, clamped = (
        losses.compute_cross_entropy(*batch, epsilon).sum(dim=1) for epsilon in (0, losses.EPSILON)
    )
    return list(zip(probabilities.tolist(), unclamped.tolist(), clamped.tolist(), strict=True))


def compute_accuracy_plateau() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Confidence, loss and accuracy as one of two predictions improves and one stays wrong."""
    probabilities = np.linspace(0.3, 0.99, 24)
    batches = [_create_batch(torch.tensor([probability, 0.2])) for probability in probabilities]
    loss_values = [
        float(losses.reduce_batch_mean(losses.compute_cross_entropy(*batch))) for batch in batches
    ]
    accuracies = [
        compute_accuracy(predictions.argmax(dim=1).numpy(), np.zeros(2))
        for predictions, _ in batches
    ]
    return probabilities, np.array(loss_values), np.array(accuracies)


def compute_distillation_loss(
    student_logits: np.ndarray, teacher_logits: np.ndarray, temperature: float
) -> float:
    return float(
        losses.compute_distillation_loss(
            torch.tensor(student_logits), torch.tensor(teacher_logits), temperature
        )
    )


def compute_generator_batches(
    logits: np.ndarray, activations: np.ndarray, weights: dict[str, float]
) -> dict[str, tuple[np.ndarray, dict[str, float]]]:
    """Class counts and weighted loss terms of a generated batch and of two degraded copies."""
    labels = logits.argmax(axis=1)
    is_majority_class = labels == np.bincount(labels).argmax()
    batches = {
        "generated": (logits, activations),
        "one_class": (logits[is_majority_class], activations[is_majority_class]),
        "faint": (logits / 10, activations / 10),
    }
    examples = {}
    for name, (batch_logits, features) in batches.items():
        terms = losses.compute_generator_losses(torch.tensor(batch_logits), torch.tensor(features))
        weighted_terms = {term: weights[term] * float(value) + 0.0 for term, value in terms.items()}
        weighted_terms["generator"] = float(losses.compute_weighted_sum(terms, weights))
        counts = np.bincount(batch_logits.argmax(axis=1), minlength=logits.shape[1])
        examples[name] = counts, weighted_terms
    return examples


def _create_batch(true_class_probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """Predictions and targets, [N, 4]. Class 0 is true; the others have equal probabilities."""
    other_probabilities = (1 - true_class_probabilities) / 3
    predictions = torch.stack([true_class_probabilities, *[other_probabilities] * 3], dim=1)
    return predictions, torch.eye(4, dtype=predictions.dtype)[:1].expand_as(predictions)
