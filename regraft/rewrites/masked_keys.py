"""Narrows attention to the keys that its mask lets through, which are found when it runs.

A hidden key has the weight zero, so this holds only if its key and value are finite. Fusion then
turns the slices into addressing, and a step costs by its position, not by its cache's capacity.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tvm import relax, tirx

from regraft.describing.uniform import only_number
from regraft.graph.attributes import normalised
from regraft.graph.build import apply, build
from regraft.graph.graph import Graph
from regraft.graph.sizes import to_expr
from regraft.graph.value import MATCH_CAST, Value
from regraft.indexing.nests import estimate
from regraft.matcher import capture, op
from regraft.matcher.search import matches_at
from regraft.ops.reading import index_tensor
from regraft.rewrites.driver import replacing

# A mask below this hides its key, whatever finite score the model gives that key.
_HIDDEN = -1e30
_FEWEST_KEYS = 128
_RESHAPING = ("reshape", "broadcast_to")
_KEEPING_ZERO = ("astype", *_RESHAPING)
_SCALING = ("multiply", "divide", "tanh", *_RESHAPING)
_WIDE_FLOATS = ("bfloat16", "float32", "float64")
_ELEMENTWISE = ("add", "multiply", "divide", "tanh", "where", "astype", "isnan", "equal")
_ALL_EQUAL = op.prod(
    op.astype(op.equal(capture("x"), -math.inf)).ignoring("dtype"), axis=-1
).ignoring("keepdims")


@dataclass(frozen=True)
class Mask:
    tensor: Value
    shows_if: bool | None = None
    """The truth value at which a key is visible. None for a mask that is added."""

    def is_visible(self) -> Value:
        if self.shows_if is not None:
            return self.tensor if self.shows_if else build.logical_not(self.tensor)
        return build.logical_not(build.less(self.tensor, build.const(_HIDDEN, self.tensor.dtype)))


@dataclass(frozen=True)
class Attention:
    product: Value
    """The product of the weights and the values."""
    softmax: Value
    masks: list[Mask]


def attentions_in(graph: Graph) -> Iterator[Attention]:
    for product in () if graph.has_effects else graph.values:
        softmax = _softmax_behind(product.operands[0]) if product.op == "matmul" else None
        if softmax is None or len(product.operands[1].known_shape or ()) < 2:
            continue
        keys, masks = softmax.shape[-1], _masks_of(softmax.operands[0]) or []
        varying = (each.tensor for each in masks if only_number(each.tensor) is None)
        if estimate(keys) >= _FEWEST_KEYS and any(x.shape[-1:] == (keys,) for x in varying):
            yield Attention(product, softmax, masks)


def skip_masked_keys(graph: Graph) -> None:
    for attention in list(attentions_in(graph)):
        _Narrowing(graph, attention).apply()


def _keeps_keys(value: Value) -> bool:
    shapes = value.known_shape, value.operands[0].known_shape
    return value.op in _KEEPING_ZERO and all(shapes) and value.shape[-1] == (shapes[1] or ())[-1]


def _softmax_behind(weights: Value) -> Value | None:
    """The softmax over the last axis of `weights`, if they are zero wherever it is."""
    if not weights.known_shape or not weights.operands:
        return None
    if weights.op == "nn.softmax":
        return weights if normalised(weights, "axis") == len(weights.shape) - 1 else None
    if weights.op == "where" and only_number(weights.operands[1]) == 0:
        is_whole = weights.operands[2].known_shape == weights.shape
        return _softmax_behind(weights.operands[2]) if is_whole else None
    return _softmax_behind(weights.operands[0]) if _keeps_keys(weights) else None


def _is_score(value: Value, depth: int = 8) -> bool:
    operands = value.operands if depth else ()
    return value.op == "matmul" or any(_is_score(x, depth - 1) for x in operands)


def _masks_of(scores: Value) -> list[Mask] | None:
    """The masks applied between the product of queries and keys and `scores`; None if not known."""
    if scores.op == "matmul":
        return []
    below = [x for x in scores.operands if _is_score(x)]
    if len(below) != 1 or scores.known_shape is None or scores.dtype not in _WIDE_FLOATS:
        return None
    if (masks := _masks_of(below[0])) is None:
        return None
    others = [x for x in scores.operands if x is not below[0]]
    if scores.op in ("add", "where") and any(x.known_shape is None for x in others):
        return None
    if scores.op == "add":
        return [*masks, Mask(others[0])]
    if scores.op == "where":
        hides = len(others) == 2 and (only_number(others[1]) or 0) < _HIDDEN
        return [*masks, Mask(others[0], scores.operands[1] is below[0])] if hides else None
    return masks if scores.op == "astype" or (scores.op in _SCALING and not masks) else None


class _Narrowing:
    def __init__(self, graph: Graph, attention: Attention) -> None:
        self._graph, self._attention = graph, attention
        self._slices: list[Value] = []
        first, count = (tirx.Var(name, "int64") for name in ("first_key", "key_count"))
        # The bounds change nothing, but prove that every slice is in range.
        self._count = tirx.min(count, capacity := to_expr(attention.softmax.shape[-1]))
        self._first = tirx.min(first, capacity - self._count)
        is_visible = functools.reduce(build.logical_and, map(Mask.is_visible, attention.masks))
        sizes = build.tensor_to_shape(_visible_range(is_visible))
        defined = relax.Var("visible", relax.ShapeType([first, count]))
        self._definition = Value(MATCH_CAST, [sizes], sizes.leaf, defined, graph.scope)
        self._narrowed = functools.cache(self._narrow)

    def apply(self) -> None:
        product, scores = self._attention.product, self._attention.softmax.operands[0]
        weights, values = product.operands
        operands = self._narrowed(weights), self._sliced(values, len(values.shape) - 2)
        changes = {product: build.matmul(*operands, out_dtype=product.dtype)}
        # A softmax that gives zeros for a row of -inf asks whether there is one.
        for test in (z for x in scores.users for y in x.users for z in y.users):
            if any(match["x"] is scores for match in matches_at(_ALL_EQUAL, test)):
                narrow = self._narrowed(test.operands[0])
                changes[test] = build.prod(narrow, -1, test.attrs["keepdims"])
        self._graph.attach(self._definition, beside=product)
        replacing.apply(self._graph, changes, replacing.fresh_values(changes))
        for each in (each for each in self._slices if each.is_live):
            self._graph.order_before(self._definition, each)

    def _narrow(self, value: Value) -> Value:
        """`value[..., first : first + count]`, with the softmax taken over that range alone."""
        if not value.shape or value.shape[-1] == 1:
            return value
        if value.op == "matmul" and len(value.operands[1].shape) > 1:
            operands = [value.operands[0], self._narrowed(value.operands[1])]
        elif value.op in _RESHAPING and _keeps_keys(value):
            shape = relax.ShapeExpr([*map(to_expr, value.shape[:-1]), self._count])
            operands = [self._narrowed(value.operands[0]), apply(lambda: shape)]
        elif value.op in _ELEMENTWISE or value is self._attention.softmax:
            operands = list(map(self._narrowed, value.operands))
        else:
            return self._sliced(value, len(value.shape) - 1)
        call: relax.Call = value.expr
        return apply(lambda *leaves: relax.Call(call.op, leaves, call.attrs), *operands)

    def _sliced(self, value: Value, axis: int) -> Value:
        bounds = [self._first], [self._first + self._count]
        part = build.strided_slice(value, [axis], *bounds, assume_inbound=True)
        self._slices.append(part)
        return part


def _visible_range(is_visible: Value) -> Value:
    """The first key that any query sees, and the count from there up to the last.

    If a query sees no key at all, its softmax depends on every one, so the range is the whole.
    """
    length, zero = index_tensor(is_visible.shape[-1], []), build.const(0, "int64")
    keys = build.arange(0, is_visible.shape[-1], 1, "int64")
    firsts = build.min(build.where(is_visible, keys, length), -1)
    ends = build.max(build.where(is_visible, build.add(keys, build.const(1, "int64")), zero), -1)
    is_blind = build.equal(ends, zero)
    end = build.maximum(build.max(build.where(is_blind, length, ends)), zero)
    first = build.minimum(build.min(build.where(is_blind, zero, firsts)), end)
    return build.stack([first, build.subtract(end, first)])
