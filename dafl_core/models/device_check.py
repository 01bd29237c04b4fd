"""A short self-check: a GPU must compute the engine's operators as the CPU does."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from dafl_core.errors import DaflError

# Of the relative L2 error. In float32, cuDNN may round a convolution's operands to TF32.
_TOLERANCES = {torch.float32: 0.01, torch.bfloat16: 0.05}


@cache
def verify_device(device: torch.device, dtype: torch.dtype) -> None:
    """Raises torch's error if a kernel fails, and a DaflError if a result differs from the CPU's.

    `dtype` is that of autocast. Only a success is cached, as a full GPU may have memory later.
    """
    with torch.inference_mode(False), torch.enable_grad():
        expected = _compute_results(torch.device("cpu"), torch.float32)
        actual = _compute_results(device, dtype)
    tolerance = _TOLERANCES[dtype]
    for name, reference in expected.items():
        error = float((actual[name] - reference).norm() / reference.norm())
        if not error <= tolerance:  # NaN fails too
            raise DaflError(
                t"{name} in {dtype} has a relative error of {error:.2g} against the CPU; "
                t"expected at most {tolerance}"
            )


def _compute_results(device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """By operator, in execution order, as float32 on the CPU. Uses no global random state."""
    generator = torch.Generator().manual_seed(0)

    def sample_tensor(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    images, grid = sample_tensor(8, 3, 12, 12), sample_tensor(8, 12, 12, 2).tanh()
    kernel, scale, matrix = sample_tensor(16, 3, 3, 3), sample_tensor(16), sample_tensor(10, 1600)
    leaves = {"linear": matrix, "batch_norm": scale, "conv2d": kernel, "grid_sample": images}
    for leaf in leaves.values():
        leaf.requires_grad_()
    warped = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        features = functional.conv2d(warped.contiguous(memory_format=torch.channels_last), kernel)
        normalized = functional.batch_norm(features, None, None, scale, training=True)
        # A smooth activation, because rounding flips the gradient of a ReLU near 0.
        logits = functional.linear(functional.silu(normalized).flatten(1), matrix)
    gradients = torch.autograd.grad(logits.float(), list(leaves.values()), sample_tensor(8, 10))
    results = {
        "grid_sample": warped,
        "conv2d": features,
        "batch_norm": normalized,
        "linear": logits,
    }
    results |= {
        f"{name}_backward": gradient for name, gradient in zip(leaves, gradients, strict=True)
    }
    rows = sample_tensor(64, 16)
    results |= _compute_linear_algebra(rows if rows.is_mps else rows.double())
    return {name: result.detach().cpu().float() for name, result in results.items()}


def _compute_linear_algebra(rows: Tensor) -> dict[str, Tensor]:
    """The factorizations of pruning, reconstruction and EigenbasisAdam."""
    gram = rows.T @ rows
    return {
        "linalg.cholesky": torch.linalg.cholesky(gram),
        "linalg.solve": torch.linalg.solve(gram, rows.T),
        "linalg.inv": torch.linalg.inv(gram),
        # An eigenvector's sign is arbitrary.
        "linalg.eigh": torch.linalg.eigh(gram).eigenvectors.abs(),
    }
