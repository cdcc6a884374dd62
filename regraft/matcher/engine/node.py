"""The base class of a pattern's nodes, and the nodes that add a condition to another."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from regraft.graph.operators import attribute_names, unknown_name
from regraft.graph.value import Value
from regraft.matcher.engine.attributes import (
    AttributeLike,
    AttributePattern,
    Reading,
    match_reading,
    pattern_for,
    read_attribute,
)
from regraft.matcher.engine.state import State, States, are_one

USE_COUNT = "use count"


class Node(ABC):
    """Matches a value. One node used in two places matches the same value in both."""

    def ways(self, value: Value, state: State) -> States:
        """Every way in which `value` matches, as the states that follow."""
        earlier = state.bound.get(self)
        if earlier is None:
            return self._match(value, state.with_bound(self, value))
        if are_one(earlier, value):
            return iter([state])
        state.miss(value, "", "another value", f"{earlier} again")
        return iter([])

    @abstractmethod
    def _match(self, value: Value, state: State) -> States: ...

    def may_match(self, value: Value) -> bool:
        """A quick test, False only if `value` cannot match. This only saves time."""
        return True

    @property
    def is_may_match_exact(self) -> bool:
        """Whether every value that `may_match` does match."""
        return False

    def children(self) -> Sequence[Node]:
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

    def map_calls(self, change: Callable[[Node], Node]) -> Node | None:
        """This pattern with `change` applied to what it wraps, if it wraps anything."""
        return None

    def _varied(self, changed: Node) -> Node:
        return Variant(changed, (self,))

    def has_attr(self, attrs: Mapping[str, Any]) -> Node:
        if changed := self.map_calls(lambda inner: inner.has_attr(attrs)):
            return self._varied(changed)
        node = self
        for name, spec in attrs.items():
            _require_attribute(name)
            node = Constrained(node, name, partial(read_attribute, name), pattern_for(name, spec))
        return node

    def ignoring(self, *attrs: str) -> Node:
        changed = self.map_calls(lambda inner: inner.ignoring(*attrs))
        return self._varied(changed) if changed else self


def _require_attribute(name: str) -> None:
    """Refuses a name that is an attribute of no operator at all."""
    if name not in (known := attribute_names()):
        from regraft.graph.onnx import schemas  # onnx is slow to import.

        if name not in schemas.attribute_names():
            raise ValueError(unknown_name("attribute", name, sorted(known)))


def walk(node: Node) -> Iterator[Node]:
    """`node` and every node in it, each once."""
    seen, pending = {node}, [node]
    while pending:
        yield (current := pending.pop())
        pending += [child for child in current.children() if child not in seen]
        seen.update(pending)


class Handle(AttributeLike):
    """What a user holds in place of a node."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def for_attributes(self) -> AttributePattern:
        if not isinstance(self.node, AttributePattern) or self.node.children():
            raise TypeError(f"{self} matches values, not attributes; for a choice, use one_of(...)")
        return self.node

    def __repr__(self) -> str:
        return str(self.node)


@dataclass(frozen=True, eq=False)
class Narrowed(Node):
    """Matches some of the values that `inner` matches."""

    inner: Node

    def may_match(self, value: Value) -> bool:
        return self.inner.may_match(value)

    def children(self) -> Sequence[Node]:
        return [self.inner]

    def root_operators(self) -> frozenset[str] | None:
        return self.inner.root_operators()

    def map_calls(self, change: Callable[[Node], Node]) -> Node | None:
        return replace(self, inner=change(self.inner))


@dataclass(frozen=True, eq=False)
class Variant(Narrowed):
    """`inner` narrows the attributes of `originals`, and has to match the same value as they do."""

    originals: tuple[Node, ...]

    def _match(self, value: Value, state: State) -> States:
        for earlier in (state.bound.get(original, value) for original in self.originals):
            if earlier is not value and not are_one(earlier, value):
                state.miss(value, "", "another value", f"{earlier} again")
                return
        for after in self.inner.ways(value, state):
            yield after.with_only({**after.bound, **dict.fromkeys(self.originals, value)})

    @property
    def is_may_match_exact(self) -> bool:
        return self.inner.is_may_match_exact

    def always_binds(self) -> set[Hashable]:
        return {*self.originals, *super().always_binds()}

    def map_calls(self, change: Callable[[Node], Node]) -> Node | None:
        return change(self.inner)

    def _varied(self, changed: Node) -> Node:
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
        return self.subject == USE_COUNT or self.inner.looks_at_users

    def names(self) -> set[str]:
        return self.inner.names() | self.wanted.names()

    def __str__(self) -> str:
        return f"{self.inner}[{self.subject}: {self.wanted}]"
