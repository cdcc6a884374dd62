"""Relax's layers and other dense operators, each as the one ONNX operator that it is."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from regraft.graph.attributes import normalised
from regraft.graph.value import Value, plain
from regraft.indexing.integers.algebra import total
from regraft.onnx_rewriting.emit import terms
from regraft.onnx_rewriting.emit.context import Context
from regraft.onnx_rewriting.emit.terms import Term, Unwritable, reshape, term
from regraft.tvm_helpers.expressions import TUPLE_ITEM

_CHANNELS_FIRST = ("NCW", "NCHW", "NCDHW", "OIW", "OIHW", "OIDHW")
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}


def _node(op: str, c: Context, value: Value, *inputs: Term, **attrs: Any) -> Term:
    """`op` on the first operand of `value`, and on more `inputs`."""
    return term(op, [c.operand(value.operands[0]), *inputs], value.shape, value.dtype, **attrs)


def _later_operands(c: Context, value: Value) -> list[Term]:
    return list(map(c.operand, value.operands[1:]))


def _require(condition: object, value: Value, what: str) -> None:
    if not condition:
        raise Unwritable(f"ONNX has no {value.op} {what}")


def _number(value: Value, at: int) -> Any:
    number = plain(value.operands[at].leaf, value.scope)
    _require(isinstance(number, int | float), value, "by a symbolic number")
    return number


def _clip(c: Context, value: Value) -> Term:
    bounds = (terms.constant(_number(value, at), value.dtype) for at in (1, 2))
    return _node("Clip", c, value, *bounds)


def _softplus(c: Context, value: Value) -> Term:
    _require(value.attrs["beta"] == 1 and value.attrs["threshold"] >= 20, value, "with a slope")
    return _node("Softplus", c, value)


def _prelu(c: Context, value: Value) -> Term:
    (slopes,), axis = _later_operands(c, value), normalised(value, "axis")
    trailing = [1] * (len(value.shape) - axis - 1)
    return _node("PRelu", c, value, reshape(slopes, [*slopes.shape, *trailing]))


def _window(value: Value, *layouts: str) -> dict[str, Any]:
    is_usual = all(normalised(value, name) in _CHANNELS_FIRST for name in (*layouts, "out_layout"))
    _require(is_usual and value.dtype == value.operands[0].dtype, value, "in this layout or dtype")
    names = {"strides": "strides", "pads": "padding", "dilations": "dilation"}
    attrs = {ours: normalised(value, theirs) for ours, theirs in names.items()}
    return {name: x for name, x in attrs.items() if name == "pads" or set(x) != {1}}


def _convolution(c: Context, value: Value) -> Term:
    attrs = _window(value, "data_layout", "kernel_layout")
    return _node("Conv", c, value, *_later_operands(c, value), group=value.attrs["groups"], **attrs)


def _transposed_convolution(c: Context, value: Value) -> Term:
    _require(value.attrs["kernel_layout"].startswith("IO"), value, "in this layout")
    attrs = _window(value, "data_layout") | {"output_padding": normalised(value, "output_padding")}
    return _node(
        "ConvTranspose", c, value, *_later_operands(c, value), group=value.attrs["groups"], **attrs
    )


def _pool(op: str, c: Context, value: Value) -> Term:
    _require(not value.attrs["ceil_mode"], value, "that rounds up in the same way")
    attrs = _window(value, "layout") | {"kernel_shape": normalised(value, "pool_size")}
    if op == "AveragePool":
        attrs["count_include_pad"] = int(value.attrs["count_include_pad"])
    return _node(op, c, value, **attrs)


def _global_pool(c: Context, value: Value) -> Term:
    is_global = value.attrs["layout"] in _CHANNELS_FIRST and set(value.shape[2:]) == {1}
    _require(is_global, value, "to more than one element")
    return _node("GlobalAveragePool", c, value)


def _norm(op: str, c: Context, value: Value) -> Term:
    axes, rank = normalised(value, "axes"), len(value.shape)
    _require(axes == tuple(range(rank - len(axes), rank)), value, "over these axes")
    _require(all(value.attrs.get(x, True) for x in ("center", "scale")), value, "without weights")
    attrs = {"stash_type": 11} if value.dtype == "float64" else {}
    epsilon = value.attrs["epsilon"]
    return _node(op, c, value, *_later_operands(c, value), axis=axes[0], epsilon=epsilon, **attrs)


def _pad(c: Context, value: Value) -> Term:
    widths, mode = value.attrs["pad_width"], value.attrs["pad_mode"]
    _require(mode in _PAD_MODES, value, f"in the mode {mode}")
    pads = terms.constant([*widths[::2], *widths[1::2]])
    fill = terms.constant(value.attrs["pad_value"], value.dtype)
    return _node("Pad", c, value, pads, fill, mode=_PAD_MODES[mode])


def _tile(c: Context, value: Value) -> Term:
    x, repeats = c.operand(value.operands[0]), normalised(value, "repeats")
    x = reshape(x, [*[1] * (len(repeats) - len(x.shape)), *x.shape])
    return term("Tile", [x, terms.constant(repeats)], value.shape, value.dtype)


def _triangle(c: Context, value: Value) -> Term:
    diagonal = terms.number(value.attrs["k"])
    return _node("Trilu", c, value, diagonal, upper=int(value.op == "triu"))


def _position(op: str, c: Context, value: Value) -> Term:
    axis, keepdims = normalised(value, "axis"), int(value.attrs["keepdims"])
    _require(axis is not None and value.dtype == "int64", value, "without an axis")
    return _node(op, c, value, axis=axis, keepdims=keepdims)


def _shift(direction: str, c: Context, value: Value) -> Term:
    return terms.elementwise("BitShift", *map(c.operand, value.operands), direction=direction)


def _einsum(c: Context, value: Value) -> Term:
    operands = list(map(c.operand, value.operands[0].operands))
    return term("Einsum", operands, value.shape, value.dtype, equation=value.attrs["subscripts"])


def _part_of_split(c: Context, value: Value) -> Term:
    (split,) = value.operands
    _require(split.op == "split", split, "that gives a tuple")
    axis, index = normalised(split, "axis"), value.attrs["index"]
    earlier: Sequence[Any] = [split.scope.shape(each) for each in split.ty.fields[:index]]
    start = total(shape[axis] for shape in earlier)
    return terms.sliced(c.operand(split.operands[0]), axis, start, value.shape[axis])


LAYERS: dict[str, Callable[[Context, Value], Term]] = {
    TUPLE_ITEM: _part_of_split,
    "argmax": partial(_position, "ArgMax"),
    "argmin": partial(_position, "ArgMin"),
    "clip": _clip,
    "einsum": _einsum,
    "left_shift": partial(_shift, "LEFT"),
    "right_shift": partial(_shift, "RIGHT"),
    "tile": _tile,
    "tril": _triangle,
    "triu": _triangle,
    "nn.gelu_tanh": lambda c, value: _node("Gelu", c, value, approximate="tanh"),
    "nn.layer_norm": partial(_norm, "LayerNormalization"),
    "nn.leakyrelu": lambda c, value: _node("LeakyRelu", c, value, alpha=value.attrs["alpha"]),
    "nn.pad": _pad,
    "nn.prelu": _prelu,
    "nn.rms_norm": partial(_norm, "RMSNormalization"),
    "nn.softplus": _softplus,
    **{f"nn.conv{rank}d": _convolution for rank in (1, 2, 3)},
    **{f"nn.conv{rank}d_transpose": _transposed_convolution for rank in (1, 2, 3)},
    **{f"nn.max_pool{rank}d": partial(_pool, "MaxPool") for rank in (1, 2, 3)},
    **{f"nn.avg_pool{rank}d": partial(_pool, "AveragePool") for rank in (1, 2, 3)},
    **{f"nn.adaptive_avg_pool{rank}d": _global_pool for rank in (1, 2, 3)},
}
