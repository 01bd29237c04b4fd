"""The self-check, the verification of CUDA graphs and the random state, on a real device."""

import copy
import itertools

import pytest
import torch
from torch import nn

import dafl_core
from dafl_core.models.cuda_graphs import GraphedPass, pop_fallback_notes
from dafl_core.models.device import select_device
from dafl_core.models.device_check import verify_device

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")


@pytest.fixture(autouse=True)
def reset_process_state():
    verify_device.cache_clear()
    pop_fallback_notes()


def test_self_check_passes_and_leaves_the_random_state_unchanged():
    expected = torch.get_rng_state(), torch.cuda.get_rng_state()
    assert select_device("auto") == (torch.device("cuda"), [])
    torch.testing.assert_close((torch.get_rng_state(), torch.cuda.get_rng_state()), expected)


def test_auto_uses_the_cpu_only_while_the_gpu_has_no_memory():
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    ballast = []
    try:
        with pytest.raises(torch.OutOfMemoryError):  # once the cached blocks are full
            ballast.extend(torch.empty(2**12, device="cuda") for _ in itertools.count())
        device, (note,) = select_device("auto")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert device.type == "cpu" and "out of memory" in note
    assert select_device("auto") == (torch.device("cuda"), [])


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_run_leaves_the_callers_cuda_generator_unchanged(device):
    torch.cuda.manual_seed(123)
    expected = torch.cuda.get_rng_state()
    assert dafl_core.distill(steps=10, device=device, eval="none").state == "finished"
    assert torch.equal(torch.cuda.get_rng_state(), expected)


def train_network(network, get_scale, *, enabled):
    """Returns the pass, and everything that eight steps computed or changed."""

    def compute_gradients(inputs):
        loss = network(inputs * get_scale(inputs)).square().mean()
        loss.backward()
        return {"loss": loss}

    torch.manual_seed(1)
    gradient_pass, losses = GraphedPass(network.parameters(), enabled=enabled), []
    for row_count in [8] * 5 + [3, 8, 8]:
        inputs = torch.rand(row_count, 3, 6, 6, device="cuda")
        losses.append(gradient_pass.run(compute_gradients, inputs)["loss"])
        for parameter in network.parameters():
            parameter.data -= 0.1 * parameter.grad
    return gradient_pass, (losses, network.state_dict(), torch.rand(4, device="cuda"))


@pytest.mark.parametrize(
    ("get_scale", "reason"),
    [
        pytest.param(torch.rand_like, None, id="gpu_random"),
        pytest.param(lambda _: torch.rand(()), "random numbers on the CPU", id="cpu_random"),
        pytest.param(lambda inputs: float(inputs.max()), "synchronizing", id="host_read"),
        pytest.param(lambda _: torch.ones(1).cuda(), "without a CUDA graph", id="host_copy"),
        # torch's debug mode does not intercept this call, so CUDA invalidates the capture.
        pytest.param(lambda _: torch.cuda.synchronize() or 1, "captur", id="invalidated"),
    ],
)
def test_training_equals_eager_training_whether_or_not_a_graph_is_kept(get_scale, reason):
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.3)).cuda()
    _, expected = train_network(copy.deepcopy(network), get_scale, enabled=False)
    gradient_pass, actual = train_network(copy.deepcopy(network), get_scale, enabled=True)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert gradient_pass.is_captured == (reason is None)
    assert [reason in note for note in pop_fallback_notes()] == [True] * bool(reason)
    assert train_network(network, torch.rand_like, enabled=True)[0].is_captured
