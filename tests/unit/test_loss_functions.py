import math

import pytest
import torch
from torch.nn import functional

from dafl_core import losses


def sample_distributions(seed):
    torch.manual_seed(seed)
    return torch.randn(2, 6, 2 + seed, dtype=torch.float64).mul(2).softmax(dim=2)


@pytest.mark.parametrize("seed", range(10))
def test_probability_losses_match_torch(seed):
    predictions, targets = sample_distributions(seed)
    expected_sums = {
        losses.compute_squared_error: functional.mse_loss(predictions, targets, reduction="sum")
        / 2,
        losses.compute_cross_entropy: functional.cross_entropy(
            predictions.log(), targets, reduction="sum"
        ),
        losses.compute_kl_divergence: functional.kl_div(
            predictions.log(), targets, reduction="sum"
        ),
        losses.compute_reverse_kl_divergence: functional.kl_div(
            targets.log(), predictions, reduction="sum"
        ),
        losses.compute_binary_cross_entropy: functional.binary_cross_entropy(
            predictions, targets, reduction="sum"
        ),
    }
    for compute_loss, expected_sum in expected_sums.items():
        actual = losses.reduce_batch_mean(compute_loss(predictions, targets))
        torch.testing.assert_close(actual, expected_sum / len(predictions))


def test_generator_losses_match_known_values():
    logits = torch.tensor([[0.8, 0.2], [0.4, 0.6]]).log()
    terms = losses.compute_generator_losses(logits, torch.tensor([[1.0, -3.0], [0.0, 2.0]]))
    assert terms["onehot"] == pytest.approx(-math.log(0.8 * 0.6) / 2)
    assert terms["activation"] == -1.5
    assert terms["entropy"] == pytest.approx(0.6 * math.log10(0.6) + 0.4 * math.log10(0.4))
    total = losses.compute_weighted_sum(terms, {"onehot": 1, "activation": 0.1, "entropy": 5})
    assert total == pytest.approx(0.36698 - 0.15 - 1.46143, abs=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_entropy_loss_is_minimal_for_a_balanced_batch(seed):
    logits = sample_distributions(seed)[0].log()
    minimum = losses.compute_entropy_loss(20 * torch.eye(logits.shape[1]))
    assert minimum == pytest.approx(-math.log10(logits.shape[1]))
    assert losses.compute_entropy_loss(logits) > minimum


def test_distillation_loss_matches_known_value():
    teacher_logits, student_logits = torch.tensor([[0.9, 0.1]]).log(), torch.zeros(1, 2)
    # At temperature 2, the teacher's odds of 9 to 1 become 3 to 1.
    expected = 4 * (0.75 * math.log(1.5) + 0.25 * math.log(0.5))
    actual = losses.compute_distillation_loss(student_logits, teacher_logits, 2)
    assert actual == pytest.approx(expected, rel=1e-5)


def test_feature_loss_matches_known_value():
    actual = losses.compute_feature_loss(torch.tensor([1.0, 1.0]), torch.tensor([3.0, 4.0]))
    assert actual == pytest.approx(13 / 25)


def test_batch_norm_loss_matches_known_value():
    batch = torch.tensor([[1.0], [5.0]])  # mean 3, variance 4
    actual = losses.compute_batch_norm_loss(batch, torch.tensor([1.0]), torch.tensor([4.0]))
    assert actual == pytest.approx(1, abs=1e-3)


def test_fsp_matrix_is_the_mean_channel_product():
    torch.manual_seed(0)
    earlier, later, vector = torch.randn(2, 3, 4, 6), torch.randn(2, 5, 2, 3), torch.randn(2, 7)
    expected = torch.einsum("nchw,ndhw->ncd", functional.avg_pool2d(earlier, 2), later) / 6
    torch.testing.assert_close(losses.compute_fsp_matrix(earlier, later), expected)
    expected = torch.einsum("nc,nd->ncd", later.mean(dim=(2, 3)), vector)
    torch.testing.assert_close(losses.compute_fsp_matrix(later, vector), expected)


def test_total_variation_of_a_ramp_is_the_sum_of_its_absolute_slopes():
    ramp = 2 * torch.arange(4.0)[:, None] - 3 * torch.arange(5.0)
    assert losses.compute_total_variation(ramp.expand(2, 3, 4, 5)) == 5


def test_multi_label_distillation_is_the_sigmoid_loss():
    torch.manual_seed(0)
    student, teacher = torch.randn(2, 5, 3)
    targets = teacher.sigmoid()
    cross_entropy = torch.nn.functional.binary_cross_entropy_with_logits
    torch.testing.assert_close(
        losses.compute_distillation_loss(student, teacher, 1.0, multi_label=True),
        cross_entropy(student, targets) - cross_entropy(teacher, targets),
    )
