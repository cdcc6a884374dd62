"""The threads on which CPU kernels run.

TVM starts a pool for each calling thread, whose workers spin for a long time and do not survive a
fork. Importing this package puts one shared pool in its place, for all the code that TVM loads
from then on. Kernels keep to TVM's interface, so they still run where regraft is not installed.
"""

import ctypes
import tempfile
import threading
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm.target import Target, codegen

from regraft.kernels.cpu.threads.count import thread_count

__all__ = ["THREAD_COUNT", "pool", "pool_module", "set_openmp", "thread_count"]

THREAD_COUNT = "runtime.NumThreads"
"""The function from which a kernel learns into how many tasks to divide its work."""

_CONFIGURE = "runtime.config_threadpool"


def pool_module(target: Target, runs_here: bool = False) -> tvm.runtime.Module:
    """The pool as an LLVM module. One that `runs_here` can be installed, and is never unloaded."""
    names = ["pool.ll", "in_process.ll", "openmp.ll"] if runs_here else ["pool.ll"]
    header = tvm.get_global_func("codegen.LLVMModuleCreate")(str(target), "pool").inspect_source()
    parts = [Path(__file__).with_name(name).read_text() for name in names]
    with tempfile.TemporaryDirectory(prefix="regraft-") as folder:
        (source := Path(folder, "pool.ll")).write_text("\n".join([header, *parts]))
        return tvm_ffi.load_module(source, keep_module_alive=runs_here)


_default_count = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: thread_count(None))


def _install() -> tvm.runtime.Module:
    host = Target({"kind": "llvm", "mtriple": codegen.llvm_get_system_triple()})
    module = pool_module(host, runs_here=True)
    module["install"](ctypes.cast(_default_count, ctypes.c_void_p), thread_count(None) - 1)
    configure_tvm = tvm.get_global_func(_CONFIGURE)

    def configure(*settings: Any) -> None:
        configure_tvm(*settings)
        pool.resize(tvm.runtime.num_threads())

    tvm_ffi.register_global_func(THREAD_COUNT, module["thread_count"], override=True)
    tvm_ffi.register_global_func(_CONFIGURE, configure, override=True)
    return module


_installed = _install()
_set_thread_count = _installed["set_thread_count"]
set_openmp = _installed["set_openmp"]
"""Takes the address of an `%OpenMp` of openmp.ll for this thread's launches, or 0 for the pool."""


class _Pool(threading.local):
    """The pool, as one calling thread sees it."""

    size = 0
    """How many threads its kernels use, itself included. Zero is the default number."""

    def resize(self, size: int) -> None:
        _set_thread_count(size)
        self.size = size


pool = _Pool()
