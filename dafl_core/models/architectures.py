"""The paper's networks, and construction of any architecture from its name."""

import importlib.util
import re
import runpy
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

from dafl_core.config.specs import ModelKind, parse_architecture_spec
from dafl_core.errors import DaflError, import_optional_dependency, summarize_exception
from dafl_core.models.cifar_resnets import CifarResNet, create_projection_shortcut
from dafl_core.storage.schema import ModelConstruction

# torchvision sets `transform_input` on these when it loads ImageNet weights; the suffix does too.
INPUT_TRANSFORMING_ARCHITECTURES = ("googlenet", "inception_v3")
PRETRAINED_SUFFIX = "-pretrained"
_LOADER_ARGUMENT_PATTERN = re.compile("pretrained|checkpoint|cache_dir|auto_map|implementation")


class LeNet5(nn.Module):
    """For 32×32 input, with the parameter names of the DAFL authors' code."""

    def __init__(
        self, channel_count: int, class_count: int, widths: tuple[int, ...] = (6, 16, 120, 84)
    ) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channel_count, widths[0], 5)
        self.conv2 = nn.Conv2d(widths[0], widths[1], 5)
        self.conv3 = nn.Conv2d(widths[1], widths[2], 5)
        self.fc1 = nn.Linear(widths[2], widths[3])
        self.fc2 = nn.Linear(widths[3], class_count)

    def forward(self, images: Tensor) -> Tensor:
        # Max pooling and ReLU commute, and pooling first leaves a quarter of the ReLU's input.
        hidden = functional.max_pool2d(self.conv1(images), 2).relu()  # [N, 6, 14, 14]
        hidden = functional.max_pool2d(self.conv2(hidden), 2).relu()  # [N, 16, 5, 5]
        hidden = self.conv3(hidden).relu().flatten(1)  # [N, 120]
        logits: Tensor = self.fc2(self.fc1(hidden).relu())
        return logits


class HintonNet(nn.Module):
    """Two hidden layers on 28×28 input."""

    def __init__(self, channel_count: int, class_count: int, width: int = 1200) -> None:
        super().__init__()
        self.fc1 = nn.Linear(channel_count * 28 * 28, width)
        self.fc2 = nn.Linear(width, width)
        self.fc3 = nn.Linear(width, class_count)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.fc3(self.fc2(self.fc1(images.flatten(1)).relu()).relu())
        return logits


_WideResNet = partial(CifarResNet, width=64, create_shortcut=create_projection_shortcut)
# Each takes the channel count and the class count.
BUILT_IN_ARCHITECTURES: dict[str, partial[Any]] = {
    "lenet5": partial(LeNet5),
    "lenet5-half": partial(LeNet5, widths=(3, 8, 60, 42)),
    "hinton": partial(HintonNet),
    "hinton-half": partial(HintonNet, width=800),
    # He et al. (2016)
    "resnet20": partial(CifarResNet, block_counts=(3, 3, 3)),
    "resnet32": partial(CifarResNet, block_counts=(5, 5, 5)),
    "resnet56": partial(CifarResNet, block_counts=(9, 9, 9)),
    # The DAFL paper's pair: ImageNet's stages behind a 3×3 stem.
    "resnet18-cifar": partial(_WideResNet, block_counts=(2, 2, 2, 2)),
    "resnet34-cifar": partial(_WideResNet, block_counts=(3, 4, 6, 3)),
}


def list_torchvision_architectures() -> list[str]:
    return list(torchvision.models.list_models(torchvision.models))


def create_model(
    arch: str, channel_count: int, class_count: int, construction: ModelConstruction | None = None
) -> nn.Module:
    """A randomly initialized network. Only `FILE.py:FACTORY` executes the user's code."""
    spec = parse_architecture_spec(arch)
    if spec.kind == ModelKind.FACTORY:
        assert spec.path is not None
        return _call_factory(spec.path, spec.name)
    construction = construction or ModelConstruction()
    if construction.transformers_config:
        return _create_transformers_model(construction.transformers_config)
    if arch in BUILT_IN_ARCHITECTURES:
        return cast("nn.Module", BUILT_IN_ARCHITECTURES[arch](channel_count, class_count))
    if arch.removesuffix(PRETRAINED_SUFFIX) in list_torchvision_architectures():
        return _create_torchvision_model(arch, channel_count, class_count)
    if spec.kind == ModelKind.TIMM or importlib.util.find_spec("timm"):
        timm = import_optional_dependency("timm")
        if timm.is_model(spec.name):
            arguments = _drop_loader_arguments(construction.timm_arguments or {})
            arguments |= {"in_chans": channel_count, "num_classes": class_count}
            network: nn.Module = timm.create_model(spec.name, **arguments)
            return network
    raise DaflError(
        t"Unknown architecture {arch!r}. Use {', '.join(BUILT_IN_ARCHITECTURES)}, "
        t"a torchvision name, timm:NAME or FILE.py:FACTORY."
    )


def _drop_loader_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """A stored file is untrusted, so it may not make a library fetch weights, files or kernels."""
    return {
        name: _drop_loader_arguments(value) if isinstance(value, dict) else value
        for name, value in arguments.items()
        if not _LOADER_ARGUMENT_PATTERN.search(name)
    }


def _create_transformers_model(config_values: dict[str, Any]) -> nn.Module:
    transformers = import_optional_dependency("transformers")
    config = transformers.AutoConfig.for_model(**_drop_loader_arguments(config_values))
    network: nn.Module = transformers.AutoModelForImageClassification.from_config(
        config, trust_remote_code=False, attn_implementation="eager", dtype=torch.float32
    )
    return network


def _create_torchvision_model(arch: str, channel_count: int, class_count: int) -> nn.Module:
    name, options = arch.removesuffix(PRETRAINED_SUFFIX), {}
    if name in INPUT_TRANSFORMING_ARCHITECTURES:
        # By default they run a deprecated initialization, which warns and takes seconds.
        options = {"init_weights": False, "transform_input": name != arch}
    network: nn.Module = torchvision.models.get_model(name, num_classes=class_count, **options)
    stem = next(module for module in network.modules() if isinstance(module, nn.Conv2d))
    if channel_count != stem.in_channels:
        stem.in_channels = channel_count
        stem.weight = nn.Parameter(
            stem.weight.new_empty(stem.out_channels, channel_count, *stem.kernel_size)
        )
        stem.reset_parameters()
    return network


def _call_factory(source_file: Path, factory_name: str) -> nn.Module:
    arch, path = f"{source_file}:{factory_name}", source_file.resolve()
    if not path.is_file():
        raise DaflError(t"There is no file {source_file}. Check the path in {arch}.")
    # Like a script, the file can import modules from its own directory.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        # Standard output is reserved for --json.
        with redirect_stdout(sys.stderr):
            factory = runpy.run_path(str(path), run_name=path.stem).get(factory_name)
            network = factory() if callable(factory) else None
    except (Exception, SystemExit) as error:
        raise DaflError(
            t"{arch} raised {type(error).__name__}: {summarize_exception(error)}. "
            t"The factory must run with no arguments."
        ) from error
    if not isinstance(network, nn.Module):
        raise DaflError(
            t"{source_file} must define a function or class {factory_name}() that returns an "
            t"nn.Module."
        )
    return network
