"""Modules that give a Classifier another interface while it is exported."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dafl_core.models.classifier import Classifier
from dafl_core.models.output_activation import ACTIVATIONS
from dafl_core.models.output_selection import get_outputs
from dafl_core.storage.schema import TeacherInterface


class WithOtherOutputs(nn.Module):
    """Returns the logits, and then the network's outputs under `keys`."""

    def __init__(self, classifier: Classifier, keys: Sequence[str]) -> None:
        super().__init__()
        self.classifier, self._keys = classifier, keys

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        logits, output = self.classifier.compute_outputs(pixels)
        return logits, *(get_outputs(output)[key].float() for key in self._keys)


class WithOriginalInterface(nn.Module):
    """Takes what the teacher's network takes, and returns the scores in its form.

    In a tuple, each other output is None; a dictionary omits it.
    """

    def __init__(
        self, classifier: Classifier, teacher: Classifier, interface: TeacherInterface
    ) -> None:
        super().__init__()
        self.classifier, self._interface, self._key = classifier, interface, teacher.output_key
        with torch.no_grad():
            output = teacher.compute_outputs(teacher.create_dummy_input(2))[1]
        self._is_mapping = isinstance(output, Mapping)
        self._length = 0 if isinstance(output, Tensor) else len(output)

    def forward(self, inputs: Tensor) -> Any:
        model, interface = self.classifier, self._interface
        scores = model((inputs.flip(1) if model.is_bgr else inputs) * model.std + model.mean)
        if interface.has_single_logit:
            scores = scores[:, 1:] - scores[:, :1]
        if interface.activation:
            scores = ACTIVATIONS[interface.activation](scores)
        scores = scores.reshape(interface.scores.shape)
        if self._is_mapping:
            return {self._key: scores}
        outputs = tuple(scores if str(i) == self._key else None for i in range(self._length))
        return outputs or scores
