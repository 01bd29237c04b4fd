import io

import numpy as np
import pytest
from PIL import ExifTags, Image
from torchvision import transforms

from dafl_core.config.metadata import ModelMetadata
from dafl_core.data.image_decoding import decode_image
from dafl_core.data.preprocessing import preprocess_for_teacher, preprocess_images
from dafl_core.errors import DaflError


def encode_png(image, **options):
    image.save(file := io.BytesIO(), "PNG", **options)
    return io.BytesIO(file.getvalue())


def test_decoding_is_invariant_to_mode_and_exif_orientation():
    expected = np.random.default_rng(0).integers(256, size=(6, 8), dtype=np.uint8)
    image, exif = Image.fromarray(expected), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    files = [encode_png(image.convert(mode)) for mode in ("RGB", "RGBA", "P", "LA")]
    files += [
        encode_png(image.rotate(90, expand=True), exif=exif),
        encode_png(Image.fromarray(expected.astype(np.uint16) * 257)),
    ]
    for file in files:
        actual = preprocess_images(decode_image(file, "")[None], (1, 6, 8))
        assert np.array_equal(actual[0, 0], expected)


@pytest.mark.parametrize("seed", range(12))
def test_batch_resize_matches_pillow(seed):
    random = np.random.default_rng(seed)
    height, width, new_height, new_width = random.integers(4, 40, 4)
    images = random.integers(256, size=(3, height, width, 3), dtype=np.uint8)
    expected = [
        Image.fromarray(image).resize((new_width, new_height), Image.Resampling.BILINEAR)
        for image in images
    ]
    actual = preprocess_images(images, (3, new_height, new_width)).transpose(0, 2, 3, 1)
    # Pillow rounds after each axis, and may resize the axes in either order.
    assert np.abs(actual - np.array(expected, int)).max() <= 1


def test_pixel_limit_is_enforced():
    with pytest.raises(DaflError, match=r"huge\.png has .* pixels"):
        decode_image(encode_png(Image.new("1", (12_000, 12_000))), "huge.png")


@pytest.mark.parametrize("seed", range(16))
def test_resize_and_crop_match_torchvision(seed):
    random = np.random.default_rng(seed)
    image = random.integers(256, size=(*random.integers(17, 60, 2), 3), dtype=np.uint8)
    resize = [(20,), (16,), (19, 23), (13,)][seed % 4]
    interpolation = str(random.choice(["bilinear", "bicubic", "nearest"]))
    metadata = ModelMetadata(
        arch="", input_shape=(3, 16, 16), mean=(0,), std=(1,), class_names=(),
        resize=resize, crop="center", interpolation=interpolation,
    )  # fmt: skip
    resized = transforms.Resize(resize, transforms.InterpolationMode(interpolation))(
        Image.fromarray(image)
    )
    expected = np.asarray(transforms.CenterCrop(16)(resized))
    actual = preprocess_for_teacher(image[None], metadata)[0].transpose(1, 2, 0)
    assert np.abs(actual - expected.astype(int)).max() <= (interpolation == "bilinear")
    assert np.array_equal(preprocess_for_teacher(actual[None], metadata)[0, 0], actual[..., 0])


def test_alpha_is_dropped_as_in_image_folder():
    image = np.random.default_rng(0).integers(256, size=(6, 8, 4), dtype=np.uint8)
    expected = np.asarray(Image.fromarray(image).convert("RGB")).transpose(2, 0, 1)
    assert np.array_equal(preprocess_images(image[None], (3, 6, 8))[0], expected)


def test_image_drawn_in_alpha_stays_visible():
    image = np.zeros((1, 1, 2, 4), np.uint8)
    image[0, 0, 0, 3] = 255
    assert preprocess_images(image, (1, 1, 2)).ravel().tolist() == [0, 255]


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_fourth_tiff_band_is_read(compression):
    expected = np.random.default_rng(0).integers(256, size=(6, 8, 4), dtype=np.uint8)
    image = Image.frombytes("RGBX", (8, 6), expected.tobytes())
    image.save(file := io.BytesIO(), "TIFF", compression=compression)
    assert np.array_equal(decode_image(file, ""), expected)
