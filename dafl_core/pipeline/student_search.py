"""Chooses the student of --speedup and --max-drop, from generated images and measured latency."""

import copy
import math
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from dafl_core.compression.design_selection import select_design
from dafl_core.compression.structured_pruning import list_inner_groups, rank_teacher
from dafl_core.compression.student_designs import PrecisionProfile, SearchSpace, StudentDesign
from dafl_core.config.metadata import ModelMetadata, Resolution
from dafl_core.config.run_config import PRECISIONS, RunConfig
from dafl_core.deployment.agreement import (
    center_logits,
    compute_logit_error,
    estimate_agreement,
)
from dafl_core.deployment.latency import measure_latencies, profile_layers
from dafl_core.deployment.quantization import quantize_graph
from dafl_core.deployment.resizing import list_resolutions
from dafl_core.errors import DaflError
from dafl_core.evaluation.onnx_inference import create_onnx_predictor
from dafl_core.exporters.graph_export import GraphExporter
from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import HookPoint, trace_shapes
from dafl_core.models.inference import create_torch_predictor
from dafl_core.models.profiling import count_flops
from dafl_core.models.resolution import accepts_shape
from dafl_core.models.restructuring import is_same_model, restructure_model
from dafl_core.pipeline.probe_images import sample_input_images
from dafl_core.storage.schema import LatencySetting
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


class StudentSearch:
    """It receives no evaluation data. `precision` is set by `create_student`."""

    def __init__(self, teacher: Classifier, metadata: ModelMetadata, config: RunConfig) -> None:
        self._teacher, self._metadata, self._config = teacher, metadata, config
        self._setting = LatencySetting.from_config(config)
        self.teacher_graph = GraphExporter(teacher, metadata).export_onnx()
        self.precision = config.precision or "float32"

    def create_student(self, source: ImageSource[Any], budget: TrainingBudget) -> Classifier:
        crops = sample_calibration_images(source, budget, count_flops(self._teacher))
        images = sample_input_images(source.replay_buffer.sample_images, self._teacher.input_shape)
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
            is_int8 = design.precision == "int8"
            return self._measure_latency_ratio(quantize_graph(graph, images) if is_int8 else graph)

        if self._config.speedup:
            design = select_design(designs, self._config.speedup, measure_ratio)
        else:
            design = self._select_within_drop(designs, source.context.frame_shape is not None)
        self.precision = design.precision
        return create_model(design)

    def _select_within_drop(
        self, designs: list[StudentDesign], is_photographic: bool
    ) -> StudentDesign:
        factor = _DISAGREEMENTS_PER_DROP if self._config.eval_dataset else 1
        min_agreement = 1 - factor * (self._config.max_drop or 0) / 100
        return min(
            (
                design
                for design in designs
                if estimate_agreement(design.logit_error, self._metadata, is_photographic).expected
                >= min_agreement
            ),
            key=lambda design: design.latency_ratio,
            default=min(designs, key=lambda design: design.logit_error),
        )

    def _measure_search_space(
        self, crops: Tensor, images: np.ndarray, source: ImageSource[Any]
    ) -> SearchSpace:
        teacher = self._teacher
        predict_teacher = create_torch_predictor(teacher)
        few_crops = crops[:: math.ceil(crops[:, 0].numel() / _BLOCK_PIXEL_COUNT)]
        block_images = convert_to_uint8(few_crops).cpu().numpy()
        logits, block_logits = predict_teacher(images), predict_teacher(block_images)

        resolution_errors, flop_ratios = {teacher.resolution: 0.0}, {teacher.resolution: 1.0}
        for resolution in list_resolutions(teacher.resolution)[1:]:
            if model := _try_restructuring(teacher, source, resolution=resolution):
                error = self._compute_error(create_torch_predictor(model)(images), logits)
                # The maximum removes some of the noise of a small sample.
                resolution_errors[resolution] = max(error, *resolution_errors.values())
                flop_ratios[resolution] = count_flops(model) / max(1, count_flops(teacher))
        block_errors = {
            block: self._compute_error(create_torch_predictor(model)(block_images), block_logits)
            for block in _list_shape_preserving_blocks(teacher)
            if (model := _try_restructuring(teacher, source, removed_blocks=(block,)))
        }
        ranking = rank_teacher(teacher, list_inner_groups(teacher), crops)
        return SearchSpace(
            precisions=self._profile_precisions(images, logits),
            resolution_errors=resolution_errors,
            resolution_flop_ratios=flop_ratios,
            block_errors=block_errors,
            ranking=ranking,
            class_coverage=self._measure_class_coverage(source),
            logit_variance=center_logits(block_logits, multi_label=teacher.is_multi_label).var()
            + 1e-30,
        )

    def _measure_class_coverage(self, source: ImageSource[Any]) -> float:
        class_count = self._teacher.class_count
        images, logits = source.replay_buffer.sample_for_display(_MAX_COVERAGE_IMAGE_COUNT)
        if logits is None:
            logits = create_torch_predictor(self._teacher)(images)
        return len(np.unique(logits.argmax(axis=1))) / class_count

    def _profile_precisions(
        self, images: np.ndarray, logits: np.ndarray
    ) -> dict[str, PrecisionProfile]:
        profiles, forced_precision = {}, self._config.precision
        for precision in (forced_precision,) if forced_precision else PRECISIONS:
            graph, error = self.teacher_graph, 0.0
            if precision == "int8":
                try:
                    graph = quantize_graph(graph, images)
                except DaflError:
                    if forced_precision:
                        raise
                    continue
                error = self._compute_error(create_onnx_predictor(graph)(images), logits)
            layers = profile_layers(graph, self._setting)
            total = sum(layer.latency_ms for layer in layers) or 1
            profiles[precision] = PrecisionProfile(
                latency_ratio=self._measure_latency_ratio(graph),
                logit_error=error,
                layer_shares={layer.name: layer.latency_ms / total for layer in layers},
            )
        return profiles

    def _measure_latency_ratio(self, graph: bytes) -> float:
        if graph is self.teacher_graph:
            return 1.0
        teacher_ms, latency_ms = measure_latencies(
            [self.teacher_graph, graph], self._setting, _TIMING_SECONDS
        )
        return latency_ms / teacher_ms

    def _compute_error(self, logits: np.ndarray, teacher_logits: np.ndarray) -> float:
        return compute_logit_error(logits, teacher_logits, multi_label=self._teacher.is_multi_label)


def _list_shape_preserving_blocks(teacher: Classifier) -> list[str]:
    outputs = trace_shapes(teacher, find_shared_blocks(teacher, teacher))
    inputs = trace_shapes(teacher, (copy.replace(point, is_input=True) for point in outputs))
    return [p.layer for p, shape in inputs.items() if outputs[HookPoint(p.layer)] == shape]


def _try_restructuring(
    teacher: Classifier,
    source: ImageSource[Any],
    resolution: Resolution | None = None,
    removed_blocks: tuple[str, ...] = (),
) -> Classifier | None:
    """None unless the result runs on the input and on the source's crops."""
    try:
        model = restructure_model(teacher, resolution, removed_blocks)
    except DaflError:
        return None
    shapes = {teacher.input_shape, source.context.frame_shape or teacher.input_shape}
    return model if all(accepts_shape(model, shape) for shape in shapes) else None
