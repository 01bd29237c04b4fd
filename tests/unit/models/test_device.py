import pytest
import torch

from dafl_core.config.recipes import RECIPES
from dafl_core.errors import DaflError
from dafl_core.models.device import create_device_config, select_device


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


@pytest.mark.parametrize(
    ("has_cuda", "has_mps", "expected"),
    [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")],
)
def test_auto_selects_a_gpu_where_there_is_one(has_cuda, has_mps, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.mps, "is_available", lambda: has_mps)
    assert (select_device("auto").type, select_device("cpu").type) == (expected, "cpu")
    if not has_mps:
        with pytest.raises(DaflError, match="--device mps: torch detects no GPU"):
            select_device("mps")
