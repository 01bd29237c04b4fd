"""Replays a forward and backward pass as one CUDA graph, instead of launching each kernel."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dafl_core.errors import Message, summarize_exception
from dafl_core.models.replay_verification import Outputs, PassResult, record_eager_pass

type PassFunction = Callable[..., Outputs]

# Eager calls load the kernels and fill caches. A shorter run does not repay a capture.
_EAGER_CALL_COUNT = 3
_GRAPH_DEVICE_TYPE = "cuda"

_fallback_notes: list[Message] = []


def pop_fallback_notes() -> list[Message]:
    """Each distinct reason why a pass in this process ran eagerly, since the last call."""
    notes = list(dict.fromkeys(_fallback_notes))
    _fallback_notes.clear()
    return notes


@dataclass(frozen=True)
class _Capture:
    replay_graph: Callable[[], None]
    inputs: list[Tensor]
    result: PassResult  # which each replay overwrites

    def replay(self, inputs: Sequence[Tensor]) -> PassResult:
        for static_input, tensor in zip(self.inputs, inputs, strict=True):
            static_input.copy_(tensor)
        self.replay_graph()
        outputs = {name: output.clone() for name, output in self.result.outputs.items()}
        return PassResult(outputs, self.result.gradients)


class GraphedPass:
    """Serves one function, which `run` simply calls unless its inputs are on CUDA.

    The function may set the gradients of `parameters` and update tensors in place. A replay runs
    no Python, so all that changes between calls must be in the inputs. Outputs are detached.
    A graph is kept only if its first replay equals the eager pass; otherwise every call is eager.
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
        is_capturable = self._enabled and inputs[0].device.type == _GRAPH_DEVICE_TYPE
        if self._capture and [tensor.shape for tensor in self._capture.inputs] == shapes:
            result = self._capture.replay(inputs)
        elif is_capturable and self._repeat_count == _EAGER_CALL_COUNT:
            result = self._call_and_capture(function, inputs)
        else:
            return self._call_eagerly(function, inputs).outputs
        for parameter, gradient in zip(self._parameters, result.gradients, strict=True):
            parameter.grad = gradient
        return result.outputs

    def _call_eagerly(self, function: PassFunction, inputs: Sequence[Tensor]) -> PassResult:
        for parameter in self._parameters:
            parameter.grad = None
        outputs = {name: output.detach() for name, output in function(*inputs).items()}
        return PassResult(outputs, [parameter.grad for parameter in self._parameters])

    def _call_and_capture(self, function: PassFunction, inputs: Sequence[Tensor]) -> PassResult:
        """Has the result and the side effects of one eager call, whether or not a graph is kept."""
        self._capture = None
        eager_pass = record_eager_pass(
            partial(self._call_eagerly, function, inputs), inputs[0].device
        )
        try:
            # A capture executes no kernel, so the values of these are irrelevant.
            static_inputs = [torch.zeros_like(tensor) for tensor in inputs]
            with eager_pass.rewind():
                replay_graph, result = _capture_graph(
                    partial(self._call_eagerly, function, static_inputs)
                )
            capture = _Capture(replay_graph, static_inputs, result)
            reason: str | None = eager_pass.find_mismatch(partial(capture.replay, inputs))
        except RuntimeError as error:  # a host synchronization in a user's `forward`, or no memory
            reason = summarize_exception(error)
        if reason is None:
            self._capture = capture
        else:
            self._enabled = False
            _fallback_notes.append(
                Message(t"A training pass ran without a CUDA graph, which is slower: {reason}.")
            )
        return eager_pass.result


def _capture_graph(run_pass: Callable[[], PassResult]) -> tuple[Callable[[], None], PassResult]:
    """Returns the function that replays `run_pass`, and the tensors that a replay writes."""
    graph, debug_mode = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        # It raises before CUDA sees the call, which would invalidate the capture's stream.
        torch.cuda.set_sync_debug_mode("error")
        try:
            return graph.replay, run_pass()
        finally:
            torch.cuda.set_sync_debug_mode(debug_mode)
