"""Latency in ONNX Runtime, of whole graphs and of each layer."""

import json
import re
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from dafl_core.config.metadata import ImageShape
from dafl_core.onnx_graphs.graph_input import GraphInput, resolve_graph_input
from dafl_core.onnx_graphs.layers import get_layer_name, get_layer_widths
from dafl_core.onnx_graphs.session import create_session
from dafl_core.storage.schema import LatencySetting, LayerTiming

# Graphs are interleaved in rounds, so that a change of the machine's speed affects all alike.
_MIN_ROUND_COUNT = 9
_MIN_ROUND_SECONDS = 0.01
_PROFILED_CALL_COUNT = 6
_RACE_ROUND_COUNT = 25


def create_timed_call(
    graph: bytes, setting: LatencySetting, input_shape: ImageShape | None
) -> Callable[[], float]:
    """A function that runs one batch and returns the seconds that it took."""
    graph_input = resolve_graph_input(onnx.load_from_string(graph).graph, input_shape)
    return _bind_input(create_session(graph, setting.thread_count), graph_input, setting)


def measure_latencies(
    graphs: Sequence[bytes],
    setting: LatencySetting,
    min_seconds: float = 0.0,
    input_shape: ImageShape | None = None,
) -> list[float]:
    """For each graph, the median milliseconds of one batch in its fastest round.

    Other work on the machine only ever adds time, and adds unequally to int8 and float32.
    `input_shape` is required for a graph whose input has a dynamic size.
    """
    calls = [create_timed_call(graph, setting, input_shape) for graph in graphs]
    medians: list[list[float]] = [[] for _ in graphs]
    end_time = time.perf_counter() + min_seconds
    while len(medians[0]) < _MIN_ROUND_COUNT or time.perf_counter() < end_time:
        for call, graph_medians in zip(calls, medians, strict=True):
            durations = [call(), call()]
            while sum(durations) < _MIN_ROUND_SECONDS:
                durations.append(call())
            # The first call fills the caches.
            graph_medians.append(statistics.median(durations[1:]))
    return [1000 * min(values) for values in medians]


def iterate_throughput_rounds(
    graphs: Sequence[bytes],
    setting: LatencySetting,
    seconds: float,
    input_shape: ImageShape | None = None,
) -> Iterator[tuple[float, list[int]]]:
    """Shares `seconds` equally. Yields the used fraction, and each graph's completed images."""
    calls = [create_timed_call(graph, setting, input_shape) for graph in graphs]
    used_seconds, counts = [0.0] * len(calls), [0] * len(calls)
    for round_number in range(1, _RACE_ROUND_COUNT + 1):
        progress = round_number / _RACE_ROUND_COUNT
        for index, call in enumerate(calls):
            while used_seconds[index] < progress * seconds / len(calls):
                used_seconds[index] += call()
                counts[index] += setting.batch_size
        yield progress, counts.copy()


def profile_layers(graph: bytes, setting: LatencySetting) -> list[LayerTiming]:
    """A layer's time includes the operators between it and the next layer."""
    model = onnx.load_from_string(graph)
    widths = get_layer_widths(model.graph)
    _prefix_layer_indices(model.graph, list(widths))
    with tempfile.TemporaryDirectory() as directory:
        session = create_session(
            model.SerializeToString(), setting.thread_count, Path(directory, "profile")
        )
        call = _bind_input(session, resolve_graph_input(model.graph, None), setting)
        for _ in range(_PROFILED_CALL_COUNT):
            call()
        events = json.loads(Path(session.end_profiling()).read_bytes())
    microseconds = defaultdict(list)
    for event in events:
        if event["name"].endswith("_kernel_time"):
            microseconds[event["name"]].append(event["dur"])
    milliseconds, index = np.zeros(max(1, len(widths))), 0
    for name, durations in microseconds.items():
        # An operator that the runtime inserted has no prefix, and follows the layer before it.
        if match := re.match(r"layer(\d+)#", name):
            index = int(match[1])
        milliseconds[index] += min(durations) / 1000
    return [
        LayerTiming(name=get_layer_name(name), width=width, latency_ms=float(latency))
        for (name, width), latency in zip(widths.items(), milliseconds, strict=False)
    ]


def _bind_input(
    session: Any, graph_input: GraphInput, setting: LatencySetting
) -> Callable[[], float]:
    """A graph with a fixed batch size runs as often as the batch of `setting` needs."""
    batch_size = setting.batch_size if graph_input.has_dynamic_batch else graph_input.batch_size
    call_count = -(-setting.batch_size // batch_size)
    images = np.random.default_rng(0).random((batch_size, *graph_input.image_shape), np.float32)
    inputs = graph_input.create_feed(images)

    def run_batch() -> float:
        start_time = time.perf_counter()
        for _ in range(call_count):
            session.run(None, inputs)
        return time.perf_counter() - start_time

    return run_batch


def _prefix_layer_indices(graph: onnx.GraphProto, layer_names: list[str]) -> None:
    """The runtime names a fused operator after one of its nodes or outputs."""
    indices = {name: index for index, name in enumerate(layer_names)}
    output_names = {output.name for output in graph.output}
    new_names: dict[str, str] = {}
    prefix = "layer0#"
    for node in graph.node:
        if node.name in indices:
            prefix = f"layer{indices[node.name]}#"
        node.name = prefix + node.name
        new_names |= {name: prefix + name for name in set(node.output) - output_names if name}
        for names in (node.input, node.output):
            names[:] = [new_names.get(name, name) for name in names]
    for value in graph.value_info:
        value.name = new_names.get(value.name, value.name)
