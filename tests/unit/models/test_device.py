from unittest.mock import Mock

import pytest
import torch

from dafl_core.config.recipes import RECIPES
from dafl_core.errors import DaflError
from dafl_core.models.device import (
    create_device_config,
    preserve_device_rng,
    seed_generators,
    select_device,
)


@pytest.mark.parametrize(
    ("device", "thread_count", "teacher_flops", "recipe", "expected"),
    [
        ("cpu", 2, 10**6, "fast", (128, True, torch.bfloat16)),
        ("cpu", 1, 10**6, "fast", (128, False, torch.bfloat16)),
        ("cpu", 2, 10**9, "fast", (16, False, torch.bfloat16)),
        ("cpu", 2, 10**6, "paper", (512, False, torch.float32)),
        ("cuda", 2, 10**6, "fast", (1024, False, torch.bfloat16)),
    ],
)
def test_device_config(device, thread_count, teacher_flops, recipe, expected, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    monkeypatch.setattr("dafl_core.models.device.has_native_bfloat16", lambda _: True)
    config = create_device_config(torch.device(device), teacher_flops, RECIPES[recipe].trainer)
    assert (config.batch_size, config.prefetch_enabled, config.dtype) == expected


@pytest.fixture
def verify_device(monkeypatch):
    """Simulates a machine with a CUDA device, and returns the mock of its self-check."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)
    monkeypatch.setattr("dafl_core.models.device.has_native_bfloat16", lambda _: True)
    monkeypatch.setattr("dafl_core.models.device.verify_device", mock := Mock())
    return mock


@pytest.mark.parametrize(
    ("has_cuda", "has_mps", "expected"),
    [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")],
)
def test_auto_selects_a_gpu_that_passes_the_self_check(
    has_cuda, has_mps, expected, verify_device, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.mps, "is_available", lambda: has_mps)
    assert select_device("cpu") == (torch.device("cpu"), [])
    verify_device.assert_not_called()
    assert select_device("auto") == (torch.device(expected), [])
    checked_dtypes = [call.args[1] for call in verify_device.call_args_list]
    assert checked_dtypes == ([] if expected == "cpu" else [torch.float32, torch.bfloat16])
    if not has_mps:
        with pytest.raises(DaflError, match="--device mps: torch detects no GPU"):
            select_device("mps")


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (torch.AcceleratorError("no kernel image is available\nSearch for…"), "no kernel image"),
        (torch.OutOfMemoryError("CUDA out of memory."), "CUDA out of memory"),
        (torch.cuda.DeferredCudaCallError("invalid device"), "invalid device"),
        (DaflError("conv2d has a relative error of 1"), "conv2d has a relative error of 1"),
    ],
)
def test_failed_self_check_is_a_note_for_auto_and_an_error_for_cuda(error, reason, verify_device):
    verify_device.side_effect = error
    device, (note,) = select_device("auto")
    assert device.type == "cpu" and reason in note and "\n" not in note
    with pytest.raises(DaflError, match=f"self-check: {reason}.*Use --device cpu") as raised:
        select_device("cuda")
    assert raised.value.message.field == "device"


def test_seeding_a_cpu_run_leaves_gpu_generators_unchanged(monkeypatch):
    expected = torch.rand(3, generator=torch.Generator().manual_seed(5))
    for module, name in [
        (torch.cuda, "manual_seed"),
        (torch.cuda, "manual_seed_all"),
        (torch.mps, "manual_seed"),
    ]:
        monkeypatch.setattr(module, name, Mock(side_effect=AssertionError(name)))
    seed_generators(5, torch.device("cpu"))
    assert torch.equal(torch.rand(3), expected)


def test_gpu_generator_is_restored_after_an_error(monkeypatch):
    device = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda _: "initial state")
    monkeypatch.setattr(torch.cuda, "set_rng_state", set_rng_state := Mock())
    with pytest.raises(KeyboardInterrupt), preserve_device_rng(device):
        raise KeyboardInterrupt
    set_rng_state.assert_called_once_with("initial state", device)
