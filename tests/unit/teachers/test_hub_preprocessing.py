"""A hub teacher's preprocessing equals its library's own processor, or the teacher is refused."""

import json
import logging

import huggingface_hub.utils
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

from dafl_core.config.run_config import RunConfig
from dafl_core.data.preprocessing import preprocess_for_teacher
from dafl_core.errors import DaflError
from dafl_core.teachers.loading import load_teacher

CROP_SIZE = {"height": 32, "width": 32}
IMAGE_SIZES = [(50, 77), (91, 48), (64, 83), (45, 45), (23, 30), (59, 72)]


def save_transformers_model(directory, processor, channel_count=3):
    config = transformers.ResNetConfig(
        num_channels=channel_count, embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3
    )
    transformers.ResNetForImageClassification(config).save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


def save_timm_model(directory, **overlay):
    overlay |= {"input_size": (3, 32, 32)}
    network = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=overlay)
    timm.models.save_for_hf(network, directory)
    return network


def load(teacher, **options):
    return load_teacher(RunConfig.from_mapping({"teacher": teacher, **options}))


def assert_same_network_input(teacher, metadata, process_image):
    inputs = []
    teacher.network.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    level = 1 / (255 * min(metadata.std))
    for size in IMAGE_SIZES:
        image = np.random.default_rng(1).integers(256, size=(*size, 3), dtype=np.uint8)
        teacher(torch.tensor(preprocess_for_teacher(image[None], metadata)) / 255)
        errors = (inputs[-1][0] - process_image(Image.fromarray(image))).abs()
        # The 80th percentile excludes the ties of nearest-neighbor sampling.
        assert errors.quantile(0.8) <= 1.01 * level, size


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("PPLCNet", {"resize_short": 37, "crop_size": CROP_SIZE}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": CROP_SIZE}),
        ("PoolFormer", {"size": {"shortest_edge": 32}, "crop_size": CROP_SIZE}),
        ("ViT", {"size": {"height": 32, "width": 40}, "image_mean": 0.4, "image_std": 0.2}),
        ("ViT", {"size": CROP_SIZE, "do_rescale": False, "do_normalize": False}),
        ("DeiT", {"size": {"height": 39, "width": 43}, "crop_size": CROP_SIZE}),
        ("MobileViT", {"size": {"shortest_edge": 28}, "crop_size": CROP_SIZE}),
        ("EfficientNet", {"size": CROP_SIZE, "resample": 0, "rescale_offset": True}),
    ],
)
def test_transformers_preprocessing_equals_the_processor(name, options, tmp_path):
    processor = getattr(transformers, f"{name}ImageProcessor")(**options)
    assert_same_network_input(
        *load(save_transformers_model(tmp_path, processor)),
        lambda image: processor(image, return_tensors="pt")["pixel_values"][0],
    )


@pytest.mark.parametrize("prefix", ["timm:local-dir:", "hf:", ""])
@pytest.mark.parametrize("overlay", [{"crop_pct": 1.15}, {"crop_pct": 0.82, "crop_mode": "squash"}])
def test_timm_preprocessing_equals_its_transform(prefix, overlay, tmp_path):
    network = save_timm_model(tmp_path, **overlay)
    teacher, metadata = load(f"{prefix}{tmp_path}")
    assert metadata.arch == "timm:test_resnet"
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    assert_same_network_input(teacher, metadata, transform)


def test_processor_with_no_fixed_output_size_requires_crop(tmp_path):
    processor = transformers.TextNetImageProcessor(size={"shortest_edge": 32}, resample=3)
    save_transformers_model(tmp_path, processor)
    with pytest.raises(DaflError, match=r"cannot be reproduced.* with --crop\.") as raised:
        load(tmp_path)
    assert raised.value.message.field == "crop"
    _, metadata = load(tmp_path, crop="center")
    assert (metadata.input_shape, metadata.interpolation) == ((3, 32, 32), "bicubic")
    assert metadata.mean == (0.485, 0.456, 0.406)


def test_processor_that_fails_requires_the_whole_input(tmp_path):
    save_transformers_model(tmp_path, transformers.ViTImageProcessor(), channel_count=1)
    with pytest.raises(DaflError, match="with --input-shape, --mean, --std, --crop"):
        load(tmp_path)
    assert load(tmp_path, input_shape="1,32,32", mean=0.5, std=0.5, crop="none")[1].mean == (0.5,)


def test_unknown_processor_requires_the_whole_input(tmp_path):
    save_transformers_model(tmp_path, transformers.ViTImageProcessor())
    content = json.dumps({"image_processor_type": "OwnImageProcessor"})
    (tmp_path / "preprocessor_config.json").write_text(content)
    with pytest.raises(DaflError, match="--input-shape, --mean, --std"):
        load(tmp_path)


def test_error_does_not_blame_a_flag_that_was_not_given(tmp_path):
    save_timm_model(tmp_path)
    with pytest.raises(DaflError, match=r"^The teacher's own files give mean"):
        load(tmp_path, input_shape="1,32,32")


def test_loading_keeps_the_callers_logging_progress_bars_and_random_state(tmp_path):
    save_transformers_model(tmp_path / "hf", transformers.ViTImageProcessor(size=CROP_SIZE))
    save_timm_model(tmp_path / "timm")
    logger = transformers.logging.get_logger()

    def get_state():
        return (
            logger.level,
            transformers.logging.is_progress_bar_enabled(),
            transformers.logging.set_tqdm_hook(None),
            huggingface_hub.utils.are_progress_bars_disabled(),
            torch.get_rng_state().tolist(),
        )

    original_level = logger.level
    logger.setLevel(logging.INFO)
    try:
        expected = get_state()
        load(tmp_path / "hf")
        load(tmp_path / "timm")
        (tmp_path / "hf/model.safetensors").unlink()
        with pytest.raises(DaflError, match="could not load"):
            load(tmp_path / "hf")
        assert get_state() == expected
    finally:
        logger.setLevel(original_level)
