"""One interface for any image classifier: RGB pixels in the range 0 to 1 in, logits out."""

from contextlib import nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from dafl_core.config import limits
from dafl_core.config.metadata import ImageShape, ModelMetadata, Resolution
from dafl_core.config.options import format_value
from dafl_core.errors import DaflError, Message, summarize_exception
from dafl_core.models import output_selection
from dafl_core.models.output_activation import ActivationRecorder, find_output_activation
from dafl_core.storage.schema import ModelConstruction

_MIN_PROBABILITY = torch.finfo(torch.float32).tiny


class Classifier(nn.Module):
    """Wraps an unmodified network with input normalization and conversion of outputs to logits."""

    mean: Tensor  # [1, C, 1, 1], for RGB pixels from 0 to 1
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        input_shape: ImageShape,
        mean: tuple[float, ...],
        std: tuple[float, ...],
        *,
        is_bgr: bool = False,
        is_multi_label: bool = False,
        output: str | None = None,
        expected_class_count: int | None = None,
        resolution: Resolution | None = None,
    ) -> None:
        """`output` or else `expected_class_count` selects among several outputs.

        `resolution` is that of the network, if the input is resized for it.
        """
        super().__init__()
        self.network = network
        self.input_shape, self.is_bgr = input_shape, is_bgr
        self.resolution: Resolution = resolution or input_shape[1:]
        device = next((parameter.device for parameter in network.parameters()), None)
        self.register_buffer("mean", torch.tensor(mean, device=device).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std, device=device).view(1, -1, 1, 1))
        self.memory_format = torch.contiguous_format
        self.notes: list[Message] = []  # what was assumed or ignored when it was loaded
        self.construction = ModelConstruction()
        self.eval()

        self._stated_output = output
        recorder = ActivationRecorder()
        self.output_key, scores = self._probe_output(expected_class_count, recorder)
        self.class_count = max(scores.shape[1], 2)
        limits.check_limit(self.class_count, limits.MAX_CLASS_COUNT, "The model", "classes")
        self.activation = find_output_activation(scores, recorder)
        ends_in_sigmoid = self.activation_name == "sigmoid"
        self.is_multi_label = scores.shape[1] > 1 and (is_multi_label or ends_in_sigmoid)
        self._accepts_one_image = self._probe_single_image()

    @classmethod
    def from_metadata(
        cls,
        network: nn.Module,
        metadata: ModelMetadata,
        output: str | None = None,
        resolution: Resolution | None = None,
    ) -> Self:
        is_bgr = metadata.channel_order == "bgr"
        mean, std = (
            tuple(value / metadata.pixel_range for value in (values[::-1] if is_bgr else values))
            for values in (metadata.mean, metadata.std)
        )
        return cls(
            network,
            metadata.input_shape,
            mean,
            std,
            is_bgr=is_bgr,
            is_multi_label=metadata.multi_label,
            output=output,
            expected_class_count=metadata.class_count or None,
            resolution=resolution,
        )

    def forward(self, pixels: Tensor) -> Tensor:
        if not (self._accepts_one_image or torch.compiler.is_exporting()) and len(pixels) == 1:
            return self.forward(pixels.repeat(2, 1, 1, 1))[:1]
        return self.compute_outputs(pixels)[0]

    def compute_outputs(self, pixels: Tensor) -> tuple[Tensor, Any]:
        """The logits [N, K], and what the network returned."""
        inputs = (self._resize(pixels) - self.mean) / self.std
        inputs = inputs.flip(1) if self.is_bgr else inputs
        call_index = self.activation.call_index if self.activation else None
        with ActivationRecorder(-call_index) if call_index else nullcontext() as recorder:
            output = self.network(inputs.contiguous(memory_format=self.memory_format))
        scores = _reshape_scores(output_selection.get_outputs(output)[self.output_key]).float()
        if recorder:
            scores = recorder.calls[0][1].reshape(scores.shape).float()
        elif self.activation:
            scores = scores.clamp_min(_MIN_PROBABILITY).log()
        if scores.shape[1] == 1:
            scores = functional.pad(scores, (1, 0))
        return scores, output

    @property
    def activation_name(self) -> str | None:
        return self.activation.name if self.activation else None

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def wrap_network(self, network: nn.Module) -> Classifier:
        """Wraps `network` with this classifier's input and task, on its device."""
        mean, std = (tuple(values.flatten().tolist()) for values in (self.mean, self.std))
        return Classifier(
            network.to(self.device),
            self.input_shape,
            mean,
            std,
            is_bgr=self.is_bgr,
            is_multi_label=self.is_multi_label,
            output=self._stated_output,
            expected_class_count=self.class_count,
            resolution=self.resolution,
        )

    def create_dummy_input(self, count: int) -> Tensor:
        return torch.zeros(count, *self.input_shape, device=self.device)

    def set_memory_format(self, memory_format: torch.memory_format) -> None:
        self.memory_format = memory_format
        self.network.to(memory_format=memory_format)

    def _resize(self, pixels: Tensor) -> Tensor:
        """Only shrinks, so a crop that is smaller than `resolution` keeps its scale."""
        if self.resolution == self.input_shape[1:]:
            return pixels
        size = list(map(min, pixels.shape[2:], self.resolution, strict=True))
        return functional.interpolate(pixels, size, mode="bilinear")

    def _probe_output(
        self, expected_class_count: int | None, recorder: ActivationRecorder
    ) -> tuple[str, Tensor]:
        # Inputs of very different magnitudes distinguish a bounded output from a small one.
        scales = torch.tensor([0.0, 1.0, 30.0]).view(-1, 1, 1, 1)
        noise = torch.randn(3, *self.input_shape, generator=torch.Generator().manual_seed(0))
        inputs = self._resize(noise * scales).to(self.device)
        shape = format_value(self.input_shape)
        with torch.enable_grad():
            try:
                with recorder:
                    output = self.network(inputs.requires_grad_().clone())
                outputs = output_selection.get_outputs(output)
            except Exception as error:
                raise DaflError(
                    t"The model does not run on input of shape {shape}: "
                    t"{summarize_exception(error)}. Check --input-shape.",
                    field="input_shape",
                ) from error
            if not outputs:
                raise DaflError("The model returns no floating-point tensor, so it has no scores.")
            key = output_selection.select_output(outputs, self._stated_output, expected_class_count)
            scores = _reshape_scores(outputs[key])
        if scores.ndim != 2 or len(scores) != len(inputs):
            raise DaflError(
                t"For {len(inputs)} images of shape {shape}, expected class scores of shape "
                t"[{len(inputs)}, K]; the model returned {list(scores.shape)}. "
                t"Check --input-shape.",
                field="input_shape",
            )
        return key, scores

    @torch.no_grad()
    def _probe_single_image(self) -> bool:
        """False if the network calls `squeeze()`, which also removes a batch axis of 1."""
        try:
            inputs = self._resize(self.create_dummy_input(1))
            outputs = output_selection.get_outputs(self.network(inputs))
            return _reshape_scores(outputs[self.output_key]).shape[0] == 1
        except RuntimeError, IndexError, KeyError, ValueError:
            return False


def _reshape_scores(scores: Tensor) -> Tensor:
    if scores.ndim == 1:
        return scores.unsqueeze(1)
    return scores.squeeze((2, 3)) if scores.ndim == 4 else scores
