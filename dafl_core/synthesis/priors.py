"""Procedural image priors, weighted by how closely they resemble the teacher's training data."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from dafl_core.models.classifier import Classifier
from dafl_core.models.hooks import HookPoint, capture_activations, list_layer_names
from dafl_core.synthesis.batch_norm_statistics import (
    average_layer_losses,
    capture_batch_norm_losses,
)
from dafl_core.synthesis.renderers import Renderer, SilhouetteRenderer, StrokeRenderer

# A mixture weight is proportional to score ** exponent, so a 10% higher score doubles it.
_SCORE_EXPONENT = 8
_MIN_MIXTURE_WEIGHT = 0.08
# For any teacher, strokes score too high and color scenes too low.
_STROKE_SCORE_FACTOR = 1 / 1.45
_COLOR_SCENE_SCORE_FACTOR = 1.2
# Conventional values of --mean that carry no information: none, scaling to ±1, and ImageNet's.
_CONVENTIONAL_MEANS = ({0.0}, {0.5}, {0.485, 0.456, 0.406})


@dataclass(frozen=True, eq=False)
class ImagePrior:
    """A renderer, and the colors that its outputs 0 and 1 map to."""

    renderer: Renderer
    background_color: Tensor  # [1, C, 1, 1]
    foreground_color: Tensor
    score_factor: float = 1.0

    def apply_colors(self, images: Tensor) -> Tensor:
        color_range = self.foreground_color - self.background_color
        return torch.addcmul(self.background_color, images, color_range)

    def sample_latents(self, count: int) -> Tensor:
        return torch.randn(count, self.renderer.latent_size, device=self.background_color.device)

    def render_images(self, latents: Tensor) -> Tensor:
        return self.apply_colors(self.renderer(latents))

    def sample_images(self, count: int) -> Tensor:
        return self.render_images(self.sample_latents(count))


@dataclass(frozen=True)
class PriorMixture:
    priors: list[ImagePrior]
    mixture_weights: list[float]  # sum to 1

    @property
    def dominant_prior(self) -> ImagePrior:
        return self.priors[self.mixture_weights.index(max(self.mixture_weights))]

    @property
    def is_full_frame(self) -> bool:
        return self.dominant_prior.renderer.is_full_frame

    def sample_images(self, count: int) -> Tensor:
        ends = (round(count * total) for total in itertools.accumulate(self.mixture_weights))
        counts = (end - start for start, end in itertools.pairwise([0, *ends]))
        pairs = zip(self.priors, counts, strict=True)
        return torch.cat([prior.sample_images(size) for prior, size in pairs if size])

    def cycle_priors(self) -> Iterator[ImagePrior]:
        """An infinite sequence, by smooth weighted round-robin."""
        deficits = [0.0] * len(self.priors)
        while True:
            deficits = [
                deficit + weight
                for deficit, weight in zip(deficits, self.mixture_weights, strict=True)
            ]
            index = deficits.index(max(deficits))
            deficits[index] -= 1
            yield self.priors[index]


def score_priors(teacher: Classifier, image_count: int) -> PriorMixture:
    """Weights each prior by the teacher's response to `image_count` of its images."""
    priors = _create_candidate_priors(teacher)
    scores = torch.stack([_score_prior(teacher, prior, image_count) for prior in priors])
    weights = (_SCORE_EXPONENT * scores.nan_to_num().clamp_min(1e-12).log()).softmax(dim=0)
    weights[weights < weights.max().clamp_max(_MIN_MIXTURE_WEIGHT)] = 0
    return PriorMixture(priors, (weights / weights.sum()).tolist())


def create_uniform_mixture(teacher: Classifier) -> PriorMixture:
    priors = _create_candidate_priors(teacher)
    return PriorMixture(priors, [1 / len(priors)] * len(priors))


def _create_candidate_priors(teacher: Classifier) -> list[ImagePrior]:
    shape, device = teacher.input_shape, teacher.device
    black = torch.zeros(1, shape[0], 1, 1, device=device)
    strokes, silhouettes = StrokeRenderer(shape, device), SilhouetteRenderer(shape, device)
    scenes = SilhouetteRenderer(shape, device, is_full_frame=True)
    scene_score_factor = _COLOR_SCENE_SCORE_FACTOR if shape[0] > 1 else 1.0
    priors = [ImagePrior(scenes, black, black + 1, scene_score_factor)]
    for background_color, foreground_color in _list_color_pairs(teacher, black):
        priors += [
            ImagePrior(silhouettes, background_color, foreground_color),
            ImagePrior(strokes, background_color, foreground_color, _STROKE_SCORE_FACTOR),
        ]
    return priors


def _list_color_pairs(teacher: Classifier, black: Tensor) -> list[tuple[Tensor, Tensor]]:
    """(background, foreground) pairs: in each channel, either one may be the brighter."""
    if not _has_dataset_normalization(teacher):
        return [(black, black + 1), (black + 1, black)]
    signs = itertools.product((1.0, -1.0), repeat=black.shape[1])
    mean, std = teacher.mean.to(black), teacher.std.to(black)
    signed_stds = (black.new_tensor(sign).view_as(black) * std for sign in signs)
    # Most pixels are background, so it is near the mean and the foreground is in the other tail.
    return [
        ((mean - 0.82 * signed_std).clamp(0, 1), (mean + 2.8 * signed_std).clamp(0, 1))
        for signed_std in signed_stds
    ]


def _has_dataset_normalization(teacher: Classifier) -> bool:
    """True if the teacher's mean and std appear to be measured on its training data."""
    return {round(value, 3) for value in teacher.mean.flatten().tolist()} not in _CONVENTIONAL_MEANS


@torch.no_grad()
def _score_prior(teacher: Classifier, prior: ImagePrior, image_count: int) -> Tensor:
    """A scalar that is higher if the prior's images resemble the teacher's training data."""
    uncolored_images = prior.renderer(prior.sample_latents(image_count))
    images = prior.apply_colors(uncolored_images)
    hook_points = [HookPoint(name, is_input=True) for name in list_layer_names(teacher)]
    with (
        capture_batch_norm_losses(teacher) as batch_norm_losses,
        capture_activations(teacher, hook_points, _compute_sample_norms) as input_norms,
    ):
        logits = _subtract_mean(teacher(images), dim=1)
    if batch_norm_losses:
        # These losses vary far less between priors than the score below does.
        return average_layer_losses(batch_norm_losses) ** -3

    # High for confident predictions that cover all classes, which is DAFL's objective.
    probabilities = logits.softmax(dim=1)
    marginal_entropy = torch.special.entr(probabilities.mean(dim=0)).sum()
    conditional_entropy = torch.special.entr(probabilities).sum(dim=1).mean()
    mutual_information = marginal_entropy - conditional_entropy
    # Inverted images also have high mutual information. In distribution, however, the last layer
    # has a higher gain, and halving the contrast changes the logits less.
    feature_norms = list(input_norms.values())
    gain = (logits.norm(dim=1) / (feature_norms[-1] + 1e-12)).mean() if feature_norms else 1
    low_contrast_logits = _subtract_mean(teacher(prior.apply_colors(uncolored_images / 2)), dim=1)
    consistency = functional.cosine_similarity(
        _subtract_mean(logits, dim=0), _subtract_mean(low_contrast_logits, dim=0)
    ).mean()
    score: Tensor = prior.score_factor * mutual_information * (gain * consistency).square()
    if _has_dataset_normalization(teacher):
        # Clipped colors or a wrong foreground area cannot reproduce the teacher's mean and std.
        std, mean = torch.std_mean((images - teacher.mean) / teacher.std, dim=(0, 2, 3))
        score = score * (-mean.square() - std.log().square()).mean().exp()
    return score


def _compute_sample_norms(_: HookPoint, activations: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(activations.flatten(1), dim=1)
    return norms


def _subtract_mean(logits: Tensor, dim: int) -> Tensor:
    return logits - logits.mean(dim=dim, keepdim=True)
