"""The memory of constants."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime import Tensor

_LARGE = 4 << 20


def empty_tensor(shape: Sequence[int], dtype: str) -> Tensor:
    """A large one starts a page, so that no row of a table straddles more lines than it must.

    It asks for huge pages, or each row that is picked would miss the TLB.
    """
    size = math.prod(shape) * tvm.DataType(dtype).itemsize
    if size < _LARGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return tvm.runtime.empty(shape, dtype)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):  # The kernel may have been built without them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return tvm_ffi.from_dlpack(np.frombuffer(memory, np.uint8))._create_view(shape, dtype)


def raw(tensor: Tensor) -> np.ndarray[Any, Any]:
    """A tensor's own memory, as bytes. Through DLPack, NumPy before 2.2.5 could not write to it."""
    size = tensor.numel() * tvm.DataType(tensor.dtype).itemsize
    interface = {"data": (tensor.data_ptr(), False), "shape": (size,), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor))


def tensor_of(array: np.ndarray[Any, Any]) -> Tensor:
    """A copy of `array`."""
    return empty_tensor(array.shape, array.dtype.name).copyfrom(array)
