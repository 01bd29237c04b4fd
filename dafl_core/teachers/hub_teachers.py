"""Loads pretrained timm and transformers classifiers, with their libraries' own preprocessing."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from dafl_core.errors import DaflError, import_optional_dependency, summarize_exception
from dafl_core.storage.schema import ModelConstruction
from dafl_core.teachers.metadata_resolution import MetadataDefaults
from dafl_core.teachers.preprocessing_inference import infer_preprocessing


@dataclass(frozen=True)
class PretrainedModel:
    network: nn.Module
    defaults: MetadataDefaults
    construction: ModelConstruction
    has_processor: bool = True


@torch.random.fork_rng(devices=[])
def load_timm_model(name: str) -> PretrainedModel:
    """`name` is what `timm.create_model` takes, also `hf-hub:…` and `local-dir:…`."""
    timm = import_optional_dependency("timm")
    try:
        network = timm.create_model(name, pretrained=True)
        data_config = timm.data.resolve_model_data_config(network)
        transform = timm.data.create_transform(**data_config)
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
    defaults = {"arch": f"timm:{config['architecture']}", "class_names": class_names}
    defaults |= infer_preprocessing(
        lambda image: np.asarray(transform(image)), data_config["input_size"][0]
    )
    return PretrainedModel(
        network, defaults, ModelConstruction(timm_arguments=timm.models.get_model_args(network))
    )


@torch.random.fork_rng(devices=[])
def load_transformers_model(name: str) -> PretrainedModel:
    """`name` is a repository on the Hugging Face hub, or a directory. Its code is never run."""
    transformers = import_optional_dependency("transformers")
    with _silence_transformers(transformers):
        with _convert_loading_errors(name):
            stored_config, _ = transformers.PreTrainedConfig.get_config_dict(name)
        if stored_config.get("model_type") == "timm_wrapper":
            return load_timm_model(f"{'local-dir' if Path(name).is_dir() else 'hf-hub'}:{name}")
        network = _load_transformers_network(transformers, name)
        config = network.config
        defaults = {
            "arch": f"hf:{config.model_type}",
            "class_names": tuple(str(config.id2label[index]) for index in range(config.num_labels)),
            "multi_label": config.problem_type == "multi_label_classification",
        }
        values = json.loads(config.to_json_string(use_diff=False))
        values.pop("_name_or_path", None)
        construction = ModelConstruction(transformers_config=values)
        try:
            processor = transformers.AutoImageProcessor.from_pretrained(
                name, trust_remote_code=False
            )
        except Exception:  # noqa: BLE001
            # The processor is absent, unknown or the repository's code: the user states the input.
            return PretrainedModel(network, defaults, construction, has_processor=False)

        def process_image(image: Image.Image) -> np.ndarray:
            return np.asarray(processor(image, return_tensors="pt")["pixel_values"][0])

        defaults |= infer_preprocessing(process_image, values.get("num_channels", 3))
        return PretrainedModel(network, defaults, construction)


def _load_transformers_network(transformers: ModuleType, name: str) -> Any:
    with _convert_loading_errors(name):
        network, report = transformers.AutoModelForImageClassification.from_pretrained(
            name,
            trust_remote_code=False,
            attn_implementation="eager",
            dtype="float32",
            output_loading_info=True,
        )
    if missing_keys := [*report["missing_keys"], *report["mismatched_keys"]]:
        raise DaflError(
            t"--teacher: {name} has no trained weights for {min(map(str, missing_keys))}. "
            t"Use a model that was fine-tuned for classification."
        )
    return network


@contextmanager
def _convert_loading_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise DaflError(
            t"--teacher: transformers could not load {name}: {summarize_exception(error)}. "
            t"Check that it is an image classifier."
        ) from error


@contextmanager
def _silence_transformers(transformers: ModuleType) -> Iterator[None]:
    """Hides its warnings and progress bars, and restores the caller's settings."""
    logger = transformers.logging.get_logger()
    with ExitStack() as restorers:
        restorers.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        # `disable_progress_bar` would also discard the hub client's settings.
        previous_hook = transformers.logging.set_tqdm_hook(
            lambda create_bar, arguments, options: create_bar(
                *arguments, **options | {"disable": True}
            )
        )
        restorers.callback(transformers.logging.set_tqdm_hook, previous_hook)
        yield
