"""Parameter count, FLOPs and stored size of a model, and a timer."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from dafl_core.models.classifier import Classifier
from dafl_core.storage.schema import ModelProfile


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def count_stored_bytes(model: Classifier) -> int:
    return sum(tensor.nbytes for tensor in model.network.state_dict().values())


@torch.no_grad()
def count_flops(model: Classifier) -> int:
    """For one image; a multiply-add counts as two."""
    # The counter fails on a module that returns a view of a trainable parameter.
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    with FlopCounterMode(display=False) as counter:
        torch.func.functional_call(model, parameters, model.create_dummy_input(2))
    return int(counter.get_total_flops()) // 2


def measure_median_latency(
    function: Callable[[], object], device: torch.device, min_seconds: float
) -> float:
    """The median seconds per call, over at least `min_seconds` after one warmup call."""
    durations: list[float] = []
    while len(durations) < 2 or sum(durations[1:]) < min_seconds:
        start_time = time.perf_counter()
        function()
        torch.get_device_module(device).synchronize()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[1:])


def profile_model(model: Classifier) -> ModelProfile:
    return ModelProfile(
        parameters=count_parameters(model),
        flops=count_flops(model),
        bytes=count_stored_bytes(model),
        resolution=model.resolution,
    )
