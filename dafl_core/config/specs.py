"""Parsed forms of the strings that name a model or a dataset."""

import os
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from dafl_core.config.bundled import BUNDLED_SAMPLES, BUNDLED_TEACHERS, get_sample_path

# The environment variable in which `dafl dashboard --arch` passes a JSON list of factories.
FACTORIES_VARIABLE = "DAFL_FACTORIES"


class ModelKind(Enum):
    BUNDLED = auto()
    CHECKPOINT = auto()
    ONNX = auto()
    TIMM = auto()
    TRANSFORMERS = auto()
    MODULE = auto()  # a live nn.Module, which the API passes beside its name
    FACTORY = auto()  # FILE.py:FACTORY, the only kind that runs the user's code
    ARCHITECTURE = auto()


@dataclass(frozen=True)
class ModelSpec:
    kind: ModelKind
    name: str  # without a prefix such as `timm:`; for a factory, the callable's name
    path: Path | None = None  # the weights file, or the factory's source file


class DatasetKind(Enum):
    BUNDLED = auto()
    PATH = auto()
    DOWNLOAD = auto()


@dataclass(frozen=True)
class DatasetSpec:
    kind: DatasetKind
    name: str
    path: Path | None = None


_TEACHER_PREFIXES = {
    "timm": ModelKind.TIMM,
    "hf": ModelKind.TRANSFORMERS,
    "module": ModelKind.MODULE,
}


def parse_teacher_spec(text: str) -> ModelSpec:
    """Parses --teacher."""
    if text in BUNDLED_TEACHERS:
        return ModelSpec(ModelKind.BUNDLED, text, BUNDLED_TEACHERS[text].weights_path)
    prefix, _, name = text.partition(":")
    if name and prefix in _TEACHER_PREFIXES:
        return ModelSpec(_TEACHER_PREFIXES[prefix], name)
    if not is_existing_path(text):
        return ModelSpec(ModelKind.CHECKPOINT, text)
    if (path := Path(text)).is_dir():
        return ModelSpec(ModelKind.TRANSFORMERS, text, path)
    return ModelSpec(
        ModelKind.ONNX if path.suffix.lower() == ".onnx" else ModelKind.CHECKPOINT, text, path
    )


def parse_architecture_spec(text: str) -> ModelSpec:
    """Parses --arch, and a --student that is not a width ratio."""
    source_file, _, factory_name = text.rpartition(":")
    if source_file.lower().endswith(".py"):
        return ModelSpec(ModelKind.FACTORY, factory_name, Path(source_file))
    if text.startswith("timm:"):
        return ModelSpec(ModelKind.TIMM, text.removeprefix("timm:"))
    return ModelSpec(ModelKind.ARCHITECTURE, text)


def parse_dataset_spec(text: str) -> DatasetSpec:
    """Parses --eval and --data. An existing path takes precedence over a downloadable name."""
    if text in BUNDLED_SAMPLES:
        return DatasetSpec(DatasetKind.BUNDLED, text, get_sample_path(text))
    if is_existing_path(text):
        return DatasetSpec(DatasetKind.PATH, text, Path(text))
    return DatasetSpec(DatasetKind.DOWNLOAD, text)


def is_factory(text: str | None) -> bool:
    return parse_architecture_spec(text or "").kind == ModelKind.FACTORY


def is_existing_path(text: str) -> bool:
    # os.path.exists returns False for text that is too long to be a path; Path.exists raises.
    return os.path.exists(text)


def is_local_path(text: str, field_name: str = "data") -> bool:
    """True if `text` is an existing path and not a name that `field_name` reserves."""
    reserved_names = BUNDLED_TEACHERS if field_name == "teacher" else (*BUNDLED_SAMPLES, "none")
    return text not in reserved_names and is_existing_path(text)
