"""Every decision that depends on the hardware: device, precision, layout, batch size, prefetch."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from dafl_core.config.limits import MAX_RESIDENT_IMAGE_BYTES
from dafl_core.config.recipes import TrainerConfig
from dafl_core.errors import DaflError, Message, summarize_exception
from dafl_core.models.classifier import Classifier
from dafl_core.models.device_check import verify_device

_GPU_TYPES = ("cuda", "mps")  # in the order that `auto` tries them
# (maximum teacher FLOPs, batch size): an expensive teacher needs more steps, not larger ones.
_BATCH_SIZES = ((5e6, 128), (4e7, 64), (5e8, 32), (math.inf, 16))
_GPU_BATCH_FACTOR = 8
_GPU_REPLAY_FRACTION = 0.05
# Up to this cost, a teacher's operators are too small to benefit from intra-op parallelism.
_MAX_PREFETCH_FLOPS = 1.5e8


@dataclass(frozen=True, kw_only=True)
class DeviceConfig:
    device: torch.device
    dtype: torch.dtype  # of autocast and of Muon's iteration; the weights stay float32
    fast_kernels: bool  # channels-last and autocast
    batch_size: int
    prefetch_enabled: bool  # a second thread prepares batches while the student trains

    def prepare_model(self, model: Classifier) -> None:
        """Moves `model` to the device and sets its memory format, in place."""
        model.to(self.device)
        if self.fast_kernels:
            prefer_channels_last(model)

    def compute_logits(self, model: Classifier, images: Tensor) -> Tensor:
        """The forward pass of training: [N, C, H, W] pixels to [N, K] float32 logits."""
        is_reduced = self.dtype != torch.float32
        with torch.autocast(self.device.type, self.dtype) if is_reduced else nullcontext():
            logits: Tensor = model(images)
        return logits


def create_device_config(
    device: torch.device, teacher_flops: int, config: TrainerConfig
) -> DeviceConfig:
    batch_factor = _GPU_BATCH_FACTOR if device.type == "cuda" else 1
    has_idle_core = device.type == "cpu" and torch.get_num_threads() > 1
    return DeviceConfig(
        device=device,
        dtype=select_dtype(device) if config.fast_kernels else torch.float32,
        fast_kernels=config.fast_kernels,
        batch_size=config.batch_size or batch_factor * select_cpu_batch_size(teacher_flops),
        prefetch_enabled=(
            has_idle_core and config.fast_kernels and teacher_flops <= _MAX_PREFETCH_FLOPS
        ),
    )


def select_device(name: str) -> tuple[torch.device, list[Message]]:
    """Resolves --device: `auto`, `cpu`, `cuda` or `mps`. A GPU must pass the self-check.

    Returns the device, and a note for each GPU that `auto` rejected.
    """
    notes: list[Message] = []
    for device_type in [kind for kind in _GPU_TYPES if name in ("auto", kind)]:
        if not torch.get_device_module(device_type).is_available():
            if name != "auto":
                raise DaflError(t"--device {name}: torch detects no GPU. Use --device cpu.")
        elif (reason := _find_device_failure(torch.device(device_type))) is None:
            return torch.device(device_type), notes
        elif name == "auto":
            notes.append(
                Message(
                    t"The GPU ({device_type}) failed its self-check, so the CPU is used: {reason}."
                )
            )
        else:
            raise DaflError(
                t"--device {name}: the GPU failed its self-check: {reason}. Use --device cpu."
            )
    return torch.device("cpu"), notes


def seed_generators(seed: int, device: torch.device) -> None:
    """Seeds the CPU's generator and that of `device`. `torch.manual_seed` seeds every GPU's."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@contextmanager
def preserve_device_rng(device: torch.device) -> Iterator[None]:
    """Restores the state of a GPU's generator on exit. Does nothing for the CPU."""
    if device.type == "cpu":
        yield
        return
    module = torch.get_device_module(device)
    state = module.get_rng_state(device)
    try:
        yield
    finally:
        module.set_rng_state(state, device)


def to_highest_precision(tensor: Tensor) -> Tensor:
    """float64, except on MPS, which has no such type."""
    return tensor.float() if tensor.is_mps else tensor.double()


def select_dtype(device: torch.device) -> torch.dtype:
    """Emulated bfloat16 is slower than float32."""
    return torch.bfloat16 if has_native_bfloat16(device) else torch.float32


def select_cpu_batch_size(teacher_flops: int) -> int:
    return next(size for max_flops, size in _BATCH_SIZES if teacher_flops <= max_flops)


def get_replay_bytes(device: torch.device) -> int:
    """The memory that a split of the image pool may take."""
    if device.type != "cuda":
        return MAX_RESIDENT_IMAGE_BYTES
    total_bytes: int = torch.cuda.get_device_properties(device).total_memory
    return max(MAX_RESIDENT_IMAGE_BYTES, int(_GPU_REPLAY_FRACTION * total_bytes))


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU (MPS, untested)"
    name = torch.cpu.get_capabilities().get("cpu_name") or "CPU"
    return f"{torch.get_num_threads()} × {name}{', bfloat16' * has_native_bfloat16(device)}"


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def prefer_channels_last(model: Classifier) -> None:
    """Convolutions are faster in channels-last, but `.view` in a `forward` may reject it."""
    model.set_memory_format(torch.channels_last)
    try:
        with torch.no_grad():
            model(model.create_dummy_input(2))
    except RuntimeError:
        model.set_memory_format(torch.contiguous_format)


def _find_device_failure(device: torch.device) -> str | None:
    """Why `device` fails the self-check in a precision that a recipe may use, or None."""
    try:
        verify_device(device, torch.float32)
        verify_device(device, select_dtype(device))
    except DaflError as error:
        return error.message
    except Exception as error:  # noqa: BLE001 - CUDA's initialization raises several types
        return summarize_exception(error)
    return None
