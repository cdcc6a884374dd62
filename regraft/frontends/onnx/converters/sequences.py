"""Converters for sequences of tensors. Their length is known at import, so each is a tuple."""

import numpy as np
from tvm import relax

from regraft.frontends import arrays
from regraft.frontends.builder import Builder, Expr, Size, dims
from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.folding import lengths
from regraft.frontends.onnx.values import Node, Value, converts


def _items(b: Builder, node: Node) -> list[Expr]:
    sequence = node.value(0).literal(b)
    return [b.emit(sequence[at]) for at in range(len(sequence.ty.fields))]


def _position(node: Node, at: int, count: int, last: int) -> int:
    """Reads input `at` as an index into `count` items. `last` is its default and its limit."""
    if node.has(at) and node.value(at).constant is None:
        raise ModelError("the position is known only when the model runs")
    position = arrays.number_in(node.scalar(at)) if node.has(at) else last
    if not -count <= position <= last:
        raise ModelError(f"a sequence of {count} has no position {position}")
    return int(position + count if position < 0 else position)


@converts("SequenceConstruct", "SequenceEmpty")
def construct(b: Builder, node: Node) -> Expr:
    return relax.Tuple(node.tensors())


@converts("SequenceLength")
def length(b: Builder, node: Node) -> Value:
    return Value.known(np.int64(len(_items(b, node))), "int64")


@converts("SequenceAt")
def item(b: Builder, node: Node) -> Expr:
    items = _items(b, node)
    return items[_position(node, 1, len(items), len(items) - 1)]


@converts("SequenceErase")
def erase(b: Builder, node: Node) -> Expr:
    items = _items(b, node)
    del items[_position(node, 1, len(items), len(items) - 1)]
    return relax.Tuple(items)


@converts("SequenceInsert")
def insert(b: Builder, node: Node) -> Expr:
    items = _items(b, node)
    items.insert(_position(node, 2, len(items), len(items)), node.tensor(1))
    return relax.Tuple(items)


@converts("SplitToSequence")
def split(b: Builder, node: Node) -> Expr:
    x, axis = node.tensor(0), node.axis(0)
    given = lengths(node, 1) if node.has(1) else [1]
    is_list = node.has(1) and node.value(1).shape
    parts = arrays.split(b, x, axis, given if is_list else _chunks(dims(x)[axis], *given))
    if node.has(1) or node.attrs.get("keepdims", 1):
        return relax.Tuple(parts)
    return relax.Tuple([arrays.squeeze(b, part, [axis]) for part in parts])


def _chunks(total: Size, most: Size) -> list[Size]:
    if not isinstance(total, int) or not isinstance(most, int):
        raise ModelError("the number of parts is known only when the model runs")
    if most == 0:
        raise ModelError("the length of a part is 0")
    return [min(most, total - start) for start in range(0, total, most)]
