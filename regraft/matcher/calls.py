"""Patterns for calls, tuples and constants."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np

from regraft.graph.operators import (
    COMMUTATIVE,
    Operator,
    find_operator,
    operator_names,
    unknown_name,
)
from regraft.graph.value import (
    CONSTANT,
    LITERAL,
    OPERANDS_READ_AS_ATTRIBUTES,
    TUPLE,
    TUPLE_ITEM,
    Value,
    plain,
)
from regraft.matcher.attributes import AttributePattern, as_attribute_pattern, names_in
from regraft.matcher.pattern import Either, Pattern, attribute_reader, match_reading
from regraft.matcher.sequences import Rest, match_in_order, may_fit
from regraft.matcher.state import State, States, show


@dataclass(frozen=True, eq=False)
class Call(Pattern):
    operator: Operator
    operands: tuple[Pattern | Rest, ...] | None = None
    attrs: tuple[tuple[str, AttributePattern], ...] = ()
    ignored: frozenset[str] = frozenset()
    origin: Call | None = field(default=None, repr=False)
    """The pattern that this one narrows. Both stand for the same value."""

    def _match(self, value: Value, state: State) -> States:
        if value.op != self.operator.name:
            state.miss(value, lambda: ("operator", value.op, self.operator.name))
            return
        entered = state.entering(value).binding((self.origin or self,), value)
        if entered is None:
            state.miss(value, lambda: ("", "another call", f"the same {self.operator.name} again"))
            return
        attrs = self.attrs + self._defaults if state.is_strict else self.attrs
        for after in self._match_operands(value, entered):
            yield from _match_attributes(attrs, value, after)

    def _match_operands(self, value: Value, state: State) -> States:
        patterns = self.operands
        if patterns is None:
            yield state
            return
        operands = value.operands[: self._tensor_count]
        if not may_fit(patterns, len(operands)):
            state.miss(value, lambda: ("operand count", len(operands), len(patterns)))
            return
        yield from match_in_order(patterns, operands, state, _match_operand)
        if value.op in COMMUTATIVE and operands[0] is not operands[1]:
            yield from match_in_order(patterns, operands[::-1], state, _match_operand)

    @cached_property
    def _tensor_count(self) -> int | None:
        """How many operands to match, if the pattern leaves the later ones to be attributes."""
        count, _ = OPERANDS_READ_AS_ATTRIBUTES.get(self.operator.name, (None, ()))
        return count if self.operands is not None and len(self.operands) == count else None

    @cached_property
    def unmentioned(self) -> list[str]:
        """The attributes that change the meaning, and that the pattern says nothing of."""
        mentioned = {name for name, _ in self.attrs} | self.ignored
        if self.operands is not None and self._tensor_count is None:
            count, names = OPERANDS_READ_AS_ATTRIBUTES.get(self.operator.name, (0, ()))
            has_rest = any(isinstance(operand, Rest) for operand in self.operands)
            mentioned |= set(names if has_rest else names[: len(self.operands) - count])
        return [name for name in self.operator.significant if name not in mentioned]

    @cached_property
    def _defaults(self) -> tuple[tuple[str, AttributePattern], ...]:
        defaults = self.operator.defaults
        return tuple(
            (name, _Default(as_attribute_pattern(defaults[name]))) for name in self.unmentioned
        )

    def children(self) -> Sequence[Pattern]:
        inner = [each.each if isinstance(each, Rest) else each for each in self.operands or ()]
        return [pattern for pattern in inner if pattern is not None]

    def root_operators(self) -> frozenset[str]:
        return frozenset([self.operator.name])

    def names(self) -> set[str]:
        return names_in([*(self.operands or ()), *(wanted for _, wanted in self.attrs)])

    def depth(self) -> int:
        return super().depth() + 1

    def always_binds(self) -> set[Hashable]:
        certain = [each for each in self.operands or () if isinstance(each, Pattern)]
        return {self, (self.origin or self,)}.union(*(each.always_binds() for each in certain))

    def __call__(self, *operands: Any, **attrs: Any) -> Pattern:
        if self.operands is not None:
            raise TypeError(
                f"the pattern {self} already has its operands; drop the second call, "
                "and match the pattern as it is"
            )
        patterns = tuple(map(_as_operand, operands)) or None
        return replace(self, operands=patterns, origin=None).has_attr(attrs)

    def has_attr(self, attrs: Mapping[str, Any] | None = None, /, **more: Any) -> Pattern:
        attrs = {**(attrs or {}), **more}
        added = tuple(
            (self._known(name), as_attribute_pattern(spec)) for name, spec in attrs.items()
        )
        return (
            replace(self, attrs=self.attrs + added, origin=self.origin or self) if attrs else self
        )

    def ignoring(self, *attrs: str) -> Pattern:
        ignored = self.ignored.union(map(self._known, attrs or self.operator.attributes))
        return replace(self, ignored=ignored, origin=self.origin or self)

    def _known(self, name: str) -> str:
        known = self.operator.attributes
        if name not in known:
            problem = unknown_name(f"attribute of {self.operator.name}", name, known)
            raise ValueError(f"{problem} (it has {', '.join(known) or 'none'})")
        return name

    def __str__(self) -> str:
        parts = [*map(str, self.operands or ()), *(f"{name}={spec}" for name, spec in self.attrs)]
        return f"{self.operator.name}({', '.join(parts)})"


def _match_operand(pattern: Pattern, value: Value, state: State) -> States:
    return pattern.match(value, state)


def _match_attributes(
    attrs: Sequence[tuple[str, AttributePattern]], value: Value, state: State
) -> States:
    if not attrs:
        yield state
        return
    name, wanted = attrs[0]
    for after in match_reading(wanted, name, attribute_reader(name)(value), value, state):
        yield from _match_attributes(attrs[1:], value, after)


@dataclass(frozen=True)
class _Default(AttributePattern):
    default: AttributePattern

    def match_attribute(self, reading: Any, state: State) -> States:
        return self.default.match_attribute(reading, state)

    def __str__(self) -> str:
        return f"the default, {self.default}, as the rule neither captures nor ignores it"


@dataclass(frozen=True, eq=False)
class Constant(Pattern):
    wanted: Any = None

    def _match(self, value: Value, state: State) -> States:
        found = _constant_of(value) if self.wanted is not None else None
        if found is None and (self.wanted is not None or value.op != CONSTANT):
            state.miss(value, lambda: ("operator", value.op, "a constant"))
        elif found is not None and not _equals(found, np.asarray(self.wanted)):
            state.advanced().miss(value, lambda: ("value", found, self.wanted))
        else:
            yield state.advanced()

    def root_operators(self) -> frozenset[str]:
        return frozenset([CONSTANT])

    def __str__(self) -> str:
        return "const" if self.wanted is None else show(self.wanted)


def _constant_of(value: Value) -> np.ndarray | None:
    number = plain(value.leaf, value.scope) if value.op == LITERAL else None
    return np.asarray(number) if isinstance(number, Number) else value.array


def _equals(found: np.ndarray, wanted: np.ndarray) -> bool:
    if wanted.ndim and wanted.shape != found.shape:
        return False
    # 0.1 is meant to match the float32 nearest to it.
    if found.dtype.kind not in "iub":
        wanted = wanted.astype(found.dtype)
    return bool(np.all((found == wanted) | ((found != found) & (wanted != wanted))))


def as_pattern(spec: Any) -> Pattern:
    """A list stands for a tuple, and a number or a NumPy array for a constant."""
    if isinstance(spec, Pattern):
        return spec
    if isinstance(spec, list | tuple):
        return is_tuple(spec)
    if isinstance(spec, Number | np.ndarray | np.generic):
        return is_const(spec)
    raise TypeError(f"an operand must be a pattern, a list, a number or `...`, not {spec!r}")


def _as_operand(spec: Any) -> Pattern | Rest:
    if isinstance(spec, Rest):
        return Rest(spec.name, None if spec.each is None else as_pattern(spec.each))
    return Rest() if spec is Ellipsis else as_pattern(spec)


def is_op(name: str, *others: str) -> Pattern:
    """A call of an operator, or of one of several. Call the pattern to give its operands."""
    calls = tuple(Call(find_operator(each)) for each in (name, *others))
    return Either(calls) if others else calls[0]


def is_const(value: Any = None) -> Pattern:
    """Any constant tensor, one equal to an array, or one whose elements all equal a number."""
    return Constant(value)


def is_tuple(fields: Sequence[Any] | None = None) -> Pattern:
    return Call(find_operator(TUPLE), None if fields is None else tuple(map(_as_operand, fields)))


def is_tuple_get_item(of: Any, index: Any = None) -> Pattern:
    item = is_op(TUPLE_ITEM)(of)
    return item.ignoring("index") if index is None else item.has_attr(index=index)


class Operators:
    """`op.mean(x, axis=1)` is `is_op("mean")(x).has_attr({"axis": 1})`; so is `op.nn.relu(x)`."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix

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


op = Operators()
