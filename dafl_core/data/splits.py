"""Selects the training or the evaluation split of a dataset that names its splits."""

import re
from collections.abc import Collection

from dafl_core.errors import DaflError, Message

_SPLITS_BY_WORD = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valset", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing", "testset", "t10k"), "test"),
}
# In order of preference. None is data that names no split.
_PREFERRED_SPLITS = {"train": ("train", None), "test": ("test", "val", None, "train")}


def parse_split(name: str) -> str | None:
    """The split in a key or file name such as `x_val`, `seg_test` or `train2017`, if any."""
    words = re.findall(r"t10k|[a-z]+", name.lower())
    splits = {_SPLITS_BY_WORD[word] for word in words if word in _SPLITS_BY_WORD}
    return splits.pop() if len(splits) == 1 else None


def parse_exact_split(name: str) -> str | None:
    return _SPLITS_BY_WORD.get(name.lower())


def select_split(dataset_name: str, available: Collection[str | None], split: str) -> str | None:
    """`split` is "train" or "test". A held-out split is never selected for training."""
    for candidate in _PREFERRED_SPLITS[split]:
        if candidate in available:
            return candidate
    raise DaflError(
        t"{dataset_name} has no training split, only {', '.join(sorted(map(str, available)))}. "
        t"Use other images for training, so that these remain held out."
    )


def format_split_name(
    dataset_name: str, selected: str | None, available: Collection[object]
) -> str:
    """Appends the split, unless the dataset has nothing but test images."""
    is_evident = selected is None or (selected == "test" and len(available) == 1)
    return dataset_name if is_evident else f"{dataset_name} ({selected})"


def list_split_warnings(dataset_name: str, selected: str | None, split: str) -> list[Message]:
    if selected != "train" or split == "train":
        return []
    return [
        Message(
            t"{dataset_name} has only a training split. If the teacher was trained on it, the "
            t"accuracies are too high. Use held-out images."
        )
    ]
