import pytest
import torch

from dafl_core.synthesis.augmentation import (
    apply_photometric_mixing,
    apply_random_affine,
    flatten_object_textures,
)
from dafl_core.synthesis.spatial_basis import create_pixel_coordinates


@pytest.fixture(autouse=True, params=range(2))
def seed_torch(request):
    torch.manual_seed(request.param)


def sample_coordinate_maps(strength, elastic):
    """Warps images of their own (x, y). Returns the center, which border padding cannot affect."""
    y, x = torch.meshgrid(
        *(create_pixel_coordinates(side, "cpu") for side in (21, 25)), indexing="ij"
    )
    images = torch.stack([x, y]).expand(256, -1, -1, -1)
    return apply_random_affine(images, strength, elastic_strength=elastic)[:, :, 8:13, 10:15]


@pytest.mark.parametrize("elastic", [0.0, 1.0])
def test_affine_tends_to_the_identity(elastic):
    images = torch.rand(3, 2, 6, 9)
    torch.testing.assert_close(apply_random_affine(images, 1e-9, elastic_strength=elastic), images)


@pytest.mark.parametrize("strength", [0.4, 1.0])
def test_translation_is_bounded_by_strength(strength):
    translations = sample_coordinate_maps(strength, elastic=0.0)[:, :, 2, 2]
    assert translations.max() == pytest.approx(0.2 * strength, rel=0.05)
    assert translations.min() == pytest.approx(-0.2 * strength, rel=0.05)


@pytest.mark.parametrize("elastic", [0.0, 1.0])
def test_only_elastic_deformation_is_nonlinear(elastic):
    curvature = sample_coordinate_maps(0.4, elastic).diff(n=2, dim=3).abs().mean()
    assert curvature > 1e-3 if elastic else curvature < 1e-5


def test_mixing_combines_adjacent_images_within_the_pixel_range():
    images = torch.zeros(256, 3, 16, 16)
    images[128:] = 1
    # Even indices come first after the flip, so this order alternates black and white.
    images = images.view(2, 64, 2, 3, 16, 16).permute(1, 0, 2, 3, 4, 5).flatten(0, 2)
    mixed = apply_photometric_mixing(images)
    assert mixed.min() >= 0 and mixed.max() <= 1
    assert mixed.std(dim=(2, 3)).median() > 0.25


def test_mixing_flips_half_of_the_batch():
    images = torch.linspace(0.3, 0.7, 16).expand(256, 1, 16, 16)
    mixed = apply_photometric_mixing(images)
    slopes = (mixed[..., -1] - mixed[..., 0]).mean(dim=(1, 2))
    assert slopes[:128].mean() < -0.25 and slopes[128:].mean() > 0.25


def test_flattening_lowers_contrast_and_keeps_the_outline_and_the_mean_tone():
    textures = 0.1 + 0.9 * torch.rand(400, 1, 6, 5)
    coverage = torch.nn.functional.pad(textures, (2, 2, 2, 2))
    flattened = flatten_object_textures(coverage)
    assert torch.equal(flattened > 0, coverage > 0)
    torch.testing.assert_close(flattened.mean(dim=(2, 3)), coverage.mean(dim=(2, 3)))
    ratios = flattened[..., 2:-2, 2:-2].std(dim=(2, 3)) / textures.std(dim=(2, 3))
    assert 0.4 < (ratios < 0.71).float().mean() < 0.6 and ratios.max() < 1.001
    assert not flatten_object_textures(torch.zeros(8, 1, 4, 4)).any()
