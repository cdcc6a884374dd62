"""What kernels assume of a CPU."""

import functools
from dataclasses import dataclass, replace

from tvm import tirx
from tvm.target import Target, codegen

from regraft.kernels.code import Expr

LINE = 64
"""Rows move a cache line at a time. LLVM cuts that into the widest vectors of the target."""

_CAN_STREAM = ("x86_64", "aarch64", "arm64")
_VECTORS = (("avx512f", (64, 32)), ("avx", (32, 16)), ("neon", (16, 32)))


@dataclass(frozen=True)
class Machine:
    """Sizes in bytes at which a technique starts to pay. They change at most the order of a sum."""

    worth_threads: int = 256 << 10
    """Less work than this is done before other threads would have joined in."""
    worth_streaming: int | None = 16 << 20
    """A result this large would not stay in the cache. None if stores cannot bypass it."""
    long_run: int = 512
    """In a run this long, the partial cache lines at its ends do not matter."""
    page: int = 4 << 10
    """The hardware's own prefetching stops here, so threads share out memory in such blocks."""
    look_ahead: int = 8 << 10
    """How much to have on its way from memory, to hide the latency."""
    cache: int = 512 << 10
    """A tensor this small soon sits in a core's second-level cache."""
    batch: int = 16 << 10
    """The size of a thread's scratch arrays, which must stay in the first-level cache."""
    vector_bytes: int = 16
    registers: int = 16
    """How many vectors they hold."""
    permutes: bool = False
    """Whether it has AVX2's permutation of a vector by a vector of places."""

    @staticmethod
    @functools.cache
    def of(target: Target) -> "Machine":
        triple = str(target.attrs.get("mtriple") or codegen.llvm_get_system_triple())
        found = (size for name, size in _VECTORS if codegen.llvm_cpu_has_features([name], target))
        vector_bytes, registers = next(found, (Machine.vector_bytes, Machine.registers))
        permutes = bool(codegen.llvm_cpu_has_features(["avx2"], target))
        machine = Machine(vector_bytes=vector_bytes, registers=registers, permutes=permutes)
        return machine if triple.startswith(_CAN_STREAM) else replace(machine, worth_streaming=None)

    @property
    def lanes(self) -> int:
        """Of float32."""
        return self.vector_bytes // 4

    def is_lined(self, size: Expr) -> Expr:
        """Whether a run of `size` bytes is made mostly of whole cache lines."""
        return tirx.any(size % LINE == 0, size >= self.long_run)

    def streams(self, size: Expr) -> Expr:
        """Whether to write `size` bytes past the cache."""
        if self.worth_streaming is None:
            return tirx.const(False)
        # Compared as floats, which TVM's bounds analysis ignores. From integers it would derive a
        # lower bound on a symbolic size, and then fail where a power of that bound overflows.
        return size.astype("float64") >= tirx.const(self.worth_streaming, "float64")
