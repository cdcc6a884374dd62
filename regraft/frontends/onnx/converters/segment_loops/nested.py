"""An If or a Loop inside a loop's body, for all iterations of that body together."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx
from tvm import relax

from regraft.frontends import arrays, checks
from regraft.frontends.builder import Expr, Size, constant, dims
from regraft.frontends.onnx.converters.segment_loops.iterations import (
    Each,
    Growing,
    Item,
    Iterations,
    Rows,
    Span,
    batches,
    expect,
    of_kind,
)
from regraft.frontends.onnx.values import Node, Value


class Counter(NamedTuple):
    """A loop goes on while the carried value at `position` is less than the outer value `end`."""

    position: int
    end: str


def counter_of(body: onnx.GraphProto) -> Counter | None:
    producers = {name: proto for proto in body.node for name in proto.output}

    def original(name: str) -> str:
        is_copy = name in producers and producers[name].op_type == "Identity"
        return original(producers[name].input[0]) if is_copy else name

    going, *carried = (original(each.name) for each in body.output[: len(body.input) - 1])
    if going not in producers or producers[going].op_type != "Less":
        return None
    count, end = map(original, producers[going].input)
    own = {*producers, *(each.name for each in (*body.input, *body.initializer))}
    return Counter(carried.index(count), end) if count in carried and end not in own else None


@batches("If")
def branch(loop: Iterations, node: Node, condition: Item) -> list[Item]:
    """Both arms run, and each iteration takes its results from one."""

    def arm(taking: Iterations, name: str) -> list[Item]:
        inside = taking.inside(node.attrs[name], [])
        return [inside.named(each.name) for each in node.attrs[name].output]

    if isinstance(condition, Value) and condition.constant is not None:
        return arm(loop, "then_branch" if condition.constant.item() else "else_branch")
    flags = loop.numbers(condition)
    yes = arm(loop.only(flags), "then_branch")
    no = arm(loop.only(relax.op.logical_not(flags)), "else_branch")
    return [_chosen(loop, flags, *pair) for pair in zip(yes, no, strict=True)]


def _chosen(loop: Iterations, flags: Expr, yes: Item, no: Item) -> Item:
    if isinstance(yes, Rows) and isinstance(no, Rows):
        one, other = yes.span, no.span
        expect(yes.x.same_as(no.x) and one.mask is None and other.mask is None)
        begins = loop.where(flags, one.begins, other.begins)
        return Rows(yes.x, Span(begins, loop.where(flags, one.ends, other.ends), one.length))
    if isinstance(yes, Growing):
        expect(yes.mask is None and yes.origin is no)
        return replace(yes, mask=flags)
    first, second = loop.each(yes), loop.each(no)
    expect(first.ty.ndim == second.ty.ndim)
    expect(all(map(loop.b.always_equal, dims(first), dims(second))))
    return Each(loop.where(flags, first, second))


@batches("Loop")
def filter_(loop: Iterations, node: Node, limit: Item, going: Item, *carried: Item) -> list[Item]:
    """Batches a loop that runs from one offset to another and collects some of the items.

    Exporters skip an embedding's padding index so. The body is emitted for every position of the
    tensor that it reads.
    """
    body = node.attrs["body"]
    at, end = of_kind(Counter, counter_of(body))
    expect(limit is None and len(carried) == 2 and len(body.output) == 3)
    expect(of_kind(Value, carried[1 - at]).shape == [0])
    length = of_kind(Value, loop.named(_read_at(body, body.input[2 + at].name))).shape[0]
    steps, vector = loop.repeated(length), Growing()
    unknown = Growing(vector)  # No operator takes it.
    arguments = arrays.replaced([vector] * 2, at, steps.counter(0))
    inside = steps.inside(body, [unknown, Value.known(np.True_, "bool"), *arguments])
    after, grown = (inside.named(body.output[1 + position].name) for position in (at, 1 - at))
    grown = of_kind(Growing, grown)
    expect(of_kind(Each, after).shift == 1 and grown.origin is vector and grown.items is not None)
    span = _walked(loop, going, carried[at], loop.named(end), length)
    expect(dims(loop.each(carried[at]))[1:] == [])
    rows = Rows(grown.items, replace(span, mask=grown.mask))
    return arrays.replaced([rows] * 2, at, Each(span.ends))


def _read_at(body: onnx.GraphProto, counter: str) -> str:
    """The name of a vector or a table that `body` reads at `counter`."""
    reads = (x for x in body.node if x.op_type == "Gather" and x.input[1] == counter)
    along_rows = (x.input[0] for x in reads if not any(each.i for each in x.attribute))
    return of_kind(str, next(along_rows, None))


def _walked(loop: Iterations, going: Item, begin: Item, end: Item, length: Size) -> Span:
    """The positions that each inner loop reads: at least one if it starts, and all in range."""
    b, zero = loop.b, constant(0, "int64")
    starts = loop.only(loop.numbers(going)).active
    begins, ends = loop.numbers(begin), loop.numbers(end)
    expect(begins.ty.dtype.dtype == "int64")
    ends = loop.where(starts, b.emit(relax.op.maximum(ends, begins + constant(1, "int64"))), begins)
    leaves = relax.op.logical_or(begins < zero, ends > arrays.cast(b, length, "int64"))
    checks.require_none(b, relax.op.logical_and(starts, leaves), "offsets_out_of_range")
    return Span(begins, ends, length)
