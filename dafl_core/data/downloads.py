"""Public datasets that torchvision downloads. Each split is then kept as one .npz file."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import filelock
import numpy as np

from dafl_core.config.bundled import BUNDLED_TEACHERS
from dafl_core.config.run_config import RunConfig
from dafl_core.errors import DaflError, summarize_exception

_DATASET_NAMES = {
    name.lower(): name
    for name in ("MNIST", "FashionMNIST", "KMNIST", "USPS", "CIFAR10", "CIFAR100")
}


def get_split_path(directory: Path, name: str, split: str) -> Path:
    """The stem is the split's display name."""
    return directory / f"{name} {split}.npz"


def download_split(directory: Path, source: str, split: str) -> Path:
    """The file of the dataset that `source` names. It is downloaded only if it is missing."""
    name = _DATASET_NAMES.get(re.sub("[-_]", "", source.lower()))
    if name is None:
        raise DaflError(
            t"There is no file or directory {source}. Check the path, or name one of "
            t"{', '.join(_DATASET_NAMES.values())}."
        )
    path = get_split_path(directory, name, split)
    directory.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(directory / f".{name}.lock"):
        if not path.exists():
            _create_split_file(path, name, split)
    return path


def _create_split_file(path: Path, name: str, split: str) -> None:
    """Downloads into an empty staging directory, as torchvision trusts any file that it finds."""
    import torchvision  # noqa: PLC0415 - takes seconds, and only a download needs it

    dataset_class, dataset = getattr(torchvision.datasets, name), None
    # The other split may have brought the files. Each parser has its own errors for damaged ones.
    with suppress(Exception):
        dataset = dataset_class(path.parent, train=split == "train")
    staging_directory = path.with_name(f".{name}.partial")
    shutil.rmtree(staging_directory, ignore_errors=True)  # left by a process that was killed
    staging_directory.mkdir()
    try:
        if dataset is None:
            try:
                dataset = dataset_class(staging_directory, train=split == "train", download=True)
            except Exception as error:
                raise DaflError(
                    t"{name} could not be downloaded: {summarize_exception(error)}. "
                    t"Try again, or give the path of a local copy."
                ) from error
        np.savez(staging_directory / path.name, images=dataset.data, labels=dataset.targets)
        shutil.copytree(
            staging_directory, path.parent, copy_function=os.replace, dirs_exist_ok=True
        )
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def resolve_eval_dataset(config: RunConfig, directory: Path) -> str | None:
    """`config.eval_dataset`, or a bundled teacher's test set once that has been downloaded."""
    is_missing = get_missing_test_set(config, directory) is not None
    return None if is_missing else config.eval_dataset or _get_test_set_name(config)


def get_missing_test_set(config: RunConfig, directory: Path) -> str | None:
    """The dataset whose download would give `config` its labeled images."""
    name = _get_test_set_name(config)
    return name if name and not get_split_path(directory, name, "test").exists() else None


def _get_test_set_name(config: RunConfig) -> str | None:
    teacher = BUNDLED_TEACHERS.get(config.teacher)
    return teacher.download_name if teacher and config.eval is None else None
