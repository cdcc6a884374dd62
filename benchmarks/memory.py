"""How much memory a call under TVM takes."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import tvm


class _MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def allocated_by(call: Callable[[], object]) -> int | None:
    """In bytes, the result included; None where the C library cannot tell.

    TVM's pools keep what a call frees, so their growth from empty is the call's peak. The pool of
    tensors is emptied first, and a new thread starts with no workspaces.
    """
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        call()
        return None
    mallinfo.restype = _MallocInfo

    def in_use() -> int:
        _, _, _, _, mapped, _, _, on_heap, _, _ = mallinfo().counts
        return mapped + on_heap

    def growth() -> int:
        tvm.runtime.num_threads()  # Starts this thread's workers, which are no part of the call.
        before, _ = in_use(), call()
        return max(in_use() - before, 0)

    tvm.get_global_func("vm.builtin.memory_manager.clear")()
    with ThreadPoolExecutor(1) as caller:
        return caller.submit(growth).result()
