"""Replaces reparameterized and frozen layers with plain ones that compute the same function."""

import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from dafl_core.models.checkpoints import StateDict

# The key suffixes of the magnitude and the direction, in the current and the older weight_norm.
_WEIGHT_NORM_SUFFIXES = (
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
    ("weight_g", "weight_v"),
)


@torch.no_grad()
def canonicalize_layers(network: nn.Module) -> None:
    """In place. Copying, pruning and the BatchNorm losses all need plain layers."""
    network.eval()  # spectral_norm updates its vectors in training mode
    for layer in list(network.modules()):
        if parametrize.is_parametrized(layer):
            _remove_parametrizations(layer)
        for hook in list(layer._forward_pre_hooks.values()):
            match hook:
                case prune.BasePruningMethod():
                    prune.remove(layer, hook._tensor_name)
                case WeightNorm():
                    nn.utils.remove_weight_norm(layer, hook.name)
                case SpectralNorm():
                    nn.utils.remove_spectral_norm(layer, hook.name)
        for name, child in layer.named_children():
            if type(child).__name__.endswith("FrozenBatchNorm2d"):
                layer.register_module(name, _convert_frozen_batch_norm(child))


def fold_reparameterized_weights(state_dict: StateDict) -> StateDict:
    """The state dict of the plain network, from one that has pruning masks or weight_norm."""
    folded = dict(state_dict)
    for key in state_dict:
        if key.endswith("_orig") and (mask_key := key.removesuffix("orig") + "mask") in folded:
            folded[key.removesuffix("_orig")] = folded.pop(key) * folded.pop(mask_key)
        for magnitude_suffix, direction_suffix in _WEIGHT_NORM_SUFFIXES:
            prefix = key.removesuffix(magnitude_suffix)
            if prefix != key and prefix + direction_suffix in folded:
                magnitude, direction = folded.pop(key), folded.pop(prefix + direction_suffix)
                norm = direction.square().sum_to_size(magnitude.shape).sqrt()
                folded[f"{prefix}weight"] = direction * magnitude / norm
    return folded


def _remove_parametrizations(layer: nn.Module) -> None:
    # torch's remove_parametrizations edits the generated class, which a deep copy shares with the
    # user's module.
    values = {
        name: getattr(layer, name) for name in layer.get_submodule("parametrizations")._modules
    }
    layer.__class__ = parametrize.type_before_parametrizations(layer)
    del layer.parametrizations
    for name, value in values.items():
        layer.register_parameter(name, nn.Parameter(value.clone()))


def _convert_frozen_batch_norm(layer: nn.Module) -> nn.BatchNorm2d:
    weight = layer.get_buffer("weight")
    batch_norm = nn.BatchNorm2d(len(weight), getattr(layer, "eps", 1e-5), device=weight.device)
    batch_norm.load_state_dict(layer.state_dict())
    return batch_norm.eval()
