"""Restricted unpickling of `torch.save` files: no code in the file is executed."""

import pickle
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor


@dataclass(eq=False, repr=False)
class Placeholder:
    """Replaces a class, a function or an object in a pickle, so that none is imported or called."""

    name: str  # of the class or the function
    items: dict[object, object] = field(default_factory=dict)  # if it was a mapping
    is_model: bool = False  # an nn.Module with parameters or layers, which a plain loss is not

    def __call__(self, *_arguments: object) -> Placeholder:
        return Placeholder(self.name)

    def __setstate__(self, state: object) -> None:
        self.is_model = isinstance(state, dict) and any(map(state.get, ("_parameters", "_modules")))

    def __setitem__(self, key: object, value: object) -> None:
        self.items[key] = value

    def extend(self, _items: object) -> None: ...

    append = add = extend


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
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
    "QInt32": torch.int32,
}


def load_zip_checkpoint(path: Path) -> object:
    with suppress(pickle.UnpicklingError), warnings.catch_warnings(action="ignore"):
        return torch.load(path, map_location="cpu", weights_only=True)
    # torch's restricted unpickler reads neither protocol 4 nor an object that is not allow-listed.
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


_load_call = pickle._Unpickler.dispatch[pickle.REDUCE[0]]


def _load_call_without_keywords(unpickler: Any) -> None:
    unpickler.stack.pop()
    _load_call(unpickler)


class _RestrictedUnpickler(pickle._Unpickler):
    """Extends the Python implementation: the C one requires a real class to create an object."""

    # An object is created by calling its class, which is a Placeholder.
    dispatch = pickle._Unpickler.dispatch | {
        pickle.NEWOBJ[0]: _load_call,
        pickle.NEWOBJ_EX[0]: _load_call_without_keywords,
    }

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
            case "torch._utils._rebuild_tensor_v3":  # float8 and the wider unsigned integers
                return lambda data, offset, size, stride, _requires_grad, _hooks, dtype, *_: (
                    data.view(dtype)[offset:].as_strided(size, stride)
                )
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._tensor._rebuild_from_type_v2":  # a subclass, or a tensor with attributes
                return lambda rebuild, _class, arguments, _state: rebuild(*arguments)
            case _ if module.partition(".")[0] == "torch" and name.endswith("Storage"):
                return _STORAGE_DTYPES.get(name.removesuffix("Storage"), torch.uint8)
            case _ if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
                return dtype
            case global_name:
                return Placeholder(global_name)

    def persistent_load(self, reference: Any) -> object:
        if reference[0] == "module":  # the legacy format stores a module's class with its source
            return reference[1]
        _, dtype, key, _device, element_count, *legacy_view = reference
        if key not in self._storages:
            self._storages[key] = self._create_storage(key, dtype, element_count)
        return self._storages[key][legacy_view[0][1] if any(legacy_view) else 0 :]
