"""Compares the replay of a CUDA graph with the eager pass, from the same initial state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from dafl_core.errors import Message
from dafl_core.models.state_tracking import StateChange, StateTracker

type Outputs = dict[str, Tensor]

# Of the relative L2 error. Both passes launch the same kernels, but atomic additions have no order.
_TOLERANCE = 0.02
# A bias before BatchNorm has only rounding noise as its gradient. So a gradient's error is relative
# to at least this fraction of the largest gradient's norm.
_MIN_GRADIENT_FRACTION = 0.01


@dataclass(frozen=True)
class PassResult:
    outputs: Outputs
    gradients: list[Tensor | None]


@dataclass(frozen=True)
class EagerPass:
    """The result and the side effects of one call."""

    result: PassResult
    device: torch.device
    changes: list[StateChange]
    rng_states_before: list[Tensor]  # the CPU's, and then the GPU's
    rng_states_after: list[Tensor]

    @contextmanager
    def rewind(self) -> Iterator[None]:
        """Sets tensors and generators to their state before the pass, and on exit to that after."""
        for change in self.changes:
            change.tensor.copy_(change.before)
        _set_rng_states(self.rng_states_before, self.device)
        try:
            yield
        finally:
            for change in self.changes:
                change.tensor.copy_(change.after)
            _set_rng_states(self.rng_states_after, self.device)

    def find_mismatch(self, replay: Callable[[], PassResult]) -> Message | None:
        """What `replay` computes differently, or None. Its side effects are undone."""
        with self.rewind():
            actual, expected = replay(), self.result
            if not torch.equal(torch.get_rng_state(), self.rng_states_after[0]):
                return Message("the pass draws random numbers on the CPU, which a replay does not")
            for name, output in expected.outputs.items():
                if not _is_close(actual.outputs.get(name), output):
                    return Message(t"the replay's output {name!r} differs from the eager pass's")
            norms = [_compute_norm(item) for item in expected.gradients if item is not None]
            min_norm = _MIN_GRADIENT_FRACTION * max(norms, default=0)
            gradient_pairs = zip(actual.gradients, expected.gradients, strict=True)
            if not all(_is_close(*pair, min_norm) for pair in gradient_pairs):
                return Message("the replay's gradients differ from the eager pass's")
            # An update of running statistics may be far smaller than their values.
            if not all(
                _is_close(change.tensor, change.after, origin=change.before)
                for change in self.changes
            ):
                return Message("the replay's in-place updates differ from the eager pass's")
        return None


def record_eager_pass(run_pass: Callable[[], PassResult], device: torch.device) -> EagerPass:
    rng_states, tracker = _get_rng_states(device), StateTracker(device)
    with tracker:
        result = run_pass()
    return EagerPass(result, device, tracker.list_changes(), rng_states, _get_rng_states(device))


def _is_close(
    actual: Tensor | None,
    expected: Tensor | None,
    min_norm: float = 0.0,
    origin: Tensor | None = None,
) -> bool:
    """The error is relative to the distance of `expected` from `origin`, or to `min_norm`."""
    if actual is None or expected is None:
        return actual is expected
    if actual.shape != expected.shape or not torch.equal(actual.isfinite(), expected.isfinite()):
        return False
    actual, expected = actual.double(), expected.double()
    norm = _compute_norm(expected if origin is None else expected - origin.double())
    return _compute_norm(actual - expected) <= _TOLERANCE * max(norm, min_norm)


def _compute_norm(tensor: Tensor) -> float:
    """Of the finite elements."""
    return float(tensor.double().nan_to_num(0, 0, 0).norm())


def _get_rng_states(device: torch.device) -> list[Tensor]:
    gpu_states = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *gpu_states]


def _set_rng_states(states: list[Tensor], device: torch.device) -> None:
    torch.set_rng_state(states[0])
    for state in states[1:]:
        torch.cuda.set_rng_state(state, device)
