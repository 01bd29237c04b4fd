import pytest
import timm
import torch
from torch import nn
from torchvision import models

from dafl_core.models.blocks import find_residual_blocks
from dafl_core.models.classifier import Classifier
from dafl_core.models.restructuring import restructure_model
from dafl_core.onnx_graphs.importer.loading import load_onnx_network
from tests.helpers.onnx_import import create_weight, save_graph


def wrap_network(network, side=32):
    return Classifier(network, (3, side, side), (0.5,), (0.5,)).requires_grad_(False)


class NestedBlocks(nn.Module):
    """No sequence holds its residual block, and its plain block keeps its shape too."""

    def __init__(self):
        super().__init__()
        self.body = nn.Module()
        self.body.residual = models.resnet.BasicBlock(3, 3)
        self.plain = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1))

    def forward(self, images):
        return self.plain(self.body.residual(images)).mean(dim=(2, 3))


@pytest.mark.parametrize(
    ("create_network", "expected"),
    [
        (NestedBlocks, ["body.residual"]),
        (models.resnet18, ["layer1.0", *(f"layer{index}.1" for index in range(1, 5))]),
        (models.mobilenet_v3_small, [f"features.{index}" for index in (3, 5, 6, 8, 10, 11)]),
        (
            lambda: timm.models.VisionTransformer(32, 16, embed_dim=12, depth=2, num_heads=2),
            ["blocks.0", "blocks.1"],
        ),
    ],
)
def test_residual_blocks_are_those_with_an_identity_shortcut(create_network, expected):
    assert find_residual_blocks(wrap_network(create_network())) == expected


def test_onnx_block_is_removed_without_the_constant_that_another_reads(tmp_path):
    def format_block(source, target):
        return (
            f"{target}1 = Conv({source}, w) {target}2 = Conv({target}1, w) "
            f"{target}3 = Mul({target}2, scale) {target} = Add({source}, {target}3) "
        )

    def load_network(body):
        body += "p = GlobalAveragePool(b) y = Flatten(p)"
        path = save_graph(tmp_path, body, w=create_weight(3, 3, 1, 1), scale=create_weight(3, 1, 1))
        return wrap_network(load_onnx_network(path, None).network, side=8)

    teacher = load_network(format_block("x", "a") + format_block("a", "b"))
    assert find_residual_blocks(teacher) == ["block_1", "block_2"]
    student = restructure_model(teacher, removed_blocks=["block_1"])
    expected, images = load_network(format_block("x", "b")), torch.rand(2, 3, 8, 8)
    torch.testing.assert_close(student(images), expected(images))
    assert len(student.state_dict()) == len(expected.state_dict())
