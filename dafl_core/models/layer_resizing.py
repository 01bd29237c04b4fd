"""Resizes a copy of a network to the tensor shapes in a pruned network's state dict."""

import copy
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from dafl_core.models.checkpoints import StateDict, map_checkpoint_keys
from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import HookPoint, capture_activations, trace_shapes

_NORMALIZATION_TYPES = (_NormBase, nn.LayerNorm, nn.GroupNorm)


def create_resized_network(teacher: Classifier, state_dict: StateDict) -> nn.Module:
    """A copy of the teacher's network with the shapes of `state_dict`, ready to load it.

    A missing key or a tensor of another rank is left unchanged, for strict loading to report.
    """
    model = copy.deepcopy(teacher)
    resize_layers(model.network, state_dict)
    _resize_stateless_normalization(model, teacher)
    return model.network


def resize_layers(network: nn.Module, state_dict: StateDict) -> None:
    """In place, for each layer that has tensors."""
    tensors = network.state_dict(keep_vars=True)
    resized_layers = set()
    for key, network_key in map_checkpoint_keys(network).items():
        tensor = tensors[network_key]
        shape = state_dict.get(key, tensor).shape
        if shape != tensor.shape and len(shape) == tensor.ndim:
            layer_name, _, attribute = network_key.rpartition(".")
            layer, resized = network.get_submodule(layer_name), tensor.new_zeros(shape)
            is_parameter = isinstance(tensor, nn.Parameter)
            setattr(layer, attribute, nn.Parameter(resized) if is_parameter else resized)
            resized_layers.add(layer)
    for layer in resized_layers:
        _update_size_attributes(layer)


def _update_size_attributes(layer: nn.Module) -> None:
    """Derives the size attributes of `layer` from its resized tensors."""
    match layer:
        case _ConvNd():
            # Pruning removes whole groups from a depthwise convolution, and none from any other.
            if layer.groups == layer.out_channels > 1:
                layer.groups = len(layer.weight)
            sizes = len(layer.weight), layer.weight.shape[1] * layer.groups
            layer.out_channels, layer.in_channels = sizes[::-1] if layer.transposed else sizes
        case nn.Linear():
            layer.out_features, layer.in_features = layer.weight.shape
        case _NormBase():
            tensor = layer.weight if layer.running_mean is None else layer.running_mean
            _set_normalization_width(layer, len(tensor))
        case nn.LayerNorm() | nn.GroupNorm():
            _set_normalization_width(layer, layer.weight.shape[-1])
        case nn.PReLU():
            layer.num_parameters = len(layer.weight)
        case nn.MultiheadAttention():
            layer.embed_dim = layer.out_proj.weight.shape[1]
            layer.head_dim = layer.embed_dim // layer.num_heads
            has_packed_weight = layer.in_proj_weight is not None
            layer.kdim = layer.embed_dim if has_packed_weight else layer.k_proj_weight.shape[1]
            layer.vdim = layer.embed_dim if has_packed_weight else layer.v_proj_weight.shape[1]
        case nn.Embedding():
            layer.num_embeddings, layer.embedding_dim = layer.weight.shape
        case nn.LSTM():
            gate_size, layer.input_size = layer.get_parameter("weight_ih_l0").shape
            layer.hidden_size = gate_size // 4


def _set_normalization_width(layer: nn.Module, width: int) -> None:
    match layer:
        case _NormBase():
            layer.num_features = width
        case nn.LayerNorm():
            layer.normalized_shape = (*layer.normalized_shape[:-1], width)
        case nn.GroupNorm():
            layer.num_channels = width


@torch.no_grad()
def _resize_stateless_normalization(model: Classifier, teacher: Classifier) -> None:
    """A layer with no tensors has no stored shape, so its width is read from its input."""
    points = [
        HookPoint(name, is_input=True)
        for name, layer in model.network.named_modules()
        if isinstance(layer, _NORMALIZATION_TYPES) and not layer.state_dict()
    ]
    if not points:
        return
    teacher_shapes = trace_shapes(teacher, points)

    def resize_to_input(point: HookPoint, inputs: Tensor) -> Tensor:
        for size, teacher_size in zip(inputs.shape, teacher_shapes[point], strict=True):
            if size != teacher_size:
                _set_normalization_width(model.network.get_submodule(point.layer), size)
        return inputs

    # Classifier's constructor reports stored shapes that are inconsistent with each other.
    with suppress(RuntimeError), capture_activations(model, points, resize_to_input):
        model(model.create_dummy_input(2))
