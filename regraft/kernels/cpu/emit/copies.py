"""Counting into a small result: each thread has a copy of its own, and those are then combined."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from regraft.indexing.access import Operand
from regraft.indexing.integers.algebra import Symbol, product
from regraft.indexing.operations import Scatter
from regraft.indexing.reference import identity
from regraft.kernels.code import int64
from regraft.kernels.cpu.counting import Team
from regraft.kernels.cpu.emit.lines import Run, copying
from regraft.kernels.cpu.evaluation.vectors import Vectors
from regraft.kernels.cpu.loops import Span, Worker, quotient
from regraft.kernels.cpu.machine import LINE
from regraft.kernels.cpu.scratch import Scratch

UPDATES_PER_COPIED = 8
"""A copy pays if its thread makes this many updates for each of its elements."""

_OWN = Symbol("own", origin=__name__)


@contextmanager
def on_copies(write: Scatter, start: Vectors) -> Iterator[tuple[Scatter, Vectors, Worker]]:
    """Runs the body on each thread, with a scatter into that thread's copy."""
    code, scope, dtype = start.code, start.scope, write.dtype
    size, tensor = scope.value(product(write.shape)), Operand(-1, (), dtype)
    team = Team.of_at_most(code, quotient(scope.value(write.iterations), size * UPDATES_PER_COPIED))
    pitch = code.let("pitch", size + LINE)  # No two threads share a line.
    with Scratch(code) as scratch:
        copies = scratch.array("copies", dtype, team.size * pitch)
        start = start.at(scope.with_buffer(tensor, copies.buffer))
        with team.phase() as worker:
            own = code.let("own", worker.number * pitch)
            with code.loop("element", size) as at:
                copies[own + at] = start.arithmetic.number(identity(write.reduction, dtype), dtype)
            target = replace(write.target, tensor=tensor, offset=_OWN + write.target.offset)
            yield replace(write, target=target), start.at(start.scope.given({_OWN: own})), worker
        with code.loop("copy", team.size) as number:
            runs = Run(write.target.tensor, int64(0)), Run(tensor, number * pitch)
            copying(start, *runs, write.reduction).emit(Span.below(size))
