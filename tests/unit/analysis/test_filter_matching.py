import copy
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

from dafl_core.analysis.filter_matching import match_layers, select_spaced_indices
from dafl_core.evaluation.similarity import compute_cosine_similarity, solve_assignment
from dafl_core.models.classifier import Classifier


def create_classifier(width=6, kernel_size=3):
    network = nn.Sequential(
        nn.Conv2d(1, width, 3),
        nn.Tanh(),
        nn.Conv2d(width, 5, kernel_size),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )
    return Classifier(network, (1, 8, 8), (0.5,), (0.3,))


@pytest.mark.parametrize("seed", range(4))
def test_assignment_is_invariant_to_filter_order_and_scale(seed):
    random = np.random.default_rng(seed)
    filters, indices = random.normal(size=(8, 3, 5, 5)), random.permutation(8)[:4]
    rows, columns = solve_assignment(compute_cosine_similarity(filters, 3 * filters[indices]))
    assert (rows == indices[columns]).all()


@pytest.mark.parametrize("seed", range(4))
def test_channel_permutation_is_recovered_in_every_layer(seed):
    torch.manual_seed(seed)
    teacher, untrained = create_classifier(), create_classifier()
    student, permutation = copy.deepcopy(teacher), torch.randperm(6)
    first, second = student.network[0], student.network[2]
    first.weight.data, first.bias.data = first.weight[permutation], first.bias[permutation]
    second.weight.data = second.weight[:, permutation]

    comparisons = match_layers(teacher, (student, teacher, untrained), torch.rand(16, 1, 8, 8), 2)

    assert list(comparisons) == ["0", "2"]
    for comparison in comparisons.values():
        assert comparison.mean_similarity[:2] == pytest.approx([1, 1])
        assert comparison.mean_similarity[2] < 0.7
        assert np.array_equal(comparison.student, comparison.teacher)
        np.testing.assert_allclose(comparison.student_maps, comparison.teacher_maps, atol=2e-3)


def test_narrower_layer_is_matched_and_different_kernel_size_is_skipped():
    teacher, student = create_classifier(), create_classifier(width=4, kernel_size=1)
    comparisons = match_layers(teacher, (student,) * 3, torch.rand(4, 1, 8, 8), 2)
    assert list(comparisons) == ["0"]
    assert comparisons["0"].widths.tolist() == [6, 4]
    assert comparisons["0"].similarity.shape == (6, 4)


@pytest.mark.parametrize("length", [1, 5, 2**24 + 4, 2**31 + 100])
def test_spaced_indices_are_exact(length):
    indices = select_spaced_indices(length, 1024)
    assert (indices[0], indices[-1], len(set(indices))) == (0, length - 1, min(length, 1024))


def test_dead_filters_are_displayed_last():
    teacher = create_classifier()
    teacher.network[0].weight.data[:2] *= 1e-5
    student = copy.deepcopy(teacher)
    student.network[0].weight.data[2:] += 0.05 * torch.randn(4, 1, 3, 3)
    comparison = match_layers(teacher, (student,) * 3, torch.rand(4, 1, 8, 8), 2)["0"]
    assert (np.abs(comparison.teacher).max(axis=(1, 2, 3)) < 1e-4).tolist() == [0, 0, 0, 0, 1, 1]


def test_memory_is_bounded_for_many_classes():
    model = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(4, 21_000)), (1, 2, 2), (0,), (1,))
    tracemalloc.start()
    comparison = match_layers(model, (model,) * 3, torch.rand(4, 1, 2, 2), 2)["1"]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert comparison.widths.tolist() == [21_000, 21_000]
    assert peak_bytes < 200 * 1024**2
