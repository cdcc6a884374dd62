"""`Pattern`: the methods and operators that make larger patterns of smaller ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from regraft.graph.conditions import proved, unwrapped
from regraft.graph.operators import find_operator
from regraft.graph.sizes import as_type
from regraft.graph.value import FENCE, Value
from regraft.matcher.advice import Advising
from regraft.matcher.engine.attributes import as_attribute_pattern
from regraft.matcher.engine.calls import Call, operator_sets
from regraft.matcher.engine.captures import Capture, Derived, Tested
from regraft.matcher.engine.logic import Both, Either, Not
from regraft.matcher.engine.node import USE_COUNT, Handle
from regraft.matcher.engine.omissions import Omissible
from regraft.matcher.engine.state import Declined, State
from regraft.matcher.match import Match
from regraft.matcher.operands import as_sizes, called, having, node_of
from regraft.tvm_helpers.expressions import TUPLE_ITEM

_Operator = Callable[["Pattern", Any], "Pattern"]


def _call(name: str, *operands: Any) -> Pattern:
    return Pattern(called(Call(find_operator(name), is_infix=True), operands, {}))


def _binary(name: str) -> tuple[_Operator, _Operator]:
    """A Python operator, and its reflection."""
    return (lambda a, b: _call(name, a, b)), (lambda a, b: _call(name, b, a))


class Pattern(Advising, Handle):
    """Matches a value. One pattern object used in two places matches the same value in both."""

    __array_ufunc__ = None  # Or NumPy would take `array * pattern` element by element.

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("subtract")
    __mul__, __rmul__ = _binary("multiply")
    __truediv__, __rtruediv__ = _binary("divide")
    __floordiv__, __rfloordiv__ = _binary("floor_divide")
    __pow__, __rpow__ = _binary("power")
    __matmul__, __rmatmul__ = _binary("matmul")

    def __neg__(self) -> Pattern:
        return _call("negative", self)

    __iter__ = None  # Or Python would take a pattern for an endless list of its items.

    def __getitem__(self, index: int) -> Pattern:
        """One of several outputs. A node whose other outputs are unused is its own first."""
        item = Pattern(Call(find_operator(TUPLE_ITEM)))(self, index=index)
        if index != 0 or "ONNX" not in operator_sets(self.node):
            return item
        return item | self.where(lambda value: not value.is_tuple, "having one output")

    def __or__(self, other: Pattern | None) -> Pattern:
        if other is None:
            return Pattern(Omissible(self.node))
        return Pattern(Either((self.node, node_of(other))))

    def __and__(self, other: Pattern) -> Pattern:
        return Pattern(Both(self.node, node_of(other)))

    def __invert__(self) -> Pattern:
        return Pattern(Not(self.node))

    def __call__(self, *operands: Any, **attrs: Any) -> Pattern:
        """A call of this operator, or of one of these, with these operands and attributes."""
        return Pattern(called(self.node, operands, attrs))

    def has_attr(self, attrs: Mapping[str, Any] | None = None, /, **more: Any) -> Pattern:
        """Attributes, compared by meaning. Each is a value or an attribute pattern."""
        return Pattern(self.node.has_attr({**(attrs or {}), **more}))

    def ignoring(self, *attrs: str) -> Pattern:
        """Let a rule match whatever these attributes are; with no names, whatever any are."""
        return Pattern(self.node.ignoring(*attrs))

    def has_dtype(self, dtype: Any) -> Pattern:
        return Pattern(having(self.node, "dtype", lambda value: value.dtype or None, dtype))

    def has_ty(self, ty: Any) -> Pattern:
        """A value of this type, or of one that says more."""
        wanted = as_type(ty)
        return self.where(lambda value: wanted.is_base_of(value.ty), f"being a {wanted}")

    def has_rank(self, rank: Any) -> Pattern:
        return Pattern(having(self.node, "rank", lambda value: value.rank, rank))

    def has_shape(self, *shape: Any) -> Pattern:
        """Sizes, one by one or as a list. A string is a name to capture, or an expression."""
        return Pattern(having(self.node, "shape", lambda value: value.known_shape, as_sizes(shape)))

    def has_users(self, count: Any) -> Pattern:
        """How many calls use the value. The function's result counts as one."""
        return Pattern(having(self.node, USE_COUNT, _use_count, count))

    def used_once(self) -> Pattern:
        return self.has_users(1)

    def where(self, test: Callable[[Value], object], label: str | None = None) -> Pattern:
        """A value that passes `test`. `label` names the condition in a why-not."""
        label = label or str(getattr(test, "__name__", "a condition"))
        return Pattern(Tested(self.node, test, label))

    def named(self, name: str) -> Pattern:
        """Capture the matched value."""
        return Pattern(Capture(name, self.node))

    def deriving(
        self, read: Callable[[Match], Mapping[str, Any] | None], /, **parts: Any
    ) -> Pattern:
        """Match `parts` with what `read(match)` gives under their names: values or attributes.

        `read` sees the match so far, and may refuse it with `require`.
        """

        def read_state(root: Value, state: State) -> Mapping[str, Any] | None:
            match = Match((root,), tuple(dict.fromkeys(state.calls)), "", state.bound)
            found = proved(read, lambda: read(match), lambda _: True, (Declined,))
            return found and {name: unwrapped(each) for name, each in found.items()}

        wanted = tuple(
            (name, part.node if isinstance(part, Handle) else as_attribute_pattern(part))
            for name, part in parts.items()
        )
        return Pattern(Derived(self.node, read_state, wanted))

    def root_operators(self) -> frozenset[str] | None:
        """The operators that a matched value can have; None if it can have any."""
        return self.node.root_operators()

    def names(self) -> set[str]:
        """The names that a match can capture."""
        return self.node.names()

    @property
    def is_onnx(self) -> bool:
        return "ONNX" in operator_sets(self.node)


def require_pattern(item: object) -> Pattern:
    if len(operator_sets(node := node_of(item))) > 1:
        raise ValueError(f"{node} names operators of both Relax and ONNX, and no graph has both")
    return Pattern(node)


def _use_count(value: Value) -> int:
    """The number of users of `value`, including those behind a call with side effects."""
    while value.op == FENCE:
        value = value.operands[0]
    users, pending = set(), [value]
    while pending:
        found = pending.pop().users
        pending += [each for each in found if each.op == FENCE]
        users |= {each for each in found if each.op != FENCE}
    return len(users)
