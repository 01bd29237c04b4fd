import numpy as np
import pytest
import torch

from dafl_core.evaluation.metrics import compute_effective_classes
from dafl_core.models.inference import create_torch_predictor
from dafl_core.synthesis.sources.convolutional import ConvolutionalGenerator
from dafl_core.synthesis.spatial_basis import create_interpolation_matrix
from tests.helpers.training import build_trainer


def create_generator(shape=(1, 32, 32), mean=(0.5,), std=(0.25,)):
    torch.manual_seed(0)
    mean, std = (torch.tensor(values).view(1, -1, 1, 1) for values in (mean, std))
    return ConvolutionalGenerator(shape, mean, std)


def generate_images(generator, count):
    with torch.no_grad():
        return generator(torch.randn(count, generator.linear.in_features))


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 13, 50), (2, 1, 7), (1, 1, 1), (3, 299, 299)])
def test_generator_produces_pixels_of_any_shape(shape):
    images = generate_images(create_generator(shape), 2)
    assert images.shape == (2, *shape)
    assert images.min() >= 0 and images.max() <= 1


@pytest.mark.parametrize(
    ("mean", "std", "expected_mean"),
    [
        ((0.1307,), (0.3081,), (0.1307,)),
        ((0.2, 0.45, 0.8), (0.1, 0.22, 0.3), (0.2, 0.45, 0.8)),
        ((0.0,), (1.0,), (0.5,)),
    ],
)
def test_images_have_the_stated_mean(mean, std, expected_mean):
    images = generate_images(create_generator((len(mean), 32, 32), mean, std), 64)
    assert images.mean(dim=(0, 2, 3)).tolist() == pytest.approx(expected_mean, abs=0.015)


def test_partial_restarts_keep_the_variance_and_decorrelate_at_their_rate():
    generator = create_generator()
    initial_weights = generator.linear.weight.detach().flatten().clone()
    for _ in range(10):
        generator.shrink_and_perturb(latent_rate=0.1, shared_rate=0.0)
    weights = generator.linear.weight.detach().flatten()
    assert weights.std().item() == pytest.approx(initial_weights.std().item(), rel=0.02)
    correlation = torch.cosine_similarity(weights, initial_weights, dim=0)
    assert correlation.item() == pytest.approx(0.9**10, abs=0.02)


def test_interpolation_matrices_equal_bilinear_resizing():
    images = torch.rand(2, 3, 6, 8)
    actual = create_interpolation_matrix(6, 13) @ images @ create_interpolation_matrix(8, 16).T
    expected = torch.nn.functional.interpolate(images, (13, 16), mode="bilinear")
    torch.testing.assert_close(actual, expected)


def test_newest_images_collapse_without_beta_and_recover_with_it():
    trainer = build_trainer(recipe="dafl")

    def measure_effective_classes(beta, update_count):
        trainer.source.loss_weights = {"onehot": 1, "activation": 0.1, "entropy": beta}
        for _ in range(update_count):
            trainer.source.update_generator()
        images = trainer.source.pool.get_newest_images(512).images
        labels = create_torch_predictor(trainer.teacher)(images).argmax(axis=1)
        return compute_effective_classes(np.bincount(labels))

    assert measure_effective_classes(beta=5, update_count=40) > 7.5
    assert measure_effective_classes(beta=0, update_count=50) < 5
    assert measure_effective_classes(beta=5, update_count=40) > 7.5
