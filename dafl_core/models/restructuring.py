"""Changes of a network other than its widths: its input resolution and its removed blocks."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from dafl_core.config.metadata import Resolution
from dafl_core.errors import DaflError, summarize_exception
from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import list_layer_names


class RemovedBlock(nn.Module):
    """Takes the place of a residual block."""

    def forward(self, inputs: Tensor, *_: Any, **__: Any) -> Tensor:
        # A copy, as the next layer may work in place on what a hook has captured.
        return inputs.clone()


def list_removed_blocks(model: Classifier) -> tuple[str, ...]:
    return tuple(list_layer_names(model, RemovedBlock))


def is_same_model(first: Classifier, second: Classifier) -> bool:
    tensors, other_tensors = first.state_dict(), second.state_dict()
    return (
        first.resolution == second.resolution
        and tensors.keys() == other_tensors.keys()
        and all(tensor.equal(other_tensors[key]) for key, tensor in tensors.items())
    )


def has_teacher_weights(student: Classifier, teacher: Classifier) -> bool:
    """Whether `student` is the teacher, at the student's resolution."""
    if student.resolution != teacher.resolution:
        teacher = restructure_model(teacher, student.resolution)
    return is_same_model(student, teacher)


def restructure_network(
    network: nn.Module, resolution: Resolution | None, removed_blocks: Sequence[str]
) -> None:
    """In place. Raises DaflError if `network` has no such block or cannot take `resolution`."""
    try:
        for name in removed_blocks:
            for layer_name in getattr(network.get_submodule(name), "layer_names", ()):
                delattr(network, layer_name)  # of a FlatBlock
            network.set_submodule(name, RemovedBlock(), strict=True)
        # timm's transformers resample their position embedding.
        if resolution and callable(set_input_size := getattr(network, "set_input_size", None)):
            set_input_size(img_size=resolution)
    except Exception as error:
        raise DaflError(
            t"resolution={resolution}, removed_blocks={removed_blocks}: the network cannot be "
            t"restructured: {summarize_exception(error)}."
        ) from error


def restructure_model(
    model: Classifier, resolution: Resolution | None = None, removed_blocks: Sequence[str] = ()
) -> Classifier:
    """A copy that takes the same input. Without `resolution`, it keeps that of `model`."""
    model = copy.deepcopy(model)
    resolution = resolution or model.resolution
    restructure_network(
        model.network, None if resolution == model.resolution else resolution, removed_blocks
    )
    model.resolution = resolution
    return model
