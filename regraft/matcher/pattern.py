"""What all patterns share, and the captures and conditions that their methods add."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax.dpl import DFPattern

from regraft.graph.attributes import Meaning
from regraft.graph.operators import check_attribute_exists
from regraft.graph.value import FENCE, Value
from regraft.matcher.advice import Advising
from regraft.matcher.attributes import (
    AttributePattern,
    Reading,
    as_attribute_pattern,
    attribute_reader,
    match_reading,
    pattern_for,
)
from regraft.matcher.state import State, States, show

_USE_COUNT = "use count"


class Pattern(Advising, ABC):
    """Matches a value. One pattern object used in two places matches the same value in both."""

    def ways(self, value: Value, state: State) -> States:
        """Every way in which `value` matches, as the states that follow."""
        earlier = state.bound.get(self)
        if earlier is None:
            return self._match(value, state.with_bound(self, value))
        if earlier is value:
            return iter([state])
        state.miss(value, "", "another value", f"{earlier} again")
        return iter([])

    @abstractmethod
    def _match(self, value: Value, state: State) -> States: ...

    def children(self) -> Sequence[Pattern]:
        return ()

    def root_operators(self) -> frozenset[str] | None:
        """The operators that a matched value can have; None if it can have any."""
        return None

    def names(self) -> set[str]:
        """The names that a match can capture."""
        return {name for child in self.children() for name in child.names()}

    def depth(self) -> int:
        """How many operands deep a match can look."""
        return max((child.depth() for child in self.children()), default=0)

    @property
    def looks_at_users(self) -> bool:
        """Whether a match depends on more than the value and what it is computed from."""
        return any(child.looks_at_users for child in self.children())

    def always_binds(self) -> set[Hashable]:
        """The names and patterns that stand for a value in every match."""
        return {self}.union(*(child.always_binds() for child in self.children()))

    def _map_calls(self, change: Callable[[Pattern], Pattern]) -> Pattern | None:
        """This pattern with `change` applied to what it wraps, if it wraps anything."""
        return None

    def _varied(self, changed: Pattern) -> Pattern:
        return Variant(changed, (self,))

    def __or__(self, other: Pattern) -> Pattern:
        from regraft.matcher.logic import Either  # Its classes derive from this one.

        return Either((self, require_pattern(other)))

    def __and__(self, other: Pattern) -> Pattern:
        from regraft.matcher.logic import Both

        return Both(self, require_pattern(other))

    def __invert__(self) -> Pattern:
        from regraft.matcher.logic import Not

        return Not(self)

    def __call__(self, *operands: Any, **attrs: Any) -> Pattern:
        """A call of this operator, or of one of these, with these operands and attributes."""
        called = self._map_calls(lambda inner: inner(*operands, **attrs))
        if called is None:
            raise TypeError(f"{self} is not an operator, so it takes no operands")
        return called

    def has_attr(self, attrs: Mapping[str, Any] | None = None, /, **more: Any) -> Pattern:
        """Attributes, compared by meaning. Each is a value or an attribute pattern."""
        attrs = {**(attrs or {}), **more}
        if changed := self._map_calls(lambda inner: inner.has_attr(attrs)):
            return self._varied(changed)
        pattern = self
        for name, spec in attrs.items():
            check_attribute_exists(name)
            pattern = Constrained(pattern, name, attribute_reader(name), pattern_for(name, spec))
        return pattern

    def ignoring(self, *attrs: str) -> Pattern:
        """Let a rule match whatever these attributes are; with no names, whatever any are."""
        changed = self._map_calls(lambda inner: inner.ignoring(*attrs))
        return self._varied(changed) if changed else self

    def has_dtype(self, dtype: Any) -> Pattern:
        return self._has("dtype", lambda value: value.dtype or None, dtype)

    def has_ty(self, ty: relax.Type) -> Pattern:
        """A value of this type, or of one that says more."""
        return self.where(lambda value: ty.is_base_of(value.ty), f"being a {ty}")

    def has_rank(self, rank: Any) -> Pattern:
        return self._has("rank", lambda value: value.rank, rank)

    def has_shape(self, *shape: Any) -> Pattern:
        """Sizes, one by one or as a list. A string captures a size, static or symbolic."""
        return self._has("shape", lambda value: value.known_shape, as_sizes(shape))

    def has_users(self, count: Any) -> Pattern:
        """How many calls use the value. The function's result counts as one."""
        return self._has(_USE_COUNT, _use_count, count)

    def used_once(self) -> Pattern:
        return self.has_users(1)

    def where(self, test: Callable[[Value], object], label: str | None = None) -> Pattern:
        """A value that passes `test`. `label` names the condition in a why-not."""
        return Tested(self, test, label or str(getattr(test, "__name__", "a condition")))

    def named(self, name: str) -> Pattern:
        """Capture the matched value."""
        return Capture(name, self)

    def _has(self, subject: str, read: Callable[[Value], Any], spec: Any) -> Pattern:
        def reading(value: Value) -> Reading | None:
            found = read(value)
            return None if found is None else Reading(found, Meaning())

        return Constrained(self, subject, reading, pattern_for(subject, spec))


def require_pattern(item: object) -> Pattern:
    if isinstance(item, Pattern):
        return item
    hint = "; import is_op and wildcard from regraft.matcher" if isinstance(item, DFPattern) else ""
    raise TypeError(f"expected a pattern, not {type(item).__name__}{hint}")


def _use_count(value: Value) -> int:
    """A call with side effects hides what a value is from later users, but they still use it."""
    while value.op == FENCE:
        value = value.operands[0]
    users, pending = set(), [value]
    while pending:
        found = pending.pop().users
        pending += [each for each in found if each.op == FENCE]
        users |= {each for each in found if each.op != FENCE}
    return len(users)


def as_sizes(shape: Sequence[Any]) -> list[Any]:
    """Sizes that were given one by one or as one array, with a capture for each string."""
    if len(shape) == 1 and isinstance(shape[0], Sequence | np.ndarray | relax.ShapeExpr):
        shape = shape if isinstance(shape[0], str) else list(shape[0])
    return [capture(size) if isinstance(size, str) else size for size in shape]


class Wildcard(Pattern, AttributePattern):
    def _match(self, value: Value, state: State) -> States:
        yield state

    def match_attribute(self, reading: Reading, state: State) -> States:
        yield state

    def __str__(self) -> str:
        return "_"


@dataclass(frozen=True, eq=False)
class Capture(Pattern, AttributePattern):
    name: str
    inner: Any = None

    def _match(self, value: Value, state: State) -> States:
        named = state.binding(self.name, value)
        if named is None:
            earlier = state.bound[self.name]
            state.miss(value, "", "another value", f"{self.name}, which is {show(earlier)}")
        elif self.inner is None:
            yield named
        else:
            yield from self.inner.ways(value, named)

    def match_attribute(self, reading: Reading, state: State) -> States:
        if self.name not in state.bound:
            state = state.with_bound(self.name, reading.value)
        elif not reading.agrees_with(state.bound[self.name]):
            return
        yield from (self.inner or Wildcard()).match_attribute(reading, state)

    @property
    def is_for_attributes(self) -> bool:
        return self.inner is None or isinstance(self.inner, AttributePattern)

    def children(self) -> Sequence[Pattern]:
        return [self.inner] if isinstance(self.inner, Pattern) else []

    def root_operators(self) -> frozenset[str] | None:
        return self.inner.root_operators() if isinstance(self.inner, Pattern) else None

    def names(self) -> set[str]:
        return {self.name, *(self.inner.names() if self.inner else ())}

    def always_binds(self) -> set[Hashable]:
        return {self.name, *super().always_binds()}

    def _map_calls(self, change: Callable[[Pattern], Pattern]) -> Pattern | None:
        return replace(self, inner=change(self.inner)) if self.children() else None

    def __str__(self) -> str:
        return self.name if self.inner is None else f"{self.name}={self.inner}"


@dataclass(frozen=True, eq=False)
class Narrowed(Pattern):
    """Matches some of the values that `inner` matches."""

    inner: Pattern

    def children(self) -> Sequence[Pattern]:
        return [self.inner]

    def root_operators(self) -> frozenset[str] | None:
        return self.inner.root_operators()

    def _map_calls(self, change: Callable[[Pattern], Pattern]) -> Pattern | None:
        return replace(self, inner=change(self.inner))


@dataclass(frozen=True, eq=False)
class Variant(Narrowed):
    """`inner` is each of `originals` with more said of its attributes, so all are one value."""

    originals: tuple[Pattern, ...]

    def _match(self, value: Value, state: State) -> States:
        for earlier in (state.bound.get(original, value) for original in self.originals):
            if earlier is not value:
                state.miss(value, "", "another value", f"{earlier} again")
                return
        for after in self.inner.ways(value, state):
            yield replace(after, bound={**after.bound, **dict.fromkeys(self.originals, value)})

    def always_binds(self) -> set[Hashable]:
        return {*self.originals, *super().always_binds()}

    def _map_calls(self, change: Callable[[Pattern], Pattern]) -> Pattern | None:
        return change(self.inner)

    def _varied(self, changed: Pattern) -> Pattern:
        return Variant(changed, (self, *self.originals))

    def __str__(self) -> str:
        return str(self.inner)


@dataclass(frozen=True, eq=False)
class Constrained(Narrowed):
    subject: str
    read: Callable[[Value], Reading | None]
    wanted: AttributePattern

    def _match(self, value: Value, state: State) -> States:
        for after in self.inner.ways(value, state):
            yield from match_reading(self.wanted, self.subject, self.read(value), value, after)

    @property
    def looks_at_users(self) -> bool:
        return self.subject == _USE_COUNT or self.inner.looks_at_users

    def names(self) -> set[str]:
        return self.inner.names() | self.wanted.names()

    def __str__(self) -> str:
        return f"{self.inner}[{self.subject}: {self.wanted}]"


@dataclass(frozen=True, eq=False)
class Tested(Narrowed):
    test: Callable[[Value], object]
    label: str

    def _match(self, value: Value, state: State) -> States:
        for after in self.inner.ways(value, state):
            if not self.test(value):
                after.miss(value, f"fails the test of {self.label}")
                return
            yield after.advanced()

    def __str__(self) -> str:
        return f"{self.inner}[{self.label}]"


def wildcard() -> Wildcard:
    """Any value, attribute or array element."""
    return Wildcard()


def capture(name: str, pattern: Any = None) -> Capture:
    """A value, attribute or array element that matches `pattern`, handed to a rule as `name`.

    Everything captured under one name must agree.
    """
    is_ready = pattern is None or isinstance(pattern, Pattern)
    return Capture(name, pattern if is_ready else as_attribute_pattern(pattern))
