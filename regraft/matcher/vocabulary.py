"""The functions that make patterns."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm

from regraft.graph.operators import TAKE_A_TUPLE, TAKE_OPERANDS, find_operator, operator_names
from regraft.matcher.engine.association import Regrouped
from regraft.matcher.engine.attributes import as_attribute_pattern
from regraft.matcher.engine.calls import Call
from regraft.matcher.engine.captures import Capture, Wildcard
from regraft.matcher.engine.constants import Constant
from regraft.matcher.engine.logic import Either
from regraft.matcher.engine.structure import UNBOUNDED, Chain, Together
from regraft.matcher.operands import as_node, callee_node, node_of, shape_node
from regraft.matcher.pattern import Pattern
from regraft.tvm_helpers.expressions import TUPLE, TUPLE_ITEM

Wrap = Callable[[Pattern], Pattern]


def wildcard() -> Pattern:
    """Any value, attribute or array element."""
    return Pattern(Wildcard())


def capture(name: str, pattern: Any = None) -> Pattern:
    """A value, attribute or array element that matches `pattern`, handed to a rule as `name`.

    Everything captured under one name must agree.
    """
    if isinstance(pattern, Pattern):
        return pattern.named(name)
    return Pattern(Capture(name, None if pattern is None else as_attribute_pattern(pattern)))


def is_op(name: str | tvm.ir.Op, *others: str) -> Pattern:
    """A call of an operator, or of one of several. Call the pattern to give its operands."""
    first = str(name.name) if isinstance(name, tvm.ir.Op) else name
    calls = tuple(Call(find_operator(each)) for each in (first, *others))
    return Pattern(Either(calls) if others else calls[0])


class Operators:
    """`op.mean(x, axis=1)` is `is_op("mean")(x).has_attr({"axis": 1})`; so is `op.nn.relu(x)`."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix

    @property
    def onnx(self) -> "OnnxOperators":
        return OnnxOperators()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        full = self._prefix + name
        try:
            return is_op(full)
        except ValueError as error:
            if any(each.startswith(f"{full}.") for each in operator_names()):
                return Operators(f"{full}.")
            raise AttributeError(str(error)) from None


class OnnxOperators:
    """`op.onnx.Relu(x)`, or in another domain `op.onnx("com.microsoft").Gelu(x)`."""

    def __init__(self, domain: str = "") -> None:
        self._domain = domain

    def __call__(self, domain: str) -> "OnnxOperators":
        return OnnxOperators(domain)

    def __getattr__(self, name: str) -> Pattern:
        from regraft.graph.onnx.schemas import find_onnx_operator  # onnx is slow to import.

        if name.startswith("_"):
            raise AttributeError(name)
        if name == "Constant" and not self._domain:
            raise AttributeError("is_const() matches a Constant node, and an initialiser too")
        try:
            return Pattern(Call(find_onnx_operator(name, self._domain)))
        except ValueError as error:
            raise AttributeError(str(error)) from None


op = Operators()


def is_call(name: Any, *operands: Any) -> Pattern:
    """A call of the kernel, packed function or Relax function of this name, unless it is in place.

    `name` can be an attribute pattern. Without `operands`, they can be anything.
    """
    callee, arguments = Pattern(callee_node(name)), list(operands or [...])
    in_a_tuple, one_by_one = (
        is_op(*(each for each in names if "inplace" not in each))
        for names in (TAKE_A_TUPLE, TAKE_OPERANDS)
    )
    return in_a_tuple(callee, arguments) | one_by_one(callee, *arguments)


def is_tuple(fields: Sequence[Any] | None = None) -> Pattern:
    return is_op(TUPLE) if fields is None else Pattern(as_node(list(fields)))


def is_tuple_get_item(of: Any, index: Any = None) -> Pattern:
    return is_op(TUPLE_ITEM)(of, index=wildcard() if index is None else index)


def is_const(
    value: Any = None, *, rtol: float = 0, atol: float = 0, computed: bool = False
) -> Pattern:
    """Any constant tensor, one equal to an array, or one whose elements all equal a number.

    NaN equals NaN, and -0.0 does not equal 0.0: `x + -0.0` is `x`, but `x + 0.0` is not. The
    tolerances are those of `numpy.allclose`. With `computed`, whatever `fold` can evaluate counts.
    """
    wanted = None if value is None else np.asarray(value)
    if wanted is not None and wanted.dtype.kind in "OSU":
        raise TypeError(f"is_const takes a number or an array; to capture, use .named({value!r})")
    if min(rtol, atol) < 0 or (wanted is None and (rtol or atol)):
        raise ValueError("a tolerance is not negative, and needs a value to compare with")
    return Pattern(Constant(wanted, rtol, atol, computed))


def is_shape(*sizes: Any) -> Pattern:
    """A shape as an operand, such as that of a reshape. Sizes are as in `has_shape`."""
    return Pattern(shape_node(sizes))


def optional(wrap: Wrap, inner: Any) -> Pattern:
    """`wrap(inner)`, or else just `inner`: `optional(op.nn.relu, x)`."""
    pattern = Pattern(as_node(inner))
    return wrap(pattern) | pattern


def repeated(wrap: Wrap, inner: Any, at_least: int = 1, at_most: int | None = None) -> Pattern:
    """`wrap(wrap(... wrap(inner)))`, the longest chain first. Names must agree across links."""
    if at_least < 0 or (at_most is not None and at_most < at_least):
        raise ValueError(f"a chain cannot have at least {at_least} and at most {at_most} links")
    below = wildcard()
    limit = UNBOUNDED if at_most is None else at_most
    return Pattern(Chain(node_of(wrap(below)), below.node, as_node(inner), at_least, limit))


def any_association(pattern: Pattern) -> Pattern:
    """`pattern`, with the terms of each sum and product in it grouped and ordered in any way.

    One that has a name or a condition of its own stays one term.
    """
    return Pattern(Regrouped(node_of(pattern)))


def together(first: Pattern, *others: Pattern) -> Pattern:
    """Several different roots, each of which shares a name or a pattern with an earlier one."""
    roots = tuple(map(node_of, (first, *others)))
    shared = roots[0].always_binds()
    for other in roots[1:]:
        if shared.isdisjoint(other.always_binds()):
            raise ValueError(
                f"{other} shares no value with the roots before it; "
                "use one wildcard or name in both"
            )
        shared |= other.always_binds()
    return Pattern(Together(roots))
