"""NumPy, PyTorch and TVM tensors on their way into a call and out of it."""

import ctypes
import functools
import os
import sys
from abc import ABC, abstractmethod
from types import SimpleNamespace
from typing import Any

import ml_dtypes  # noqa: F401  (lets NumPy name bfloat16)
import numpy as np
import tvm
import tvm_ffi
from tvm.runtime import Device, Tensor

HOST = tvm.cpu()

_FIRST_PROCESS = os.getpid()

# Where `DLTensor.byte_offset` lies in a TVM tensor, after the object's header. It has no getter.
_BYTE_OFFSET = 24 + 40
_word_at = ctypes.c_uint64.from_address


class Library(ABC):
    """One library's tensors."""

    @abstractmethod
    def view(self, value: Any) -> Tensor | None:
        """The same memory as a TVM tensor, if the elements lie there in order."""

    @abstractmethod
    def copy(self, value: Any) -> Tensor:
        """The elements in new memory, in order and aligned."""

    @abstractmethod
    def adopt(self, tensor: Tensor) -> Any:
        """`tensor` as one of this library's, in the same memory."""

    def wrap(self, tensor: Tensor, like: Any) -> Any:
        """Likewise, but copied to the host if `like` cannot be elsewhere."""
        return self.adopt(tensor)

    @abstractmethod
    def assign(self, value: Any, tensor: Tensor) -> None: ...

    @abstractmethod
    def byte_strides(self, value: Any) -> tuple[int, ...]: ...

    def device(self, value: Any) -> tuple[int, int]:
        return tuple(value.__dlpack_device__())

    def is_writable(self, value: Any) -> bool:
        return True


class _NumPy(Library):
    def view(self, value: Any) -> Tensor | None:
        if not (value.flags.c_contiguous and value.dtype.isnative):
            return None
        if value.flags.writeable and value.flags.aligned and value.dtype.isbuiltin == 1:
            return tvm_ffi.from_dlpack(value)
        # DLPack takes neither a read-only array nor bfloat16, so both go as writable bytes.
        place = {"data": (value.ctypes.data, False), "shape": (value.nbytes,), "typestr": "|u1"}
        raw = np.asarray(SimpleNamespace(__array_interface__=place | {"version": 3}, owner=value))
        return tvm_ffi.from_dlpack(raw)._create_view(value.shape, dtype_of(value))

    def copy(self, value: Any) -> Tensor:
        tensor = tvm.runtime.empty(value.shape, dtype_of(value))
        as_array(tensor)[...] = value
        return tensor

    def adopt(self, tensor: Tensor) -> Any:
        return as_array(tensor)

    def wrap(self, tensor: Tensor, like: Any) -> Any:
        return as_array(on_device(tensor, HOST))

    def assign(self, value: Any, tensor: Tensor) -> None:
        value[...] = self.wrap(tensor, value)

    def byte_strides(self, value: Any) -> tuple[int, ...]:
        return tuple(value.strides)

    def is_writable(self, value: Any) -> bool:
        return bool(value.flags.writeable)


class _Torch(Library):
    def view(self, value: Any) -> Tensor | None:
        is_plain = value.is_contiguous() and not value.is_neg()
        return tvm_ffi.from_dlpack(value) if is_plain else None

    def copy(self, value: Any) -> Tensor:
        copy = sys.modules["torch"].empty(value.shape, dtype=value.dtype, device=value.device)
        _copy_torch(copy, value)
        return tvm_ffi.from_dlpack(copy)

    def adopt(self, tensor: Tensor) -> Any:
        return self._from_dlpack(tensor.__dlpack__())

    def wrap(self, tensor: Tensor, like: Any) -> Any:
        return self.adopt(on_device(tensor, HOST) if like.is_cpu else tensor)

    @functools.cached_property
    def _from_dlpack(self) -> Any:
        return sys.modules["torch"]._C._from_dlpack

    def assign(self, value: Any, tensor: Tensor) -> None:
        _copy_torch(value, self.wrap(tensor, value))

    def byte_strides(self, value: Any) -> tuple[int, ...]:
        return tuple(step * value.itemsize for step in value.stride())

    @functools.cached_property
    def increment_versions(self) -> Any:
        return sys.modules["torch"]._C._increment_version

    def device(self, value: Any) -> tuple[int, int]:
        """DLPack takes pinned memory for a device of its own."""
        return (HOST.dlpack_device_type(), 0) if value.is_cpu else super().device(value)


def _copy_torch(to: Any, source: Any) -> None:
    """After a fork PyTorch's own copy may wait for ever for its threads, so NumPy does it there."""
    if not is_forked() or not to.is_cpu:
        to.detach().copy_(source.detach())
    else:
        elements = array_at(source)
        array_at(to)[...] = elements if to.is_neg() == source.is_neg() else -elements


class _Tvm(Library):
    def view(self, value: Any) -> Tensor | None:
        if not value.is_contiguous():
            return None
        if not byte_offset(value):
            return value
        # Kernels refuse an offset. NumPy adds it to the address.
        return NUMPY.view(as_array(value)) if value.device == HOST else None

    def copy(self, value: Any) -> Tensor:
        if value.is_contiguous():
            return value.copyto(value.device)
        return NUMPY.copy(as_array(value))

    def adopt(self, tensor: Tensor) -> Any:
        return tensor

    def assign(self, value: Any, tensor: Tensor) -> None:
        if value.is_contiguous():
            tensor.copyto(value)
        else:
            NUMPY.assign(as_array(value), tensor)

    def byte_strides(self, value: Any) -> tuple[int, ...]:
        return tuple(step * element_size(value.dtype) for step in value.strides)


NUMPY, TORCH, TVM = _NumPy(), _Torch(), _Tvm()


class _Libraries(dict[type, Library | None]):
    def __missing__(self, kind: type) -> Library | None:
        torch_tensor = getattr(sys.modules.get("torch"), "Tensor", ())
        bases = ((np.ndarray, NUMPY), (Tensor, TVM), (torch_tensor, TORCH))
        return self.setdefault(kind, next((x for base, x in bases if issubclass(kind, base)), None))


LIBRARIES = _Libraries()
"""By a value's type. A look-up is a good part of a short call, so it is no function."""


def library_of(value: Any) -> Library | None:
    return LIBRARIES[type(value)]


def dtype_of(value: Any) -> str:
    return _name_of(value.dtype)


@functools.cache
def _name_of(dtype: Any) -> str:
    """NumPy takes microseconds to name one."""
    return str(dtype.name if isinstance(dtype, np.dtype) else dtype).split(".")[-1]


def is_forked() -> bool:
    return os.getpid() != _FIRST_PROCESS


def address_of(value: Any) -> int | None:
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    return int(value.data_ptr()) if library_of(value) else None


def byte_offset(tensor: Tensor) -> int:
    return _word_at(tensor.__chandle__() + _BYTE_OFFSET).value


def is_writable(value: Any) -> bool:
    library = library_of(value)
    return library is not None and library.is_writable(value)


def note_write(value: Any) -> None:
    """Tells autograd that a PyTorch tensor has changed, as an in-place operator does."""
    if LIBRARIES[type(value)] is TORCH:
        TORCH.increment_versions((value,))
    elif isinstance(value, (tuple, list)):
        for part in value:
            note_write(part)


@functools.cache
def element_size(dtype: str | None) -> int:
    return int(tvm.DataType(dtype).itemsize) if dtype else 1


def on_device(tensor: Tensor, device: Device) -> Tensor:
    return tensor if tensor.device == device else tensor.copyto(device)


def as_array(tensor: Tensor) -> np.ndarray[Any, Any]:
    """The same memory, which must be on the host."""
    try:
        if (array := np.from_dlpack(tensor)).flags.writeable:  # It never is before NumPy 2.2.5.
            return array
    except (BufferError, RuntimeError):  # NumPy's DLPack does not know the type.
        pass
    return array_at(tensor) if tensor.numel() else np.empty(tensor.shape, str(tensor.dtype))


def array_at(value: Any) -> np.ndarray[Any, Any]:
    """An array at the addresses of `value`. It must not be read if they are a device's."""
    if isinstance(value, np.ndarray):
        return value
    dtype = np.dtype(dtype_of(value))
    interface = {
        "data": (address_of(value), False),
        "shape": tuple(value.shape),
        "strides": (library_of(value) or TVM).byte_strides(value),
        "typestr": f"|V{dtype.itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=value)).view(dtype)


def shared(value: Any, library: Library, alignment: int, to_write: bool) -> Tensor | None:
    """`value`'s own memory as a tensor that kernels can use, if it is fit for that."""
    if 0 in value.shape or (to_write and not library.is_writable(value)):
        return None
    if (tensor := library.view(value)) is None:
        return None
    return None if tensor.data_ptr() % max(alignment, element_size(tensor.dtype)) else tensor


def copied(value: Any, library: Library, device: Device) -> Tensor:
    if 0 in value.shape:  # Libraries disagree about the strides, and TVM checks them.
        return tvm.runtime.empty(tuple(value.shape), dtype_of(value), device)
    return library.copy(value)
