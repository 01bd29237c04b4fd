"""Finds the activation that ends a network, so that the logits are read from before it.

A probability saturates in float32, and its logarithm is infinite in int8.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "softmax": partial(torch.softmax, dim=1),
    "log_softmax": partial(torch.log_softmax, dim=1),
}
# By function name, the activations that a call can be part of: `log_softmax().exp()` is a softmax.
_CANDIDATE_NAMES = {
    **dict.fromkeys(("sigmoid", "sigmoid_", "special_expit"), ("sigmoid",)),
    **dict.fromkeys(("softmax", "special_softmax"), ("softmax",)),
    **dict.fromkeys(("log_softmax", "special_log_softmax"), ("log_softmax", "softmax")),
}
_MAX_RECORDED_CALL_COUNT = 16


@dataclass(frozen=True)
class OutputActivation:
    name: str  # a key of ACTIVATIONS
    # Negative, in `ActivationRecorder.calls`. None if no single call gives the probabilities.
    call_index: int | None


class ActivationRecorder(TorchFunctionMode):
    """Keeps the function name and the input of the last calls of ACTIVATIONS, in any form."""

    def __init__(self, call_count: int = _MAX_RECORDED_CALL_COUNT) -> None:
        super().__init__()
        self.calls: deque[tuple[str, Tensor]] = deque(maxlen=call_count)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (name := getattr(func, "__name__", "")) in _CANDIDATE_NAMES:
            inputs = args[0] if args else kwargs["input"]
            self.calls.append((name, inputs.clone() if name.endswith("_") else inputs))
        return func(*args, **kwargs)


def find_output_activation(scores: Tensor, recorder: ActivationRecorder) -> OutputActivation | None:
    """`scores` are [N, K], from the pass that `recorder` saw. None if they are logits."""
    for index, (function_name, inputs) in enumerate(reversed(recorder.calls), 1):
        if inputs.numel() == scores.numel():
            for name in _CANDIDATE_NAMES[function_name]:
                expected = ACTIVATIONS[name](inputs.reshape(scores.shape).float())
                if torch.allclose(expected, scores.float(), rtol=1e-3, atol=1e-6):
                    return OutputActivation(name, -index)
    is_distribution = (scores >= 0).all() and ((scores.sum(dim=1) - 1).abs() < 1e-3).all()
    return OutputActivation("softmax", None) if scores.shape[1] > 1 and is_distribution else None
