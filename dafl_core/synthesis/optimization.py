"""The optimizer, update step and restart schedule that the generators share."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from dafl_core.losses import LossTerms


class RestartSchedule:
    """Reinitializes a generator periodically, because it collapses to a few modes otherwise."""

    def __init__(self) -> None:
        self.interval = 0
        self.update_count = 0  # since the last restart, including the current update

    def begin_update(self, restart_generator: Callable[[], int]) -> None:
        """Calls `restart_generator` if a restart is due; it returns the next interval."""
        if self.update_count == self.interval:
            self.interval, self.update_count = restart_generator(), 0
        self.update_count += 1

    def is_past(self, fraction: float) -> bool:
        """True if the current update is beyond `fraction` of the interval."""
        return self.update_count > fraction * self.interval


def create_generator_optimizer(
    parameters: Iterable[Tensor], learning_rate: float
) -> torch.optim.Optimizer:
    """Adam with low momentum, because a generator's objective changes quickly."""
    return torch.optim.Adam(parameters, lr=learning_rate, betas=(0.5, 0.99), fused=True)


def apply_optimizer_step(
    optimizer: torch.optim.Optimizer, loss: Tensor, terms: LossTerms
) -> LossTerms:
    """Minimizes `loss`. Returns its detached `terms`, and its value as `generator`."""
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return {name: term.detach() for name, term in terms.items()} | {"generator": loss.detach()}
