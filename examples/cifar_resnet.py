"""An example of a model file for `--arch FILE.py:FACTORY`.

A factory takes no arguments and returns an `nn.Module`. Import or define your own class here.
"""

from torch import nn

from dafl_core.models.cifar_resnets import CifarResNet


def resnet20() -> nn.Module:
    return CifarResNet(3, 10, block_counts=(3, 3, 3))


def resnet32() -> nn.Module:
    return CifarResNet(3, 10, block_counts=(5, 5, 5))
