"""Where the removed channels are dead, the pruned student equals the teacher."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torchvision import models
from torchvision.models import convnext, efficientnet, regnet, resnet
from torchvision.ops import FrozenBatchNorm2d

from dafl_core.compression.student_factory import restore_student
from dafl_core.config.metadata import ModelMetadata
from dafl_core.models.canonicalization import canonicalize_layers, fold_reparameterized_weights
from dafl_core.models.classifier import Classifier
from dafl_core.models.initialization import reset_parameters
from dafl_core.models.profiling import count_parameters
from tests.helpers.pruning import prune_channels

SHAPE = (3, 32, 32)
METADATA = ModelMetadata(arch="", input_shape=SHAPE, mean=(0,), std=(1,), class_names=())


def create_vit():
    network = models.VisionTransformer(32, 8, 2, 2, 16, 512, num_classes=10)
    nn.init.normal_(network.heads.head.weight)
    return network


def create_grouped_cnn(create_norm=nn.BatchNorm2d):
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3, 2), create_norm(32), nn.ReLU()),
        *(nn.Conv2d(32, 32, 3, 2, groups=4), create_norm(32), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    )


FAMILIES = {
    "grouped": create_grouped_cnn,
    "resnet": lambda: models.ResNet(resnet.BasicBlock, [1] * 4, 10),
    "resnext": lambda: models.ResNet(resnet.Bottleneck, [1] * 4, 10, groups=8, width_per_group=4),
    "regnet": lambda: models.RegNet(
        regnet.BlockParams([1, 2], [32, 64], [8, 8], [1, 1], [2, 2], 0.25), 10
    ),
    "mobilenet": lambda: models.MobileNetV2(
        10, inverted_residual_setting=[[1, 16, 1, 1], [6, 24, 2, 2]]
    ),
    "efficientnet": lambda: models.EfficientNet(
        [efficientnet.MBConvConfig(4, 3, 2, 16, 24, 2)], 0, num_classes=10
    ),
    "densenet": lambda: models.DenseNet(8, (2, 2), 16, num_classes=10),
    "shufflenet": lambda: models.shufflenet_v2_x0_5(num_classes=10),
    "convnext": lambda: models.ConvNeXt(
        [convnext.CNBlockConfig(32, None, 2)], layer_scale=1.0, num_classes=10
    ),
    "vit": create_vit,
}


@torch.no_grad()
def kill_three_of_four_channels(network, images):
    """Zeroes the channels' scale, or their weights where no BatchNorm follows the layer."""
    for name, layer in network.named_modules():
        is_hidden_layer = re.search(r"(block\.3|mlp\.0|fc1)$", name)
        if isinstance(layer, nn.BatchNorm2d) or (is_hidden_layer and hasattr(layer, "bias")):
            is_dead = torch.arange(len(layer.weight)) % 4 != 1
            layer.weight[is_dead], layer.bias[is_dead] = 0, 0
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    network.train()(images)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_student_equals_a_teacher_whose_removed_channels_are_dead(family):
    torch.manual_seed(0)
    network, images = FAMILIES[family](), torch.rand(16, *SHAPE) * torch.rand(16, 3, 1, 1)
    kill_three_of_four_channels(network, images)
    teacher = Classifier(network, SHAPE, (0.0,), (1.0,))
    student = prune_channels(teacher, 0.5)
    assert count_parameters(student) <= 0.55 * count_parameters(teacher)
    expected = teacher(images)
    variation = expected.std(dim=0).mean()
    assert variation > 1e-4
    torch.testing.assert_close(student(images), expected, atol=0.01 * variation, rtol=0)
    restored = restore_student(teacher, METADATA, "half", student.network.state_dict())
    torch.testing.assert_close(restored(images), student(images))


def test_windowed_attention_does_not_stall_the_trace():
    network = models.SwinTransformer([4, 4], 16, [2, 2], [2, 2], [4, 4], num_classes=10)
    teacher = Classifier(network, SHAPE, (0.0,), (1.0,))
    assert count_parameters(prune_channels(teacher, 0.7)) < 0.77 * count_parameters(teacher)


@pytest.mark.parametrize("ratio", [0.3, 0.5, 0.7])
def test_group_norm_keeps_equal_groups_at_any_ratio(ratio):
    network = create_grouped_cnn(lambda width: nn.GroupNorm(4, width))
    student = prune_channels(Classifier(network, SHAPE, (0.0,), (1.0,)), ratio)
    assert student.network[1].num_channels == 4 * round(8 * ratio)


class ReversedChannels(nn.Module):
    def forward(self, features):
        return features.flip(1)


def test_group_whose_pruning_would_permute_channels_is_left_whole():
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), ReversedChannels(), nn.Conv2d(8, 64, 3), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )
    student = prune_channels(Classifier(network, SHAPE, (0.0,), (1.0,)), 0.5)
    assert (student.network[0].out_channels, student.network[2].out_channels) == (8, 32)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "reparameterize",
    [
        parametrizations.weight_norm,
        nn.utils.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
    ],
)
@torch.no_grad()
def test_reparameterized_and_frozen_layers_become_plain(reparameterize):
    network, images = create_grouped_cnn(FrozenBatchNorm2d), torch.rand(2, *SHAPE)
    network[1].running_mean.normal_()
    reparameterize(network[0])
    expected, state_dict = network(images), copy.deepcopy(network.state_dict())
    canonicalize_layers(network)
    torch.testing.assert_close(network(images), expected)
    prune_channels(Classifier(network, SHAPE, (0.0,), (1.0,)), 0.5)
    plain_network = create_grouped_cnn().eval()
    plain_network.load_state_dict(fold_reparameterized_weights(state_dict))
    torch.testing.assert_close(plain_network(images), expected)


@pytest.mark.parametrize("family", ["vit", "convnext"])
@torch.no_grad()
def test_reset_leaves_none_of_the_teachers_parameters(family):
    network = FAMILIES[family]()
    for parameter in network.parameters():
        parameter.fill_(7)
    reset_parameters(network)
    assert all((parameter.abs() < 6).all() for parameter in network.parameters())
