"""A student is restored from its stored shapes alone."""

import pytest
import torch
import torch_pruning
from torch import nn

from dafl_core.compression.student_factory import restore_student
from dafl_core.config.metadata import ModelMetadata, create_numeric_class_names
from dafl_core.errors import DaflError
from dafl_core.models.architectures import create_model
from dafl_core.models.checkpoints import strip_key_prefixes
from dafl_core.models.classifier import Classifier
from tests.helpers import user_models
from tests.helpers.pruning import prune_channels

METADATA = ModelMetadata(
    arch="custom",
    input_shape=(3, 32, 32),
    mean=(0.5,),
    std=(0.5,),
    class_names=create_numeric_class_names(10),
)


def create_teacher(network):
    return Classifier(network, METADATA.input_shape, METADATA.mean, METADATA.std).requires_grad_(
        False
    )


def list_size_attributes(model):
    return [
        {name: value for name, value in vars(layer).items() if isinstance(value, int | tuple)}
        for layer in model.network.modules()
    ]


def assert_round_trip(teacher, student, student_name="half"):
    state_dict = strip_key_prefixes(student.network.state_dict())
    teacher_attributes, random_state = list_size_attributes(teacher), torch.get_rng_state()
    restored = restore_student(teacher, METADATA, student_name, state_dict)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert list_size_attributes(teacher) == teacher_attributes
    assert list_size_attributes(restored) == list_size_attributes(student)
    assert all(parameter.requires_grad for parameter in restored.parameters())
    images = torch.rand(2, *METADATA.input_shape)
    torch.testing.assert_close(restored(images), student(images))


@pytest.mark.parametrize(
    "arch",
    ["resnet18", "mobilenet_v3_small", "squeezenet1_1", "regnet_x_400mf", "timm:convnext_atto"],
)
def test_pruned_library_architecture_is_restored(arch):
    torch.manual_seed(0)
    teacher = create_teacher(create_model(arch, 3, 10))
    assert_round_trip(teacher, prune_channels(teacher, 0.5))


class MixedLayers(nn.Module):
    """Each layer type that has a size attribute, and a bare parameter."""

    def __init__(self, width):
        super().__init__()
        self.model = nn.Sequential(
            nn.Conv2d(3, width, 4, 4),
            nn.BatchNorm2d(width, affine=False),
            nn.Conv2d(width, width, 3, groups=width),
            nn.GroupNorm(2, width),
            nn.Conv2d(width, 2 * width, 3, groups=2),
            nn.PReLU(2 * width),
            nn.ConvTranspose2d(2 * width, width, 1),
            nn.GroupNorm(2, width, affine=False),
            nn.InstanceNorm2d(width),
        )
        self.position = nn.Parameter(torch.randn(16, width))
        self.norm = nn.Sequential(
            nn.LayerNorm(width), nn.LayerNorm(width, elementwise_affine=False)
        )
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        tokens = self.norm(self.model(images).flatten(2).mT + self.position)  # [N, 16, width]
        return self.head(self.lstm(self.attention(tokens, tokens, tokens)[0])[0].mean(dim=1))


def test_every_layer_type_is_resized():
    assert_round_trip(create_teacher(MixedLayers(16)), create_teacher(MixedLayers(8)))


def test_widths_that_no_ratio_produces_are_restored():
    teacher, network = (
        create_teacher(user_models.create_sequential_cnn()),
        user_models.create_sequential_cnn(),
    )
    torch_pruning.prune_linear_out_channels(network[7], [1, 5, 6])
    torch_pruning.prune_linear_in_channels(network[9], [1, 5, 6])
    assert_round_trip(teacher, create_teacher(network))


def test_named_architecture_is_restored():
    student = create_teacher(create_model("lenet5", 3, 10))
    assert_round_trip(create_teacher(user_models.create_sequential_cnn()), student, "lenet5")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"extra": torch.ones(1)}, "unexpected: extra"),
        ({"9.weight": torch.ones(3)}, "wrong shape: 9.weight"),
        ({"9.weight": torch.ones(10, 3)}, "does not run"),
        ({"9.weight": torch.ones(4, 32), "9.bias": torch.ones(4)}, "10 classes; got 4"),
    ],
)
def test_inconsistent_state_dict_is_rejected(overrides, message):
    teacher = create_teacher(user_models.create_sequential_cnn())
    with pytest.raises(DaflError, match=message):
        restore_student(teacher, METADATA, "half", teacher.network.state_dict() | overrides)
