"""Finds out whether a classifier runs on images smaller than its stated input."""

import torch

from dafl_core.config.metadata import ImageShape
from dafl_core.models.classifier import Classifier

# A crop of 4/7 of each side has a third of the FLOPs. Below 128 pixels, a network with a stride
# of 32 would see little but padding in its last layers.
_CROP_RATIO = 4 / 7
_MIN_CROP_SIDE = 128
_SIDE_MULTIPLE = 32


def select_crop_shape(*models: Classifier) -> ImageShape:
    """The shape at which images are learned and matched; the input's if a model requires that."""
    channel_count, *sides = input_shape = models[0].input_shape
    height, width = (
        min(side, max(_MIN_CROP_SIDE, _SIDE_MULTIPLE * round(_CROP_RATIO * side / _SIDE_MULTIPLE)))
        for side in sides
    )
    shape = (channel_count, height, width)
    return shape if all(accepts_shape(model, shape) for model in models) else input_shape


@torch.no_grad()
def accepts_shape(model: Classifier, shape: ImageShape) -> bool:
    try:
        logits = model(torch.zeros(2, *shape, device=model.device))
    except Exception:  # noqa: BLE001 - the user's `forward` may raise anything
        return False
    return bool(logits.shape == (2, model.class_count))
