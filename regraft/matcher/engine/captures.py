"""Wildcards, names, and the conditions and parts that a function reads off a match."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from regraft.graph.attributes import Meaning
from regraft.graph.conditions import Inexpressible, proved
from regraft.graph.value import Value
from regraft.matcher.engine.attributes import AttributePattern, Reading, match_reading, names_in
from regraft.matcher.engine.node import Narrowed, Node
from regraft.matcher.engine.state import Declined, State, States, show


class Wildcard(Node, AttributePattern):
    is_may_match_exact = True

    def _match(self, value: Value, state: State) -> States:
        yield state

    def match_attribute(self, reading: Reading, state: State) -> States:
        yield state

    def __str__(self) -> str:
        return "_"


@dataclass(frozen=True, eq=False)
class Capture(Node, AttributePattern):
    name: str
    inner: Any = None

    def _match(self, value: Value, state: State) -> States:
        named = state.binding(self.name, value)
        if named is None:
            earlier = state.bound[self.name]
            state.miss(value, "", "another value", f"{self.name}, which is {show(earlier)}")
            return iter(())
        return iter((named,)) if self.inner is None else self.inner.ways(value, named)

    def match_attribute(self, reading: Reading, state: State) -> States:
        if self.name not in state.bound:
            state = state.with_bound(self.name, reading.value)
        elif not reading.agrees_with(state.bound[self.name]):
            return
        yield from self.inner.match_attribute(reading, state) if self.inner else (state,)

    def may_match(self, value: Value) -> bool:
        return self.inner is None or bool(self.inner.may_match(value))

    def children(self) -> Sequence[Node]:
        return [self.inner] if isinstance(self.inner, Node) else []

    def root_operators(self) -> frozenset[str] | None:
        return self.inner.root_operators() if isinstance(self.inner, Node) else None

    def names(self) -> set[str]:
        return {self.name, *(self.inner.names() if self.inner else ())}

    def always_binds(self) -> set[Hashable]:
        return {self.name, *super().always_binds()}

    def map_calls(self, change: Callable[[Node], Node]) -> Node | None:
        return replace(self, inner=change(self.inner)) if self.children() else None

    def __str__(self) -> str:
        return self.name if self.inner is None else f"{self.name}={self.inner}"


@dataclass(frozen=True, eq=False)
class Tested(Narrowed):
    test: Callable[[Value], object]
    label: str

    def _match(self, value: Value, state: State) -> States:
        for after in self.inner.ways(value, state):
            if not self._passes(value):
                after.miss(value, f"fails the test of {self.label}")
                return
            yield after.advanced()

    def may_match(self, value: Value) -> bool:
        # The test may rely on the value being one that `inner` matches.
        return self.inner.may_match(value) and (not self.is_may_match_exact or self._passes(value))

    @cached_property
    def is_may_match_exact(self) -> bool:
        return self.inner.is_may_match_exact

    def _passes(self, value: Value) -> bool:
        try:
            return bool(proved(self.test, lambda: self.test(value)))
        except Inexpressible:
            return False

    def __str__(self) -> str:
        return f"{self.inner}[{self.label}]"


Part = tuple[str, Node | AttributePattern]


@dataclass(frozen=True, eq=False)
class Derived(Narrowed):
    """`read` computes more from a match of `inner`, and each part of that has to match too."""

    read: Callable[[Value, State], Mapping[str, Any] | None]
    parts: tuple[Part, ...]

    def _match(self, value: Value, state: State) -> States:
        for after in self.inner.ways(value, state):
            try:
                found = self.read(value, after) or {}
            except (Declined, Inexpressible) as reason:
                after.advanced().miss(value, str(reason))
            else:
                yield from _match_parts(self.parts, found, value, after.advanced())

    def children(self) -> Sequence[Node]:
        return [self.inner, *(part for _, part in self.parts if isinstance(part, Node))]

    def names(self) -> set[str]:
        return names_in([self.inner, *(part for _, part in self.parts)])

    def __str__(self) -> str:
        return f"{self.inner}[{', '.join(f'{name}: {part}' for name, part in self.parts)}]"


def _match_parts(
    parts: Sequence[Part], found: Mapping[str, Any], value: Value, state: State
) -> States:
    if not parts:
        yield state
        return
    name, wanted = parts[0]
    if name not in found:
        raise TypeError(f"the function given to `deriving` returned no {name!r}")
    item = found[name]
    if isinstance(item, Value) and isinstance(wanted, Node):
        ways = wanted.ways(item, state)
    elif not isinstance(item, Value) and isinstance(wanted, AttributePattern):
        reading = item if isinstance(item, Reading) else Reading(item, Meaning())
        ways = match_reading(wanted, name, reading, value, state)
    else:
        raise TypeError(f"{name} is {show(item)}, which {wanted} cannot match")
    for after in ways:
        yield from _match_parts(parts[1:], found, value, after)
