import itertools

import numpy as np
import pytest
import torch
from torch import nn

import dafl_core
from dafl_core.compression.channel_ranking import measure_error_curves, rank_channels, rank_groups
from dafl_core.compression.pruning_groups import find_pruning_groups
from dafl_core.compression.reconstruction import reconstruct_input_weights, refit_layers
from dafl_core.compression.structured_pruning import PruningPlan
from dafl_core.compression.student_factory import restore_student
from dafl_core.compression.width_allocation import CostModel
from dafl_core.models.classifier import Classifier
from dafl_core.models.profiling import count_flops, count_parameters
from tests.helpers import user_models
from tests.helpers.pruning import prune_channels
from tests.unit.compression.test_pruning_families import FAMILIES, METADATA, SHAPE


def create_teacher(network, shape=SHAPE):
    return Classifier(network, shape, (0.5,), (0.25,)).requires_grad_(False)


def measure_costs(teacher, student):
    return np.array([count(student) / count(teacher) for count in (count_flops, count_parameters)])


@pytest.mark.parametrize("seed", range(4))
def test_each_removed_channel_has_the_least_error_by_brute_force(seed):
    torch.manual_seed(seed)
    factors = torch.randn(2, 2, 7, 12, dtype=torch.float64)
    moments, gradients = factors @ factors.mT

    def compute_error(kept):
        rows = moments[:, kept]
        residual = moments - rows.mT @ torch.linalg.solve(rows[:, :, kept], rows)
        return (residual * gradients).sum()

    ranking = rank_channels(moments, gradients).tolist()
    for width in range(1, 7):
        candidates = map(list, itertools.combinations(ranking[: width + 1], width))
        assert min(candidates, key=compute_error) == ranking[:width]


@pytest.mark.parametrize("seed", range(4))
def test_absorption_recovers_linearly_dependent_channels(seed):
    torch.manual_seed(seed)
    layer, independent = nn.Conv2d(4, 3, 3, padding=1), torch.randn(8, 2, 5, 5)
    inputs = torch.cat([independent, 2 * independent.flip(1)], dim=1)
    expected, rows = layer(inputs), inputs.movedim(1, 0).flatten(1).double()
    kept = torch.tensor([0, 2])
    reconstruct_input_weights(layer, torch.arange(4)[:, None], rows @ rows.T, kept)
    inputs[:, [1, 3]] = 0
    torch.testing.assert_close(layer(inputs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options", [{"stride": 2, "padding": 1}, {"dilation": 2, "padding": "same"}]
)
@torch.no_grad()
def test_refit_recovers_a_perturbed_convolution(options):
    def create_network():
        pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return nn.Sequential(nn.Conv2d(3, 4, (3, 5), **options), *pooling)

    torch.manual_seed(0)
    teacher, student = create_teacher(create_network()), create_teacher(create_network())
    refit_layers(teacher, student, {"0": torch.ones(4, dtype=torch.bool)}, torch.rand(32, *SHAPE))
    torch.testing.assert_close(student.state_dict(), teacher.state_dict(), atol=0.01, rtol=0)


def test_error_curve_predicts_the_logit_error():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 5))
    teacher, images = create_teacher(network, (1, 4, 4)), torch.rand(3, 4000, 1, 4, 4)
    (sensitivity,) = rank_groups(teacher, find_pruning_groups(teacher), [images[0]])
    (curve,) = measure_error_curves(teacher, [sensitivity], [images[1]])
    features = network[:3]((images[2] - 0.5) / 0.25).double()
    for width in (4, 12):
        kept = features[:, sensitivity.group.ranking[:width]]
        errors = (features - kept @ torch.linalg.lstsq(kept, features).solution).float()
        errors = errors @ network[3].weight.T
        assert float(curve[width]) == pytest.approx(float(errors.var(dim=1).mean()), rel=0.15)


def test_allocation_keeps_the_layer_that_the_logits_depend_on():
    class TwoBranches(nn.Module):
        def __init__(self):
            super().__init__()
            self.strong, self.weak = (
                nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
                for _ in range(2)
            )

        def forward(self, images):
            return self.strong(images) + 1e-3 * self.weak(images)

    torch.manual_seed(0)
    teacher = create_teacher(TwoBranches(), (1, 8, 8))
    student = prune_channels(teacher, 0.5, torch.rand(512, 1, 8, 8), is_half=True)
    assert (student.network.strong[1].out_features, student.network.weak[1].out_features) == (56, 8)


@pytest.mark.parametrize("family", FAMILIES)
def test_half_student_meets_both_limits_and_can_be_restored(family):
    torch.manual_seed(0)
    teacher, images = create_teacher(FAMILIES[family]()), torch.rand(8, *SHAPE)
    student = prune_channels(teacher, 0.5, images, is_half=True)
    costs = measure_costs(teacher, student)
    assert (costs <= [0.6, 0.55]).all()
    assert costs.max() > 0.4
    restored = restore_student(teacher, METADATA, "half", student.network.state_dict())
    torch.testing.assert_close(restored(images), student(images))


@pytest.mark.parametrize("family", ["resnext", "efficientnet", "densenet"])
def test_cost_model_is_exact(family):
    torch.manual_seed(0)
    teacher = create_teacher(FAMILIES[family]())
    groups = find_pruning_groups(teacher)
    widths = {group: group.scale_width(float(0.3 + 0.7 * torch.rand(()))) for group in groups}
    student = PruningPlan(teacher, widths, np.ones(3)).create_student()
    predicted = CostModel(teacher, groups).predict_costs(np.array(list(widths.values())))
    np.testing.assert_allclose(predicted[:2], measure_costs(teacher, student), rtol=1e-6)
    fixed_model = CostModel(teacher, groups[::2], {group: widths[group] for group in groups[1::2]})
    free_widths = np.array([widths[group] for group in groups[::2]])
    np.testing.assert_allclose(fixed_model.predict_costs(free_widths), predicted)


class FixedStem(nn.Module):
    """Most FLOPs are in a convolution whose width `forward` fixes."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 7, padding=3)
        self.head = nn.Sequential(nn.Linear(32, 512), nn.ReLU(), nn.Linear(512, 3))

    def forward(self, images):
        return self.head(nn.functional.adaptive_avg_pool2d(self.stem(images), 2).view(-1, 32))


def test_run_says_why_half_keeps_most_flops(tmp_path):
    profile = dafl_core.forecast(teacher=FixedStem(), input_shape=SHAPE, mean=0.5, std=0.5)
    (note,) = profile.notes
    assert f"{profile.student.flops / profile.teacher.flops:.0%} of the teacher's FLOPs" in note
    options = user_models.save_random_teacher(user_models.TutorialCnn, tmp_path / "teacher.pt")
    assert dafl_core.forecast(**options, input_shape=(1, 28, 28)).notes == []
