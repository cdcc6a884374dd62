"""The keys of one row of a sort, computed in vectors, and facts about an array of keys."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from regraft.indexing.ordering import Sort
from regraft.kernels.code import Code, Expr
from regraft.kernels.cpu.evaluation.vectors import Vectors
from regraft.kernels.cpu.loops import Span
from regraft.kernels.cpu.machine import Machine
from regraft.kernels.cpu.ordering.bits import WORD
from regraft.kernels.cpu.schedules.widths import width_for
from regraft.kernels.cpu.scratch import Array, Scratch, Variable
from regraft.kernels.elements import splat
from regraft.kernels.sort_keys import key_type, sort_key

# This many neighbours are compared without a branch.
_COMPARED_AT_ONCE = 256


@dataclass(frozen=True)
class Row:
    """One row of a sort. `at` knows its counters, and `result` takes its sorted positions."""

    sort: Sort
    at: Vectors
    result: Array

    @property
    def code(self) -> Code:
        return self.at.code

    @property
    def machine(self) -> Machine:
        return self.at.machine

    @property
    def length(self) -> Expr:
        return self.at.scope.value(self.sort.axis.extent)

    @property
    def kept(self) -> Expr:
        return self.at.scope.value(self.sort.kept)

    def evaluator(self) -> Vectors:
        """An evaluator that has already computed what all keys share, such as a softmax's total."""
        at = self.at.at(self.at.scope)
        at.hoist(self.sort.body, [self.sort.axis])
        return at

    def store_keys(self, at: Vectors, span: Span, keys: Array) -> None:
        """Stores the keys of `span` from `keys[0]` on, and anything in the rest of a vector.

        The span begins at a multiple of `WORD`, and ends at one or at the end of the row.
        """
        body, axis = self.sort.body, self.sort.axis
        width = min(width_for(at.machine, axis, body), WORD)
        for vector in at.each_vector(axis, span, width):
            key = sort_key(at.arithmetic, vector.value(body), body.dtype, self.sort.descending)
            keys[vector.scope.value(axis) - span.begin] = splat(key, width)


def key_array(scratch: Scratch, sort: Sort, size: Expr) -> Array:
    """An array of `size` keys, with room for a vector that begins at the last one."""
    return scratch.array("keys", key_type(sort.body.dtype), size + WORD)


def extremes(keys: Array, span: Span) -> tuple[Expr, Expr]:
    """The least and the greatest key of `span`. LLVM makes vector code of the loop."""
    code = keys.code
    least = Variable(code, "least", tirx.max_value(keys.dtype))
    greatest = Variable(code, "greatest", tirx.min_value(keys.dtype))
    with span.each(code, "item") as item:
        least.value = tirx.min(least.value, keys[item])
        greatest.value = tirx.max(greatest.value, keys[item])
    return code.let("least", least.value), code.let("greatest", greatest.value)


def is_monotonic(keys: Array, count: Expr, relation: Callable[[Expr, Expr], Expr]) -> Expr:
    """Whether `relation` holds between each key and the next. Random keys end the search early."""
    code = keys.code
    done, fails = Variable(code, "done", 1), Variable(code, "fails", tirx.const(0, "int32"))
    with code.repeat_while(tirx.all(done.value < count, tirx.EQ(fails.value, 0))):
        block = Span(done.value, tirx.min(done.value + _COMPARED_AT_ONCE, count))
        with block.named(code, "block").each(code, "item") as item:
            fails.value |= tirx.Not(relation(keys[item - 1], keys[item])).astype("int32")
        done.value += _COMPARED_AT_ONCE
    return tirx.EQ(fails.value, 0)
