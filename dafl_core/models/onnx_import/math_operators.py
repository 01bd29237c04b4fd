"""Converts elementwise operators, reductions, softmax and attention."""

import math
from collections.abc import Callable
from functools import partial, reduce

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from dafl_core.models.onnx_import.node_context import NodeContext, NodeConverter, Operation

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
    "Min": lambda *inputs: reduce(torch.minimum, inputs),
    "Mish": functional.mish,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Pow": torch.pow,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Selu": torch.selu,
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
}


def _convert_elementwise(node: NodeContext) -> nn.Module:
    node.use_broadcast_inputs()
    return Operation(_ELEMENTWISE_FUNCTIONS[node.operator])


def _convert_clip(node: NodeContext) -> nn.Module:
    lower, upper = node.get_argument("min", 1, -math.inf), node.get_argument("max", 2, math.inf)
    return Operation(partial(torch.clamp, min=lower, max=upper))


def _convert_hard_sigmoid(node: NodeContext) -> nn.Module:
    slope, offset = node.get_attribute("alpha", 0.2), node.get_attribute("beta", 0.5)
    if math.isclose(slope, 1 / 6, rel_tol=1e-6) and offset == 0.5:
        return nn.Hardsigmoid()
    return Operation(lambda inputs: (inputs * slope + offset).clamp(0, 1))


def _convert_swish(node: NodeContext) -> nn.Module:
    node.check_attribute("alpha", 1.0)
    return nn.SiLU()


def _convert_cast(node: NodeContext) -> nn.Module:
    """The module computes in float32, or in autocast's type, whatever the graph's precision."""
    target_type = onnx.TensorProto.DataType.Name(node.get_attribute("to"))
    node.check_support("FLOAT" in target_type or target_type == "DOUBLE", f"to={target_type}")
    return Operation(lambda inputs: inputs if inputs.is_floating_point() else inputs.float())


def _convert_reduction(node: NodeContext) -> nn.Module:
    axes = node.get_argument("axes", 1)
    if not axes and node.get_attribute("noop_with_empty_axes"):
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
    node.check_attribute("softcap", 0.0)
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
    "Clip": _convert_clip,
    "Dropout": lambda _: nn.Identity(),
    "Elu": lambda node: nn.ELU(node.get_attribute("alpha", 1.0)),
    "Gelu": lambda node: nn.GELU(node.get_attribute("approximate", "none")),
    "HardSigmoid": _convert_hard_sigmoid,
    "Identity": lambda _: nn.Identity(),
    "LeakyRelu": lambda node: nn.LeakyReLU(node.get_attribute("alpha", 0.01)),
    "LogSoftmax": _convert_softmax,
    "Softmax": _convert_softmax,
    "Swish": _convert_swish,
}
