"""Rebuilds a classification head that was replaced for fine-tuning, from its tensors."""

import re
from collections import OrderedDict

from torch import nn

from dafl_core.errors import Message
from dafl_core.models.checkpoints import StateDict
from dafl_core.models.layer_resizing import resize_layers

HEAD_NAMES = ("fc", "classifier", "head", "heads")
# Used only in training, and absent from many GoogLeNet and Inception checkpoints.
AUXILIARY_HEAD_NAMES = ("aux1", "aux2", "AuxLogits")


def rename_head(network: nn.Module, state_dict: StateDict) -> StateDict:
    """Gives a head that was kept beside the backbone the name of `network`'s own head."""
    own_names = [name for name, _ in network.named_children() if name in HEAD_NAMES]
    if len(own_names) != 1 or any(key.startswith(f"{own_names[0]}.") for key in state_dict):
        return state_dict
    pattern = rf"^({'|'.join(HEAD_NAMES)})\."
    return {re.sub(pattern, f"{own_names[0]}.", key): value for key, value in state_dict.items()}


def replace_head(network: nn.Module, state_dict: StateDict) -> list[Message]:
    """In place, if the head's keys or shapes differ and its layers are linear or normalize."""
    own_tensors = network.state_dict()
    differing_keys = [
        key
        for key in own_tensors.keys() | state_dict.keys()
        if key.partition(".")[0] in HEAD_NAMES and "num_batches_tracked" not in key
        if key not in own_tensors
        or key not in state_dict
        or own_tensors[key].shape != state_dict[key].shape
    ]
    name = _find_common_module(network, differing_keys)
    layer_names = sorted(
        (
            key.removesuffix(".weight")
            for key in state_dict
            if key.startswith(f"{name}.") and key.endswith(".weight")
        ),
        key=lambda text: re.sub(r"\d+", lambda number: number[0].zfill(6), text),
    )
    layers = {layer_name: _create_layer(layer_name, state_dict) for layer_name in layer_names}
    child_names = [layer_name.removeprefix(f"{name}.") for layer_name in layer_names]
    if not (name and layers and all(layers.values())):
        return []
    if all(key in own_tensors and key in state_dict for key in differing_keys):
        # The same layers at other widths keep their activations.
        resize_layers(network, {key: state_dict[key] for key in differing_keys})
        return []
    if layer := layers.get(name):
        network.set_submodule(name, layer)
        return []
    if any("." in child_name for child_name in child_names):
        return []

    children: OrderedDict[str, nn.Module] = OrderedDict()
    needs_activation, previous_name = False, ""
    for child_name, layer in zip(child_names, filter(None, layers.values()), strict=True):
        # A gap in the numbering is a layer with no weights: an activation, or dropout.
        is_adjacent = child_name.isdecimal() and previous_name == str(int(child_name) - 1)
        if needs_activation and not is_adjacent:
            children[f"relu_{child_name}"], needs_activation = nn.ReLU(), False
        children[child_name], previous_name = layer, child_name
        needs_activation |= isinstance(layer, nn.Linear)
    network.set_submodule(name, nn.Sequential(children))
    if len(children) == len(layers):
        return []
    return [
        Message(
            t"The head `{name}` was rebuilt from its weights, with ReLU between its layers. For "
            t"another activation, give the model with --arch FILE.py:FACTORY."
        )
    ]


def _find_common_module(network: nn.Module, keys: list[str]) -> str:
    """The innermost module of `network` that contains all `keys`; empty if that is the root."""
    names = (name for name, _ in network.named_modules())
    containers = [name for name in names if keys and all(k.startswith(f"{name}.") for k in keys)]
    return max(containers, key=len, default="")


def _create_layer(name: str, state_dict: StateDict) -> nn.Module | None:
    weight = state_dict[f"{name}.weight"]
    if weight.ndim == 2:
        # A missing bias is an error, except in a head with BatchNorm, which makes it redundant.
        prefix = name.rpartition(".")[0] or name
        has_batch_norm = any(k.startswith(f"{prefix}.") and "running_mean" in k for k in state_dict)
        has_bias = f"{name}.bias" in state_dict or not has_batch_norm
        return nn.Linear(weight.shape[1], len(weight), bias=has_bias)
    if weight.ndim != 1 or f"{name}.bias" not in state_dict:
        return None
    has_statistics = f"{name}.running_mean" in state_dict
    return nn.BatchNorm1d(len(weight)) if has_statistics else nn.LayerNorm(len(weight))
