"""Converts elementwise operators, reductions, softmax and attention."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from dafl_core.onnx_graphs.importer.node_context import NodeContext, NodeConverter, Operation

_ELEMENTWISE_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "Div": torch.div,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSwish": functional.hardswish,
    "IsNaN": torch.isnan,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "Max": lambda *inputs: reduce(torch.maximum, inputs),
    "Mean": lambda *inputs: reduce(torch.add, inputs) / len(inputs),
    "Min": lambda *inputs: reduce(torch.minimum, inputs),
    "Mish": functional.mish,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Pow": torch.pow,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Sum": lambda *inputs: reduce(torch.add, inputs),
    "Tanh": torch.tanh,
    "Where": torch.where,
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceL1": partial(torch.linalg.vector_norm, ord=1),
    "ReduceL2": torch.linalg.vector_norm,
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceMax": torch.amax,
    "ReduceMean": torch.mean,
    "ReduceMin": torch.amin,
    "ReduceSum": torch.sum,
    "ReduceSumSquare": lambda inputs, **options: inputs.square().sum(**options),
}
_NORMALIZER_REDUCTIONS = {"MAX": "ReduceMax", "L1": "ReduceL1", "L2": "ReduceL2"}
# As float32, which is how a file stores them.
_SELU_ALPHA, _SELU_GAMMA = 1.6732631921768188, 1.0507010221481323


def _convert_elementwise(node: NodeContext) -> nn.Module:
    node.use_broadcast_inputs()
    return Operation(_ELEMENTWISE_FUNCTIONS[node.operator])


def _convert_clip(node: NodeContext) -> nn.Module:
    lower, upper = node.get_argument("min", 1, -math.inf), node.get_argument("max", 2, math.inf)
    # A bound may have the shape [1].
    return Operation(partial(torch.clamp, min=np.ravel(lower).item(), max=np.ravel(upper).item()))


def _convert_selu(node: NodeContext) -> nn.Module:
    alpha, gamma = (
        node.get_attribute("alpha", _SELU_ALPHA),
        node.get_attribute("gamma", _SELU_GAMMA),
    )
    if (alpha, gamma) == (_SELU_ALPHA, _SELU_GAMMA):
        return Operation(torch.selu)
    return Operation(lambda inputs: gamma * functional.elu(inputs, alpha))


def _convert_thresholded_relu(node: NodeContext) -> nn.Module:
    threshold = node.get_attribute("alpha", 1.0)
    return Operation(lambda inputs: torch.where(inputs > threshold, inputs, 0.0))


def _convert_dropout(node: NodeContext) -> nn.Module:
    node.check_support(not node.get_optional_constant(2), "training_mode=1")
    node.ignore_attributes("ratio", "seed")
    return nn.Identity()


class _Scaler(nn.Module):
    """`offset` and `scale` have one value, or one for each index of axis 1."""

    def __init__(self, node: NodeContext) -> None:
        super().__init__()
        (axis,) = node.use_axes([min(1, len(node.input_shape) - 1)])
        trailing_sizes = [1] * (len(node.input_shape) + node.has_extra_batch_axis - 1 - axis)
        # Not in the state dict, because the stored graph has the attributes.
        self.offset, self.scale = (
            nn.Buffer(torch.tensor(values).view(-1, *trailing_sizes), persistent=False)
            for values in (node.get_attribute("offset", [0.0]), node.get_attribute("scale", [1.0]))
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.offset) * self.scale


def _convert_normalization(node: NodeContext) -> nn.Module:
    if node.operator == "Normalizer":
        norm, onnx_axis = node.check_attribute("norm", *_NORMALIZER_REDUCTIONS), -1
    else:
        norm, onnx_axis = f"L{node.check_attribute('p', 2, 1)}", node.get_attribute("axis", -1)
    compute_norm = _REDUCTIONS[_NORMALIZER_REDUCTIONS[norm]]
    axes = node.use_axes([onnx_axis])

    def normalize(inputs: Tensor) -> Tensor:
        norms = compute_norm(inputs, dim=axes, keepdim=True)
        return inputs / torch.where(norms == 0, 1.0, norms)

    return Operation(normalize)


def _convert_hard_sigmoid(node: NodeContext) -> nn.Module:
    slope, offset = node.get_attribute("alpha", 0.2), node.get_attribute("beta", 0.5)
    if math.isclose(slope, 1 / 6, rel_tol=1e-6) and offset == 0.5:
        return nn.Hardsigmoid()
    return Operation(lambda inputs: (inputs * slope + offset).clamp(0, 1))


def _convert_swish(node: NodeContext) -> nn.Module:
    alpha = node.get_attribute("alpha", 1.0)
    return (
        nn.SiLU() if alpha == 1 else Operation(lambda inputs: inputs * (alpha * inputs).sigmoid())
    )


def _convert_cast(node: NodeContext) -> nn.Module:
    """The module computes in float32, or in autocast's type, whatever the graph's precision."""
    target_type = onnx.TensorProto.DataType.Name(node.get_attribute("to"))
    is_supported = target_type in ("FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE")
    node.check_support(is_supported, f"to={target_type}")
    node.ignore_attributes("saturate", "round_mode")  # they apply only to 8-bit floats
    return Operation(lambda inputs: inputs if inputs.is_floating_point() else inputs.float())


def _convert_reduction(node: NodeContext) -> nn.Module:
    axes = node.get_argument("axes", 1)
    if node.get_attribute("noop_with_empty_axes") and not axes:
        node.ignore_attributes("keepdims")
        return nn.Identity()
    axes = node.use_axes(axes or range(len(node.input_shape)))
    keepdim = bool(node.get_attribute("keepdims", 1))
    return Operation(partial(_REDUCTIONS[node.operator], dim=axes, keepdim=keepdim))


def _convert_softmax(node: NodeContext) -> nn.Module:
    function = torch.softmax if node.operator == "Softmax" else torch.log_softmax
    # Before opset 13, it normalizes over all the axes from `axis` on.
    is_flattening = node.opset < 13
    onnx_axis = node.get_attribute("axis", 1 if is_flattening else -1)
    (axis,) = node.use_axes([onnx_axis])
    if is_flattening and math.prod(node.input_shape[onnx_axis:][1:]) > 1:
        return Operation(lambda inputs: function(inputs.flatten(axis), dim=axis).view_as(inputs))
    return Operation(partial(function, dim=axis))


def _convert_attention(node: NodeContext) -> nn.Module:
    node.check_image_layout()  # [N, heads, tokens, C]
    # A 4-D input has the head counts in its shape; the mode only selects a debugging output.
    node.ignore_attributes(
        "q_num_heads", "kv_num_heads", "qk_matmul_output_mode", "softmax_precision"
    )
    node.use_all_inputs()
    return Operation(
        partial(
            functional.scaled_dot_product_attention,
            is_causal=bool(node.get_attribute("is_causal")),
            scale=node.get_attribute("scale"),
        )
    )


MATH_CONVERTERS: dict[str, NodeConverter] = {
    **dict.fromkeys(_ELEMENTWISE_FUNCTIONS, _convert_elementwise),
    **dict.fromkeys(_REDUCTIONS, _convert_reduction),
    "Attention": _convert_attention,
    "Cast": _convert_cast,
    "Celu": lambda node: nn.CELU(node.get_attribute("alpha", 1.0)),
    "Clip": _convert_clip,
    "Dropout": _convert_dropout,
    "Elu": lambda node: nn.ELU(node.get_attribute("alpha", 1.0)),
    "Gelu": lambda node: nn.GELU(node.get_attribute("approximate", "none")),
    "HardSigmoid": _convert_hard_sigmoid,
    "Identity": lambda _: nn.Identity(),
    "LeakyRelu": lambda node: nn.LeakyReLU(node.get_attribute("alpha", 0.01)),
    "LogSoftmax": _convert_softmax,
    "LpNormalization": _convert_normalization,
    "Normalizer": _convert_normalization,
    "Scaler": _Scaler,
    "Selu": _convert_selu,
    "Softmax": _convert_softmax,
    "Swish": _convert_swish,
    "ThresholdedRelu": _convert_thresholded_relu,
}
