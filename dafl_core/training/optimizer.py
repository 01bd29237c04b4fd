"""The student's optimizers and their learning rate schedule."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.optim import Optimizer

from dafl_core.config.recipes import OptimizerConfig
from dafl_core.models.classifier import Classifier
from dafl_core.models.device import DeviceConfig
from dafl_core.models.hooks import HookPoint, list_layer_names, trace_shapes
from dafl_core.models.restructuring import RemovedBlock
from dafl_core.training.eigenbasis_adam import EigenbasisAdam, measure_input_bases
from dafl_core.training.muon import Muon

_WARMUP_FRACTION = 0.05
_MIN_DEPTH = 20  # that divides a relative learning rate


def compute_rate_factor(fraction: float) -> float:
    """Linear warmup, then linear decay to 0 at fraction == 1."""
    return min(0.02 + fraction / _WARMUP_FRACTION, (1 - fraction) / (1 - _WARMUP_FRACTION))


class LearningRateSchedule:
    """A function of the used fraction of the budget, because a timed run's length is unknown."""

    def __init__(self, optimizers: list[Optimizer], config: OptimizerConfig) -> None:
        self._config = config
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._peak_rates = [group["lr"] for group in self._groups]

    def set_learning_rates(self, step: int, fraction: float) -> None:
        factor = compute_rate_factor(fraction) if self._config.learning_rate_decay else 1.0
        if self._config.is_finetuning and step and fraction:
            expected_steps = step / fraction
            factor *= min(1, self._config.max_full_rate_steps / expected_steps) ** 0.5
        for group, peak_rate in zip(self._groups, self._peak_rates, strict=True):
            group["lr"] = peak_rate * factor


def create_optimizers(
    student: Classifier,
    config: OptimizerConfig,
    device_config: DeviceConfig,
    teacher_and_images: tuple[Classifier, Tensor] | None = None,
) -> list[Optimizer]:
    """Muon on hidden weights and Adam on the rest, at their peak learning rates.

    A `relative_learning_rate` gives one EigenbasisAdam, and requires `teacher_and_images`.
    """
    # The updates of all layers accumulate in the output.
    layer_count = len(list_layer_names(student))
    if config.relative_learning_rate and teacher_and_images:
        teacher, images = teacher_and_images
        _freeze_unchanged_layers(teacher, student)
        parameters: list[Tensor] = [p for p in student.parameters() if p.requires_grad]
        bases = (
            measure_input_bases(student, images, set(parameters)) if config.uses_eigenbasis else {}
        )
        return [
            EigenbasisAdam(
                parameters, config.relative_learning_rate / max(_MIN_DEPTH, layer_count), bases
            )
        ]

    scale = (
        min(1, config.finetuning_scale / max(1, layer_count - 2) ** 0.5)
        if config.is_finetuning
        else 1.0
    )
    muon_rate = config.muon_learning_rate
    muon_weights = _select_muon_weights(student, device_config.batch_size) if muon_rate else set()

    weights_by_rate: defaultdict[float, list[Tensor]] = defaultdict(list)
    for weight in student.parameters():
        if weight not in muon_weights:
            fan_in = weight[0].numel() if muon_rate and weight.ndim > 1 else 1
            rate = scale * config.adam_learning_rate * min(1, config.max_full_rate_fan_in / fan_in)
            weights_by_rate[rate].append(weight)
    groups = [{"params": weights, "lr": rate} for rate, weights in weights_by_rate.items()]
    betas = (0.9, 0.99 if config.learning_rate_decay else 0.999)
    optimizers: list[Optimizer] = [torch.optim.Adam(groups, betas=betas, fused=True)]
    if muon_rate and muon_weights:
        weights = [weight for weight in student.parameters() if weight in muon_weights]
        optimizers.append(
            Muon(
                weights,
                scale * muon_rate,
                dtype=device_config.dtype,
                weight_decay=config.muon_weight_decay,
            )
        )
    return optimizers


def _freeze_unchanged_layers(teacher: Classifier, student: Classifier) -> None:
    """The layers that run before the first changed one have no error to correct."""
    teacher_parameters = dict(teacher.network.named_parameters())
    points = [HookPoint(name, is_input=True) for name, _ in student.network.named_modules()]
    unchanged_parameters: list[Tensor] = []
    for point in trace_shapes(student, points):
        layer = student.network.get_submodule(point.layer)
        parameters = dict(layer.named_parameters(point.layer, recurse=False))
        if isinstance(layer, RemovedBlock) or not all(
            name in teacher_parameters and torch.equal(parameter, teacher_parameters[name])
            for name, parameter in parameters.items()
        ):
            # The layers before a removed block may be all that can take over its work.
            for parameter in () if isinstance(layer, RemovedBlock) else unchanged_parameters:
                parameter.requires_grad_(False)
            return
        unchanged_parameters += parameters.values()


def _select_muon_weights(student: Classifier, batch_size: int) -> set[Tensor]:
    """Hidden weights, except those whose orthogonalization costs more than their forward pass."""
    selected_weights: set[Tensor] = set()
    output_shapes = trace_shapes(student, map(HookPoint, list_layer_names(student)))
    for hook_point, shape in list(output_shapes.items())[1:-1]:
        layer = student.network.get_submodule(hook_point.layer)
        if (weight := dict(layer.named_parameters()).get("weight")) is not None:
            position_count = batch_size * shape[1:].numel() // len(weight)
            if min(len(weight), weight[0].numel()) <= position_count:
                selected_weights.add(weight)
    return selected_weights
