"""Runs compiled parts on PyTorch's own threads, which are still spinning from its last operator."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from regraft.kernels.cpu.threads import set_openmp
from regraft.runtime.tensors import is_forked

_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


def _runtime() -> ctypes.Array[ctypes.c_void_p] | None:
    """The functions of the OpenMP runtime that PyTorch is linked with, if there is one."""
    library = ctypes.CDLL(torch._C.__file__)
    found = [getattr(library, name, None) for name in _FUNCTIONS]
    if not all(found):
        return None
    return (ctypes.c_void_p * len(found))(*(ctypes.cast(x, ctypes.c_void_p) for x in found if x))


_RUNTIME = _runtime()
_ADDRESS = 0 if _RUNTIME is None else ctypes.addressof(_RUNTIME)


def on_pytorchs_threads(function: Callable[..., Any], threads: int) -> Callable[..., Any]:
    """`function`, whose kernels run on OpenMP's threads if PyTorch uses as many as `threads`.

    A forked process keeps to regraft's pool, since OpenMP would wait for threads that are gone.
    """

    def compiled_part(*inputs: Any) -> Any:
        if threads != torch.get_num_threads() or is_forked():
            return function(*inputs)
        set_openmp(_ADDRESS)
        try:
            return function(*inputs)
        finally:
            set_openmp(0)

    return compiled_part
