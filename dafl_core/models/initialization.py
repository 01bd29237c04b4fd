"""Random initialization of a network whose constructor is not available."""

import torch
from torch import nn

_BARE_PARAMETER_STD = 0.02


@torch.no_grad()
def reset_parameters(network: nn.Module) -> None:
    """Reinitializes every parameter in place, with its layer's own method where there is one."""
    for layer in network.modules():
        # nn.MultiheadAttention has only the private method.
        reset_layer = getattr(layer, "reset_parameters", getattr(layer, "_reset_parameters", None))
        parameters = dict(layer.named_parameters(recurse=False))
        # NaN marks the parameters that `reset_layer` leaves alone.
        for parameter in parameters.values():
            parameter.fill_(torch.nan)
        if reset_layer:
            reset_layer()
        for name, parameter in parameters.items():
            if parameter.isnan().any():
                _reset_bare_parameter(name, parameter)


def _reset_bare_parameter(name: str, parameter: nn.Parameter) -> None:
    """For class tokens, position embeddings, layer scales and custom normalization layers."""
    if "bias" in name or name == "beta":
        parameter.zero_()
    elif name == "weight" and parameter.ndim == 1:
        parameter.fill_(1)
    else:
        parameter.normal_(std=_BARE_PARAMETER_STD)
