"""Compression baselines that need no training and no data."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.cluster.vq import kmeans
from torch import Tensor, nn

from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import HookPoint, list_layer_names, trace_shapes
from dafl_core.models.profiling import count_stored_bytes

# Modifies a frozen CPU model in place, and returns the number of bits saved.
type CompressionMethod = Callable[[Classifier, float], int]

_FLOAT_BITS = 32
_MAX_KMEANS_SAMPLE_COUNT = 20_000


@dataclass(frozen=True)
class CompressedModel:
    method: str
    setting: str
    model: Classifier
    bytes: int


def generate_compressed_models(teacher: Classifier) -> Iterator[CompressedModel]:
    """Yields one copy of `teacher` at a time, on the teacher's device."""
    teacher_bytes = count_stored_bytes(teacher)
    for method_name, (compress, settings) in _METHODS.items():
        for setting, value in settings.items():
            # The methods use NumPy and SciPy.
            model = copy.deepcopy(teacher).cpu()
            if (saved_bits := compress(model, value)) > 0:
                stored_bytes = teacher_bytes - saved_bits // 8
                yield CompressedModel(method_name, setting, model.to(teacher.device), stored_bytes)


def prune_weights(model: Classifier, sparsity: float) -> int:
    """Zeroes the weights with the lowest LAMP scores (Lee et al., 2021). Stores a bit mask."""
    weights = _list_weights(model)
    if not weights:
        return 0
    scores = [_compute_lamp_scores(weight) for weight in weights]
    threshold = np.quantile(torch.cat([score.flatten() for score in scores]).numpy(), sparsity)
    saved_bits = 0
    for weight, score in zip(weights, scores, strict=True):
        weight.masked_fill_(score <= threshold, 0)
        saved_bits += max(0, _FLOAT_BITS * int((weight == 0).sum()) - weight.numel())
    return saved_bits


def factorize_weights(model: Classifier, size_fraction: float) -> int:
    """Truncated SVD of the fully connected layers, to `size_fraction` of their size."""
    output_shapes = trace_shapes(model, map(HookPoint, list_layer_names(model)))
    layers = [
        layer
        for point, shape in output_shapes.items()
        if isinstance(layer := model.network.get_submodule(point.layer), nn.Linear)
        # A convolution with one output position, such as LeNet-5's third, is fully connected.
        or (isinstance(layer, nn.Conv2d) and layer.groups == 1 and shape[2:].numel() == 1)
    ]
    saved_bits = 0
    # The last layer needs rank for every class, so it is factorized only if it is the only one.
    for layer in layers[:-1] or layers:
        matrix = layer.weight.flatten(1)
        rank = max(1, int(size_fraction * matrix.numel() / sum(matrix.shape)))
        left, singular_values, right = torch.linalg.svd(matrix, full_matrices=False)
        approximation = left[:, :rank] * singular_values[:rank] @ right[:rank]
        layer.weight.copy_(approximation.view(layer.weight.shape))
        saved_bits += _FLOAT_BITS * max(0, matrix.numel() - rank * sum(matrix.shape))
    return saved_bits


def cluster_weights(model: Classifier, bit_width: float) -> int:
    """k-means with 2^bit_width linearly initialized centroids per layer (Han et al., 2016)."""
    saved_bits = 0
    for weight in _list_weights(model):
        values = weight.flatten().numpy()
        sample_count = min(len(values), _MAX_KMEANS_SAMPLE_COUNT)
        sample = np.random.default_rng(0).choice(values, sample_count, replace=False)
        initial_centroids = np.linspace(
            sample.min(), sample.max(), 2 ** int(bit_width), dtype=sample.dtype
        )
        codebook, _ = kmeans(sample, initial_centroids, thresh=1e-4 * sample.std())
        centroids = torch.from_numpy(np.sort(codebook))
        boundaries = (centroids[1:] + centroids[:-1]) / 2
        weight.copy_(centroids[torch.bucketize(weight.contiguous(), boundaries)])
        saved_bits += weight.numel() * (_FLOAT_BITS - int(bit_width)) - _FLOAT_BITS * len(centroids)
    return saved_bits


def binarize_weights(model: Classifier, skipped_layer_count: float) -> int:
    """A sign for each weight and a scale for each output channel (Rastegari et al., 2016).

    `skipped_layer_count` layers at each end of the network keep full precision.
    """
    weights, saved_bits = _list_weights(model), 0
    for weight in weights[int(skipped_layer_count) : len(weights) - int(skipped_layer_count)]:
        scales = weight.abs().mean(dim=tuple(range(1, weight.ndim)), keepdim=True)
        weight.copy_(torch.where(weight < 0, -scales, scales))
        saved_bits += weight.numel() * (_FLOAT_BITS - 1) - _FLOAT_BITS * len(weight)
    return saved_bits


def _list_weights(model: Classifier) -> list[Tensor]:
    parameters = model.network.named_parameters()
    return [weight for name, weight in parameters if weight.ndim > 1 and name.endswith("weight")]


def _compute_lamp_scores(weight: Tensor) -> Tensor:
    """Each squared weight over the sum of those at least as large; invariant to layer scale."""
    squares, order = weight.flatten().square().sort(descending=True)
    scores = squares / squares.cumsum(dim=0).clamp_min(math.ldexp(1, -100))
    return torch.empty_like(scores).scatter_(0, order, scores).view(weight.shape)


# The method names and the setting labels are stored in sweep results.
_METHODS: dict[str, tuple[CompressionMethod, dict[str, float]]] = {
    "pruning": (prune_weights, {f"{value:.0%}": value for value in (0.5, 0.7, 0.8, 0.9, 0.95)}),
    "svd": (
        factorize_weights,
        {f"{value:.0%}": value for value in (0.7, 0.5, 0.3, 0.2, 0.1, 0.05)},
    ),
    "clustering": (cluster_weights, {f"{bits} bits": bits for bits in (6, 5, 4, 3, 2)}),
    "binarised": (binarize_weights, {"hidden layers": 1, "all layers": 0}),
}
