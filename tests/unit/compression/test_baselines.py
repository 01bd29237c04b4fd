"""Each baseline's weights are representable in its reported size."""

import numpy as np
import pytest
import torch
from torch import nn

from dafl_core.compression import baselines
from dafl_core.models.classifier import Classifier
from dafl_core.models.profiling import count_stored_bytes
from tests.helpers import user_models


@pytest.fixture(params=range(3))
def model(request):
    torch.manual_seed(request.param)
    return Classifier(
        user_models.create_sequential_cnn(), (3, 12, 12), (0.5,), (0.5,)
    ).requires_grad_(False)


def list_weights(model):
    return [layer.weight for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]


def test_lamp_pruning_is_invariant_to_layer_scale(model):
    list_weights(model)[0].mul_(1e-4)
    before = [weight.abs() for weight in list_weights(model)]
    saved_bits = baselines.prune_weights(model, 0.8)
    masks = [weight != 0 for weight in list_weights(model)]
    weight_count, kept_count = (
        sum(mask.numel() for mask in masks),
        sum(int(mask.sum()) for mask in masks),
    )
    assert kept_count / weight_count == pytest.approx(0.2, abs=0.001)
    assert 32 * weight_count - saved_bits == weight_count + 32 * kept_count
    for magnitudes, mask in zip(before, masks, strict=True):
        assert magnitudes[mask].min() >= magnitudes[~mask].max()


def test_svd_gives_the_optimal_low_rank_approximation(model):
    hidden, last = list_weights(model)[2:]
    before, head = hidden.clone(), last.clone()
    saved_bits = baselines.factorize_weights(model, 0.5)
    rank = int(torch.linalg.matrix_rank(hidden, rtol=1e-4))
    assert (rank, saved_bits) == (10, 32 * (64 * 32 - 10 * (64 + 32)))
    discarded_values = np.linalg.svd(before.numpy(), compute_uv=False)[rank:]
    assert float((hidden - before).norm()) == pytest.approx(
        np.linalg.norm(discarded_values), rel=1e-4
    )
    assert torch.equal(last, head)


def test_clustering_assigns_the_nearest_centroid(model):
    before = [weight.clone() for weight in list_weights(model)]
    saved_bits, stored_bits = baselines.cluster_weights(model, 3), 0
    for old, new in zip(before, list_weights(model), strict=True):
        values = new.unique()
        assert len(values) <= 8
        assert torch.allclose((new - old).abs(), (old[..., None] - values).abs().amin(dim=-1))
        stored_bits += 3 * new.numel() + 32 * len(values)
    assert saved_bits == 32 * sum(old.numel() for old in before) - stored_bits


def test_binarization_preserves_signs_and_mean_magnitudes(model):
    before = [weight.clone() for weight in list_weights(model)]
    baselines.binarize_weights(model, 1)
    after = list_weights(model)
    assert torch.equal(after[0], before[0])
    assert torch.equal(after[-1], before[-1])
    for old, new in zip(before[1:-1], after[1:-1], strict=True):
        assert torch.equal(new.sign(), old.sign())
        assert torch.allclose(new.flatten(1).abs(), old.flatten(1).abs().mean(1, keepdim=True))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_baselines_do_not_modify_the_teacher(model, memory_format):
    model.set_memory_format(memory_format)
    pixels = torch.rand(4, 3, 12, 12)
    before = model(pixels)
    for compressed in baselines.generate_compressed_models(model):
        assert 0 < compressed.bytes < count_stored_bytes(model)
        assert compressed.model(pixels).isfinite().all()
    assert torch.equal(model(pixels), before)
