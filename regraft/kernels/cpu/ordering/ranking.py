"""Sorting a few keys by comparing all pairs, in vectors and without a branch."""

from collections.abc import Callable

from tvm import tirx

from regraft.kernels.code import Expr
from regraft.kernels.cpu.loops import Span
from regraft.kernels.cpu.machine import Machine
from regraft.kernels.cpu.scratch import Array, Variable
from regraft.kernels.elements import Element, cast, splat


def order_by_ranks(keys: Array, count: Expr, most: int, machine: Machine) -> Callable[[Expr], Expr]:
    """Sorts `count <= most` keys. Returns a function from a sorted position to its key's index."""
    code, lanes = keys.code, machine.vector_bytes // Element(keys.dtype).size
    # Two vectors keep the processor busy while each addition waits for the one before.
    width = lanes if isinstance(count, tirx.IntImm) and count.value <= lanes else 2 * lanes
    order = Array(code, code.local("order", "int32", most))
    with Span.below(count).in_blocks(code, "block", width) as block:
        ranks = code.array_of("ranks", _ranks(keys, count, block, width))
        with code.loop("lane", block.length) as lane:
            order[ranks[lane]] = block.begin + lane
    return lambda place: order[place]


def _ranks(keys: Array, count: Expr, block: Span, width: int) -> Expr:
    """For each key of `block`, how many come before it. Of equal keys, the earlier ones do."""
    code, zero = keys.code, tirx.const(0, "int32")
    own = Variable(code, "own", keys.vector(block.begin, width)).value
    ranks = Variable(code, "ranks", splat(zero, width))
    lanes = Variable(code, "lanes", tirx.Ramp(zero, tirx.const(1, "int32"), width)).value

    def within(other: Expr, key: Expr) -> Expr:
        is_earlier = tirx.LT(splat((other - block.begin).astype("int32"), width), lanes)
        return tirx.Or(tirx.LT(key, own), tirx.And(tirx.EQ(key, own), is_earlier))

    def add(others: Span, precedes: Callable[[Expr, Expr], Expr]) -> None:
        with others.each(code, "other") as other:
            ranks.value += cast("int32", precedes(other, splat(keys[other], width)))

    add(Span.below(block.begin), lambda _, key: tirx.LE(key, own))
    add(block, within)
    add(Span(block.end, count), lambda _, key: tirx.LT(key, own))
    return ranks.value
