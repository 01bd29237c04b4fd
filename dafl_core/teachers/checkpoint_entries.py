"""Finds a network among a checkpoint's entries: under any prefix, beside unrelated tensors."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from dafl_core.config.metadata import ModelMetadata
from dafl_core.config.options import format_flag
from dafl_core.errors import DaflError, Message, format_truncated_list
from dafl_core.models.canonicalization import fold_reparameterized_weights
from dafl_core.models.checkpoints import StateDict, strip_key_prefixes
from dafl_core.teachers.head_replacement import HEAD_NAMES

_MAX_PREFIX_DEPTH = 5
_STANDARD_NAMES = {"state_dict", "model_state_dict", "model", "net", "module", "_orig_mod"}
_AVERAGED_WEIGHTS_PATTERN = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?)(?![a-z])", re.IGNORECASE)
# Buffers that the profiler `thop` leaves in every layer.
_PROFILER_KEY_PATTERN = re.compile(r"(^|\.)total_(ops|params)$")
_NORMALIZATION_KEY_PATTERN = re.compile(r"(?:^|\.|pixel_|image_)(mean|std)$")
# Keys of older torchvision releases.
_KEY_RENAMES = (
    (r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2."),
    (r"\.mlp\.linear_1\.", ".mlp.0."),
    (r"\.mlp\.linear_2\.", ".mlp.3."),
)


@dataclass(frozen=True)
class CheckpointEntry:
    name: str  # its keys' common prefix in the flattened checkpoint
    state_dict: StateDict
    ignored: StateDict  # the rest of the checkpoint


def select_entry(
    tensors: StateDict, is_network: Callable[[StateDict], bool], stated_name: str | None
) -> tuple[CheckpointEntry, list[Message]]:
    """The entry that `is_network` accepts, with notes on the choice.

    If it accepts none, returns the likeliest one, so that loading it names the mismatch.
    """
    entries = list(_iterate_entries(tensors))
    if stated_name:
        names = format_truncated_list(dict.fromkeys(entry.name for entry in entries if entry.name))
        entries = [entry for entry in entries if f"{entry.name}.".startswith(f"{stated_name}.")]
        if not entries:
            raise DaflError(t"--entry: expected a name such as {names}; got {stated_name!r}.")
    matches: list[CheckpointEntry] = []
    for entry in sorted(entries, key=_get_priority):
        if is_network(entry.state_dict) and not any(_is_equal(entry, other) for other in matches):
            matches.append(entry)
    if not matches:
        standard_entries = [entry for entry in entries if not any(_get_priority(entry))]
        return max(standard_entries or entries, key=_measure_likelihood), []

    selected, *alternatives = matches
    notes = []
    if alternatives:
        names = ", ".join(entry.name for entry in matches)
        if _get_priority(alternatives[0]) == _get_priority(selected):
            raise DaflError(t"--entry: the file holds several networks. Choose one of: {names}.")
        notes.append(
            Message(
                t"The file holds several sets of weights ({names}), and {selected.name or '.'} is "
                t"used. Choose another with --entry."
            )
        )
    if selected.ignored:
        groups = dict.fromkeys(_get_ignored_group(key, selected.name) for key in selected.ignored)
        notes.append(Message(t"Ignored in the file: {', '.join(list(groups)[:12])}."))
    return selected, notes


def find_state_dict(tensors: StateDict, predicate: Callable[[StateDict], bool]) -> StateDict | None:
    """That of the first entry that `predicate` accepts."""
    return next(filter(predicate, (entry.state_dict for entry in _iterate_entries(tensors))), None)


def check_ignored_tensors(entry: CheckpointEntry, metadata: ModelMetadata) -> None:
    """Refuses to ignore a layer after the network, or a normalization before it."""
    class_count = metadata.class_count
    for key, tensor in entry.ignored.items():
        if (match := _NORMALIZATION_KEY_PATTERN.search(key)) and tensor.numel() <= 4:
            stated, stored = torch.tensor(getattr(metadata, match[1])), tensor.flatten().float()
            if len(stated) not in (1, len(stored)) or not torch.allclose(
                stated.float(), stored, 1e-2
            ):
                values = ",".join(f"{value:.4g}" for value in stored.tolist())
                raise DaflError(
                    t"{format_flag(match[1])}: the saved model normalizes its input itself, with "
                    t"{key} = {values}. State these values."
                )
        is_copy = any(key.endswith(f".{own_key}") for own_key in entry.state_dict)
        if key.endswith("weight") and tensor.shape[1:] == (class_count,) and not is_copy:
            raise DaflError(
                t"{key} looks like a further layer after the network, so it cannot be ignored. "
                t"Give the whole model with --arch FILE.py:FACTORY."
            )


def _iterate_entries(tensors: StateDict) -> Iterator[CheckpointEntry]:
    """Each prefix's tensors: whole, and without the groups that may be unrelated."""
    keys_by_prefix = defaultdict(list)
    for key in tensors:
        parts = key.split(".")
        for depth in range(min(len(parts), _MAX_PREFIX_DEPTH + 1)):
            keys_by_prefix[".".join(parts[:depth])].append(key)
    # A prefix with a small part of the weights is a layer, not a network.
    min_key_count = len(tensors) // 20
    for name, keys in keys_by_prefix.items():
        if len(keys) < min_key_count:
            continue
        own_keys = {key.removeprefix(f"{name}." if name else ""): key for key in keys}
        if name and not any(own.partition(".")[0] in HEAD_NAMES for own in own_keys):
            own_keys |= _find_sibling_head(name, tensors)
        related_keys = _drop_unrelated_keys(own_keys, tensors)
        for selection in filter(None, (own_keys, related_keys if related_keys != own_keys else {})):
            state_dict = strip_key_prefixes({own: tensors[key] for own, key in selection.items()})
            used_keys = set(selection.values())
            ignored = {key: tensor for key, tensor in tensors.items() if key not in used_keys}
            yield CheckpointEntry(name, state_dict, ignored)
            if (modern := _modernize_keys(state_dict)).keys() != state_dict.keys():
                yield CheckpointEntry(name, modern, ignored)


def _find_sibling_head(name: str, tensors: StateDict) -> dict[str, str]:
    """The keys of a head beside the backbone `name`, as in `backbone.*` and `head.*`."""
    parent = "".join(name.rpartition(".")[:2])
    prefixes = tuple(f"{parent}{head_name}." for head_name in HEAD_NAMES)
    return {key.removeprefix(parent): key for key in tensors if key.startswith(prefixes)}


def _drop_unrelated_keys(own_keys: dict[str, str], tensors: StateDict) -> dict[str, str]:
    """Drops profiler buffers, averaged copies, and top-level modules that hold no layer."""
    layer_groups = {
        own.partition(".")[0]
        for own, key in own_keys.items()
        if own.endswith(("bias", "running_mean"))
        or (tensors[key].ndim > 1 and (own.endswith("weight") or "." not in own))
    }
    return {
        own: key
        for own, key in own_keys.items()
        if (group := own.partition(".")[0]) in layer_groups
        and not _PROFILER_KEY_PATTERN.search(own)
        and not _AVERAGED_WEIGHTS_PATTERN.search(group)
    }


def _modernize_keys(state_dict: StateDict) -> StateDict:
    for pattern, replacement in _KEY_RENAMES:
        state_dict = {re.sub(pattern, replacement, key): value for key, value in state_dict.items()}
    return fold_reparameterized_weights(state_dict)


def _get_priority(entry: CheckpointEntry) -> tuple[bool, bool]:
    """Lower is preferred: the weights as trained, under a standard name."""
    is_standard = not entry.name or entry.name.partition(".")[0] in _STANDARD_NAMES
    return bool(_AVERAGED_WEIGHTS_PATTERN.search(entry.name)), not is_standard


def _measure_likelihood(entry: CheckpointEntry) -> tuple[bool, int]:
    is_container = all(part in _STANDARD_NAMES for part in entry.name.split(".") if part)
    return is_container and bool(entry.name), len(entry.state_dict)


def _is_equal(first: CheckpointEntry, second: CheckpointEntry) -> bool:
    """True for two readings of the same tensors."""
    shared_keys = first.state_dict.keys() & second.state_dict.keys()
    pairs = ((first.state_dict[key], second.state_dict[key]) for key in shared_keys)
    return all(left is right or torch.equal(left, right) for left, right in pairs)


def _get_ignored_group(key: str, entry_name: str) -> str:
    """The shortest prefix of `key` that the entry does not share."""
    if _PROFILER_KEY_PATTERN.search(key):
        return key.rpartition(".")[2]
    parts, entry_parts = key.split("."), entry_name.split(".")
    depth = 0
    while parts[: depth + 1] == entry_parts[: depth + 1]:
        depth += 1
    return ".".join(parts[: depth + 1])
