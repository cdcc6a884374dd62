"""Works out shape arithmetic at import, on elements that are numbers or symbolic sizes."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import tirx

from regraft.frontends import arrays, checks
from regraft.frontends.builder import Builder, Size, equal, prim
from regraft.frontends.onnx.values import Node, Value, dtype_named
from regraft.graph.onnx.evaluation import evaluated
from regraft.indexing.reference import Array

# Larger results stay operators: a filled tensor is cheaper to make than to store.
_SMALL = 256

# Operators that only move elements, and which of their inputs the elements come from.
_FIRST, _ALL = slice(0, 1), slice(None)
_MOVES = {
    **dict.fromkeys(["Expand", "Flatten", "Gather", "Reshape", "Slice", "Split"], _FIRST),
    **dict.fromkeys(["Squeeze", "Tile", "Transpose", "Unsqueeze"], _FIRST),
    "Concat": _ALL,
    "Where": slice(1, None),
    **dict.fromkeys(["ScatterElements", "ScatterND"], slice(0, None, 2)),
}
_ON_SIZES: dict[str, Callable[..., Size]] = {
    "Abs": lambda b, x: b.most(x, -x),
    "Add": lambda b, x, y: x + y,
    "Div": lambda b, x, y: _truncdiv(b, x, checks.size_divisor(b, y)),
    "Max": lambda b, *sizes: functools.reduce(b.most, sizes),
    "Min": lambda b, *sizes: functools.reduce(b.least, sizes),
    "Mod": lambda b, x, y: x % checks.size_divisor(b, y),
    "Mul": lambda b, x, y: x * y,
    "Neg": lambda b, x: -x,
    "Sub": lambda b, x, y: x - y,
}
_COMPARISONS: dict[str, Callable[[Size, Size], Any]] = {
    "Equal": equal,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
_ON_NUMBERS = {
    *_MOVES,
    *_ON_SIZES,
    *_COMPARISONS,
    *("And", "Cast", "CastLike", "Ceil", "Clip", "ConstantOfShape", "CumSum", "Floor", "Not", "Or"),
    *("Pad", "Pow", "Range", "Reciprocal", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum"),
    "Sqrt",
}
_SIZE_DTYPES = ("int32", "int64")


def fold(node: Node, inputs: Sequence[Value | None]) -> list[Value] | None:
    """The node's outputs on these inputs, if they are small and can be known at import."""
    given = [value for value in inputs if value is not None]
    if node.op not in _ON_NUMBERS or any(value.elements is None for value in given):
        return None
    if node.op in ("Div", "Mod") and _has_integer_zero(given[1]):
        return None
    elements = [None if value is None else value.elements for value in inputs]
    if all(value.constant is not None for value in given):
        results = _on_numbers(node, elements)
        return [Value(str(result.dtype), result) for result in results] if results else None
    if node.op in _MOVES:
        return _moved(node, elements, given[_MOVES[node.op]][0].dtype)
    result = _on_sizes(node, [x.astype(object) for x in elements if x is not None], given[0].dtype)
    return [result] if result else None


def _has_integer_zero(value: Value) -> bool:
    return "int" in value.dtype and value.constant is not None and not value.constant.all()


def sizes(node: Node, position: int) -> list[Size]:
    """The elements of an input that says how large something is, read at run time if need be."""
    elements = _lifted(node.b, node.value(position)).elements
    assert elements is not None
    return [int(n) if isinstance(n, np.generic) else n for n in elements.flat]


def lengths(node: Node, position: int) -> list[Size]:
    """Like `sizes` where none may be negative, so that each can be a single symbol."""
    found = sizes(node, position)
    plain = [n if node.b.proves(n >= 0) else node.b.named(n) for n in found]
    for size in found:
        node.b.require(size >= 0)
    return plain


def _lifted(b: Builder, value: Value) -> Value:
    """`value` with a symbol for each unknown element, which is read when the model runs.

    Only the leaves of its arithmetic are read, so `start + 1` stays one more than `start`.
    """
    if value.elements is not None:
        return value
    lifted: Value = b.once(value, lambda: _refolded(b, value) or _read(b, value))
    return lifted


def _refolded(b: Builder, value: Value) -> Value | None:
    node = value.source
    if node is None or node.op not in _ON_NUMBERS or len(node.proto.output) > 1:
        return None
    if not all(x is None or x.elements is not None or _could_be_sizes(x) for x in node.inputs):
        return None
    results = fold(node, [x and _lifted(b, x) for x in node.inputs])
    return results[0] if results else None


def _could_be_sizes(value: Value) -> bool:
    is_static = all(isinstance(size, int) for size in value.shape)
    return value.dtype in _SIZE_DTYPES and is_static and math.prod(value.shape) <= 16


def _read(b: Builder, value: Value) -> Value:
    elements = [] if arrays.is_empty(value.shape) else b.read_integers(value.expr)
    return Value.known(np.fromiter(elements, object).reshape(value.shape), "int64")


def _on_numbers(node: Node, elements: Sequence[Array | None]) -> list[Array] | None:
    """Evaluates a node with ONNX's reference. If that fails, the converter gets the node."""
    try:
        is_small = _size_estimate(node, elements) <= _SMALL
    except Exception:  # Its inputs are malformed.
        return None
    results = evaluated(node.proto, node.opset, elements) if is_small else []
    return results if all(result.size <= _SMALL for result in results) else None


def _size_estimate(node: Node, elements: Sequence[Any]) -> float:
    """Roughly how many elements the result has, so that nothing huge is evaluated."""
    match node.op:
        case "ConstantOfShape" | "Expand" | "Tile":
            return float(np.prod(elements[-1], dtype=float))
        case "Range":
            return float((float(elements[1].item()) - elements[0].item()) / elements[2].item())
        case "Pad" if len(elements) > 1:
            return float(max(elements[0].size, *elements[1]))
        case "Gather" | "Slice":
            return float(elements[-1].size)
    return float(max(x.size for x in elements if x is not None))


def _moved(node: Node, elements: list[Any], dtype: str) -> list[Value] | None:
    """Folds an operator that moves symbols, by evaluating it on their positions in a list."""
    if node.attrs.get("reduction", "none") != "none":
        return None
    pool: list[Any] = []
    for position in range(len(elements))[_MOVES[node.op]]:
        data = elements[position]
        elements[position] = len(pool) + np.arange(data.size).reshape(data.shape)
        pool += data.ravel().tolist()
    if any(x is not None and x.dtype == object for x in elements):
        return None
    items = np.fromiter(pool, object)
    results = _on_numbers(node, elements) or []
    return [Value.known(items[at.ravel()].reshape(at.shape), dtype) for at in results] or None


def _on_sizes(node: Node, operands: list[Array], dtype: str) -> Value | None:
    b, x = node.b, operands[0]
    if node.op in ("Cast", "CastLike"):
        target = dtype_named(node.attrs["to"]) if node.op == "Cast" else node.value(1).dtype
        return Value.known(x, target) if target in _SIZE_DTYPES else None
    if node.op in ("ReduceProd", "ReduceSum") and x.ndim == 1:
        if node.attrs.get("noop_with_empty_axes"):
            return None
        total = b.simplify(math.prod(x) if node.op == "ReduceProd" else sum(x))
        shape = [1] * node.attrs.get("keepdims", 1)
        return Value.known(np.fromiter([total], object).reshape(shape), dtype)
    if node.op in _COMPARISONS:
        verdicts = _each(functools.partial(_decided, b, _COMPARISONS[node.op]), operands)
        return None if None in verdicts.ravel().tolist() else Value.known(verdicts, "bool")
    if node.op in _ON_SIZES and not node.attrs.get("fmod"):
        results = _each(lambda *each: b.simplify(_ON_SIZES[node.op](b, *each)), operands)
        return Value.known(results, dtype)
    return None


def _each(function: Callable[..., Any], operands: Sequence[Array]) -> Array:
    spread = np.broadcast_arrays(*operands)
    results = map(function, *(operand.flat for operand in spread))
    return np.fromiter(results, object).reshape(spread[0].shape)


def _decided(b: Builder, compare: Callable[..., Any], x: Size, y: Size) -> bool | None:
    condition = compare(x, y)
    return True if b.proves(condition) else False if b.refutes(condition) else None


def _truncdiv(b: Builder, x: Size, y: Size) -> Size:
    return x // y if b.proves(x >= 0) and b.proves(y > 0) else tirx.truncdiv(prim(x), prim(y))
