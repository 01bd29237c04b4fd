"""Operators that are equivalent to torch's and faster on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dafl_core.models.classifier import Classifier


def forward_with_fast_kernels(model: Classifier, images: Tensor) -> Tensor:
    """Equivalent to `model(images)`."""
    with _OperatorSubstitution():
        logits: Tensor = model(images)
    return logits


def compute_channel_moments(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each channel of `inputs` [N, C, ...], in float32."""
    if inputs.is_mps:  # which lacks `batch_norm_update_stats`
        variance, mean = torch.var_mean(inputs, [0, *range(2, inputs.ndim)], correction=0)
        return mean, variance
    moments: tuple[Tensor, Tensor] = _ChannelMoments.apply(inputs)
    return moments


class _OperatorSubstitution(TorchFunctionMode):
    """Substitutes equivalent operators without modifying the network."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.max_pool2d and _is_slow_2x2_pooling(*args, **kwargs):
            return _MaxPool2x2.apply(args[0])
        if func is functional.conv2d and _kernel_covers_input(*args, **kwargs):
            inputs, weight, bias = args[:3]
            rows, matrix = (tensor.movedim(1, 3).flatten(1) for tensor in (inputs, weight))
            return functional.linear(rows, matrix, bias)[:, :, None, None]
        return func(*args, **kwargs)


def _kernel_covers_input(*args: Any, **kwargs: Any) -> bool:
    """A convolution with one output position is a matrix product, which is faster."""
    if kwargs or len(args) != 7:
        return False
    inputs, weight, _, _, padding, dilation, groups = args
    return bool(
        inputs.shape[1:] == weight.shape[1:] and (padding, dilation, groups) == ((0, 0), (1, 1), 1)
    )


def _is_slow_2x2_pooling(
    images: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    **_: Any,
) -> bool:
    return (
        images.is_cpu
        and images.ndim == 4
        and (images.shape[1] % 16 != 0 or images.is_contiguous())
        and images.shape[2] % 2 == images.shape[3] % 2 == 0
        and kernel_size in (2, (2, 2))
        and stride in (None, 2, (2, 2))
        and padding in (0, (0, 0))
        and dilation in (1, (1, 1))
    )


def _split_even_odd(tensor: Tensor, dim: int) -> tuple[Tensor, ...]:
    return torch.unflatten(tensor, dim, (-1, 2)).unbind(dim + 1)


class _MaxPool2x2(torch.autograd.Function):
    """Torch's CPU kernel vectorizes over channels, and is slow when there are few."""

    @staticmethod
    def forward(ctx: Any, images: Tensor) -> Tensor:
        row_maxima = torch.maximum(*_split_even_odd(images, 2))  # [N, C, H/2, W]
        ctx.save_for_backward(images, row_maxima)
        return torch.maximum(*_split_even_odd(row_maxima, 3))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        images, row_maxima = ctx.saved_tensors
        for inputs, dim in ((row_maxima, 3), (images, 2)):
            input_gradient = torch.empty_like(inputs)
            even_gradient, odd_gradient = _split_even_odd(input_gradient, dim)
            even_is_max = torch.ge(*_split_even_odd(inputs, dim), out=torch.empty_like(gradient))
            masked_gradient = even_is_max.mul_(gradient)
            even_gradient.copy_(masked_gradient)
            torch.sub(gradient, masked_gradient, out=odd_gradient)
            gradient = input_gradient
        return gradient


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
