"""Allocates the tensors that hold constants."""

import ctypes
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm.runtime import Tensor

_HUGE_PAGE = 2 << 20
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


def empty_tensor(shape: Sequence[int], dtype: str) -> Tensor:
    """An uninitialised tensor, in huge pages where Linux grants them.

    With small pages, each row that is picked from a large table would miss the TLB.
    """
    tensor = tvm.runtime.empty(shape, dtype)
    start, size = tensor.data_ptr(), tensor.numel() * tvm.DataType(dtype).bits // 8
    if size >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -start % mmap.PAGESIZE
        _madvise(start + skipped, size - skipped, mmap.MADV_HUGEPAGE)
    return tensor


def raw(tensor: Tensor) -> np.ndarray[Any, Any]:
    """A tensor's own memory, as bytes."""
    size = tensor.numel() * tvm.DataType(tensor.dtype).itemsize
    return np.from_dlpack(tensor._create_view([size], "uint8"))


class Draft(np.ndarray[Any, Any]):
    """The memory of a constant that is still being written, as an array."""

    tensor: Tensor | None = None
    """None in a view, which is only a part of it."""

    @staticmethod
    def empty(shape: Sequence[int], dtype: np.dtype[Any]) -> "Draft":
        tensor = empty_tensor(shape, dtype.name)
        draft = raw(tensor).view(dtype).reshape(shape).view(Draft)
        draft.tensor = tensor
        return draft


def tensor_of(array: np.ndarray[Any, Any]) -> Tensor:
    """A copy of `array`, unless that is a draft."""
    if isinstance(array, Draft) and array.tensor is not None:
        return array.tensor
    return empty_tensor(array.shape, array.dtype.name).copyfrom(array)
