"""Ranks channels by their effect on the teacher's logits, and predicts each width's error."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from dafl_core.compression.pruning_groups import PruningGroup
from dafl_core.models.classifier import Classifier
from dafl_core.models.device import to_highest_precision
from dafl_core.models.hooks import move_channels_last

_MAX_ROWS_PER_BATCH = 4096
# Each round of backward elimination removes this fraction of the remaining channels.
_ELIMINATION_FRACTION = 0.06
# Covariances shrink toward their diagonal: by the first value, plus the second for each channel
# per observation.
_MIN_SHRINKAGE, _SHRINKAGE_PER_CHANNEL = 0.01, 0.3
_GRADIENT_SHRINKAGE = 0.1
# Wider layers are redundant enough that greedy selection gains less than it costs.
_MAX_FORWARD_SELECTION_WIDTH = 256

# By layer name: its input, and the gradient with respect to it, both [N, positions, channels].
type LayerInputGradients = dict[str, tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class GroupSensitivity:
    group: PruningGroup  # with the measured ranking
    second_moments: Tensor  # [consumers, channels, channels], of each consumer's input


def rank_groups(
    teacher: Classifier,
    groups: list[PruningGroup],
    batches: Iterable[Tensor],
    *,
    uses_forward_selection: bool = False,
) -> list[GroupSensitivity]:
    """Every group must have a consumer."""
    accumulators = [[_MomentAccumulator() for _ in group.consumers] for group in groups]
    for _, layer_gradients in _iterate_input_gradients(teacher, groups, batches):
        for group, group_accumulators in zip(groups, accumulators, strict=True):
            pairs = _select_group_gradients(layer_gradients, group)
            for accumulator, pair in zip(group_accumulators, pairs, strict=True):
                accumulator.add_batch(*pair)
    sensitivities = []
    for group, group_accumulators in zip(groups, accumulators, strict=True):
        moments = (accumulator.compute_moments() for accumulator in group_accumulators)
        means, input_moments, gradient_moments = map(torch.stack, zip(*moments, strict=True))
        (name, indices), *other_consumers = group.consumers.items()
        layer = teacher.network.get_submodule(name)
        if uses_forward_selection and not (other_consumers or getattr(layer, "groups", 1) > 1):
            weights = layer.get_parameter("weight")[:, indices].transpose(0, 1).flatten(1)
            covariance = input_moments[0] - means[0].outer(means[0])
            ranking = _rank_by_forward_selection(covariance, to_highest_precision(weights.detach()))
        else:
            ranking = rank_channels(input_moments, gradient_moments)
        sensitivities.append(GroupSensitivity(group.with_ranking(ranking), input_moments))
        group_accumulators.clear()
    return sensitivities


def rank_channels(input_moments: Tensor, gradient_moments: Tensor) -> Tensor:
    """Backward elimination as in Optimal Brain Surgeon. Arguments are [consumers, C, C].

    A channel's cost is the variance that the remaining channels cannot predict, times the squared
    gradient that it carries, including that of the removed channels which it predicts.
    """
    precision, gradient = torch.linalg.inv(input_moments), gradient_moments
    remaining = torch.arange(precision.shape[1], device=precision.device)
    removed: list[Tensor] = []
    while len(remaining):
        costs = (gradient.diagonal(0, 1, 2) / precision.diagonal(0, 1, 2)).sum(dim=0)
        count = max(1, int(_ELIMINATION_FRACTION * len(remaining)))
        order = costs.argsort(stable=True)
        dropped, kept = order[:count], order[count:]
        removed.append(remaining[dropped])
        remaining = remaining[kept]
        precision, gradient = (matrix[:, order[:, None], order] for matrix in (precision, gradient))
        # The dropped channels are predicted by −weights.mT @ (the kept channels).
        weights = torch.linalg.solve(precision[:, :count, :count], precision[:, :count, count:]).mT
        cross = gradient[:, count:, :count] - weights @ gradient[:, :count, :count] / 2
        gradient = gradient[:, count:, count:].baddbmm(
            torch.cat([weights, cross], dim=2), torch.cat([cross, weights], dim=2).mT, alpha=-1
        )
        precision = precision[:, count:, count:].baddbmm(
            weights, precision[:, :count, count:], alpha=-1
        )
    return torch.cat(removed).flip(0)


def _rank_by_forward_selection(covariance: Tensor, weights: Tensor) -> Tensor:
    """Each channel explains the most residual variance of the consumer's output."""
    if len(weights) > _MAX_FORWARD_SELECTION_WIDTH:
        return (covariance.diag() * weights.square().sum(dim=1)).argsort(descending=True)
    gram, residual = weights @ weights.T, covariance.clone()
    epsilon = 1e-6 * residual.diag().mean() + 1e-30
    ranking: list[int] = []
    for _ in range(len(residual)):
        gain = ((gram @ residual) * residual).sum(dim=0) / (residual.diag() + epsilon)
        gain[ranking] = -torch.inf
        ranking.append(index := int(gain.argmax()))
        row = residual[index]
        residual -= torch.outer(row, row) / (row[index] + epsilon)
    return torch.tensor(ranking, device=weights.device)


def measure_error_curves(
    teacher: Classifier, sensitivities: list[GroupSensitivity], batches: Iterable[Tensor]
) -> list[Tensor]:
    """For each group, [width + 1]: the first-order squared logit error at each kept width.

    `batches` must not be those of the ranking, on which a wide layer appears free to prune.
    """
    groups = [sensitivity.group for sensitivity in sensitivities]
    # x = L·z, where z[j] is the part of the j-th ranked channel that earlier ones cannot predict.
    bases = []
    for group, sensitivity in zip(groups, sensitivities, strict=True):
        ranking = group.ranking
        factors = torch.linalg.cholesky(sensitivity.second_moments[:, ranking[:, None], ranking])
        pair = torch.stack([torch.linalg.inv(factors).mT, factors], dim=1)
        bases.append(pair[:, :, ranking.argsort()].float())
    curves = [torch.zeros(group.width + 1, device=teacher.device) for group in groups]
    image_count = 0
    for count, layer_gradients in _iterate_input_gradients(teacher, groups, batches):
        image_count += count
        for group, basis, curve in zip(groups, bases, curves, strict=True):
            pairs = zip(_select_group_gradients(layer_gradients, group), basis, strict=True)
            contributions = torch.stack(  # [consumers, N, channels]
                [((x @ to_z) * (g @ factor)).sum(dim=1) for (x, g), (to_z, factor) in pairs]
            )
            curve[:-1] += contributions.sum(dim=0).flip(1).cumsum(1).flip(1).square().sum(dim=0)
    return [curve.flip(0).cummax(0).values.flip(0) / image_count for curve in curves]


class _MomentAccumulator:
    def __init__(self) -> None:
        self._sums: list[Tensor] = []
        self._row_count = self._position_count = 0

    def add_batch(self, inputs: Tensor, gradients: Tensor) -> None:
        self._position_count = inputs.shape[1]
        # An odd stride visits all columns of a feature map whose width is even.
        stride = inputs.shape[:2].numel() // _MAX_ROWS_PER_BATCH | 1
        x, g = (tensor.flatten(0, 1)[::stride].contiguous() for tensor in (inputs, gradients))
        sums = [x.sum(dim=0), x.T @ x, g.T @ g]
        self._sums = list(map(torch.add, self._sums, sums, strict=True)) if self._sums else sums
        self._row_count += len(x)

    def compute_moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The input's mean, and the regularized second moments of input and gradient."""
        mean, inputs, gradients = (
            to_highest_precision(total) / self._row_count for total in self._sums
        )
        mean_product = mean.outer(mean)
        shrinkage = min(1, _MIN_SHRINKAGE + _SHRINKAGE_PER_CHANNEL * len(mean) / self._row_count)
        inputs = _shrink_to_diagonal(inputs - mean_product, shrinkage) + mean_product
        inputs.diagonal().add_(1e-5 * inputs.diagonal().mean() + 1e-30)
        return (
            mean,
            inputs,
            self._position_count * _shrink_to_diagonal(gradients, _GRADIENT_SHRINKAGE),
        )


def _shrink_to_diagonal(matrix: Tensor, fraction: float) -> Tensor:
    return matrix.lerp(matrix.diag().clamp_min(0).diag(), fraction)


def _iterate_input_gradients(
    teacher: Classifier, groups: list[PruningGroup], batches: Iterable[Tensor]
) -> Iterator[tuple[int, LayerInputGradients]]:
    """For each batch, its size and the gradients of a random direction among the logits."""
    names = dict.fromkeys(name for group in groups for name in group.consumers)
    layers = {name: teacher.network.get_submodule(name) for name in names}
    inputs: dict[str, Tensor] = {}

    def isolate_input(name: str, _layer: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        # The copy's gradient excludes the other readers of the same tensor.
        inputs[name] = arguments[0].clone().requires_grad_()
        return inputs[name]

    def arrange_rows(name: str, tensor: Tensor, image_count: int) -> Tensor:
        tensor = move_channels_last(layers[name], tensor.detach())
        # An input may also be independent of the images, as in a position bias's network.
        return tensor.reshape(
            math.gcd(image_count, tensor.shape[:-1].numel()), -1, tensor.shape[-1]
        )

    for batch in batches:
        with ExitStack() as stack, torch.enable_grad():
            for name, layer in layers.items():
                stack.enter_context(layer.register_forward_pre_hook(partial(isolate_input, name)))
            logits = teacher(batch.clone().requires_grad_())
        direction = torch.randn_like(logits)
        if not teacher.is_multi_label:
            direction -= direction.mean(dim=1, keepdim=True)
        direction /= direction.norm(dim=1, keepdim=True)
        gradients = torch.autograd.grad(
            logits, list(inputs.values()), direction, materialize_grads=True
        )
        yield (
            len(batch),
            {
                name: (
                    arrange_rows(name, inputs[name], len(batch)),
                    arrange_rows(name, gradient, len(batch)),
                )
                for name, gradient in zip(inputs, gradients, strict=True)
            },
        )


def _select_group_gradients(
    layer_gradients: LayerInputGradients, group: PruningGroup
) -> Iterator[tuple[Tensor, Tensor]]:
    for name, indices in group.consumers.items():
        inputs, gradients = layer_gradients[name]
        if not torch.equal(indices[:, 0], torch.arange(inputs.shape[2], device=indices.device)):
            inputs, gradients = (
                tensor[..., indices.T].flatten(1, 2) for tensor in layer_gradients[name]
            )
        yield inputs, gradients
