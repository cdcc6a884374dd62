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


def tensor_of(array: np.ndarray[Any, Any]) -> Tensor:
    """A copy of `array`."""
    return empty_tensor(array.shape, array.dtype.name).copyfrom(array)
