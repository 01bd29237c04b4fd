"""The Muon optimizer (Jordan et al., 2024)."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

_NEWTON_SCHULZ_ITERATIONS = 5


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with orthogonalized updates, for weights of two or more dimensions.

    `torch.optim.Muon` accepts only 2-D weights and always iterates in bfloat16, which is slow on
    a CPU that emulates it.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0.85,
        dtype: torch.dtype = torch.float32,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "momentum": momentum, "dtype": dtype, "weight_decay": weight_decay}
        )
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight] = {"momentum_buffer": torch.zeros_like(weight)}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights_by_shape: defaultdict[torch.Size, list[Tensor]] = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    weights_by_shape[weight.shape].append(weight)
            for weights in weights_by_shape.values():
                self._update_weights(weights, group)

    def _update_weights(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        """Weights of one shape are orthogonalized as a batch, which saves kernel launches."""
        directions = []
        for weight in weights:
            assert weight.grad is not None
            momentum_buffer = self.state[weight]["momentum_buffer"]
            momentum_buffer.lerp_(weight.grad, 1 - group["momentum"])
            directions.append(weight.grad.lerp(momentum_buffer, group["momentum"]))
        matrices = torch.stack(directions).flatten(2)
        aspect_scale = max(1, matrices.shape[1] / matrices.shape[2]) ** 0.5
        updates = orthogonalize_matrices(matrices.to(group["dtype"]))
        for weight, update in zip(weights, updates, strict=True):
            if group["weight_decay"]:
                weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * aspect_scale)


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Moves all singular values of [N, R, C] close to 1 by a quintic Newton–Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices
