"""The statistics of the BatchNorm loss, computed faster than by `torch.var_mean`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def compute_channel_moments(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each channel of `inputs` [N, C, ...], in float32."""
    if inputs.is_mps:  # which lacks `batch_norm_update_stats`
        variance, mean = torch.var_mean(inputs, [0, *range(2, inputs.ndim)], correction=0)
        return mean, variance
    moments: tuple[Tensor, Tensor] = _ChannelMoments.apply(inputs)
    return moments


class _ChannelMoments(torch.autograd.Function):
    """One pass over the input in each direction; `var_mean` and its gradient take a dozen."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
        unused = inputs.new_zeros(2, inputs.shape[1], dtype=torch.float32)
        mean, variance = torch.batch_norm_update_stats(inputs, unused[0], unused[1], 0.0)
        ctx.save_for_backward(inputs, mean)
        return mean, variance

    @staticmethod
    def backward(ctx: Any, mean_gradient: Tensor, variance_gradient: Tensor) -> Tensor:
        inputs, mean = ctx.saved_tensors
        sample_count = inputs.numel() / len(mean)
        # In each channel the gradient is slope·(x − mean) + offset, which BatchNorm computes.
        slope, offset = 2 * variance_gradient / sample_count, mean_gradient / sample_count
        return functional.batch_norm(inputs, mean, torch.ones_like(mean), slope, offset, eps=1e-12)
