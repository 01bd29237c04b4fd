"""Restricted unpickling of `torch.save` files: no code in the file is executed."""

import pickle
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor


class _Placeholder:
    """Replaces the training metadata in a checkpoint, so that its classes are not instantiated."""

    def __init__(self, *_arguments: object) -> None: ...

    def __setstate__(self, _state: object) -> None: ...

    def __setitem__(self, _key: object, _value: object) -> None: ...

    def extend(self, _items: object) -> None: ...

    append = extend


_METADATA_GLOBALS = [
    "argparse.Namespace",
    "types.SimpleNamespace",
    "datetime.datetime",
    "numpy.dtype",
    "numpy._core.numeric._frombuffer",
    "numpy.ndarray",
    *(
        f"numpy.{core}.multiarray.{name}"
        for core in ("core", "_core")
        for name in ("scalar", "_reconstruct")
    ),
    *(
        f"pathlib{module}.{flavor}Path"
        for module in ("", "._local")
        for flavor in ("Posix", "Windows", "PurePosix", "PureWindows")
    ),
]
# Classes from these packages hold a training run's hyperparameters.
_CONFIG_PACKAGES = (
    "omegaconf",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
    "easydict",
    "yacs",
)
_PLAIN_GLOBALS = [
    "_codecs.encode",
    *(
        f"{module}.{name}"
        for module in ("__builtin__", "builtins")
        for name in ("set", "dict", "list", "tuple", "int", "long", "float", "complex", "bytearray")
    ),
    "collections.defaultdict",
    "typing.Any",
    "collections.Counter",
    "torch.Size",
    "torch.device",
]
_STORAGE_DTYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}


def load_zip_checkpoint(path: Path) -> object:
    with (
        suppress(pickle.UnpicklingError),
        warnings.catch_warnings(action="ignore"),
        torch.serialization.safe_globals([(_Placeholder, name) for name in _METADATA_GLOBALS]),
    ):
        return torch.load(path, map_location="cpu", weights_only=True)
    # torch's restricted unpickler reads neither protocol 4 nor a dict subclass of hyperparameters.
    with zipfile.ZipFile(path) as archive:
        pickle_name = next(name for name in archive.namelist() if name.endswith("data.pkl"))

        def read_storage(key: str, dtype: torch.dtype, _element_count: int) -> Tensor:
            content = bytearray(archive.read(f"{pickle_name.removesuffix('.pkl')}/{key}"))
            return (
                torch.frombuffer(content, dtype=dtype) if content else torch.zeros(0, dtype=dtype)
            )

        with archive.open(pickle_name) as file:
            return _RestrictedUnpickler(file, {}, read_storage).load()


def load_legacy_checkpoint(path: Path) -> object:
    """Reads the format of torch before 1.6, which `torch.load` reads only from a trusted file.

    The file is five pickles (magic number, protocol version, system information, the object, the
    storage keys), followed by each storage as an 8-byte length and its data.
    """
    storages: dict[str, Tensor] = {}
    remaining_bytes = path.stat().st_size

    def allocate_storage(_key: str, dtype: torch.dtype, element_count: int) -> Tensor:
        nonlocal remaining_bytes
        remaining_bytes -= element_count * dtype.itemsize
        if remaining_bytes < 0:
            raise EOFError
        return torch.zeros(element_count, dtype=dtype)

    with path.open("rb") as file:
        *_, checkpoint, keys = [
            _RestrictedUnpickler(file, storages, allocate_storage).load() for _ in range(5)
        ]
        for key in keys:
            buffer = storages.pop(key).view(torch.uint8).numpy()
            file.read(8)
            if file.readinto(buffer) != len(buffer):
                raise EOFError
    if storages:
        raise EOFError
    return checkpoint


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(
        self,
        file: IO[bytes],
        storages: dict[str, Tensor],
        create_storage: Callable[[str, torch.dtype, int], Tensor],
    ) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")  # for Python 2's strings
        self._storages, self._create_storage = storages, create_storage

    def find_class(self, module: str, name: str) -> Any:
        """Returns no shared mutable object, because a pickle could modify it process-wide."""
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return OrderedDict
            case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2":
                return lambda data, offset, size, stride, *_: data[offset:].as_strided(size, stride)
            case "torch._utils._rebuild_parameter":
                return lambda tensor, *_: tensor
            case global_name if global_name in _METADATA_GLOBALS + _PLAIN_GLOBALS:
                return type(name, (_Placeholder,), {})
            case _ if module.partition(".")[0] in _CONFIG_PACKAGES:
                return type(name, (_Placeholder,), {})
            case _ if dtype := _STORAGE_DTYPES.get(name.removesuffix("Storage")):
                return dtype
            case global_name:
                raise pickle.UnpicklingError(f"GLOBAL {global_name} is not allowed")

    def persistent_load(self, reference: Any) -> Tensor:
        _, dtype, key, _device, element_count, *legacy_view = reference
        if key not in self._storages:
            self._storages[key] = self._create_storage(key, dtype, element_count)
        return self._storages[key][legacy_view[0][1] if any(legacy_view) else 0 :]
