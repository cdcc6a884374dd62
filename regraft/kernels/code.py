"""TIR statements, written top to bottom as in the program that they make."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache
from typing import TypeAlias

from tvm import tirx

Expr: TypeAlias = tirx.Expr
Buffer: TypeAlias = tirx.Buffer


def int64(value: Expr | int) -> Expr:
    """Every index is an int64: a mix with int32 crashes TVM's fusion."""
    return constant(value, "int64") if isinstance(value, int) else value


@lru_cache(4096)
def constant(value: int, dtype: str) -> Expr:
    """Half the nodes of a kernel would be a few numbers, each made and stored again and again."""
    return tirx.IntImm(dtype, value)


@cache
def first_lanes(count: int) -> Expr:
    """The offsets of a vector of `count` lanes at the start of an array."""
    return int64(0) if count == 1 else tirx.Ramp(int64(0), int64(1), count)


class Code:
    """Collects statements. What is added inside a `with` becomes the body of that construct."""

    def __init__(self) -> None:
        self._statements: list[tirx.Stmt] = []

    def finish(self) -> tirx.Stmt:
        if len(self._statements) > 1:
            return tirx.SeqStmt(self._statements)
        return self._statements[0] if self._statements else tirx.Evaluate(0)

    def add(self, statement: tirx.Stmt) -> None:
        self._statements.append(statement)

    def run(self, call: Expr) -> None:
        self.add(tirx.Evaluate(call))

    def store(self, buffer: Buffer, offset: Expr | int, value: Expr) -> None:
        self.add(tirx.BufferStore(buffer, value, [int64(offset)]))

    def let(self, name: str, value: Expr) -> Expr:
        """`value`, computed here and only once."""
        if isinstance(value, tirx.Var | tirx.IntImm):
            return value
        variable = tirx.Var(name, value.ty)
        self.add(tirx.Bind(variable, value))
        return variable

    def local(self, name: str, dtype: str, size: int = 1) -> Buffer:
        """An uninitialised array on the stack or in registers."""
        buffer = tirx.decl_buffer([int64(size)], dtype, name, scope="local", layout=None)
        self.add(tirx.AllocBuffer(buffer))
        return buffer

    def array_of(self, name: str, vector: Expr) -> Buffer:
        """A local array that holds the lanes of `vector`."""
        dtype = vector.ty.dtype
        array = self.local(name, str(dtype.with_lanes(1)), dtype.lanes)
        self.store(array, first_lanes(dtype.lanes), vector)
        return array

    @contextmanager
    def inside(self, wrap: Callable[[tirx.Stmt], tirx.Stmt]) -> Iterator[None]:
        outer, self._statements = self._statements, []
        yield
        body, self._statements = self.finish(), outer
        self.add(wrap(body))

    @contextmanager
    def loop(
        self, name: str, extent: Expr | int, kind: tirx.ForKind = tirx.ForKind.SERIAL
    ) -> Iterator[Expr]:
        counter = tirx.Var(name, "int64")
        with self.inside(lambda body: tirx.For(counter, int64(0), int64(extent), kind, body)):
            yield counter

    def repeat_while(self, condition: Expr) -> AbstractContextManager[None]:
        return self.inside(lambda body: tirx.While(condition, body))

    def when(self, condition: Expr) -> AbstractContextManager[None]:
        return self.inside(lambda body: tirx.IfThenElse(condition, body, None))

    def otherwise(self) -> AbstractContextManager[None]:
        """The `else` of the `when` that has just ended."""
        branch = self._statements.pop()
        return self.inside(lambda body: tirx.IfThenElse(branch.condition, branch.then_case, body))

    def either(self, condition: Expr) -> Iterator[bool]:
        """Each value that `condition` can have. The body of the `for` becomes that branch.

        A constant has one value, so code that could never run is not even generated.
        """
        if isinstance(condition, tirx.IntImm):
            yield bool(condition.value)
            return
        with self.when(condition):
            yield True
        with self.otherwise():
            yield False

    def provided(self, condition: Expr) -> Iterator[None]:
        """Like `when`, as a `for` that generates nothing if `condition` is constantly false."""
        if not isinstance(condition, tirx.IntImm):
            with self.when(condition):
                yield
        elif condition.value:
            yield

    def attribute(self, key: str, value: Expr) -> AbstractContextManager[None]:
        return self.inside(lambda body: tirx.AttrStmt(0, key, value, body))
