"""The elements of a value that is computed from constants alone."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regraft.graph.attributes import normalised
from regraft.graph.graph import in_order
from regraft.graph.sizes import static
from regraft.graph.value import Value, plain
from regraft.tvm_helpers.expressions import ALIAS, CONSTANT, LITERAL, TUPLE

FILLS = {"zeros": 0, "zeros_like": 0, "ones": 1, "ones_like": 1}
FULLS = ("full", "full_like")
_MOST_STEPS = 64

Array = NDArray[Any]


def _filled(value: Value, element: Any) -> Array:
    return np.broadcast_to(np.asarray(element).astype(value.dtype), _shape(value))


def _shape(value: Value) -> Any:
    return value.shape


def _sliced(value: Value, x: Array, *_: Any) -> Array:
    key = [slice(None)] * x.ndim
    parts = (normalised(value, name) for name in ("axes", "begin", "end", "strides"))
    for axis, *bounds in zip(*parts, strict=True):
        key[axis] = slice(*bounds)
    return x[tuple(key)]


def _reshaped(value: Value, x: Array, *_: Any) -> Array:
    return x.reshape(_shape(value))


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *operands: function(*operands)


# Only operators whose every bit IEEE 754 prescribes, so that folding changes no result.
_EVALUATORS: dict[str, Callable[..., Any]] = {
    ALIAS: lambda _, x: x,
    TUPLE: lambda _, *fields: fields,
    LITERAL: lambda value: plain(value.leaf, value.scope),
    CONSTANT: lambda value: value.array,
    **dict.fromkeys(FILLS, lambda value, _: _filled(value, FILLS[value.op])),
    **dict.fromkeys(FULLS, lambda value, _, element: _filled(value, element)),
    **dict.fromkeys(("reshape", "flatten", "squeeze", "expand_dims"), _reshaped),
    **{
        name: _elementwise(getattr(np, name))
        for name in ("add", "subtract", "multiply", "divide", "negative", "abs", "sqrt", "square")
    },
    "arange": lambda value, start, _, step: start + step * np.arange(_shape(value)[0]),
    "astype": lambda _, x: x,
    "broadcast_to": lambda value, x, _: np.broadcast_to(x, _shape(value)),
    "concat": lambda value, parts: np.concatenate(parts, normalised(value, "axis")),
    "flip": lambda value, x: np.flip(x, normalised(value, "axis")),
    "permute_dims": lambda value, x: x.transpose(normalised(value, "axes")),
    "strided_slice": _sliced,
    "tril": lambda _, x, k: np.tril(x, k),
    "triu": lambda _, x, k: np.triu(x, k),
}
_VIEWS = (
    *("astype", "broadcast_to", "expand_dims", "flatten", "flip", "match_cast", "permute_dims"),
    *("reshape", "squeeze", "strided_slice"),
)
_READ_ONLY_A_SHAPE = ("zeros_like", "ones_like", "full_like")


def _sources(value: Value) -> list[Value]:
    return value.inputs[1:] if value.op in _READ_ONLY_A_SHAPE else value.inputs


def _can_evaluate(value: Value) -> bool:
    if value.op == LITERAL:
        number = plain(value.leaf, value.scope)
        parts = number if isinstance(number, tuple) else [number]
        return all(isinstance(part, int | float) for part in parts)
    if value.op in (TUPLE, ALIAS) or value.op not in _EVALUATORS:
        return value.op in _EVALUATORS
    if static(value.known_shape) is None:
        return False
    is_float = "float" in value.dtype
    return not is_float if value.op == "arange" else is_float or value.op != "divide"


def steps_to(
    value: Value,
    can_evaluate: Callable[[Value], bool] = _can_evaluate,
    sources: Callable[[Value], list[Value]] = _sources,
) -> list[Value]:
    """The values that go into `value`, in order, and itself; or none, if one cannot be folded."""
    reached = [value]
    for each in reached:
        if not can_evaluate(each) or len(reached) > _MOST_STEPS:
            return []
        reached += [source for source in sources(each) if source not in reached]
    return list(in_order([value], skip=lambda each: each not in reached))


def is_foldable(value: Value) -> bool:
    if value.is_onnx:
        return fold(value) is not None
    return value.rank is not None and bool(steps_to(value))


@functools.singledispatch
def fold(value: Value) -> Array | None:
    """The elements of a constant, or of a fill, a view or simple arithmetic of constants.

    The array is read-only. For any other value, the result is None.
    """
    if value.rank is None or not (steps := steps_to(value)):
        return None
    results: dict[Value, Any] = {}
    with np.errstate(all="ignore"):
        for step in steps:
            result = _EVALUATORS[step.op](step, *map(results.get, step.inputs))
            results[step] = result if step.rank is None else np.asarray(result, step.dtype)
    array: Array = results[value].view()
    array.flags.writeable = False
    return array


@functools.singledispatch
def fill_of(value: Value) -> Array | None:
    """The one element of a fill or of a view of one, whose shape may be symbolic."""
    source, dtypes = value, [value.dtype]
    while source.op in _VIEWS:
        source = source.operands[0]
        dtypes.append(source.dtype)
    if source.op in FILLS:
        fill: Array | None = np.asarray(FILLS[source.op])
    else:
        fill = fold(source.operands[-1] if source.op in FULLS else source)
    if fill is None or fill.size != 1 or not all(dtypes):
        return None
    return functools.reduce(np.ndarray.astype, reversed(dtypes), fill.reshape(()))
