import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from dafl_core.analysis import loss_examples


def test_first_example_matches_hand_computed_values():
    example = loss_examples.EXAMPLES["first"]
    totals = loss_examples.compute_totals(example.predictions, example.targets)
    assert totals["square"] == pytest.approx(0.11)
    assert totals["cross_entropy"] == pytest.approx(0.5108, abs=5e-5)
    assert totals["kl"] == pytest.approx(totals["cross_entropy"])
    assert totals["binary_cross_entropy"] == pytest.approx(-math.log(0.9 * 0.9 * 0.6 * 0.8))
    false_class_terms = 0.2 * math.log(0.1 / 1e-8) + 0.2 * math.log(0.2 / 1e-8)
    assert totals["reverse_kl"] == pytest.approx(false_class_terms + 0.6 * math.log(0.6))


@pytest.mark.parametrize("seed", range(10))
def test_totals_match_torch(seed):
    torch.manual_seed(seed)
    predictions, targets = torch.randn(2, 6, 2 + seed, dtype=torch.float64).mul(2).softmax(dim=2)
    expected_sums = {
        "square": functional.mse_loss(predictions, targets, reduction="sum") / 2,
        "cross_entropy": functional.cross_entropy(predictions.log(), targets, reduction="sum"),
        "kl": functional.kl_div(predictions.log(), targets, reduction="sum"),
        "reverse_kl": functional.kl_div(targets.log(), predictions, reduction="sum"),
        "binary_cross_entropy": functional.binary_cross_entropy(
            predictions, targets, reduction="sum"
        ),
    }
    expected = {name: float(value) / len(predictions) for name, value in expected_sums.items()}
    arrays = predictions.numpy(), targets.numpy()
    assert loss_examples.compute_totals(*arrays) == pytest.approx(expected)
    class_terms = loss_examples.compute_class_terms(*arrays)
    assert {name: terms.sum() for name, terms in class_terms.items()} == pytest.approx(expected)


def test_epsilon_makes_the_loss_finite_at_zero_probability():
    assert loss_examples.compute_epsilon_rows()[-1] == (0, math.inf, pytest.approx(-math.log(1e-8)))


def test_loss_decreases_at_constant_accuracy():
    _, loss_values, accuracies = loss_examples.compute_accuracy_plateau()
    assert (np.diff(loss_values) < 0).all()
    assert set(accuracies) == {0.5}
