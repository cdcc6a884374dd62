"""Writes one Relax value as ONNX, given its operands."""

from collections.abc import Callable
from functools import partial

from regraft.describing.indexed import Indexed, as_value
from regraft.describing.uniform import only_element
from regraft.describing.views import is_reshape, view_of, viewed
from regraft.graph.attributes import normalised
from regraft.graph.sizes import is_integer
from regraft.graph.value import MATCH_CAST, Value
from regraft.indexing.operations import Scatter
from regraft.indexing.tensors.axes import along_axes
from regraft.onnx_rewriting.emit import terms
from regraft.onnx_rewriting.emit.context import Context
from regraft.onnx_rewriting.emit.layers import LAYERS
from regraft.onnx_rewriting.emit.reads import write_gather
from regraft.onnx_rewriting.emit.terms import Term, Unwritable, elementwise, reshape, term
from regraft.onnx_rewriting.emit.writes import write_scatter
from regraft.tvm_helpers.expressions import TUPLE

_ELEMENTWISE = {
    **{name: name.capitalize() for name in ("abs", "add", "ceil", "equal", "erf", "exp", "floor")},
    **{name: name.capitalize() for name in ("greater", "less", "log", "round", "sigmoid", "sign")},
    **{name: name.capitalize() for name in ("sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"logical_{name}": name.capitalize() for name in ("and", "not", "or", "xor")},
    **{f"bitwise_{name}": f"Bitwise{name.capitalize()}" for name in ("and", "not", "or", "xor")},
    **{name: name.capitalize() for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh")},
    "nn.selu": "Selu",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "negative": "Neg",
    "minimum": "Min",
    "maximum": "Max",
    "isnan": "IsNaN",
    "isinf": "IsInf",
    "greater_equal": "GreaterOrEqual",
    "less_equal": "LessOrEqual",
    "nn.relu": "Relu",
    "nn.gelu": "Gelu",
}
_REDUCTIONS = ("max", "mean", "min", "prod", "sum")


def write_value(c: Context, value: Value) -> Term:
    if value.known_shape is None:
        raise Unwritable(f"the shape of a {value.op} is not known")
    if value.array is not None:
        return terms.constant(value.array, value.dtype)
    if 0 in value.shape:
        return terms.expand(terms.constant(0, value.dtype), value.shape)
    if isinstance(value, Indexed):
        operation = along_axes(value.operation)
        if isinstance(operation, Scatter):
            return write_scatter(c, operation)
        return write_gather(c, operation)
    if is_reshape(value):
        return reshape(c.operand(as_value(viewed(value))), value.shape)
    if view := view_of(value):
        return write_gather(c, along_axes(view))
    if (fill := only_element(value)) not in (None, value):
        return terms.expand(reshape(c.operand(as_value(fill)), ()), value.shape)
    if value.op in _ELEMENTWISE:
        return elementwise(_ELEMENTWISE[value.op], *_operands(c, value))
    if value.op in _OTHERS:
        return _OTHERS[value.op](c, value)
    raise Unwritable(f"there is no way to write Relax's {value.op} as ONNX")


def _operands(c: Context, value: Value) -> list[Term]:
    first = value.operands[0]
    return list(map(c.operand, first.operands if first.op == TUPLE else value.operands))


def _checked_cast(c: Context, value: Value) -> Term:
    """A `match_cast` as a reshape: the sizes agree in every run that the model accepts."""
    source = value
    while source.op == MATCH_CAST and (source is value or source.known_shape is None):
        source = source.operands[0]
    return reshape(c.operand(source), value.shape)


def _arange(c: Context, value: Value) -> Term:
    start, _, step = (each.leaf for each in value.operands)
    if not (is_integer(start) and is_integer(step)):
        raise Unwritable("an arange of floats may round differently")
    first, (length,) = value.scope.index(start), value.shape
    if length == 1:
        return terms.cast(terms.sizes([first]), value.dtype)
    steps = terms.ramp(length, value.scope.index(step))
    moved = steps if first == 0 else elementwise("Add", steps, terms.number(first))
    return terms.cast(moved, value.dtype)


def _integers(c: Context, value: Value) -> list[Term]:
    if "int" not in value.dtype:
        raise Unwritable(f"ONNX has no {value.op} of floats")
    return _operands(c, value)


def _floor_divide(c: Context, value: Value) -> Term:
    x, y = _integers(c, value)
    return elementwise("Div", elementwise("Sub", x, elementwise("Mod", x, y)), y)


def _stack(c: Context, value: Value) -> Term:
    axis = normalised(value, "axis")
    shape = terms.with_size(value.shape, axis, 1)
    return terms.concat([reshape(part, shape) for part in _operands(c, value)], axis)


def _along_axis(value: Value) -> int:
    if (axis := normalised(value, "axis")) is None:
        raise Unwritable(f"ONNX has no {value.op} without an axis")
    return int(axis)


def _cumsum(c: Context, value: Value) -> Term:
    x = terms.cast(c.operand(value.operands[0]), value.dtype)
    attrs = {"exclusive": 1} if value.attrs.get("exclusive") else {}
    return term("CumSum", [x, terms.constant(_along_axis(value))], x.shape, x.dtype, **attrs)


def _softmax(op: str, c: Context, value: Value) -> Term:
    axis = _along_axis(value)
    if c.opset < 13 and axis != len(value.shape) - 1:
        raise Unwritable(f"before opset 13, {op} flattens the axes after its own")
    return term(op, _operands(c, value), value.shape, value.dtype, axis=axis)


def _reduce(c: Context, value: Value) -> Term:
    (x,) = _operands(c, value)
    axes = value.attrs["axis"]
    axes = tuple(range(len(x.shape))) if axes is None else axes
    if not axes:
        return x
    op, keepdims = f"Reduce{value.op.capitalize()}", int(value.attrs["keepdims"])
    return term(op, [x], value.shape, value.dtype, axes=axes, keepdims=keepdims)


def _matmul(c: Context, value: Value) -> Term:
    operands = [terms.cast(x, value.dtype) for x in _operands(c, value)]
    return term("MatMul", operands, value.shape, value.dtype)


def _silu(c: Context, value: Value) -> Term:
    (x,) = _operands(c, value)
    return elementwise("Mul", x, elementwise("Sigmoid", x))


_OTHERS: dict[str, Callable[[Context, Value], Term]] = {
    MATCH_CAST: _checked_cast,
    "arange": _arange,
    "astype": lambda c, value: terms.cast(c.operand(value.operands[0]), value.dtype),
    "concat": lambda c, value: terms.concat(_operands(c, value), _along_axis(value)),
    "cumsum": _cumsum,
    "floor_divide": _floor_divide,
    "floor_mod": lambda c, value: elementwise("Mod", *_integers(c, value)),
    "matmul": _matmul,
    "mod": lambda c, value: elementwise("Mod", *_operands(c, value), fmod=1),
    "nn.log_softmax": partial(_softmax, "LogSoftmax"),
    "nn.silu": _silu,
    "nn.softmax": partial(_softmax, "Softmax"),
    "not_equal": lambda c, value: elementwise("Not", elementwise("Equal", *_operands(c, value))),
    "rsqrt": lambda c, value: elementwise("Reciprocal", elementwise("Sqrt", *_operands(c, value))),
    "square": lambda c, value: elementwise("Mul", *_operands(c, value) * 2),
    "stack": _stack,
    "where": lambda c, value: elementwise("Where", *_operands(c, value)),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **LAYERS,
}
