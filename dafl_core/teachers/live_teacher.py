"""Names and copies a teacher that is a live nn.Module."""

import copy
import hashlib

import torch
from torch import nn

from dafl_core.models.canonicalization import canonicalize_layers


def describe_module(module: nn.Module) -> str:
    """`module:CLASS-HASH`. The hash is of the weights, so a retrained module has another name."""
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy())
    return f"module:{type(module).__name__}-{digest.hexdigest()[:10]}"


def copy_module(module: nn.Module) -> nn.Module:
    """A plain float32 copy on the CPU, so that the user's module is never modified."""
    while isinstance(module, nn.DataParallel) or hasattr(module, "_orig_mod"):
        module = next(module.children())
    # deepcopy refuses the computed weights that pruning masks and weight_norm leave on a layer.
    computed_tensors = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    network = copy.deepcopy(module, computed_tensors).cpu().float()
    canonicalize_layers(network)
    return network
