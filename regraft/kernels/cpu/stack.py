"""A kernel's own variables and arrays, kept out of sight of TVM's passes.

Those would shrink an array to the part that they can see being used, and take seconds over nested
bounds. LLVM sees through all of this, and keeps the variables in registers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from tvm import tirx

from regraft.kernels.code import Buffer, Code, Expr, int64
from regraft.kernels.elements import Element

_WORD = 8
_CPU = (1, 0)
_INT64 = (0, 64)


class StackCode(Code):
    """Code whose variables and local arrays are raw stack memory to TVM."""

    def let(self, name: str, value: Expr) -> Expr:
        if str(value.ty.dtype) == "int64" and not isinstance(value, tirx.Var | tirx.IntImm):
            slot = self.local(f"{name}_slot", "int64")
            self.store(slot, 0, value)
            value = slot[0]
        return super().let(name, value)

    def local(self, name: str, dtype: str, size: int = 1) -> Buffer:
        words = -(-size * Element(dtype).size // _WORD)
        return _view(self, name, dtype, int64(size), _stack_memory(words))


@cache
def _stack_memory(words: int) -> Expr:
    return tirx.tvm_stack_alloca("shape", words)


@contextmanager
def workspace(code: Code, name: str, size: Expr, dtype: str = "int64") -> Iterator[Buffer]:
    """An uninitialised array from the pool that TVM keeps for each thread."""
    # Inside a declaration, TVM's CSE may use a subexpression ahead of its definition.
    count = code.let("bytes", (size * Element(dtype).size).astype("uint64"))
    buffer = _view(code, name, dtype, size, tirx.TVMBackendAllocWorkspace(*_CPU, count, *_INT64))
    yield buffer
    code.run(tirx.TVMBackendFreeWorkspace(*_CPU, tirx.buffer_data(buffer)))


def _view(code: Code, name: str, dtype: str, size: Expr, memory: Expr) -> Buffer:
    buffer = tirx.decl_buffer([size], dtype, name, data_alignment=_WORD, layout=None)
    code.add(tirx.DeclBuffer(buffer, data=memory))
    return buffer
