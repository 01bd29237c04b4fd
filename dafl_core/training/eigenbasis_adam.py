"""Adam for inherited weights: relative step sizes, in the eigenbasis of each layer's input."""

import torch
from torch import Tensor

from dafl_core.models.classifier import Classifier
from dafl_core.models.device import to_highest_precision
from dafl_core.models.hooks import (
    HookPoint,
    capture_activations,
    list_layer_names,
    move_channels_last,
)

_MAX_ROTATED_WIDTH = 1024
_MAX_ROW_COUNT = 8192
_BETAS = (0.9, 0.99)
# Biases and normalization scales take absolute steps, at this fraction of the rate.
_VECTOR_RATE_FACTOR = 0.2


class EigenbasisAdam(torch.optim.Adam):
    """A weight's step is `lr` times the RMS of its output row.

    Input channels are strongly correlated, and Adam adapts to each coordinate separately, so it
    converges faster on the principal components. `bases` has them by weight, as columns.
    """

    def __init__(self, parameters: list[Tensor], lr: float, bases: dict[Tensor, Tensor]) -> None:
        self._bases = bases
        # Adam writes each matrix's unscaled step into a zeroed tensor.
        self._steps = {weight: torch.zeros_like(weight) for weight in parameters if weight.ndim > 1}
        self._row_scales = {weight: _compute_row_scales(weight) for weight in self._steps}
        vectors = [parameter for parameter in parameters if parameter.ndim <= 1]
        groups = [
            {"params": list(self._steps.values()), "lr": lr},
            {"params": vectors, "lr": _VECTOR_RATE_FACTOR * lr},
        ]
        super().__init__(groups, betas=_BETAS, eps=1e-12, fused=True)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for weight, step in self._steps.items():
            step.grad = None
            if weight.grad is not None:
                gradient = _rotate_inputs(weight.grad, self._bases.get(weight))
                # The fused kernel requires equal strides.
                is_aligned = gradient.stride() == step.stride()
                step.grad = gradient if is_aligned else torch.empty_like(step).copy_(gradient)
        super().step()
        for weight, step in self._steps.items():
            basis = self._bases.get(weight)
            update = _rotate_inputs(step, None if basis is None else basis.T)
            weight.addcmul_(update, self._row_scales[weight])
            step.zero_()


@torch.no_grad()
def measure_input_bases(
    model: Classifier, images: Tensor, parameters: set[Tensor]
) -> dict[Tensor, Tensor]:
    """By weight in `parameters`, the eigenvectors of its input channels' second moment."""
    layers = {name: model.network.get_submodule(name) for name in list_layer_names(model)}
    weights = {
        HookPoint(name, is_input=True): weight
        for name, layer in layers.items()
        if getattr(layer, "groups", 1) == 1
        and (weight := layer.get_parameter("weight")) in parameters
        and weight.shape[1] <= _MAX_ROTATED_WIDTH
    }

    def compute_basis(point: HookPoint, inputs: Tensor) -> Tensor:
        rows = move_channels_last(layers[point.layer], inputs).flatten(0, -2)
        rows = rows[:: len(rows) // _MAX_ROW_COUNT | 1]
        moments = to_highest_precision((rows.T @ rows).nan_to_num())
        basis: Tensor = torch.linalg.eigh(moments).eigenvectors.float()
        return basis

    with capture_activations(model, weights, compute_basis) as bases:
        model(images)
    return {weights[point]: basis for point, basis in bases.items()}


def _compute_row_scales(weight: Tensor) -> Tensor:
    """The floor lets a row of zeros recover."""
    rms = weight.detach().square().mean(dim=tuple(range(1, weight.ndim)), keepdim=True).sqrt()
    return rms + 0.1 * rms.mean()


def _rotate_inputs(weight: Tensor, basis: Tensor | None) -> Tensor:
    return weight if basis is None else (weight.movedim(1, -1) @ basis).movedim(-1, 1)
