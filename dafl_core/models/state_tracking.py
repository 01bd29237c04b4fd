"""Finds the tensors that a function updates in place, so that its effects can be undone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


@dataclass(frozen=True)
class StateChange:
    tensor: Tensor  # a flat view of a whole storage
    before: Tensor
    after: Tensor


class StateTracker(TorchDispatchMode):
    """Copies each storage on `device` that predates the context, when an operator first takes it.

    Values are compared, because BatchNorm's schema does not declare that it writes its statistics.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device
        self._known_addresses: set[int] = set()
        self._snapshots: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for tensor in self._register_storages((args, kwargs)):
            view = tensor.new_empty(0).set_(tensor.untyped_storage())
            self._snapshots.append((view, view.clone()))
        result = func(*args, **kwargs or {})
        self._register_storages(result)
        return result

    def list_changes(self) -> list[StateChange]:
        """Call it after the context has exited."""
        return [
            StateChange(view, before, view.clone())
            for view, before in self._snapshots
            # As bytes, so that a NaN equals itself.
            if not torch.equal(view.view(torch.uint8), before.view(torch.uint8))
        ]

    def _register_storages(self, values: Any) -> list[Tensor]:
        """Returns a tensor of each storage in `values` that was not known."""
        tensors = {
            value.untyped_storage().data_ptr(): value
            for value in tree_leaves(values)
            if isinstance(value, Tensor)
            and value.device == self._device
            and value.layout == torch.strided
        }
        new_addresses = tensors.keys() - self._known_addresses
        self._known_addresses |= new_addresses
        return [tensors[address] for address in new_addresses]
