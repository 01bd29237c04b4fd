import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.config.run_config import RunConfig
from dafl_core.data.drawing import preprocess_user_image
from dafl_core.models.inference import create_torch_predictor
from dafl_core.teachers.loading import load_teacher

METADATA = BUNDLED_TEACHERS["mnist"].metadata


@pytest.fixture(scope="module")
def predict():
    teacher, _ = load_teacher(RunConfig(teacher="mnist"))
    return create_torch_predictor(teacher)


def test_preprocessing_is_invariant_to_color_size_and_position(predict, mnist_subset):
    images, labels = (array[::10] for array in mnist_subset)
    inputs = []
    for image in images:
        canvas = Image.new("RGB", (400, 300), "ivory")
        digit = ImageOps.colorize(Image.fromarray(image).resize((120, 120)), "ivory", "navy")
        canvas.paste(digit, (250, 20))
        inputs.append(preprocess_user_image(np.asarray(canvas), METADATA, "mnist"))
    assert (predict(np.concatenate(inputs)).argmax(axis=1) == labels).mean() >= 0.96


def test_thin_stroke_is_recognized(predict):
    canvas = Image.new("RGB", (900, 900), "white")
    ImageDraw.Draw(canvas).line([(200, 150), (600, 150), (350, 800)], "black", 5)
    assert predict(preprocess_user_image(np.asarray(canvas), METADATA, "mnist")).argmax() == 7


def test_blank_image_is_none_only_for_a_bundled_teacher():
    image = np.full((90, 90, 3), 255, np.uint8)
    assert preprocess_user_image(image, METADATA, "mnist") is None
    actual = preprocess_user_image(image, METADATA, "teacher.pt")
    assert np.array_equal(actual, np.full((1, *METADATA.input_shape), 255))


def add_shadow(photograph):
    photograph[:, :150] *= 0.45


def add_desk_edge(photograph):
    photograph[250:] = 50


def add_desk_around_sheet(photograph):
    photograph[:30] = photograph[-30:] = photograph[:, :60] = photograph[:, -60:] = 60


def add_gradient(photograph):
    photograph *= np.linspace(0.4, 1, 400)


@pytest.mark.parametrize(
    "degrade", [add_shadow, add_desk_edge, add_desk_around_sheet, add_gradient]
)
def test_photographed_digit_is_separated_from_its_background(degrade, predict, mnist_subset):
    images, labels = (array[::25] for array in mnist_subset)
    inputs = []
    for image in images:
        photograph = np.random.default_rng(0).normal(220, 3, (300, 400))
        photograph[60:220, 100:260] -= 0.7 * np.asarray(Image.fromarray(image).resize((160, 160)))
        degrade(photograph)
        inputs.append(preprocess_user_image(np.uint8(photograph)[..., None], METADATA, "mnist"))
    assert (predict(np.concatenate(inputs)).argmax(axis=1) == labels).mean() >= 0.95


@pytest.mark.parametrize("color", ["white", "black", "red", "yellow"])
def test_stroke_on_transparent_background_is_recognized(color, predict):
    canvas = Image.new("RGBA", (300, 300))
    ImageDraw.Draw(canvas).line([(70, 50), (200, 50), (120, 260)], color, 14)
    assert predict(preprocess_user_image(np.asarray(canvas), METADATA, "mnist")).argmax() == 7


def test_outlined_trousers_are_recognized():
    teacher, metadata = load_teacher(RunConfig(teacher="fashion"))
    canvas = Image.new("RGB", (300, 300), "white")
    outline = [(105, 20), (195, 20), (205, 280), (165, 280), (150, 100), (135, 280), (95, 280)]
    ImageDraw.Draw(canvas).line([*outline, (103, 26)], "black", 4)
    pixels = preprocess_user_image(np.asarray(canvas), metadata, "fashion")
    assert metadata.class_names[create_torch_predictor(teacher)(pixels).argmax()] == "Trouser"
