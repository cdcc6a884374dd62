"""The buffers that a model carries from one call to the next."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tvm
from tvm.runtime import Tensor

from regraft.runtime.arguments import converted, require_fitting
from regraft.runtime.compiled import Compiled
from regraft.runtime.tensors import HOST, TORCH, address_of, as_array, library_of, note_write
from regraft.tvm_helpers.manifest import ZEROS, Buffer, Input
from regraft.tvm_helpers.names import parameter_named


@dataclass
class Slot:
    """Models that share a buffer share this, since a call may leave the value in new memory."""

    tensor: Tensor
    owner: Any = None
    """The caller's own tensor, if the buffer lives in one."""


class State(Mapping[str, Tensor]):
    """The live tensor of each buffer. An assignment takes another tensor, without a copy."""

    def __init__(self, compiled: Compiled, lock: threading.RLock) -> None:
        self._compiled, self._lock = compiled, lock
        self._buffers = {each.name: each for each in compiled.manifest.state}
        self.slots = {
            name: Slot(tvm.runtime.empty(each.shape, each.dtype, compiled.device))
            for name, each in self._buffers.items()
        }
        self.owners: list[Any] = []
        """The PyTorch tensors in which buffers live."""
        self.reset()

    def __getitem__(self, name: str) -> Tensor:
        return self.slots[self._buffer(name).name].tensor

    def __setitem__(self, name: str, value: Any) -> None:
        self.adopt({name: value})

    def __iter__(self) -> Iterator[str]:
        return iter(self.slots)

    def __len__(self) -> int:
        return len(self.slots)

    def __repr__(self) -> str:
        return f"State({', '.join(f'{x.name}: {x.type}' for x in self._buffers.values())})"

    def adopt(self, values: Mapping[str, Any]) -> None:
        """Use these tensors from now on: all of them, or none if one does not fit."""
        buffers = [self._buffer(name) for name in values]
        require_fitting(list(values.values()), buffers)
        slots = {}
        for name, buffer in zip(values, buffers, strict=True):
            port = Input(buffer.name, "tensor", buffer.dtype, buffer.shape, "mutated")
            tensor = converted(values[name], port, self._compiled.alignment, self._compiled.device)
            if tensor.numel() and tensor.data_ptr() != address_of(values[name]):
                raise ValueError(
                    f"`{buffer.name}` cannot live in this tensor, which must be writable, "
                    f"contiguous, aligned and on {self._compiled.device}"
                )
            slots[buffer.name] = (
                values.slots[name] if isinstance(values, State) else Slot(tensor, values[name])
            )
        with self._lock:
            self.slots.update(slots)
            self.owners[:] = [x.owner for x in self.slots.values() if library_of(x.owner) is TORCH]

    def reset(self) -> None:
        """Write the first values into the tensors, so that whoever shares them sees it too."""
        with self._lock:
            for name, buffer in self._buffers.items():
                self._initialize(self.slots[name].tensor, buffer)
            note_write(self.owners)

    def _initialize(self, tensor: Tensor, buffer: Buffer) -> None:
        if buffer.initial == ZEROS and tensor.device == HOST:
            _clear(tensor)
        else:
            first_value(self._compiled, buffer).copyto(tensor)

    def _buffer(self, name: str) -> Buffer:
        if not isinstance(name, str) or not (found := parameter_named(name, self._buffers)):
            known = ", ".join(self._buffers) or "none"
            raise KeyError(f"the model mutates no buffer {name!r}; those it mutates are {known}")
        return self._buffers[found]


def first_value(compiled: Compiled, buffer: Buffer) -> Tensor:
    """It may be the compiled code's own constant, which must not be written."""
    if buffer.initial != ZEROS:
        return compiled.machine[buffer.initial]()
    return _clear(tvm.runtime.empty(buffer.shape, buffer.dtype))


def _clear(tensor: Tensor) -> Tensor:
    as_array(tensor).reshape(-1).view("uint8").fill(0)
    return tensor
