import pytest
import torch
from torch import nn

from dafl_core.config.recipes import TrainerConfig
from dafl_core.errors import DaflError
from dafl_core.models.architectures import create_model
from dafl_core.models.blocks import find_shared_blocks
from dafl_core.models.classifier import Classifier
from dafl_core.training.feature_distillation import FeatureDistillationLoss
from tests.helpers.training import build_trainer


def create_classifier(hidden_width, last_width):
    def create_block(out_channels):
        return nn.Sequential(
            nn.Conv2d(4, hidden_width, 1), nn.Conv2d(hidden_width, out_channels, 1)
        )

    stage = nn.Sequential(create_block(4), create_block(4))
    head = nn.Sequential(nn.Flatten(), nn.Linear(16 * last_width, 3))
    network = nn.Sequential(stage, create_block(last_width), head)
    return Classifier(network, (4, 4, 4), (0.0,), (1.0,))


def test_shared_blocks_are_the_innermost_with_equal_feature_maps():
    blocks = find_shared_blocks(create_classifier(8, 6), create_classifier(2, 3))
    assert [block.layer for block in blocks] == ["0.0", "0.1"]


def test_projection_recovers_linearly_dependent_teacher_channels():
    torch.manual_seed(0)
    teacher, student = create_classifier(8, 6), create_classifier(2, 3)
    features = torch.randn(64, 2, 4, 4)

    def compute_loss(teacher_features):
        loss = FeatureDistillationLoss(teacher, student, TrainerConfig(match="features"))
        return loss(*(dict.fromkeys(loss.hook_points, x) for x in (features, teacher_features)))

    assert compute_loss(torch.einsum("oi,nihw->nohw", torch.randn(8, 2), features)) < 1e-4
    assert compute_loss(torch.randn(64, 8, 4, 4)) > 0.95


@pytest.mark.parametrize("match", ["features", "fsp"])
def test_training_lowers_the_feature_loss(match):
    trainer = build_trainer(match=match, init="scratch", steps=40)
    losses = [trainer.train_step()[match] for _ in range(40)]
    assert sum(losses[-5:]) < 0.9 * sum(losses[:5])


def test_match_requires_shared_layers():
    with pytest.raises(DaflError, match=r"--match fsp: .*too few hidden layers"):
        build_trainer(student="resnet18", match="fsp")


@pytest.mark.parametrize(
    ("teacher", "student", "expected"),
    [
        ("resnet32", "resnet20", [0, 2, 4] * 3),
        ("resnet20", "resnet20", [0, 1, 2] * 3),
        ("resnet20", "resnet32", [0, 0, 1, 2, 2] * 3),
        ("resnet34-cifar", "resnet18-cifar", [0, 2, 0, 3, 0, 5, 0, 2]),
    ],
)
def test_stages_of_unequal_depth_are_paired_end_to_end(teacher, student, expected):
    models = (
        Classifier(create_model(arch, 3, 10), (3, 8, 8), (0,), (1,)) for arch in (teacher, student)
    )
    pairs = find_shared_blocks(*models)
    assert [int(point.layer[-1]) for point in pairs.values()] == expected
    assert all(own.layer[:-1] == other.layer[:-1] for own, other in pairs.items())
