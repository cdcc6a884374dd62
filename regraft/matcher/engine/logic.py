"""The patterns behind `a | b`, `a & b` and `~a`."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from regraft.graph.value import Value
from regraft.matcher.engine.node import Node
from regraft.matcher.engine.sizes import check_postponed
from regraft.matcher.engine.state import State, States
from regraft.tvm_helpers.expressions import CONSTANT, LITERAL


@dataclass(frozen=True, eq=False)
class Either(Node):
    choices: tuple[Node, ...]

    def _match(self, value: Value, state: State) -> States:
        for choice in self.choices if state.recorder else self._choices_for(value.op):
            yield from choice.ways(value, state)

    def may_match(self, value: Value) -> bool:
        return any(choice.may_match(value) for choice in self._choices_for(value.op))

    @cached_property
    def is_may_match_exact(self) -> bool:
        return all(choice.is_may_match_exact for choice in self.choices)

    def _choices_for(self, operator: str) -> list[Node]:
        if operator not in self._by_operator:
            # A number in a pattern also matches a literal, whatever its root operators say.
            name = CONSTANT if operator == LITERAL else operator
            self._by_operator[operator] = [
                each for each in self.choices if name in (each.root_operators() or [name])
            ]
        return self._by_operator[operator]

    @cached_property
    def _by_operator(self) -> dict[str, list[Node]]:
        return {}

    def children(self) -> Sequence[Node]:
        return self.choices

    def root_operators(self) -> frozenset[str] | None:
        return self._root_operators

    @cached_property
    def _root_operators(self) -> frozenset[str] | None:
        roots = [choice.root_operators() for choice in self.choices]
        return None if None in roots else frozenset().union(*filter(None, roots))

    def always_binds(self) -> set[Hashable]:
        return {self, *set.intersection(*(choice.always_binds() for choice in self.choices))}

    def map_calls(self, change: Callable[[Node], Node]) -> Node | None:
        return Either(tuple(map(change, self.choices)))

    def __str__(self) -> str:
        return f"({' | '.join(map(str, self.choices))})"


@dataclass(frozen=True, eq=False)
class Both(Node):
    first: Node
    second: Node

    def _match(self, value: Value, state: State) -> States:
        for after in self.first.ways(value, state):
            yield from self.second.ways(value, after)

    def children(self) -> Sequence[Node]:
        return self.first, self.second

    def root_operators(self) -> frozenset[str] | None:
        return self.first.root_operators() or self.second.root_operators()

    def map_calls(self, change: Callable[[Node], Node]) -> Node | None:
        return Both(change(self.first), change(self.second))

    def __str__(self) -> str:
        return f"({self.first} & {self.second})"


@dataclass(frozen=True, eq=False)
class Not(Node):
    """Matches what `excluded` does not. It captures nothing, and ignores unmentioned attributes."""

    excluded: Node

    def _match(self, value: Value, state: State) -> States:
        ways = self.excluded.ways(value, State(state.bound))
        if any(check_postponed(each, value) for each in ways):
            state.miss(value, "", self.excluded, "anything else")
        else:
            yield state.advanced()

    def depth(self) -> int:
        return self.excluded.depth()

    @property
    def looks_at_users(self) -> bool:
        return self.excluded.looks_at_users

    def __str__(self) -> str:
        return f"~{self.excluded}"
