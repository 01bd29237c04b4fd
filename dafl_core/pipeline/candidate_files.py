"""Derives ONNX files from a run at any precision and resolution, and measures them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import replace
from functools import cached_property
from typing import Any

import numpy as np

from dafl_core.errors import DaflError
from dafl_core.estimation.agreement import estimate_from_logits
from dafl_core.onnx_graphs.interface import FileInterface
from dafl_core.onnx_graphs.latency import measure_latencies
from dafl_core.onnx_graphs.resizing import resize_graph, scale_resolution
from dafl_core.onnx_graphs.runtimes import adapt_operators
from dafl_core.onnx_graphs.session import create_onnx_predictor
from dafl_core.pipeline.model_files import get_graph, get_image_splits, get_interface
from dafl_core.storage.arrays import ImageSplits
from dafl_core.storage.run import Run
from dafl_core.storage.schema import AgreementEstimate, CandidateSpec, LatencySetting


class CandidateFileBuilder:
    """A *graph* maps pixels to logits. A *file* is a graph with the interface that a user gets."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.teacher, self.student = map(run.get_stored_spec, ("teacher", "student"))

    def get_spec(self, model: str, precision: str | None, longer_side: int | None) -> CandidateSpec:
        """The candidate of `dafl export`. None keeps the stored value."""
        spec = self.teacher if model == "teacher" else self.student
        max_side = max(self.teacher.resolution)
        if longer_side is not None:
            if not 1 <= longer_side <= max_side:
                raise DaflError(
                    t"--resolution: expected a side from 1 to {max_side}; got {longer_side}."
                )
            spec = replace(spec, resolution=scale_resolution(self.teacher.resolution, longer_side))
        return replace(spec, precision=precision or spec.precision)

    def is_teacher(self, spec: CandidateSpec) -> bool:
        """Whether `spec` computes exactly what the teacher does."""
        has_its_weights = spec.model == "teacher" or self._run.profile.is_student_teacher
        return has_its_weights and replace(spec, model="teacher") == self.teacher

    def build_graph(self, spec: CandidateSpec, runtime: str | None = None) -> bytes:
        """The same spec always gives the same bytes. `runtime` defaults to the run's."""
        graph = get_graph(self._run, spec.model, spec.precision, runtime)
        stored = self.teacher if spec.model == "teacher" else self.student
        is_stored = spec.resolution == stored.resolution
        graph = graph if is_stored else resize_graph(graph, spec.resolution)
        return adapt_operators(graph, runtime or self._run.config.runtime)

    def build_possible_graphs(self, specs: Iterable[CandidateSpec]) -> dict[CandidateSpec, bytes]:
        """Omits the candidates that cannot be resized or quantized."""
        graphs = {}
        for spec in dict.fromkeys(specs):
            with suppress(DaflError):
                graphs[spec] = self.build_graph(spec)
        return graphs

    def build_file(
        self, spec: CandidateSpec, interface_name: str | None = None, graph: bytes | None = None
    ) -> bytes:
        """`graph` is that of `spec`, if the caller has built it."""
        interface, graph = self.get_interface(interface_name), graph or self.build_graph(spec)
        create = interface.create_teacher_file if self.is_teacher(spec) else interface.create_file
        return create(graph, interface_name)

    def get_interface(
        self, interface_name: str | None = None, **code_overrides: Any
    ) -> FileInterface:
        if interface_name == "original" and self._interface.teacher is None:
            self._interface = get_interface(self._run, is_required=True, **code_overrides)
        return self._interface

    def measure_latencies(
        self, files: Sequence[bytes], setting: LatencySetting | None = None, seconds: float = 0
    ) -> list[float]:
        setting = setting or self._run.latency_setting
        return measure_latencies(files, setting, seconds, self._run.metadata.input_shape)

    def estimate_agreement(self, spec: CandidateSpec, graph: bytes) -> AgreementEstimate:
        return estimate_from_logits(
            create_onnx_predictor(graph)(self._images.held_out),
            self._teacher_logits,
            self._images.image_domain,
            self._run.metadata,
            is_from_scratch=spec.model == "student" and self._run.is_from_scratch,
        )

    @cached_property
    def _interface(self) -> FileInterface:
        return get_interface(self._run)

    @cached_property
    def _images(self) -> ImageSplits:
        return get_image_splits(self._run)

    @cached_property
    def _teacher_logits(self) -> np.ndarray:
        return create_onnx_predictor(self.build_graph(self.teacher))(self._images.held_out)
