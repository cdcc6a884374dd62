"""Builds new values: `build.permute_dims(x, axes)` is `relax.op.permute_dims` on `Value`s."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from regraft.graph.conditions import outside_user_code, unwrapped
from regraft.graph.graph import unattached
from regraft.graph.kernels import declare_kernel
from regraft.graph.operators import COMMUTATIVE, unknown_name
from regraft.graph.sizes import SizeContext, to_expr
from regraft.graph.value import INPUT, Value, in_dtype, matched_root
from regraft.indexing.integers.algebra import Expression, Index
from regraft.indexing.integers.nonlinear import BEYOND_ANY_SIZE
from regraft.tvm_helpers.expressions import (
    CONSTANT,
    LITERAL,
    TUPLE,
    identity,
    put_together,
    take_apart,
)
from regraft.tvm_helpers.tensors import tensor_of

_TAKE_NUMBERS = {
    **dict.fromkeys(COMMUTATIVE, 0),
    **dict.fromkeys(("subtract", "divide", "floor_divide", "mod", "floor_mod", "power"), 0),
    **dict.fromkeys(("less", "less_equal", "greater", "greater_equal"), 0),
    **dict.fromkeys(("left_shift", "right_shift", "ewise_fma"), 0),
    "where": 1,
}
"""For each operator whose operands have one dtype, the first of those operands."""


class Builder:
    """`relax.op`, or one of its namespaces or functions, taking and returning `Value`s."""

    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped
        self._numbers_from = _TAKE_NUMBERS.get(getattr(wrapped, "__name__", ""))

    def __getattr__(self, name: str) -> "Builder":
        if name.startswith("_") or not hasattr(self._wrapped, name):
            raise AttributeError(unknown_name("operator", name, dir(self._wrapped)))
        setattr(self, name, inner := Builder(getattr(self._wrapped, name)))
        return inner

    @functools.cached_property
    def onnx(self) -> Any:
        """The builder of ONNX's operators. It is made at first use, as onnx is slow to import."""
        from regraft.graph.onnx.building.build import OnnxBuilder

        return OnnxBuilder()

    def __call__(self, *args: Any, **attrs: Any) -> Value:
        if (first := self._numbers_from) is not None:
            args = (*args[:first], *_as_tensors(args[first:]))
        return apply(self._wrapped, *args, **attrs)

    @staticmethod
    def reshape(x: Value, shape: Any) -> Value:
        """Reshapes `x`. A 0 copies the operand's length, as in Relax, unless `x` is empty."""
        sizes = unwrapped(shape) if isinstance(shape, list | tuple) else ()
        if 0 not in sizes or -1 in sizes or 0 not in (x.known_shape or ()):
            return apply(relax.op.reshape, x, shape)
        operator = tvm.ir.Op.get("relax.reshape")
        return apply(lambda x, sizes: relax.Call(operator, [x, relax.ShapeExpr(sizes)]), x, sizes)

    @staticmethod
    def strided_slice(x: Value, axes: Any, begin: Any, end: Any, *args: Any, **attrs: Any) -> Value:
        """Slices `x`. A huge bound is clamped to its axis, since TVM's sizes would overflow."""
        shape = x.known_shape if isinstance(x, Value) else None
        are_lists = all(isinstance(each, list | tuple) for each in (axes, begin, end))
        if shape and are_lists and len(axes) == len(begin) == len(end):
            sizes = [shape[axis] for axis in axes]
            begin, end = (list(map(_within, bounds, sizes)) for bounds in (begin, end))
        return apply(relax.op.strided_slice, x, axes, begin, end, *args, **attrs)

    @staticmethod
    def call_te(compute: Callable[..., Any], *args: Any, **attrs: Any) -> Value:
        """A call of the kernel that a TE `compute` gives for these operands, as they are shaped."""
        name = re.sub(r"\W", "", getattr(compute, "__name__", "kernel"))

        def call(*args: Any, **attrs: Any) -> relax.Expr:
            kernel, operands, types = relax.utils.gen_call_tir_inputs(compute, *args, **attrs)
            return relax.call_tir(declare_kernel(kernel, name), operands, types)

        return apply(call, *args, **attrs)

    @staticmethod
    def const(data: Any, dtype: str | None = None) -> Value:
        if (root := matched_root.get()) and root.is_onnx:
            from regraft.graph.onnx.building.operands import constant

            return constant(data, dtype)
        if isinstance(data, np.ndarray) and data.dtype.name == str(dtype) and data.dtype.isnative:
            expr = relax.const(tensor_of(data))  # It would copy an array twice.
        else:
            expr = relax.const(np.asarray(data), dtype) if dtype else relax.const(data)
        return Value(CONSTANT, [], expr, None, SizeContext())

    @staticmethod
    def tuple(fields: Sequence[Value]) -> Value:
        return apply(relax.Tuple, fields)

    @staticmethod
    def tuple_item(values: Value, index: int) -> Value:
        return apply(relax.TupleGetItem, values, index)


build = Builder(relax.op)


def _within(bound: Any, size: Index) -> Any:
    if isinstance(size, int) or not isinstance(bound, int) or abs(bound) < BEYOND_ANY_SIZE:
        return bound
    return size if bound > 0 else -size - 1


def _as_tensors(operands: Sequence[Any]) -> Sequence[Any]:
    """Numbers, arrays and symbolic sizes as tensors of the other operands' dtype."""
    tensors = [each for each in operands if isinstance(each, Value)]
    if len(tensors) in (0, len(operands)):
        return operands
    return [_as_tensor(each, tensors[0].dtype) for each in operands]


def _as_tensor(item: Any, dtype: str) -> Any:
    if isinstance(item, Expression):
        return build.astype(build.reshape(build.arange(item, item + 1, 1, "int64"), ()), dtype)
    if not isinstance(item, int | float | np.ndarray | np.generic):
        return item
    return build.const(in_dtype(item, dtype), dtype)


@outside_user_code
def apply(function: Any, *args: Any, **attrs: Any) -> Value:
    """Call a function on Relax expressions with `Value`s in their place."""
    known: dict[int, Value] = {}
    operands = _unwrapped(args, known)
    expr = function(*operands, **{name: _unwrapped(each, known) for name, each in attrs.items()})
    scope = best_scope(known.values())
    return _from_expr(expr, known, scope or SizeContext([_NO_SCOPE.typed(expr).ty]))


_NO_SCOPE = SizeContext()


def _unwrapped(item: Any, known: dict[int, Value]) -> Any:
    """`item` in TVM's terms. Each value in it is noted in `known`."""
    if isinstance(item, Value):
        if item.is_onnx:
            raise TypeError(f"{item} is in an ONNX graph; build on it with build.onnx")
        known[identity(item.leaf)] = item
        return item.leaf
    if isinstance(item, list | tuple):
        return type(item)(_unwrapped(each, known) for each in item)
    if isinstance(item, tirx.PrimFunc):
        return declare_kernel(item)
    return to_expr(item) if isinstance(item, Expression) else item


def _from_expr(expr: relax.Expr, known: dict[int, Value], scope: SizeContext) -> Value:
    if value := known.get(identity(expr)):
        return value
    if isinstance(expr, relax.Var):
        if not tvm.ir.is_prim_expr(expr):
            raise ValueError(f"`{expr.name}` is a Relax variable; pass the Value that it names")
        return Value(LITERAL, [], expr, None, scope)
    op, args = take_apart(expr)
    inputs = [_from_expr(arg, known, scope) for arg in args]
    leaves = [each.leaf for each in inputs]
    is_flat = list(map(identity, args)) == list(map(identity, leaves))
    typed = scope.typed(expr if is_flat else put_together(op, expr, args, leaves))
    var = None if op in (CONSTANT, LITERAL, TUPLE) else relax.DataflowVar("lv", typed.ty)
    known[identity(expr)] = value = Value(op, inputs, typed, var, scope)
    return value


def with_operands(value: Value, *operands: relax.Expr) -> relax.Expr:
    """The expression of `value` on other operands, with its type still to be inferred."""
    if value.op in (CONSTANT, LITERAL):
        return value.expr
    expr = put_together(value.op, value.expr, [], operands)
    if not isinstance(expr, relax.Call):
        return expr
    return relax.Call(expr.op, expr.args, expr.attrs, expr.ty_args, expr.span)


def best_scope(values: Iterable[Value]) -> SizeContext | None:
    """The scope of `values` that knows the most sizes. A constant's may know none."""
    return max((value.scope for value in values), key=lambda each: len(each.sizes), default=None)


def stand_ins(exprs: Sequence[relax.Expr]) -> list[Value]:
    """Wraps Relax expressions that belong to no graph as values, so that `build` takes them."""
    types = [_type_of(expr) for expr in exprs]
    scope = SizeContext(types)
    return [
        Value(CONSTANT, [], expr, None, scope)
        if take_apart(expr)[0] == CONSTANT
        else Value(INPUT, [], expr, relax.Var("operand", ty), scope)
        for expr, ty in zip(exprs, types, strict=True)
    ]


def _type_of(expr: relax.Expr) -> relax.Type:
    if not expr.ty.is_missing():
        return expr.ty
    scratch = relax.BlockBuilder()
    scratch._begin_binding_block()
    ty = scratch.normalize(expr).ty
    scratch._end_block()
    return ty


def nested_expr(value: Value) -> relax.Expr:
    """A value built on stand-ins, as one Relax expression for a `BlockBuilder` to emit."""
    exprs: dict[Value, relax.Expr] = {}
    for each in unattached(value):
        operands = [exprs[operand] for operand in each.inputs]
        exprs[each] = put_together(each.op, each.expr, [], operands) if operands else each.expr
    return exprs[value]
