"""The buffers behind caches that grow. Only the caller's views keep them alive."""

import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime import Tensor

from regraft.runtime.arguments import require_fitting
from regraft.runtime.tensors import (
    HOST,
    NUMPY,
    TORCH,
    Library,
    address_of,
    as_array,
    dtype_of,
    library_of,
    on_device,
)
from regraft.tvm_helpers.caches import Cache
from regraft.tvm_helpers.expressions import listed
from regraft.tvm_helpers.manifest import Manifest

Array = np.ndarray[Any, Any]

# `tvm_ffi.Shape` first checks the type of each size in Python, and a decoder has hundreds.
_shape = tvm_ffi.get_global_func("ffi.Shape")


class _Buffer:
    """A tensor that NumPy can view, and that each such view has for its base."""

    def __init__(self, tensor: Tensor, axis: int) -> None:
        array = as_array(tensor)
        self.tensor, self.address, self._axis = tensor, int(tensor.data_ptr()), axis
        self._shape, self._strides, self._dtype = array.shape, array.strides, array.dtype
        self.capacity, self._before = array.shape[axis], (slice(None),) * axis
        # As unsigned integers, since this interface does not know every type.
        self._last: tuple[weakref.ref[Any], int, tuple[int, ...]] | None = None
        """The latest view that was handed out, its start and its shape."""
        self.__array_interface__ = array.view(f"u{array.itemsize}").__array_interface__

    def start_of_last(self, value: Any) -> int | None:
        """A short cut for the usual call, which passes back the latest view as it got it."""
        if self._last is None or (view := self._last[0]()) is None or view is not value:
            return None
        is_same = view.shape == self._last[2] and view.strides == self._strides
        return self._last[1] if is_same and self._can_hold(view, NUMPY) else None

    def start_of(self, value: Any, library: Library, address: int) -> int | None:
        """Where `value` begins along the axis, if it is a part of this buffer along that alone."""
        shape, axis = tuple(value.shape), self._axis
        start, rest = divmod(address - self.address, self._strides[axis] or 1)
        if rest or shape != (*self._shape[:axis], shape[axis], *self._shape[axis + 1 :]):
            return None
        if not 0 <= start <= self.capacity - shape[axis] or not self._can_hold(value, library):
            return None
        if (strides := library.byte_strides(value)) == self._strides:
            return start
        axes = zip(strides, self._strides, shape, strict=True)
        return start if all(found == own or size == 1 for found, own, size in axes) else None

    def has_room(self, start: int, needed: int) -> bool:
        """A window that slides is moved once its buffer is mostly behind it."""
        return start + needed <= self.capacity and not (start and self.capacity > 2 * needed)

    def _can_hold(self, value: Any, library: Library) -> bool:
        """Whether `value` reads this buffer's elements as they are, and may be written."""
        if library is NUMPY:
            return bool(value.dtype == self._dtype and value.flags.writeable)
        return dtype_of(value) == self._dtype.name and not (library is TORCH and value.is_neg())

    def part(self, start: int, length: int, library: Library, like: Any) -> Any:
        bits = np.asarray(self)[(*self._before, slice(start, start + length))]
        view = _viewed(bits, self._dtype, library, like)
        self._last = (weakref.ref(view), start, view.shape) if library is NUMPY else None
        return view


def _viewed(bits: Array, dtype: np.dtype[Any], library: Library, like: Any) -> Any:
    if library is NUMPY:
        return bits.view(dtype)
    if library is TORCH:
        return sys.modules["torch"].from_numpy(bits).view(like.dtype)
    # DLPack, TVM's only way to a view with strides, does not get bfloat16 from NumPy.
    is_shared = dtype.isbuiltin == 1 and bits.size
    return tvm_ffi.from_dlpack(bits.view(dtype)) if is_shared else NUMPY.copy(bits.view(dtype))


class Caches:
    """Calls the function of a model that appends in place."""

    def __init__(self, manifest: Manifest, machine: Any) -> None:
        assert manifest.appending is not None
        self._ports, self.caches = manifest.inputs, manifest.appending.caches
        self.function = machine[manifest.appending.function]
        self._room = machine[manifest.appending.room]
        self._state_sizes = [size for each in manifest.state for size in each.shape or ()]
        self.returns_tuple = manifest.returns_tuple
        self.buffers = [weakref.WeakValueDictionary[int, _Buffer]() for _ in self.caches]
        """For each cache, by address. A server has one for each conversation."""
        self.recent: dict[int, Callable[[], _Buffer | None]] = {}
        """The buffer that each input had in the latest call."""

    def placed(self, values: Sequence[Any]) -> "Placed":
        """Finds the buffer of each cache among `values`, or copies the cache into a new one."""
        try:
            sizes = [n for x in values for n in getattr(x, "shape", ())] + self._state_sizes
            rooms = self._room(_shape(*sizes, *[0] * len(self.caches)))
        except Exception:
            require_fitting(values, self._ports)
            raise
        arguments, homes = list(values), []
        for cache, known, room in zip(self.caches, self.buffers, rooms, strict=True):
            buffer, start = self._home(values[cache.input], cache, known, room)
            arguments[cache.input] = buffer.tensor
            sizes.append(start)
            homes.append(buffer)
        return Placed(self, arguments, sizes, homes, values, max(rooms) <= 1)

    def _home(self, value: Any, cache: Cache, known: Any, room: int) -> tuple[_Buffer, int]:
        if (recent := self.recent.get(cache.input, _nothing)()) is not None:
            start = recent.start_of_last(value)
            if start is not None and recent.has_room(start, value.shape[cache.axis] + room):
                return recent, start
        port, library = self._ports[cache.input], library_of(value)
        if library is None or len(value.shape) != len(port.shape or ()):
            require_fitting([value], [port])
        assert library is not None
        needed, address = value.shape[cache.axis] + room, address_of(value) or 0
        first = known.get(address)
        for buffer in [first] if first else list(known.values()):
            start = buffer.start_of(value, library, address)
            if start is not None and buffer.has_room(start, needed):
                return buffer, start
        require_fitting([value], [port])
        buffer = _copied(value, library, cache.axis, needed + needed // 2)
        known[buffer.address] = buffer
        return buffer, 0


def _nothing() -> None:
    return None


def _copied(value: Any, library: Library, axis: int, capacity: int) -> _Buffer:
    shape = [max(capacity, 1) if at == axis else n for at, n in enumerate(value.shape)]
    buffer = _Buffer(tvm.runtime.empty(shape, dtype_of(value)), axis)
    if 0 not in value.shape:
        old = value if library is NUMPY else as_array(on_device(library.copy(value), HOST))
        buffer.part(0, value.shape[axis], NUMPY, None)[...] = old
    return buffer


@dataclass
class Placed:
    """One call's arguments, with a buffer in place of each cache."""

    owner: Caches
    arguments: list[Any]
    sizes: list[int]
    homes: list[_Buffer]
    values: Sequence[Any]
    is_one_step: bool
    """Whether no cache grows by more than one element."""

    def __call__(self, *inputs: Any) -> Any:
        """The results of `main`, in which each cache is a view of the kind that was given."""
        owner = self.owner
        results = listed(owner.function(*inputs, _shape(*self.sizes)))
        count = len(results) - len(self.homes)
        places = zip(owner.caches, owner.buffers, self.homes, results[count:], strict=True)
        for cache, known, buffer, (start, length) in places:
            if (tensor := results[cache.output]).data_ptr() != buffer.address:  # It was copied.
                buffer = _Buffer(tensor, cache.axis)
                known[buffer.address] = buffer
            like, owner.recent[cache.input] = self.values[cache.input], weakref.ref(buffer)
            results[cache.output] = buffer.part(start, length, library_of(like) or NUMPY, like)
        return results[:count] if owner.returns_tuple else results[0]
