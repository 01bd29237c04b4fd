"""The self-check runs on the CPU here, with faults injected into its second, checked pass."""

import itertools
import math

import pytest
import torch
from torch.nn import functional

from dafl_core.errors import DaflError
from dafl_core.models.device_check import verify_device

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def clear_cache():
    verify_device.cache_clear()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_correct_device_passes_once_and_uses_no_global_random_state(dtype, monkeypatch):
    rng_state = torch.get_rng_state()
    with torch.inference_mode():
        verify_device(CPU, dtype)
    assert torch.equal(torch.get_rng_state(), rng_state)
    monkeypatch.delattr(functional, "conv2d")
    verify_device(CPU, dtype)


@pytest.mark.parametrize(
    ("module", "operator", "corrupt", "expected_name"),
    [
        (functional, "grid_sample", lambda result: result.roll(1, 3), "grid_sample"),
        (functional, "conv2d", lambda result: result * math.nan, "conv2d"),
        (functional, "batch_norm", lambda result: 1.1 * result, "batch_norm"),
        (functional, "linear", torch.zeros_like, "linear"),
        (functional, "conv2d", lambda result: 2 * result - result.detach(), "conv2d_backward"),
        (torch.linalg, "solve", torch.neg, "linalg.solve"),
    ],
)
def test_incorrect_operator_is_named(module, operator, corrupt, expected_name, monkeypatch):
    original = getattr(module, operator)
    transforms = itertools.cycle([torch.clone, lambda result: corrupt(result) + 0 * result])
    monkeypatch.setattr(
        module, operator, lambda *args, **kwargs: next(transforms)(original(*args, **kwargs))
    )
    with pytest.raises(DaflError, match=f"^{expected_name} in torch.bfloat16 has a relative error"):
        verify_device(CPU, torch.bfloat16)
