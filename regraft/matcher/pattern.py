"""What all patterns share, and the patterns that do not look into a call."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from regraft.graph.attributes import Meaning, meaning_of
from regraft.graph.operators import check_attribute_exists
from regraft.graph.value import CONSTANT, Value
from regraft.matcher.attributes import AttributePattern, Reading, as_attribute_pattern
from regraft.matcher.state import State, States, show

UNBOUNDED = 10**9


class Pattern(ABC):
    """Matches a value. One pattern object used in two places matches the same value in both."""

    def match(self, value: Value, state: State) -> States:
        """Every way in which `value` matches, as the states that follow."""
        earlier = state.bound.get(self)
        if earlier is None:
            yield from self._match(value, State({**state.bound, self: value}, *state[1:]))
        elif earlier is value:
            yield state
        else:
            state.miss(value, lambda: ("", "another value", f"{earlier} again"))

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

    def always_binds(self) -> set[Hashable]:
        """The names and patterns that stand for a value in every match."""
        return {self}.union(*(child.always_binds() for child in self.children()))

    def _map_calls(self, change: Callable[[Pattern], Pattern]) -> Pattern | None:
        """This pattern with `change` applied to what it wraps, if it wraps anything."""
        return None

    def __or__(self, other: Pattern) -> Pattern:
        return Either((self, other))

    def __call__(self, *operands: Any, **attrs: Any) -> Pattern:
        """A call of this operator, or of one of these, with these operands and attributes."""
        called = self._map_calls(lambda inner: inner(*operands, **attrs))
        if called is None:
            raise TypeError(f"{self} is not an operator, so it takes no operands")
        return called

    def has_attr(self, attrs: Mapping[str, Any] | None = None, /, **more: Any) -> Pattern:
        """Attributes, compared by meaning. Each is a value or an attribute pattern."""
        attrs = {**(attrs or {}), **more}
        if inner := self._map_calls(lambda inner: inner.has_attr(attrs)):
            return inner
        pattern = self
        for name, spec in attrs.items():
            check_attribute_exists(name)
            pattern = Constrained(pattern, name, attribute_reader(name), as_attribute_pattern(spec))
        return pattern

    def ignoring(self, *attrs: str) -> Pattern:
        """Let a rule match whatever these attributes are; with no names, whatever any are."""
        return self._map_calls(lambda inner: inner.ignoring(*attrs)) or self

    def has_dtype(self, dtype: Any) -> Pattern:
        return self._has("dtype", lambda value: value.dtype or None, dtype)

    def has_rank(self, rank: Any) -> Pattern:
        return self._has("rank", lambda value: value.rank, rank)

    def has_shape(self, *shape: Any) -> Pattern:
        """Sizes, one by one or as a list. A string captures a size, static or symbolic."""
        if len(shape) == 1 and isinstance(shape[0], Sequence) and not isinstance(shape[0], str):
            shape = tuple(shape[0])
        sizes = [capture(size) if isinstance(size, str) else size for size in shape]
        return self._has("shape", lambda value: value.known_shape, sizes)

    def has_users(self, count: Any) -> Pattern:
        """How many calls use the value. The function's result counts as one."""
        return self._has(USE_COUNT, lambda value: len(value.users), count)

    def used_once(self) -> Pattern:
        return self.has_users(1)

    def where(self, test: Callable[[Value], object], label: str | None = None) -> Pattern:
        """A value that passes `test`. `label` names the condition in a why-not."""
        label = label or getattr(test, "__name__", "the condition")
        return self._has(label, lambda value: bool(test(value)), True)

    def named(self, name: str) -> Pattern:
        """Capture the matched value."""
        return Capture(name, self)

    def _has(self, subject: str, read: Callable[[Value], Any], spec: Any) -> Pattern:
        def reading(value: Value) -> Reading | None:
            found = read(value)
            return None if found is None else Reading(found, Meaning())

        return Constrained(self, subject, reading, as_attribute_pattern(spec))


USE_COUNT = "use count"


def attribute_reader(name: str) -> Callable[[Value], Reading | None]:
    def read(value: Value) -> Reading | None:
        return Reading(value.attrs[name], meaning_of(value, name)) if name in value.attrs else None

    return read


def match_reading(
    wanted: AttributePattern, subject: str, reading: Reading | None, value: Value, state: State
) -> States:
    """Match one property of `value`, and record a miss if it has no way to."""
    is_matched = False
    for after in wanted.match_attribute(reading, state) if reading else ():
        is_matched = True
        yield after.advanced()
    if is_matched or not state.recorder:
        return
    found = "not known" if reading is None else reading.value
    earlier = [
        f"{name} is {show(state.bound[name])}"
        for name in sorted(wanted.names())
        if name in state.bound
    ]
    for option in wanted.options(reading) if reading else [str(wanted)]:
        option += f", where {' and '.join(earlier)}" if earlier else ""
        state.miss(value, lambda option=option: (subject, found, option))  # type: ignore[misc]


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
            state.miss(value, lambda: (self.name, "another value", f"{show(earlier)} again"))
        elif self.inner is None:
            yield named
        else:
            yield from self.inner.match(value, named)

    def match_attribute(self, reading: Reading, state: State) -> States:
        if named := state.binding(self.name, reading.value):
            yield from (self.inner or Wildcard()).match_attribute(reading, named)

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
class Constrained(Pattern):
    inner: Pattern
    subject: str
    read: Callable[[Value], Reading | None]
    wanted: AttributePattern

    def _match(self, value: Value, state: State) -> States:
        for after in self.inner.match(value, state):
            yield from match_reading(self.wanted, self.subject, self.read(value), value, after)

    def children(self) -> Sequence[Pattern]:
        return [self.inner]

    def root_operators(self) -> frozenset[str] | None:
        return self.inner.root_operators()

    def names(self) -> set[str]:
        return self.inner.names() | self.wanted.names()

    def _map_calls(self, change: Callable[[Pattern], Pattern]) -> Pattern | None:
        return replace(self, inner=change(self.inner))

    def __str__(self) -> str:
        return f"{self.inner}[{self.subject}: {self.wanted}]"


@dataclass(frozen=True, eq=False)
class Either(Pattern):
    choices: tuple[Pattern, ...]

    def _match(self, value: Value, state: State) -> States:
        for choice, operators in zip(self.choices, self._operators, strict=True):
            if operators is None or value.op in operators or state.recorder:
                yield from choice.match(value, state)

    @cached_property
    def _operators(self) -> list[frozenset[str] | None]:
        # A number in a pattern also matches a literal, whatever its root operators say.
        found = [choice.root_operators() for choice in self.choices]
        return [None if each is None or CONSTANT in each else each for each in found]

    def children(self) -> Sequence[Pattern]:
        return self.choices

    def root_operators(self) -> frozenset[str] | None:
        roots = [choice.root_operators() for choice in self.choices]
        return None if None in roots else frozenset().union(*filter(None, roots))

    def always_binds(self) -> set[Hashable]:
        return {self, *set.intersection(*(choice.always_binds() for choice in self.choices))}

    def _map_calls(self, change: Callable[[Pattern], Pattern]) -> Pattern | None:
        return Either(tuple(map(change, self.choices)))

    def __str__(self) -> str:
        return f"({' | '.join(map(str, self.choices))})"


def wildcard(name: str | None = None) -> Any:
    """Any value, attribute or array element; captured, if it has a name."""
    return Wildcard() if name is None else Capture(name)


def capture(name: str, pattern: Any = None) -> Capture:
    """A value, attribute or array element that matches `pattern`, handed to a rule as `name`.

    Everything captured under one name must agree.
    """
    is_ready = pattern is None or isinstance(pattern, Pattern)
    return Capture(name, pattern if is_ready else as_attribute_pattern(pattern))
