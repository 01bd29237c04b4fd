"""`dafl`: a small convolutional generator, trained on the paper's three losses only."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from dafl_core.config.metadata import ImageShape
from dafl_core.config.sources import ConvolutionalSourceConfig
from dafl_core.losses import LossTerms, compute_weighted_sum
from dafl_core.synthesis.augmentation import augment_images
from dafl_core.synthesis.base import ImageSource, SynthesisContext
from dafl_core.synthesis.optimization import apply_optimizer_step, create_generator_optimizer
from dafl_core.synthesis.spatial_basis import create_interpolation_matrix

_LATENT_SIZE = 64
_HIDDEN_CHANNEL_COUNT = 16
_UPSAMPLING_FACTOR = 4  # 2 by the pixel shuffle, and the remainder by interpolation
_MIN_FEATURE_SIDE, _MAX_FEATURE_SIDE = 12, 64
# Multiplies the learning rate of the first bias. That bias moves all images together, so it sets
# how quickly the class histogram responds to a change of the loss weights.
_BIAS_GAIN = 4.0
# A steeper output sigmoid saturates, and gives worse students.
_MAX_OUTPUT_SCALE = 3.0
# sigmoid(1.702·x) is within 0.01 of the standard normal distribution function.
_PROBIT_SCALE = 1.702
# Up to this batch size, the generator uses the student's; beyond it, half of the student's.
_FULL_BATCH_SIZE = 64


def compute_output_affine(mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
    """(scale, offset) for which sigmoid(scale·x + offset) has about `mean` if x ~ N(0, 1).

    The sigmoid's slope at `mean` converts `std` into the scale.
    """
    # A value such as the 0 of an unnormalized input is not the mean of any data.
    is_pixel_mean = (mean > 0) & (mean < 1)
    mean = mean.where(is_pixel_mean, 0.5)
    scale = (std / (mean * (1 - mean))).clamp_max(_MAX_OUTPUT_SCALE)
    quantile = math.sqrt(2) * (2 * mean - 1).erfinv()  # `ndtri`, which MPS lacks
    return scale, quantile * (_PROBIT_SCALE**2 + scale**2).sqrt()


class ConvolutionalGenerator(nn.Module):
    """A linear layer, two convolutions, a pixel shuffle and bilinear upsampling.

    `mean` and `std` are the teacher's input normalization, [1, C or 1, 1, 1].
    """

    output_scale: Tensor
    output_offset: Tensor
    row_upsampling: Tensor
    column_upsampling: Tensor

    def __init__(self, shape: ImageShape, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        channel_count, height, width = shape
        hidden_count = _HIDDEN_CHANNEL_COUNT
        rows, columns = _select_feature_side(height), _select_feature_side(width)
        self.feature_shape = (rows, columns, hidden_count)  # channels-last
        self.linear = nn.Linear(_LATENT_SIZE, math.prod(self.feature_shape))
        self.convolutions = nn.Sequential(
            nn.BatchNorm2d(hidden_count),
            nn.Conv2d(hidden_count, hidden_count, 3, padding=1, bias=False),
            nn.BatchNorm2d(hidden_count),
            nn.LeakyReLU(0.2),
            nn.Conv2d(hidden_count, 4 * channel_count, 3, padding=1),
            nn.PixelShuffle(2),
        )
        scale, offset = compute_output_affine(mean, std)
        self.register_buffer("output_scale", scale)
        self.register_buffer("output_offset", offset)
        self.register_buffer("row_upsampling", create_interpolation_matrix(2 * rows, height))
        self.register_buffer("column_upsampling", create_interpolation_matrix(2 * columns, width))

    def forward(self, latents: Tensor) -> Tensor:
        features = functional.linear(latents, self.linear.weight, _BIAS_GAIN * self.linear.bias)
        features = self.convolutions(features.unflatten(1, self.feature_shape).movedim(3, 1))
        features = self.row_upsampling @ features.contiguous() @ self.column_upsampling.T
        # As in the paper, the last normalization has no affine parameters.
        features = functional.batch_norm(features, None, None, training=True)  # [N, C, H, W]
        return torch.addcmul(self.output_offset, features, self.output_scale).sigmoid()

    @torch.no_grad()
    def shrink_and_perturb(self, latent_rate: float, shared_rate: float) -> None:
        """A partial restart: shrinks weights by their rate, and adds a new initialization.

        `latent_rate` applies to the weights that read the latents, and `shared_rate` to the first
        bias and the convolutions. The variance of untrained weights stays constant.
        """
        self.linear.bias.mul_(1 - shared_rate)
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                retention = 1 - (latent_rate if layer is self.linear else shared_rate)
                # torch initializes both layers uniformly within ±1/√fan_in.
                bound = math.sqrt((1 - retention**2) / layer.weight[0].numel())
                noise = torch.empty_like(layer.weight).uniform_(-bound, bound)
                layer.weight.mul_(retention).add_(noise)


class ConvolutionalSource(ImageSource[ConvolutionalSourceConfig]):
    def __init__(self, config: ConvolutionalSourceConfig, context: SynthesisContext) -> None:
        super().__init__(config, context)
        batch_size = self.generator_batch_size
        self.generator_batch_size = max(batch_size // 2, min(batch_size, _FULL_BATCH_SIZE))
        self._generator = ConvolutionalGenerator(
            self.teacher.input_shape, self.teacher.mean, self.teacher.std
        ).to(self.device)
        self._optimizer = create_generator_optimizer(
            self._generator.parameters(), config.generator_learning_rate
        )

    def update_generator(self) -> LossTerms:
        # Without restarts, a generator converges to a few images for each class. A full restart
        # would discard what the losses have taught it.
        self._generator.shrink_and_perturb(
            self.config.latent_restart_rate, self.config.shared_restart_rate
        )
        latents = torch.randn(self.generator_batch_size, _LATENT_SIZE, device=self.device)
        images = self._generator(latents)
        self.add_synthesized_images(images)
        # The losses cover both the images as generated, which the histogram counts, and their
        # augmented form, on which the student trains.
        original_half, other_half = images.chunk(2)
        images = torch.cat([original_half, augment_images(other_half, self.config.augmentation)])
        logits, features = self.compute_teacher_outputs(images)
        # Each half has its own entropy, or one would supply the classes that the other lacks.
        first, second = map(
            self.compute_dafl_losses, logits.chunk(2), features.chunk(2), strict=True
        )
        terms = {name: (first[name] + second[name]) / 2 for name in first}
        return apply_optimizer_step(
            self._optimizer, compute_weighted_sum(terms, self.loss_weights), terms
        )


def _select_feature_side(image_side: int) -> int:
    side = max(math.ceil(image_side / _UPSAMPLING_FACTOR), _MIN_FEATURE_SIDE)
    return min(side, math.ceil(image_side / 2), _MAX_FEATURE_SIDE)
