"""Times candidates in ONNX Runtime, as the files that `export` would write."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from dafl_core.config.choices import PRECISIONS
from dafl_core.errors import DaflError
from dafl_core.estimation.agreement import compute_logit_error
from dafl_core.models.classifier import Classifier
from dafl_core.models.inference import create_torch_predictor
from dafl_core.models.restructuring import is_same_model
from dafl_core.onnx_graphs.exporter import GraphExporter
from dafl_core.onnx_graphs.interface import FileInterface
from dafl_core.onnx_graphs.latency import measure_latencies, profile_layers
from dafl_core.onnx_graphs.quantization import quantize_graph
from dafl_core.onnx_graphs.session import create_onnx_predictor
from dafl_core.search.search_space import create_smallest_model
from dafl_core.search.selection import MAX_TRIAL_COUNT
from dafl_core.storage.schema import LatencySetting
from dafl_core.synthesis.image_pool import ImagePool

_TIMING_SECONDS = 2.0
MAX_STEP_COUNT = 2 * (len(PRECISIONS) + MAX_TRIAL_COUNT)  # calls of `on_step` in one search


@dataclass(frozen=True, kw_only=True)
class PrecisionProfile:
    """The whole teacher at one precision. The defaults stand for a teacher that is not timed."""

    latency_ratio: float = 1.0
    logit_error: float = 0.0
    latency_fractions: dict[str, float] = field(default_factory=dict)  # by layer name


@dataclass(frozen=True, kw_only=True)
class CandidateTimer:
    """`on_step` is called before each slow operation, and may raise to stop it."""

    teacher: Classifier
    teacher_graph: bytes
    interface: FileInterface
    setting: LatencySetting
    runtime: str
    forced_precision: str | None
    on_step: Callable[[], None] = lambda: None

    @property
    def precisions(self) -> tuple[str, ...]:
        return (self.forced_precision,) if self.forced_precision else PRECISIONS

    def profile_precisions(self, pool: ImagePool) -> dict[str, PrecisionProfile]:
        """Omits int8 if the teacher cannot be quantized, unless it is forced."""
        teacher, profiles = self.teacher, {}
        images = pool.get_calibration_images(teacher.input_shape)
        for precision in self.precisions:
            with suppress(*[] if self.forced_precision else [DaflError]):
                graph, error = self._convert_graph(self.teacher_graph, precision, images), 0.0
                if precision == "int8":
                    # Not on the calibration images, whose values all lie inside the ranges.
                    held_out = pool.sample_held_out_inputs(teacher.input_shape)
                    error = compute_logit_error(
                        create_onnx_predictor(graph)(held_out),
                        create_torch_predictor(teacher)(held_out),
                        multi_label=teacher.is_multi_label,
                        domain=pool.image_domain,
                    )
                layers = profile_layers(graph, self.setting)
                total = sum(layer.latency_ms for layer in layers) or 1
                profiles[precision] = PrecisionProfile(
                    latency_ratio=self._measure_graph(graph, _TIMING_SECONDS),
                    logit_error=error,
                    latency_fractions={layer.name: layer.latency_ms / total for layer in layers},
                )
        return profiles

    def measure_latency_ratio(self, model: Classifier, precision: str, pool: ImagePool) -> float:
        """To the latency of the teacher's own file."""
        graph = self.teacher_graph
        if not is_same_model(model, self.teacher):
            graph = GraphExporter(model, self.interface.metadata).export_onnx()
        images = pool.get_calibration_images(model.input_shape)
        return self._measure_graph(self._convert_graph(graph, precision, images), _TIMING_SECONDS)

    def measure_max_speedup(self) -> float:
        """Briefly, of the search space's smallest candidate."""
        model, ratios = create_smallest_model(self.teacher), []
        images = np.random.default_rng(0).integers(
            256, size=(2, *model.input_shape), dtype=np.uint8
        )
        graph = GraphExporter(model, self.interface.metadata).export_onnx()
        for precision in self.precisions:
            with suppress(DaflError):
                ratios.append(self._measure_graph(self._convert_graph(graph, precision, images), 0))
        return 1 / min(ratios, default=1)

    def _convert_graph(self, graph: bytes, precision: str, images: np.ndarray) -> bytes:
        self.on_step()
        return quantize_graph(graph, images, self.runtime) if precision == "int8" else graph

    def _measure_graph(self, graph: bytes, seconds: float) -> float:
        self.on_step()
        if graph is self.teacher_graph:
            return 1.0
        interface = self.interface
        files = interface.create_teacher_file(self.teacher_graph), interface.create_file(graph)
        shape = self.teacher.input_shape
        teacher_ms, latency_ms = measure_latencies(files, self.setting, seconds, shape)
        return latency_ms / teacher_ms
