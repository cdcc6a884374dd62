"""Mutable variables and scratch arrays, for kernels that are algorithms and not loop nests."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from tvm import tirx

from regraft.indexing.integers.algebra import Index
from regraft.indexing.integers.proofs import at_most
from regraft.kernels.code import Buffer, Code, Expr, int64
from regraft.kernels.cpu.stack import workspace
from regraft.kernels.elements import cast, lanes_of


@dataclass(frozen=True)
class Array:
    """The elements of `buffer` from `start` on. Storing a vector fills consecutive elements."""

    code: Code
    buffer: Buffer
    start: Expr | int = 0

    @property
    def dtype(self) -> str:
        return str(self.buffer.dtype)

    def after(self, count: Expr | int) -> "Array":
        return replace(self, start=self.code.let("start", int64(self.start + count)))

    def vector(self, at: Expr | int, lanes: int) -> Expr:
        return tirx.BufferLoad(self.buffer, [self._offsets(at, lanes)])

    def __getitem__(self, at: Expr | int) -> Expr:
        return self.vector(at, 1)

    def __setitem__(self, at: Expr | int, value: Expr | int) -> None:
        value = int64(value)
        self.code.store(self.buffer, self._offsets(at, lanes_of(value)), cast(self.dtype, value))

    def _offsets(self, at: Expr | int, lanes: int) -> Expr:
        first = int64(self.start) + int64(at).astype("int64")
        return first if lanes == 1 else tirx.Ramp(first, int64(1), lanes)


class Variable:
    """A scalar or a vector that lives in a register."""

    def __init__(self, code: Code, name: str, value: Expr | int) -> None:
        self._lanes = lanes_of(int64(value))
        self._memory = Array(code, code.array_of(name, int64(value)))

    @property
    def value(self) -> Expr:
        return self._memory.vector(0, self._lanes)

    @value.setter
    def value(self, new: Expr | int) -> None:
        self._memory[0] = new


class Scratch(ExitStack):
    """Hands out uninitialised arrays, which last until its `with` ends."""

    def __init__(self, code: Code) -> None:
        super().__init__()
        self._code = code

    def array(self, name: str, dtype: str, size: Expr | int) -> Array:
        memory = workspace(self._code, name, tirx.max(int64(size), int64(1)), dtype)
        return Array(self._code, self.enter_context(memory))


def type_to_count(most: Index) -> str:
    """The narrowest usual type that holds the numbers up to `most`."""
    return "int32" if at_most(most, 2**31 - 1) else "int64"
