"""Chooses the student of --speedup and --max-drop, from generated images and measured latency."""

import copy
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from dafl_core.compression.design_selection import select_design
from dafl_core.compression.structured_pruning import list_inner_groups, rank_teacher
from dafl_core.compression.student_designs import (
    PrecisionProfile,
    SearchSpace,
    StudentDesign,
    create_narrowest_student,
)
from dafl_core.config.metadata import ImageShape, Resolution
from dafl_core.config.run_config import PRECISIONS, RunConfig
from dafl_core.deployment.agreement import (
    compute_logit_error,
    compute_logit_variance,
    estimate_agreement,
)
from dafl_core.deployment.interface import FileInterface
from dafl_core.deployment.latency import measure_latencies, profile_layers
from dafl_core.deployment.quantization import quantize_graph
from dafl_core.deployment.resizing import list_resolutions
from dafl_core.errors import DaflError, Message
from dafl_core.evaluation.onnx_inference import create_onnx_predictor
from dafl_core.exporters.graph_export import GraphExporter
from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import HookPoint, trace_shapes
from dafl_core.models.inference import create_torch_predictor
from dafl_core.models.profiling import count_flops
from dafl_core.models.resolution import accepts_shape
from dafl_core.models.restructuring import is_same_model, restructure_model
from dafl_core.pipeline.probe_images import sample_probe_images
from dafl_core.storage.arrays import ProbeImages
from dafl_core.storage.schema import LatencySetting, RunEstimate
from dafl_core.storage.verdict import MIN_SPEEDUP_RATIO
from dafl_core.synthesis.base import ImageSource
from dafl_core.synthesis.replay_buffer import convert_to_uint8
from dafl_core.training.budget import TrainingBudget
from dafl_core.training.calibration import sample_calibration_images
from dafl_core.training.feature_distillation import find_shared_blocks

_TIMING_SECONDS = 2.0
_BLOCK_PIXEL_COUNT = 2**18
_MAX_COVERAGE_IMAGE_COUNT = 512
# About half of the disagreements cost accuracy. Only labeled images can confirm that.
_DISAGREEMENTS_PER_DROP = 2


class _SearchStopped(BaseException):
    """Not an Exception, which the exporter and the quantizer would report as their own failure."""


class StudentSearch:
    """It receives no evaluation data. `create_student` sets `precision` and the images."""

    def __init__(
        self,
        teacher: Classifier,
        config: RunConfig,
        interface: FileInterface,
        teacher_graph: bytes | None,
    ) -> None:
        self._teacher, self._config, self._interface = teacher, config, interface
        self._metadata, self._setting = interface.metadata, LatencySetting.from_config(config)
        self._should_stop: Callable[[], bool] = lambda: False
        self.teacher_graph = (
            teacher_graph
            or GraphExporter(teacher, self._metadata, interface.other_output_keys).export_onnx()
        )
        self.precision = config.precision or "float32"
        self.calibration_images: np.ndarray | None = None

    def create_student(
        self, source: ImageSource[Any], budget: TrainingBudget, should_stop: Callable[[], bool]
    ) -> Classifier | None:
        self._should_stop, thread = should_stop, threading.current_thread()

        def check_before_forward(module: nn.Module, _inputs: Any) -> None:
            if isinstance(module, Classifier) and threading.current_thread() is thread:
                self._check_not_stopped()

        # Every measurement in torch passes through a Classifier, of which the search has many.
        with suppress(_SearchStopped), register_module_forward_pre_hook(check_before_forward):
            return self._search_student(source, budget)
        if not source.replay_buffer:  # a stopped run still stores its images
            source.update_generator()
            with torch.no_grad():
                source.sample_batch(source.generator_batch_size)
        return None

    def check_speedup(self, estimate: RunEstimate) -> RunEstimate:
        """Times the smallest student, and adds a warning if even that misses --speedup."""
        if not (speedup := self._config.speedup):
            return estimate
        model, ratios = _create_smallest_model(self._teacher), []
        images = np.random.default_rng(0).integers(
            256, size=(2, *model.input_shape), dtype=np.uint8
        )
        graph = GraphExporter(model, self._metadata).export_onnx()
        for precision in (self._config.precision,) if self._config.precision else PRECISIONS:
            with suppress(DaflError):
                ratios.append(
                    self._measure_latency_ratio(
                        self._convert(graph, precision, images), is_brief=True
                    )
                )
        if (max_speedup := 1 / min(ratios, default=1)) >= MIN_SPEEDUP_RATIO * speedup:
            return estimate
        warning = Message(
            t"--speedup {speedup:g} cannot be reached on this machine. The fastest student is "
            t"about {max_speedup:.1f} times as fast as the teacher."
        )
        return copy.replace(estimate, student_warnings=[*estimate.student_warnings, warning])

    def _search_student(self, source: ImageSource[Any], budget: TrainingBudget) -> Classifier:
        self._check_not_stopped()
        crops = sample_calibration_images(source, budget, count_flops(self._teacher))
        images = sample_probe_images(source)
        self.calibration_images = images.calibration
        self._error_options = {
            "multi_label": self._teacher.is_multi_label,
            "is_photographic": bool(images.is_photographic),
        }
        space = self._measure_search_space(crops, images, source)
        designs = space.list_designs()

        @cache
        def create_model(design: StudentDesign) -> Classifier:
            pruned = space.ranking.create_student(np.array(design.widths))
            return restructure_model(pruned, design.resolution, design.removed_blocks)

        def measure_ratio(design: StudentDesign) -> float:
            model, graph = create_model(design), self.teacher_graph
            if not is_same_model(model, self._teacher):
                graph = GraphExporter(model, self._metadata).export_onnx()
            return self._measure_latency_ratio(
                self._convert(graph, design.precision, images.calibration)
            )

        if self._config.speedup:
            design = select_design(designs, self._config.speedup, measure_ratio)
        else:
            design = self._select_within_drop(designs, source.context.frame_shape is not None)
        model = create_model(design)
        self.precision = design.precision
        return model

    def _check_not_stopped(self) -> None:
        if self._should_stop():
            raise _SearchStopped

    def _convert(self, graph: bytes, precision: str, images: np.ndarray) -> bytes:
        self._check_not_stopped()
        return quantize_graph(graph, images, self._config.runtime) if precision == "int8" else graph

    def _select_within_drop(
        self, designs: list[StudentDesign], is_photographic: bool
    ) -> StudentDesign:
        def is_within_drop(design: StudentDesign) -> bool:
            estimate = estimate_agreement(design.logit_error, self._metadata, is_photographic)
            drop = 1 - estimate.low
            if self._config.selects_on_real_data:
                drop = (1 - estimate.expected) / _DISAGREEMENTS_PER_DROP
            return 100 * drop <= (self._config.max_drop or 0)

        return min(
            filter(is_within_drop, designs),
            key=lambda design: design.latency_ratio,
            default=min(designs, key=lambda design: design.logit_error),
        )

    def _measure_search_space(
        self, crops: Tensor, probe_images: ProbeImages, source: ImageSource[Any]
    ) -> SearchSpace:
        teacher, images = self._teacher, probe_images.calibration
        predict_teacher, frame_shape = create_torch_predictor(teacher), source.context.frame_shape
        few_crops = crops[:: math.ceil(crops[:, 0].numel() / _BLOCK_PIXEL_COUNT)]
        block_images = convert_to_uint8(few_crops).cpu().numpy()
        logits, block_logits = predict_teacher(images), predict_teacher(block_images)

        resolution_errors, flop_ratios = {teacher.resolution: 0.0}, {teacher.resolution: 1.0}
        for resolution in list_resolutions(teacher.resolution)[1:]:
            if model := _try_restructuring(teacher, frame_shape, resolution=resolution):
                error = self._compute_error(create_torch_predictor(model)(images), logits)
                # The maximum removes some of the noise of a small sample.
                resolution_errors[resolution] = max(error, *resolution_errors.values())
                flop_ratios[resolution] = count_flops(model) / max(1, count_flops(teacher))
        block_errors = {
            block: self._compute_error(create_torch_predictor(model)(block_images), block_logits)
            for block in _list_shape_preserving_blocks(teacher)
            if (model := _try_restructuring(teacher, frame_shape, removed_blocks=(block,)))
        }
        ranking = rank_teacher(teacher, list_inner_groups(teacher), crops)
        return SearchSpace(
            precisions=self._profile_precisions(probe_images),
            resolution_errors=resolution_errors,
            resolution_flop_ratios=flop_ratios,
            block_errors=block_errors,
            ranking=ranking,
            class_coverage=self._measure_class_coverage(source),
            logit_variance=compute_logit_variance(block_logits, **self._error_options),
        )

    def _measure_class_coverage(self, source: ImageSource[Any]) -> float:
        class_count = self._teacher.class_count
        images, logits = source.replay_buffer.sample_for_display(_MAX_COVERAGE_IMAGE_COUNT)
        if logits is None:
            logits = create_torch_predictor(self._teacher)(images)
        return len(np.unique(logits.argmax(axis=1))) / class_count

    def _profile_precisions(self, images: ProbeImages) -> dict[str, PrecisionProfile]:
        profiles, forced_precision = {}, self._config.precision
        for precision in (forced_precision,) if forced_precision else PRECISIONS:
            graph, error = self.teacher_graph, 0.0
            if precision == "int8":
                try:
                    graph = self._convert(graph, precision, images.calibration)
                except DaflError:
                    if forced_precision:
                        raise
                    continue
                # Not on the calibration images, whose values all lie inside the ranges.
                logits = create_torch_predictor(self._teacher)(images.held_out)
                error = self._compute_error(create_onnx_predictor(graph)(images.held_out), logits)
            layers = profile_layers(graph, self._setting)
            total = sum(layer.latency_ms for layer in layers) or 1
            profiles[precision] = PrecisionProfile(
                latency_ratio=self._measure_latency_ratio(graph),
                logit_error=error,
                layer_shares={layer.name: layer.latency_ms / total for layer in layers},
            )
        return profiles

    def _measure_latency_ratio(self, graph: bytes, *, is_brief: bool = False) -> float:
        """Of the file that `export` would write, to the teacher's own file."""
        self._check_not_stopped()
        if graph is self.teacher_graph:
            return 1.0
        interface = self._interface
        files = interface.create_teacher_file(self.teacher_graph), interface.create_file(graph)
        teacher_ms, latency_ms = measure_latencies(
            files, self._setting, 0 if is_brief else _TIMING_SECONDS, self._metadata.input_shape
        )
        return latency_ms / teacher_ms

    def _compute_error(self, logits: np.ndarray, teacher_logits: np.ndarray) -> float:
        return compute_logit_error(logits, teacher_logits, **self._error_options)


def _create_smallest_model(teacher: Classifier) -> Classifier:
    """Of the search space: the narrowest widths, the fewest blocks and the lowest resolution."""
    model = create_narrowest_student(teacher)
    for block in _list_shape_preserving_blocks(teacher):
        model = _try_restructuring(model, None, removed_blocks=(block,)) or model
    resolutions = reversed(list_resolutions(teacher.resolution))
    return next(filter(None, (_try_restructuring(model, None, r) for r in resolutions)), model)


def _list_shape_preserving_blocks(teacher: Classifier) -> list[str]:
    outputs = trace_shapes(teacher, find_shared_blocks(teacher, teacher))
    inputs = trace_shapes(teacher, (copy.replace(point, is_input=True) for point in outputs))
    return [p.layer for p, shape in inputs.items() if outputs[HookPoint(p.layer)] == shape]


def _try_restructuring(
    teacher: Classifier,
    frame_shape: ImageShape | None,
    resolution: Resolution | None = None,
    removed_blocks: tuple[str, ...] = (),
) -> Classifier | None:
    """None unless the result runs on the input and on crops of `frame_shape`."""
    try:
        model = restructure_model(teacher, resolution, removed_blocks)
    except DaflError:
        return None
    shapes = {teacher.input_shape, frame_shape or teacher.input_shape}
    return model if all(accepts_shape(model, shape) for shape in shapes) else None
