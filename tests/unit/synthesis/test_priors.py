import itertools
from functools import partial

import pytest
import torch

from dafl_core.config.run_config import RunConfig
from dafl_core.synthesis.priors import PriorMixture, score_priors
from dafl_core.synthesis.renderers import SilhouetteRenderer, StrokeRenderer
from dafl_core.teachers.loading import load_teacher

RENDERER_FACTORIES = {
    "strokes": StrokeRenderer,
    "silhouettes": SilhouetteRenderer,
    "scenes": partial(SilhouetteRenderer, is_full_frame=True),
}


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(1, 4, 4), (3, 12, 20), (4, 96, 80)])
@pytest.mark.parametrize("name", RENDERER_FACTORIES)
def test_renderer_is_bounded_differentiable_and_per_sample(name, shape):
    renderer = RENDERER_FACTORIES[name](shape, torch.device("cpu"))
    latents = torch.randn(8, renderer.latent_size, requires_grad=True)
    images = renderer(latents)
    assert images.shape == (8, shape[0] if name == "scenes" else 1, *shape[1:])
    assert images.min() >= 0 and images.max() <= 1
    (gradient,) = torch.autograd.grad(images[:4].sum(), latents)
    assert gradient.isfinite().all() and gradient[:4].any() and not gradient[4:].any()


@pytest.mark.parametrize("name", RENDERER_FACTORIES)
def test_only_scenes_reach_the_corners(name):
    renderer = RENDERER_FACTORIES[name]((3, 32, 32), torch.device("cpu"))
    mean_image = renderer(torch.randn(128, renderer.latent_size)).mean(dim=(0, 1))
    corner_mean = mean_image[::31, ::31].mean()
    assert mean_image[12:20, 12:20].mean() > 0.2
    assert corner_mean > 0.4 if renderer.is_full_frame else corner_mean < 0.02


def test_cycle_follows_the_mixture_weights_in_every_prefix():
    weights = {"a": 0.5, "b": 0.0, "c": 0.3, "d": 0.2}
    mixture = PriorMixture(list(weights), list(weights.values()))
    sequence = list(itertools.islice(mixture.cycle_priors(), 50))
    for length, (name, weight) in itertools.product(range(50), weights.items()):
        assert abs(sequence[:length].count(name) - length * weight) < 1


@pytest.mark.parametrize("name", ["mnist", "fashion"])
def test_scoring_finds_the_polarity_of_low_contrast_data(name):
    teacher, _ = load_teacher(RunConfig(teacher=name))
    # The same network for light gray on darker gray, where both polarities fit in the pixel range.
    teacher.mean.mul_(0.3).add_(0.35)
    teacher.std.mul_(0.3)
    prior = score_priors(teacher, 256).dominant_prior
    assert prior.foreground_color > prior.background_color


def test_scoring_finds_a_white_background():
    teacher, _ = load_teacher(RunConfig())
    # The same network for inverted digits.
    teacher.network.conv1.weight.neg_()
    teacher.mean.copy_(1 - teacher.mean)
    assert score_priors(teacher, 256).sample_images(64).median() == 1
