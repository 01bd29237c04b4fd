"""Compares the stated input with the training statistics that BatchNorm layers have stored."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dafl_core.errors import Message
from dafl_core.evaluation.normalization_check import COMMON_NORMALIZATIONS
from dafl_core.losses import compute_batch_norm_loss
from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import (
    HookPoint,
    capture_activations,
    list_batch_norm_inputs,
    list_layer_names,
)

_MAX_PIXEL_COUNT, _MAX_IMAGE_COUNT = 24 * 224 * 224, 256
# The normalization shows in the first layers, so the rest of the forward pass is skipped.
_EARLY_LAYER_COUNT = 5
# Distances are in standard deviations. A correct input measures about 0.1 to 0.35.
_MIN_SUSPECT_DISTANCE, _MIN_SUSPECT_SIZE_DISTANCE = 0.3, 0.8
# An alternative is named if its distance is below this fraction of the stated input's.
_SWAP_RATIO, _NORMALIZATION_RATIO, _SIZE_RATIO = 0.75, 0.5, 0.6
_MAX_SIZE_DISTANCE = 3
_USUAL_SIDE = 224


class _ForwardStoppedError(Exception):
    pass


@torch.no_grad()
def check_teacher_input(teacher: Classifier, real_images: np.ndarray | None) -> list[Message]:
    """The likeliest mistake in the stated input, if any. `real_images` are uint8 [N, C, H, W]."""
    layers = [teacher.network.get_submodule(p.layer) for p in list_batch_norm_inputs(teacher)]
    # A layer that has never seen data has a variance of exactly 1.
    if not layers or (layers[0].get_buffer("running_var") == 1).all():
        return []
    max_count = np.clip(_MAX_PIXEL_COUNT // math.prod(teacher.input_shape[1:]), 2, _MAX_IMAGE_COUNT)
    if real_images is None:
        images = _create_pink_noise(teacher, 8)
        message = _check_input_size(teacher, images) or _check_value_range(teacher)
    else:
        indices = np.random.default_rng(0).permutation(len(real_images))[:max_count]
        images = torch.from_numpy(real_images[indices]).to(teacher.device) / 255
        message = _check_input_size(teacher, images[:8]) or _check_normalization(teacher, images)
    return [message] if message else []


def _check_normalization(teacher: Classifier, images: Tensor) -> Message | None:
    def measure(model: Callable[[Tensor], object], inputs: Tensor) -> float:
        return float(_measure_distances(teacher, model, inputs, _EARLY_LAYER_COUNT).mean())

    stated_distance = measure(teacher, images)
    if not stated_distance > _MIN_SUSPECT_DISTANCE:
        return None
    measured_std, measured_mean = torch.std_mean(images, dim=(0, 2, 3))
    normalizations = [*COMMON_NORMALIZATIONS, (measured_mean.tolist(), measured_std.tolist())]
    alternatives = []
    for index, (mean, std) in enumerate(normalizations):
        if len(mean) in (1, images.shape[1]):
            mean_tensor, std_tensor = (images.new_tensor(v).view(-1, 1, 1) for v in (mean, std))
            distance = measure(teacher.network, (images - mean_tensor) / std_tensor)
            mean_text, std_text = (",".join(f"{x:.3g}" for x in v) for v in (mean, std))
            message = Message(
                t"The teacher's BatchNorm statistics do not fit the stated normalisation. They "
                t"fit --mean {mean_text} and --std {std_text} better, for pixels from 0 to 1.",
                "mean",
            )
            # The images' own moments also absorb a change of domain, so they must fit far better.
            handicap = 1.5 if index == len(COMMON_NORMALIZATIONS) else 1
            alternatives.append((handicap * distance / _NORMALIZATION_RATIO, message))
    for inputs in (255 * images, 255 * (images - measured_mean.view(-1, 1, 1))):
        alternatives.append(
            (measure(teacher.network, inputs) / _NORMALIZATION_RATIO, _describe_wider_range())
        )
    if images.shape[1] == 3:
        message = Message(
            "The teacher's BatchNorm statistics fit these images better with red and blue "
            "exchanged. Check --channel-order: a teacher trained with OpenCV takes bgr.",
            "channel_order",
        )
        alternatives.append((measure(teacher, images.flip(1)) / _SWAP_RATIO, message))
    better = [alternative for alternative in alternatives if alternative[0] < stated_distance]
    return min(better)[1] if better else None


def _check_input_size(teacher: Classifier, images: Tensor) -> Message | None:
    """At too small a size, padding dominates the last feature maps."""
    height, width = teacher.input_shape[1:]
    if max(height, width) > _USUAL_SIDE / 2:
        return None

    def measure_first_and_last_layers(inputs: Tensor) -> tuple[float, float]:
        distances = _measure_distances(teacher, teacher, inputs)
        return float(distances[0]), float(distances[-max(1, len(distances) // 4) :].mean())

    # A wrong normalization, unlike a wrong size, already shows in the first layer.
    first_distance, stated_distance = measure_first_and_last_layers(images)
    if not stated_distance > _MIN_SUSPECT_SIZE_DISTANCE or first_distance > _MAX_SIZE_DISTANCE:
        return None
    try:
        enlarged_images = functional.interpolate(images, _USUAL_SIDE, mode="bilinear")
        _, distance = measure_first_and_last_layers(enlarged_images)
    except RuntimeError, AssertionError, ValueError:
        return None  # the teacher accepts only the stated size
    if not distance < _SIZE_RATIO * stated_distance:
        return None
    return Message(
        t"The teacher's BatchNorm statistics fit images of {_USUAL_SIDE}×{_USUAL_SIDE} pixels far "
        t"better than {height}×{width}. Check --input-shape.",
        "input_shape",
    )


def _check_value_range(teacher: Classifier) -> Message | None:
    """Without images: the stated input bounds the variance of the first convolution's output."""
    convolutions = [HookPoint(name, True) for name in list_layer_names(teacher, nn.Conv2d)]
    batch_norms = list_batch_norm_inputs(teacher)
    outputs = [HookPoint(point.layer) for point in convolutions]
    extremes = teacher.create_dummy_input(2)
    extremes[1] = 1
    with capture_activations(teacher, [*convolutions, *outputs, *batch_norms]) as activations:
        teacher(extremes)
    points = list(activations)
    if len(points) < 3 or activations[points[1]] is not activations[points[2]]:
        return None  # the network does not start with a convolution that feeds a BatchNorm
    inputs = activations[points[0]]
    weight = teacher.network.get_submodule(points[0].layer).get_parameter("weight")
    if points[2] not in batch_norms or weight.shape[1] != inputs.shape[1]:
        return None
    # Each input lies in an interval that also holds the padding value 0.
    interval = inputs.amax(dim=(0, 2, 3)).clamp_min(0) - inputs.amin(dim=(0, 2, 3)).clamp_max(0)
    max_std = weight.abs().sum(dim=(2, 3)) @ interval / 2
    std = teacher.network.get_submodule(points[2].layer).get_buffer("running_var").sqrt()
    ratio = float((std / max_std)[max_std > 0.1 * max_std.max()].max())
    if ratio > 10:
        return _describe_wider_range()
    if 0.02 < ratio < 1.05:
        return None
    return Message(
        "The teacher's BatchNorm statistics cannot come from images with the stated "
        "normalisation. Check --mean and --std against the training code.",
        "mean",
    )


def _describe_wider_range() -> Message:
    return Message(
        "The teacher's BatchNorm statistics come from far larger input values, such as pixels "
        "from 0 to 255. Set --pixel-range to 255, with --mean and --std in that range.",
        "pixel_range",
    )


def _measure_distances(
    teacher: Classifier,
    model: Callable[[Tensor], object],
    inputs: Tensor,
    layer_count: int | None = None,
) -> Tensor:
    """Each BatchNorm layer's distance from its stored statistics, in execution order."""
    distances: list[Tensor] = []

    def record_distance(point: HookPoint, activations: Tensor) -> Tensor:
        layer = teacher.network.get_submodule(point.layer)
        moments = layer.get_buffer("running_mean"), layer.get_buffer("running_var")
        distances.append(compute_batch_norm_loss(activations, *moments))
        if len(distances) == layer_count:
            raise _ForwardStoppedError
        return distances[-1]

    with (
        suppress(_ForwardStoppedError),
        capture_activations(teacher, list_batch_norm_inputs(teacher), record_distance),
    ):
        model(inputs)
    return torch.stack(distances) if distances else inputs.new_zeros(1)


def _create_pink_noise(teacher: Classifier, count: int) -> Tensor:
    """Has a photograph's spectrum, and does not use the global random generator."""
    generator, (channel_count, *size) = torch.Generator().manual_seed(0), teacher.input_shape
    octaves = [
        functional.interpolate(
            torch.randn(count, 1, side, side, generator=generator)
            + 0.5 * torch.randn(count, channel_count, side, side, generator=generator),
            size,
            mode="bilinear",
        )
        for side in (1, 2, 4, 8, 16, 32)
    ]
    return (0.5 + 0.12 * torch.stack(octaves).sum(dim=0)).clamp(0, 1).to(teacher.device)
