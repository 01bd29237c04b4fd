"""fastai's `vision_learner` layout: a library's body under `0.`, and a pooling head under `1.`."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from dafl_core.config.options import format_value
from dafl_core.errors import DaflError, summarize_exception
from dafl_core.models.architectures import create_model
from dafl_core.teachers.head_replacement import HEAD_NAMES

BODY_NAME, HEAD_NAME = "0", "1"
# `TimmBody` keeps the whole network, without a classifier, under this prefix.
_TIMM_PREFIX = "0.model."
_HEAD_KEY_PATTERN = re.compile(
    r"1\.(\d+)\.(weight|bias|running_mean|running_var|num_batches_tracked)"
)
# The children of torchvision's networks, whose names `create_body` replaces with their indices.
_TORCHVISION_CHILD_NAMES = (
    ("conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3", "layer4"),
    ("conv1", "maxpool", "stage2", "stage3", "stage4", "conv5"),
    ("stem", "trunk_output"),
    ("features",),
    ("layers",),
)
_TIMM_CLASSIFIER_NAMES = ("fc", "classifier", "head", "head.fc", "classif")


class TimmBody(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.returns_feature_map = model.default_cfg.get("pool_size") is not None

    def forward(self, images: Tensor) -> Any:
        model = self.model
        return model.forward_features(images) if self.returns_feature_map else model(images)


class ConcatenatedPooling(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([features.amax(dim=(2, 3)), features.mean(dim=(2, 3))], dim=1)


def has_fastai_layout(state_dict: Mapping[str, Tensor]) -> bool:
    head = {key: value for key, value in state_dict.items() if not key.startswith("0.")}
    return (
        all(map(_HEAD_KEY_PATTERN.fullmatch, head))
        and any(tensor.ndim == 2 for tensor in head.values())
        and any(tensor.ndim == 4 for key, tensor in state_dict.items() if key not in head)
    )


def has_timm_body(state_dict: Mapping[str, Tensor]) -> bool:
    return any(key.startswith(_TIMM_PREFIX) for key in state_dict)


def iterate_library_layouts(state_dict: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """The state dicts that the body's own library may have given it, for detection."""
    body = {key: value for key, value in state_dict.items() if key.startswith("0.")}
    if has_timm_body(state_dict):
        body = {key.removeprefix(_TIMM_PREFIX): value for key, value in body.items()}
        # The index has each network with its classifier, whose input is one of the body's widths.
        widths = {len(tensor) for tensor in body.values() if tensor.ndim}
        for width in sorted(widths, reverse=True):
            for name in _TIMM_CLASSIFIER_NAMES:
                yield body | {
                    f"{name}.weight": torch.empty(0, width),
                    f"{name}.bias": torch.empty(0),
                }
        return
    for child_names in _TORCHVISION_CHILD_NAMES:
        prefixes = {str(index): name for index, name in enumerate(child_names)}
        split_keys = {key: key.removeprefix("0.").partition(".") for key in body}
        yield {
            f"{prefixes.get(index, index)}.{remainder}": body[key]
            for key, (index, _, remainder) in split_keys.items()
        }


def create_fastai_network(arch: str, channel_count: int, is_timm: bool) -> nn.Module:
    """The body of `arch`, followed by an empty head that `attach_head` replaces."""
    body: nn.Module
    if is_timm:
        body = TimmBody(create_model(f"timm:{arch.removeprefix('timm:')}", channel_count, 0))
    else:
        children = takewhile(
            lambda child: child[0] not in ("avgpool", "global_pool", *HEAD_NAMES),
            create_model(arch, channel_count, 1).named_children(),
        )
        body = nn.Sequential(*(module for _, module in children))
    return nn.Sequential(body, nn.Sequential())


def attach_head(
    network: nn.Module, state_dict: Mapping[str, Tensor], input_shape: tuple[int, ...]
) -> None:
    """Rebuilds what `create_head` returned, in which ReLU follows each hidden linear layer."""
    weights = {
        int(match[1]): tensor
        for key, tensor in state_dict.items()
        if (match := _HEAD_KEY_PATTERN.fullmatch(key)) and match[2] == "weight" and tensor.ndim
    }
    linear_indices = sorted(index for index, weight in weights.items() if weight.ndim == 2)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    feature_shape = _trace_output_shape(network.get_submodule(BODY_NAME), input_shape)
    if weights and len(feature_shape) == 4:
        is_concatenated = weights[min(weights)].shape[-1] == 2 * feature_shape[1]
        layers["pool"] = ConcatenatedPooling() if is_concatenated else nn.AdaptiveAvgPool2d(1)
        layers["flatten"] = nn.Flatten()
    for index, weight in sorted(weights.items()):
        if index in linear_indices:
            has_bias = f"{HEAD_NAME}.{index}.bias" in state_dict
            layers[str(index)] = nn.Linear(weight.shape[1], len(weight), bias=has_bias)
        else:
            layers[str(index)] = nn.BatchNorm1d(len(weight))
        if index in linear_indices[:-1]:
            layers[f"relu_{index}"] = nn.ReLU()
    network.set_submodule(HEAD_NAME, nn.Sequential(layers))


@torch.no_grad()
def _trace_output_shape(body: nn.Module, input_shape: tuple[int, ...]) -> torch.Size:
    try:
        return torch.Size(body.eval()(torch.zeros(1, *input_shape)).shape)
    except Exception as error:
        raise DaflError(
            t"The model does not run on input of shape {format_value(input_shape)}: "
            t"{summarize_exception(error)}. Check --input-shape.",
            field="input_shape",
        ) from error
