"""Builds the network that a checkpoint's tensors belong to, and loads them strictly."""

from dataclasses import dataclass

import torch
from torch import nn

from dafl_core.config import limits
from dafl_core.config.metadata import ImageShape
from dafl_core.config.specs import is_factory
from dafl_core.errors import Message
from dafl_core.models.architectures import create_model
from dafl_core.models.canonicalization import canonicalize_layers
from dafl_core.models.checkpoints import StateDict, load_state_dict_strictly, strip_key_prefixes
from dafl_core.models.layer_resizing import resize_layers
from dafl_core.models.restructuring import restructure_network
from dafl_core.onnx_graphs.importer.loading import create_onnx_network
from dafl_core.storage.schema import ModelConstruction
from dafl_core.teachers import fastai_layout
from dafl_core.teachers.head_replacement import (
    AUXILIARY_HEAD_NAMES,
    HEAD_NAMES,
    rename_head,
    replace_head,
)

# No architecture has this width, so it identifies the tensors that depend on the class count.
_SENTINEL_CLASS_COUNT = 1013


@dataclass
class NetworkBuilder:
    arch: str
    input_shape: ImageShape
    construction: ModelConstruction
    fastai_state_dict: StateDict | None = None  # if the checkpoint has that layout

    def __post_init__(self) -> None:
        self._is_user_code = is_factory(self.arch)
        self._network = self._create_network(_SENTINEL_CLASS_COUNT)
        self._keys = set(strip_key_prefixes(self._network.state_dict()))

    def has_matching_keys(self, state_dict: StateDict) -> bool:
        """The head of a library's architecture may differ, as it is rebuilt from its tensors."""
        optional_names: tuple[str, ...] = (
            () if self._is_user_code else HEAD_NAMES + AUXILIARY_HEAD_NAMES
        )
        if self.fastai_state_dict:
            optional_names = (fastai_layout.HEAD_NAME,)
        return all(
            key.partition(".")[0] in optional_names or "num_batches_tracked" in key
            for key in self._keys ^ state_dict.keys()
        )

    def build_network(self, state_dict: StateDict) -> tuple[nn.Module, list[Message]]:
        network, notes = self._network, []
        if not self._is_user_code:
            state_dict = rename_head(network, state_dict)
            class_counts = [
                len(state_dict[key])
                for key, tensor in strip_key_prefixes(network.state_dict()).items()
                if tensor.shape[:1] == (_SENTINEL_CLASS_COUNT,)
                and key.partition(".")[0] not in AUXILIARY_HEAD_NAMES
                and key in state_dict
                and state_dict[key].ndim
            ]
            if class_counts:
                limits.check_limit(class_counts[0], limits.MAX_CLASS_COUNT, "The model", "classes")
                network = self._create_network(class_counts[0])
            _resize_auxiliary_heads(network, state_dict)
        # A run stores the canonical network's tensors.
        if self.construction.is_pruned or not self.has_matching_keys(state_dict):
            canonicalize_layers(network)
        if self.construction.is_pruned:
            resize_layers(network, state_dict)
        if self.fastai_state_dict:
            resolution = self.construction.resolution or self.input_shape[1:]
            fastai_layout.attach_head(network, state_dict, (self.input_shape[0], *resolution))
            notes = [
                Message(
                    t"The weights have fastai's layout, so its head was rebuilt on the body of "
                    t"{self.arch}. For a custom head or y_range, give the model with "
                    t"--arch FILE.py:FACTORY."
                )
            ]
        elif not self._is_user_code:
            notes = replace_head(network, state_dict)
        load_state_dict_strictly(network, state_dict, self.arch)
        canonicalize_layers(network)
        return network, notes

    def _create_network(self, class_count: int) -> nn.Module:
        construction, channel_count = self.construction, self.input_shape[0]
        if construction.onnx_graph:
            network = create_onnx_network(construction.onnx_graph)
        elif self.fastai_state_dict:
            is_timm = fastai_layout.has_timm_body(self.fastai_state_dict)
            network = fastai_layout.create_fastai_network(self.arch, channel_count, is_timm)
        else:
            network = create_model(self.arch, channel_count, class_count, construction)
        restructure_network(network, construction.resolution, construction.removed_blocks)
        return network


@torch.no_grad()
def _resize_auxiliary_heads(network: nn.Module, state_dict: StateDict) -> None:
    """Fine-tuning often leaves them at ImageNet's 1,000 classes, or removes them."""
    for name, head in list(network.named_children()):
        if name in AUXILIARY_HEAD_NAMES:
            prefix = f"{name}."
            tensors = {
                k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)
            }
            if tensors:
                resize_layers(head, tensors)
            else:
                network.register_module(name, None)
                network.aux_logits = False  # type: ignore[assignment]
