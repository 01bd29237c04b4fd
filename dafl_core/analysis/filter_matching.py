"""Matches a student's filters to its teacher's by cosine similarity."""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dafl_core.config.metadata import ImageShape
from dafl_core.evaluation.similarity import compute_cosine_similarity, solve_assignment
from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import HookPoint, capture_activations, list_layer_names, trace_shapes
from dafl_core.storage.arrays import LayerComparison

_MAX_DISPLAYED_FILTERS = 12
_MAX_DISPLAYED_MAPS = 8
_MAX_FILTER_IMAGE_SIDE = 12
_MAX_MATRIX_SIDE = 48
_MAX_MAP_SIDE = 56
_MAX_INPUT_SAMPLES = 1024
_MAX_ALIGNED_CHANNELS = 1024
_MAX_MATCHED_FILTERS = 2048  # matching takes quadratic memory and cubic time
_DEAD_FILTER_NORM = 0.02  # as a fraction of the layer's largest


@dataclass(frozen=True)
class _CapturedLayer:
    weight: np.ndarray  # [output channel, input channel, ...]
    filter_count: int  # `weight` has at most _MAX_MATCHED_FILTERS of them
    inputs: np.ndarray  # [input channel, sample], centered
    feature_maps: np.ndarray  # [gallery image, output channel, 1, H, W]

    @property
    def is_grouped(self) -> bool:
        return bool(self.weight.shape[1] != len(self.inputs))


def select_spaced_indices(length: int, max_count: int) -> np.ndarray:
    """Evenly spaced, in integer arithmetic: float32 cannot represent an index above 2**24."""
    count = min(length, max_count)
    return np.arange(count) * (length - 1) // max(count - 1, 1)


def match_layers(
    teacher: Classifier,
    students: tuple[Classifier, Classifier, Classifier],
    images: Tensor,
    gallery_size: int,
) -> dict[str, LayerComparison]:
    """Compares the first layers, and each pair of layers with the same name and kernel size.

    `students` are the last student, the student at step 0 and an untrained copy.
    """
    teacher_layers = _capture_layers(teacher, images, gallery_size)
    layers_by_student = [_capture_layers(student, images, gallery_size) for student in students]
    first_student_name = next(iter(layers_by_student[0]), "")
    comparisons = {}
    for index, (name, teacher_layer) in enumerate(teacher_layers.items()):
        is_first = index == 0
        student_layers = [
            layer
            for layers in layers_by_student
            if (layer := layers.get(first_student_name if is_first else name))
            and _are_comparable(teacher_layer, layer, is_first)
        ]
        if len(student_layers) == len(students):
            input_shape = teacher.input_shape if is_first else None
            comparisons[name] = _compare_layers(teacher_layer, student_layers, input_shape)
    return comparisons


def _are_comparable(teacher: _CapturedLayer, student: _CapturedLayer, is_first: bool) -> bool:
    # Input channel counts may differ only where the channels can be aligned.
    first_equal_axis = 1 if is_first or teacher.is_grouped or student.is_grouped else 2
    return (
        teacher.weight.ndim == student.weight.ndim
        and teacher.weight.shape[first_equal_axis:] == student.weight.shape[first_equal_axis:]
    )


def _compare_layers(
    teacher: _CapturedLayer, students: list[_CapturedLayer], input_shape: ImageShape | None
) -> LayerComparison:
    """`input_shape` is given for the first layer only."""
    alignments = [_align_inputs(teacher, student, input_shape is not None) for student in students]
    similarities = [
        compute_cosine_similarity(teacher.weight[:, teacher_inputs], student.weight[:, inputs])
        for student, (teacher_inputs, inputs) in zip(students, alignments, strict=True)
    ]
    assignments = [solve_assignment(similarity) for similarity in similarities]
    teacher_inputs, student_inputs = alignments[0]
    # Cosine similarity ignores the norm, so a dead filter can match best. Display those last.
    norms = np.linalg.norm(teacher.weight.reshape(len(teacher.weight), -1), axis=1)
    is_dead = norms <= _DEAD_FILTER_NORM * norms.max()
    display_order = np.argsort(is_dead[assignments[0][0]], kind="stable")
    teacher_filters, student_filters = (filters[display_order] for filters in assignments[0])
    unmatched_filters = np.setdiff1d(np.arange(len(teacher.weight)), teacher_filters)
    teacher_order = np.concatenate([teacher_filters, unmatched_filters])

    def render_filters(
        layer: _CapturedLayer, filters: np.ndarray, inputs: np.ndarray
    ) -> np.ndarray:
        return _tile_filters(layer.weight[filters[:_MAX_DISPLAYED_FILTERS]][:, inputs], input_shape)

    last, initial, untrained = (
        render_filters(student, student_filters, student_inputs) for student in students
    )
    displayed_cells = np.ix_(teacher_order[:_MAX_MATRIX_SIDE], student_filters[:_MAX_MATRIX_SIDE])
    return LayerComparison(
        teacher=render_filters(teacher, teacher_order, teacher_inputs),
        student=last,
        initial=initial,
        untrained=untrained,
        similarity=similarities[0][displayed_cells].astype(np.float16),
        mean_similarity=np.array(
            [matrix[cells].mean() for matrix, cells in zip(similarities, assignments, strict=True)]
        ),
        widths=np.array([teacher.filter_count, students[0].filter_count]),
        teacher_maps=_select_feature_maps(teacher, teacher_filters),
        student_maps=_select_feature_maps(students[0], student_filters),
    )


def _align_inputs(
    teacher: _CapturedLayer, student: _CapturedLayer, is_first: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs input channels by the correlation of their activations; order and count differ."""
    if is_first or teacher.is_grouped or teacher.inputs.shape[1] != student.inputs.shape[1]:
        indices = np.arange(min(teacher.weight.shape[1], student.weight.shape[1]))
        return indices, indices
    return solve_assignment(
        compute_cosine_similarity(teacher.inputs, student.inputs[:_MAX_ALIGNED_CHANNELS])
    )


def _tile_filters(weights: np.ndarray, input_shape: ImageShape | None) -> np.ndarray:
    """[filter, 1, H, W]: input channels in a row for the first layer, otherwise in a square."""
    if input_shape and weights.shape[1:] == (math.prod(input_shape),):
        weights = weights.reshape(-1, *input_shape)
    if weights.ndim == 2:
        weights = weights[:, :, None, None]
    filter_count, channel_count, height, width = weights.shape
    if input_shape:
        return weights.transpose(0, 2, 1, 3).reshape(filter_count, 1, height, channel_count * width)
    side = min(math.isqrt(channel_count), max(1, _MAX_FILTER_IMAGE_SIDE // height))
    tiles = weights[:, : side * side].reshape(filter_count, side, side, height, width)
    return tiles.transpose(0, 1, 3, 2, 4).reshape(filter_count, 1, side * height, side * width)


def _select_feature_maps(layer: _CapturedLayer, filters: np.ndarray) -> np.ndarray:
    maps = layer.feature_maps
    return maps[:, filters[:_MAX_DISPLAYED_MAPS]] if maps.shape[1] else maps


@torch.no_grad()
def _capture_layers(
    model: Classifier, images: Tensor, gallery_size: int
) -> dict[str, _CapturedLayer]:
    """The weighted layers that a forward pass runs, in execution order."""
    names = [point.layer for point in trace_shapes(model, map(HookPoint, list_layer_names(model)))]

    def downsample_activation(hook_point: HookPoint, activation: Tensor) -> Tensor:
        is_convolution = isinstance(model.network.get_submodule(hook_point.layer), nn.Conv2d)
        if hook_point.is_input:
            rows = (activation.movedim(1, -1) if is_convolution else activation).flatten(0, -2)
            rows = rows[select_spaced_indices(len(rows), _MAX_INPUT_SAMPLES).tolist()]
            return (rows - rows.mean(dim=0)).T
        if not is_convolution or activation.shape[2:].numel() == 1:
            return activation.new_zeros(gallery_size, 0, 1, 1, 1)
        size = min(activation.shape[2], _MAX_MAP_SIDE), min(activation.shape[3], _MAX_MAP_SIDE)
        return functional.adaptive_avg_pool2d(activation[:gallery_size], size)[:, :, None].half()

    hook_points = [HookPoint(name, is_input) for name in names for is_input in (True, False)]
    with capture_activations(model, hook_points, downsample_activation) as activations:
        model(images)
    weights = {name: cast("Tensor", model.network.get_submodule(name).weight) for name in names}
    return {
        name: _CapturedLayer(
            weight=weights[name][:_MAX_MATCHED_FILTERS].detach().cpu().numpy(),
            filter_count=len(weights[name]),
            inputs=activations[HookPoint(name, is_input=True)].cpu().numpy(),
            feature_maps=activations[HookPoint(name)].cpu().numpy(),
        )
        for name in names
    }
