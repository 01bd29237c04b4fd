"""The hash that identifies a sweep, so that the same command resumes it.

The encoding is part of format 1. It does not depend on RunConfig's field order or defaults.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from dafl_core.config.run_config import RunConfig
from dafl_core.config.sweep_config import GRID, SweepConfig

# Format 1's fields in their order, each with the value at which it is omitted from the hash.
_OMITTED_VALUES: dict[str, Any] = {
    "teacher": "mnist", "arch": None, "input_shape": None, "mean": None, "std": None,
    "classes": None, "features": None, "student": "half", "init": None, "recipe": "fast",
    "onehot": 1.0, "temperature": None, "match": None, "without": None, "paper_images": "reuse",
    "seconds": None, "steps": None, "eval": None, "data": None, "device": "auto", "name": "",
}  # fmt: skip
_OMITTED_AXES = {"alpha": (0.1,), "beta": (5.0,), "seed": None}


def compute_fingerprint(config: SweepConfig) -> str:
    """Includes each input file's size and mtime, so that a retrained teacher is a new sweep."""
    file_stats = [
        (stat.st_size, stat.st_mtime_ns)
        for path in config.list_paths()
        for stat in map(Path.stat, _list_files(path))
    ]
    return hashlib.sha256(json.dumps([_encode_config(config), file_stats]).encode()).hexdigest()


def _encode_config(config: SweepConfig) -> list[str]:
    values = config.base_config.to_mapping()
    later_fields = sorted(values.keys() - _OMITTED_VALUES.keys() - _OMITTED_AXES.keys())
    omitted_values = _OMITTED_VALUES | {name: getattr(RunConfig, name) for name in later_fields}
    texts = {
        name: ",".join(map(str, value)) if isinstance(value, tuple) else value
        for name, omitted_value in omitted_values.items()
        if (value := values[name]) != omitted_value
    }
    for name, omitted_axis in _OMITTED_AXES.items():
        if (axis := getattr(config, name)) != omitted_axis:
            texts[name] = ",".join(str(value).removesuffix(".0") for value in axis)
    texts |= {name: dataset for name in ("train", "proxy") if (dataset := getattr(config, name))}
    command = ["sweep"] if config.kind == GRID else ["experiment", config.kind]
    return command + [f"--{name.replace('_', '-')}={text}" for name, text in texts.items()]


def _list_files(path: Path) -> list[Path]:
    # `**` alone would not enter a class directory that is a symbolic link.
    paths = {*path.glob("[!.]*"), *path.glob("[!.]*/**/[!.]*")} if path.is_dir() else {path}
    return sorted(filter(Path.is_file, paths))
