"""Replays a forward and backward pass as one CUDA graph, instead of launching each kernel."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

type Outputs = dict[str, Tensor]
type PassFunction = Callable[..., Outputs]

# Eager calls load the kernels and fill caches. A shorter run does not repay a capture.
_EAGER_CALL_COUNT = 3


@dataclass(frozen=True)
class _Capture:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Outputs
    gradients: list[Tensor | None]


class GraphedPass:
    """Serves one function, which `run` simply calls unless its inputs are on CUDA.

    The function may set the gradients of `parameters` and update tensors in place. A replay runs
    no Python, so all that changes between calls must be in the inputs. Outputs are detached.
    """

    def __init__(self, parameters: Iterable[Tensor] = (), *, enabled: bool = True) -> None:
        self._parameters, self._enabled = list(parameters), enabled
        self._shapes: list[torch.Size] = []
        self._repeat_count = 0  # of consecutive calls with these shapes
        self._capture: _Capture | None = None

    @property
    def is_captured(self) -> bool:
        return self._capture is not None

    def run(self, function: PassFunction, *inputs: Tensor) -> Outputs:
        """`function` is not stored: a bound method would keep its owner in a reference cycle."""
        shapes = [tensor.shape for tensor in inputs]
        self._repeat_count = self._repeat_count + 1 if shapes == self._shapes else 0
        self._shapes = shapes
        is_capture_due = inputs[0].is_cuda and self._repeat_count == _EAGER_CALL_COUNT
        if self._enabled and is_capture_due and not self._can_replay():
            self._capture = self._capture_graph(function, inputs)
        if (capture := self._capture) is None or not self._can_replay():
            return self._call_eagerly(function, *inputs)
        for static_input, tensor in zip(capture.inputs, inputs, strict=True):
            static_input.copy_(tensor)
        capture.graph.replay()
        for parameter, gradient in zip(self._parameters, capture.gradients, strict=True):
            parameter.grad = gradient
        return {name: output.clone() for name, output in capture.outputs.items()}

    def _can_replay(self) -> bool:
        inputs = self._capture.inputs if self._capture else []
        return [tensor.shape for tensor in inputs] == self._shapes

    def _call_eagerly(self, function: PassFunction, *inputs: Tensor) -> Outputs:
        for parameter in self._parameters:
            parameter.grad = None
        return {name: output.detach() for name, output in function(*inputs).items()}

    def _capture_graph(self, function: PassFunction, inputs: tuple[Tensor, ...]) -> _Capture | None:
        """None if `function` synchronizes with the host, as a user's `forward` may."""
        graph, static_inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
        debug_mode = torch.cuda.get_sync_debug_mode()
        try:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                # It raises before CUDA sees the call, which would invalidate the capture's stream.
                torch.cuda.set_sync_debug_mode("error")
                outputs = self._call_eagerly(function, *static_inputs)
        except RuntimeError:
            return None
        finally:
            torch.cuda.set_sync_debug_mode(debug_mode)
        gradients = [parameter.grad for parameter in self._parameters]
        return _Capture(graph, static_inputs, outputs, gradients)
