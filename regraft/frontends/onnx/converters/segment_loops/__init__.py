"""A Loop whose iterations each reduce a slice between two loaded offsets, as one segment loop.

Exporters write `embedding_bag` so. The body is emitted once, for all iterations together, so their
number may be symbolic.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from tvm import relax

from regraft import ops
from regraft.frontends import arrays
from regraft.frontends.builder import Builder, Expr, Size, dims
from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.converters import stock
from regraft.frontends.onnx.converters.segment_loops import nested, operators
from regraft.frontends.onnx.converters.segment_loops.iterations import (
    BATCHED,
    Each,
    Growing,
    Item,
    Iterations,
    Sequential,
    expect,
    integers,
    of_kind,
)
from regraft.frontends.onnx.folding import sizes
from regraft.frontends.onnx.values import Converted, Node, Run, Value, converts, graphs_within

_ONLY_INVARIANT = {"Constant", "Expand", "Shape"}


@dataclass(eq=False)
class _Stack(Value):
    """A sequence whose items lie along the first axis of `expr`."""

    def literal(self, b: Builder) -> Expr:
        if not isinstance(count := dims(self.expr)[0], int):
            raise ModelError("a sequence of symbolic length can only be concatenated")
        return b.emit(relax.Tuple([b.emit(ops.getitem(self.expr, at)) for at in range(count)]))


@converts("ConcatFromSequence")
def concat_from_sequence(b: Builder, node: Node) -> Expr | list[Expr]:
    if not isinstance(stack := node.value(0), _Stack):
        return stock.convert(b, node)
    (count, *shape), is_new = dims(stack.expr), bool(node.attrs.get("new_axis"))
    axis = arrays.axis_of(node.attrs["axis"], len(shape) + is_new)
    x = arrays.move_axis(b, stack.expr, 0, axis)
    if is_new:
        return x
    return arrays.reshape(b, x, arrays.replaced(shape, axis, b.simplify(count * shape[axis])))


def over_segments(node: Node, run: Run) -> list[Converted] | None:
    """The outputs of a Loop, if it is one over segments."""
    graphs = graphs_within([node.proto])
    used = {each.op_type for graph in graphs for each in graph.node}
    if used.isdisjoint(operators.REDUCTIONS) or not used <= {*BATCHED, *_ONLY_INVARIANT}:
        return None
    try:
        return _outputs(node, run)
    except Sequential:
        return None


def _outputs(node: Node, run: Run) -> list[Converted]:
    b, body = node.b, node.attrs["body"]
    carried = [node.value(position) for position in range(2, len(node.inputs))]
    around = Iterations.around(node, run)
    limits, is_while = _limits(node, around, carried)
    count = limits[0] if len(limits) == 1 else b.least(*limits)
    if any(map(_is_empty_sequence, carried)):  # ONNX Runtime cannot concatenate an empty one.
        expect(not b.refutes(count > 0))
        b.require(count > 0)
    loop = around.repeated(b.most(count, 0))
    firsts = [_first(loop, each) for each in carried]
    inside = loop.inside(body, [loop.counter(0), Value.known(np.True_, "bool"), *firsts])
    going, *names = (each.name for each in body.output)
    expect(is_while or integers(inside.named(going)) == [1])
    results = list(map(inside.named, names))
    lasts = [_last(loop, *pair) for pair in zip(firsts, results, strict=False)]
    return [*lasts, *map(loop.each, results[len(carried) :])]


def _limits(node: Node, around: Iterations, carried: list[Value]) -> tuple[list[Size], bool]:
    """What limits the number of iterations, and whether the body's condition is among that."""
    limits = [_size(node, node.value(0))] if node.has(0) else []
    going = node.value(1) if node.has(1) else Value.known(np.True_, "bool")
    if (counter := nested.counter_of(node.attrs["body"])) is None:
        expect(limits and integers(going) == [1])
        return limits, False
    [start], end = integers(carried[counter.position]), _size(node, around.named(counter.end))
    if going.constant is not None:
        return [*limits, node.b.most(end - start, 1) if going.constant.item() else 0], True
    test = of_kind(Node, going.source)
    expect(test.op == "Less" and integers(test.value(0)) == [start])
    expect(node.b.always_equal(_size(node, test.value(1)), end))
    return [*limits, node.b.simplify(end - start)], True


def _size(node: Node, item: Item) -> Size:
    value = of_kind(Value, item)
    expect(value.dtype in ("int32", "int64") and all(map(arrays.is_one, value.shape)))
    return sizes(Node(onnx.NodeProto(), [value], node.opset, node.b), 0)[0]


def _is_empty_sequence(value: Value) -> bool:
    return value.source is not None and value.source.op == "SequenceEmpty"


def _first(loop: Iterations, value: Value) -> Each | Growing:
    """A carried value is taken to be a sequence that grows or a counter, until `_last` checks."""
    if _is_empty_sequence(value):
        return Growing()
    expect(value.dtype == "int64" and value.shape == [])
    return loop.counter(integers(value)[0])


def _last(loop: Iterations, first: Any, result: Item) -> Value:
    if isinstance(first, Growing):
        grown = of_kind(Growing, result)
        expect(grown.origin is first and grown.mask is None)
        return _Stack("sequence", expr=grown.items)
    counter = of_kind(Each, result)
    expect(counter.shift == first.shift + 1 and dims(counter.x)[1:] == [])
    return Value.known(np.fromiter([first.shift + loop.count], object).reshape(()), "int64")
