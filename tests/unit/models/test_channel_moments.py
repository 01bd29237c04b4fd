import pytest
import torch

from dafl_core.models.channel_moments import compute_channel_moments


@pytest.mark.parametrize("seed", range(4))
def test_channel_moments_have_the_values_and_gradients_of_var_mean(seed):
    torch.manual_seed(seed)
    inputs = torch.randn(4, 3, *[5] * (seed % 3)).add(2).requires_grad_()
    reduced_dims = [dim for dim in range(inputs.ndim) if dim != 1]
    actual = compute_channel_moments(inputs)
    expected = torch.var_mean(inputs, reduced_dims, correction=0)[::-1]
    torch.testing.assert_close(actual, expected)
    gradients = (
        torch.autograd.grad((mean * variance).sum(), inputs)
        for mean, variance in (actual, expected)
    )
    torch.testing.assert_close(*gradients)
