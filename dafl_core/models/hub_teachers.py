"""Loads pretrained timm and transformers classifiers, with the preprocessing in their configs."""

import json
import math
from typing import Any

from PIL import Image
from torch import nn

from dafl_core.errors import DaflError, import_optional_dependency, summarize_exception
from dafl_core.models.teacher_metadata import MetadataDefaults
from dafl_core.storage.schema import ModelConstruction

type PretrainedModel = tuple[nn.Module, MetadataDefaults, ModelConstruction]


def load_timm_model(name: str) -> PretrainedModel:
    """`name` is what `timm.create_model` takes, also `hf-hub:…` and `local-dir:…`."""
    timm = import_optional_dependency("timm")
    try:
        network = timm.create_model(name, pretrained=True)
    except Exception as error:
        raise DaflError(
            t"--teacher: timm could not load {name}: {summarize_exception(error)}. "
            t"Check the name and the network connection."
        ) from error
    if not network.num_classes:
        raise DaflError(
            t"--teacher: {name} has no classifier; it returns features. Use a fine-tuned model."
        )
    config = network.pretrained_cfg
    class_names = tuple(map(str, config.get("label_names") or ()))
    if not class_names and (imagenet_subset := timm.data.infer_imagenet_subset(network)):
        info = timm.data.ImageNetInfo(imagenet_subset)
        class_names = tuple(
            f"{info.label_name_to_description(synset).split(',')[0]} ({synset})"
            for synset in info.label_names()
        )
    height, width = (math.floor(side / config["crop_pct"]) for side in config["input_size"][1:])
    keeps_aspect_ratio = height == width and config["crop_mode"] != "squash"
    defaults = {
        "arch": f"timm:{config['architecture']}",
        "input_shape": tuple(config["input_size"]),
        "mean": tuple(config["mean"]),
        "std": tuple(config["std"]),
        "class_names": class_names,
        "resize": (height,) if keeps_aspect_ratio else (height, width),
        "crop": "center",
        "interpolation": config["interpolation"],
    }
    return (
        network,
        defaults,
        ModelConstruction(timm_arguments=timm.models.get_model_args(network)),
    )


def load_transformers_model(name: str) -> PretrainedModel:
    """`name` is a repository on the Hugging Face hub, or a directory. Its code is never run."""
    transformers = import_optional_dependency("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        network, report = transformers.AutoModelForImageClassification.from_pretrained(
            name,
            trust_remote_code=False,
            attn_implementation="eager",
            dtype="float32",
            output_loading_info=True,
        )
    except Exception as error:
        raise DaflError(
            t"--teacher: transformers could not load {name}: {summarize_exception(error)}. "
            t"Check that it is an image classifier."
        ) from error
    if missing_keys := [*report["missing_keys"], *report["mismatched_keys"]]:
        raise DaflError(
            t"--teacher: {name} has no trained weights for {min(map(str, missing_keys))}. "
            t"Use a model that was fine-tuned for classification."
        )
    config = network.config
    defaults = {
        "arch": f"hf:{config.model_type}",
        "class_names": tuple(str(config.id2label[index]) for index in range(config.num_labels)),
        "multi_label": config.problem_type == "multi_label_classification",
    }
    values = json.loads(config.to_json_string(use_diff=False))
    values.pop("_name_or_path", None)
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except OSError:
        pass  # without a preprocessor config, the user states the input
    else:
        defaults |= _read_processor(processor.to_dict(), values.get("num_channels", 3))
    return network, defaults, ModelConstruction(transformers_config=values)


def _read_processor(processor: dict[str, Any], channel_count: int) -> MetadataDefaults:
    def get_size(name: str) -> tuple[int, ...]:
        size = processor.get(name) or {}
        return tuple(size[key] for key in ("shortest_edge", "height", "width") if size.get(key))

    resize = get_size("size")
    input_size = get_size("crop_size") if processor.get("do_center_crop") else resize
    if not input_size:
        return {}
    is_cropped = bool(processor.get("do_center_crop"))
    # ConvNeXt's processor, which ResNets use too, crops only below 384 pixels.
    if processor.get("crop_pct") and not is_cropped and resize[0] < 384:
        resize, is_cropped = (int(resize[0] / processor["crop_pct"]),), True
    mean, std = [0.0], [1.0]
    if processor.get("do_normalize"):
        mean, std = processor["image_mean"], processor["image_std"]
    # The network gets (pixel · scale − offset − mean) / std, for pixels from 0 to 1.
    scale = 255 * (processor["rescale_factor"] if processor.get("do_rescale") else 1)
    offset = 1 if processor.get("rescale_offset") else 0
    repeat_count = 2 if processor.get("include_top") else 1  # EfficientNet divides by std twice
    return {
        "input_shape": (channel_count, input_size[0], input_size[-1]),
        "mean": tuple(round((value + offset) / scale, 8) for value in mean),
        "std": tuple(round(value**repeat_count / scale, 8) for value in std),
        "resize": resize if is_cropped else None,
        "crop": "center" if is_cropped else "none",
        "interpolation": Image.Resampling(processor.get("resample", 2)).name.lower(),
        "channel_order": "bgr" if processor.get("do_flip_channel_order") else "rgb",
    }
