"""Reads and writes state dicts: safetensors, and `torch.save` files in their common layouts."""

import copy
import pickle
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from dafl_core.config import limits
from dafl_core.config.metadata import ModelMetadata
from dafl_core.data.file_validation import (
    create_corruption_error,
    list_archive_members,
    read_file_header,
)
from dafl_core.errors import DaflError, format_truncated_list
from dafl_core.models.foreign_formats import reject_foreign_file
from dafl_core.models.restricted_unpickling import (
    Placeholder,
    load_legacy_checkpoint,
    load_zip_checkpoint,
)
from dafl_core.storage.schema import (
    SAFETENSORS_METADATA_KEY,
    ModelConstruction,
    WeightsHeader,
    decode_json,
    encode_json,
)

type StateDict = dict[str, Tensor]
type _KeyPath = tuple[str | int, ...]  # the subscripts of a value in nested containers

_WRAPPER_PREFIXES = ("module.", "model.", "net.")
_MAX_NESTING_DEPTH = 4
_LEGACY_MAGIC_NUMBER = pickle.encode_long(torch.serialization.MAGIC_NUMBER)


@dataclass(frozen=True)
class Checkpoint:
    tensors: StateDict  # the keys of nested dicts are joined with dots
    metadata: ModelMetadata | None = None  # if `serialize_weights` wrote the file
    construction: ModelConstruction = field(default_factory=ModelConstruction)


def read_checkpoint(path: Path) -> Checkpoint:
    header = read_file_header(path, limits.MAX_CHECKPOINT_BYTES)
    is_safetensors = header[8:9] == b"{" and not header.startswith(b"PK\x03\x04")
    checkpoint = _read_safetensors(path) if is_safetensors else _read_torch_checkpoint(path, header)
    if not checkpoint.tensors:
        raise DaflError(
            t"{path.name} contains no state_dict. In the program that created it, run: "
            t"torch.save(model.state_dict(), 'weights.pt')"
        )
    return checkpoint


def load_checkpoint(path: Path) -> tuple[StateDict, ModelConstruction]:
    """For a file that holds one network and nothing else."""
    checkpoint = read_checkpoint(path)
    state_dict = convert_to_finite_float32(checkpoint.tensors, path.name)
    return strip_key_prefixes(state_dict), checkpoint.construction


def convert_to_finite_float32(state_dict: StateDict, file_name: str) -> StateDict:
    # Casting before the check also detects a float64 value that overflows float32.
    state_dict = {
        key: tensor.float() if tensor.is_floating_point() else tensor
        for key, tensor in state_dict.items()
    }
    if invalid_keys := [key for key, tensor in state_dict.items() if not tensor.isfinite().all()]:
        raise DaflError(
            t"{file_name} has NaN or infinite weights in {format_truncated_list(invalid_keys)}. "
            t"Use a checkpoint from before training diverged."
        )
    return state_dict


def serialize_weights(
    network: nn.Module, metadata: ModelMetadata, construction: ModelConstruction | None = None
) -> bytes:
    """A safetensors file whose header has all that is needed to load it."""
    tensors = {
        key: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for key, tensor in network.state_dict().items()
    }
    # One key, because safetensors writes several in a random order.
    values = vars(metadata) | msgspec.to_builtins(
        WeightsHeader(construction or ModelConstruction())
    )
    return safetensors.torch.save(tensors, {SAFETENSORS_METADATA_KEY: encode_json(values)})


def strip_key_prefixes[Value](state_dict: Mapping[str, Value]) -> dict[str, Value]:
    """Removes the prefixes that DataParallel, Lightning and torch.compile add."""
    stripped = {key.replace("_orig_mod.", ""): value for key, value in state_dict.items()}
    while stripped and (prefix := _find_wrapper_prefix(stripped)):
        stripped = {key.removeprefix(prefix): value for key, value in stripped.items()}
    return stripped


def map_checkpoint_keys(network: nn.Module) -> dict[str, str]:
    """Maps each key as `load_checkpoint` returns it to the key in `network`'s state dict."""
    return strip_key_prefixes({key: key for key in network.state_dict()})


def load_state_dict_strictly(network: nn.Module, state_dict: StateDict, arch: str) -> None:
    """Loads the result of `load_checkpoint`. `arch` names the network in the error message."""
    expected, network_keys = network.state_dict(), map_checkpoint_keys(network)
    mismatches = {
        # Older torch versions did not save this counter, and BatchNorm does not require it.
        "missing": [
            key
            for key in network_keys
            if key not in state_dict and "num_batches_tracked" not in key
        ],
        "unexpected": [key for key in state_dict if key not in network_keys],
        "wrong shape": [
            f"{key} is {list(state_dict[key].shape)} instead of {list(expected[name].shape)}"
            for key, name in network_keys.items()
            if key in state_dict and state_dict[key].shape != expected[name].shape
        ],
    }
    if any(mismatches.values()):
        missing, unexpected, misshapen = (
            format_truncated_list(keys) or "–" for keys in mismatches.values()
        )
        raise DaflError(
            t"The weights do not match {arch} (missing: {missing}; unexpected: {unexpected}; "
            t"wrong shape: {misshapen}). Check --arch and --input-shape."
        )
    # `expected` carries each layer's version, which torchvision's MNASNet requires.
    expected.update({network_keys[key]: tensor for key, tensor in state_dict.items()})
    network.load_state_dict(expected)


def _find_wrapper_prefix(state_dict: Mapping[str, object]) -> str | None:
    for prefix in _WRAPPER_PREFIXES:
        if all(key.startswith(prefix) for key in state_dict):
            return prefix
    return None


def _read_safetensors(path: Path) -> Checkpoint:
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            text = (file.metadata() or {}).get(SAFETENSORS_METADATA_KEY)
        if not text:
            return Checkpoint(tensors)
        metadata = decode_json(text, ModelMetadata)
        construction = decode_json(text, WeightsHeader).construction
    except (safetensors.SafetensorError, ValueError) as error:
        raise create_corruption_error(path.name) from error
    # A student's file has no architecture name in format 1, or if that names the user's code.
    is_pruned = construction.is_pruned or not metadata.arch
    return Checkpoint(tensors, metadata, copy.replace(construction, is_pruned=is_pruned))


def _read_torch_checkpoint(path: Path, header: bytes) -> Checkpoint:
    _check_torch_format(path, header)
    load = load_zip_checkpoint if header.startswith(b"PK") else load_legacy_checkpoint
    try:
        content = load(path)
    except Exception as error:
        raise create_corruption_error(path.name) from error
    values = dict(_flatten_values(content, (), _MAX_NESTING_DEPTH))
    tensors = {
        ".".join(map(str, keys)): value
        for keys, value in values.items()
        if keys and isinstance(value, Tensor) and _is_dense(value)
    }
    if not any("weight" in key and tensor.ndim > 1 for key, tensor in tensors.items()):
        _reject_pickled_model(path.name, values, has_tensors=bool(tensors))
    return Checkpoint(tensors)


def _check_torch_format(path: Path, header: bytes) -> None:
    if header.startswith(b"PK"):
        member_names = list_archive_members(path, limits.MAX_CHECKPOINT_BYTES)
        if any(name.endswith("constants.pkl") for name in member_names):
            raise DaflError(
                t"{path.name} is TorchScript, which is code and is not executed. In the program "
                t"that created it, run: model = torch.jit.load({path.name!r}); "
                t"torch.save(model.state_dict(), 'weights.pt')"
            )
        if not any(name.endswith("data.pkl") for name in member_names):
            reject_foreign_file(path, header, member_names)
            raise DaflError(t"{path.name} is an archive, not a checkpoint. Extract it first.")
    elif not (header.startswith(pickle.PROTO) and _LEGACY_MAGIC_NUMBER in header[:32]):
        reject_foreign_file(path, header, [])
        raise DaflError(
            t"{path.name} is not safetensors, a torch.save file or an .onnx file. In the program "
            t"that created it, run: torch.save(model.state_dict(), 'weights.pt')"
        )


def _reject_pickled_model(
    file_name: str, values: dict[_KeyPath, object], has_tensors: bool
) -> None:
    """For a file with no layer's weights. Without any tensor, any object may be the model."""
    objects = {
        keys: value
        for keys, value in values.items()
        if isinstance(value, Placeholder) and (value.is_model or not has_tensors)
    }
    if not objects:
        return
    keys = max(objects, key=lambda keys: objects[keys].is_model)
    subscripts = "".join(f"[{key!r}]" for key in keys)
    expression = f"torch.load({file_name!r}, weights_only=False){subscripts}"
    raise DaflError(
        t"{file_name} contains a pickled model or other Python objects ({objects[keys].name}), "
        t"which are not executed. In the program that created it, run: model = {expression}; "
        t"torch.save(model.state_dict(), 'weights.pt')"
    )


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)


def _flatten_values(
    content: object, keys: _KeyPath, max_depth: int
) -> Iterator[tuple[_KeyPath, object]]:
    """An optimizer's state has integer keys, and so is left out."""
    yield keys, content
    items: Iterable[tuple[str | int, object]] = ()
    mapping = content.items if isinstance(content, Placeholder) else content
    if isinstance(content, list | tuple) and not keys:
        items = enumerate(content)
    elif isinstance(mapping, Mapping):
        items = ((key, value) for key, value in mapping.items() if isinstance(key, str))
    if max_depth:
        for key, value in items:
            yield from _flatten_values(value, (*keys, key), max_depth - 1)
