import numpy as np
import pytest
import torch
from torch.nn import functional

from dafl_core.config.run_config import RunConfig
from dafl_core.models.classifier import Classifier
from dafl_core.teachers.input_check import check_teacher_input
from dafl_core.teachers.loading import load_teacher
from tests.helpers import user_models
from tests.helpers.paths import SHARED_DIRECTORY

SHAPE = (3, 16, 16)
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.fixture(scope="module")
def images():
    """Smooth, reddish images."""
    noise = torch.rand(64, 3, 2, 2, generator=torch.Generator().manual_seed(0)).round()
    pixels = functional.interpolate(noise, SHAPE[1:]) * torch.tensor([1, 0.8, 0.5]).view(3, 1, 1)
    return (255 * pixels).to(torch.uint8).numpy()


@torch.no_grad()
def create_teacher(images, trained_normalization, stated_normalization):
    torch.manual_seed(0)
    network = user_models.create_sequential_cnn()
    network[0].weight[:4].abs_()  # low-pass filters, as a trained first layer has
    network[1].momentum = None
    Classifier(network, SHAPE, *trained_normalization).train()(torch.from_numpy(images) / 255)
    return Classifier(network, SHAPE, *stated_normalization)


def test_correct_input_has_no_warning(images):
    teacher = create_teacher(images, IMAGENET, IMAGENET)
    assert check_teacher_input(teacher, images) == check_teacher_input(teacher, None) == []


@pytest.mark.parametrize("has_images", [True, False])
@pytest.mark.parametrize(
    ("trained", "expected_field"), [(IMAGENET, "mean"), (((0.0,), (1 / 255,)), "pixel_range")]
)
def test_wrong_normalization_is_named(trained, expected_field, has_images, images):
    teacher = create_teacher(images, trained, ((0.0,), (1.0,)))
    (warning,) = check_teacher_input(teacher, images if has_images else None)
    assert warning.field == expected_field
    assert ("0.229,0.224,0.225" in warning) == (has_images and trained == IMAGENET)


def test_exchanged_channels_are_named(images):
    teacher = create_teacher(np.flip(images, 1).copy(), IMAGENET, IMAGENET)
    assert [warning.field for warning in check_teacher_input(teacher, images)] == ["channel_order"]


@pytest.mark.parametrize(("side", "expected_fields"), [(32, ["input_shape"]), (224, [])])
def test_too_small_an_input_is_named_without_images(side, expected_fields):
    if not (path := SHARED_DIRECTORY / "teachers/flowers_resnet18.safetensors").exists():
        pytest.skip("needs the flowers teacher")
    config = RunConfig(
        teacher=str(path), input_shape=(3, side, side), mean=IMAGENET[0], std=IMAGENET[1]
    )
    warnings = check_teacher_input(load_teacher(config)[0], None)
    assert [warning.field for warning in warnings] == expected_fields
