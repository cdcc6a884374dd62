"""The patterns behind `repeated` and `together`."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from regraft.graph.value import Value, is_computed
from regraft.matcher.engine.logic import Either, Not
from regraft.matcher.engine.node import Node, walk
from regraft.matcher.engine.sequences import distinct_states, keeping_names
from regraft.matcher.engine.state import State, States
from regraft.tvm_helpers.expressions import CONSTANT, LITERAL

UNBOUNDED = 10**9

ROOTS = "roots"
"""With the first of several roots, the key under which a state holds them all."""


@dataclass(frozen=True, eq=False)
class Chain(Node):
    link: Node
    below: Node
    end: Node
    at_least: int
    at_most: int

    def _match(self, value: Value, state: State) -> States:
        levels = [{value: [state]}]
        while len(levels) <= self.at_most and (level := self._descend(levels[-1], state)):
            levels.append(level)
        for level in reversed(levels[self.at_least :]):
            for bottom, states in level.items():
                for each in states:
                    yield from self.end.ways(bottom, each)

    def _descend(self, level: dict[Value, list[State]], start: State) -> dict[Value, list[State]]:
        """Follows one more link from each value of a level, so that chains need no recursion."""
        found: dict[Value, list[State]] = {}
        for value, states in level.items():
            for after in (after for each in states for after in self.link.ways(value, each)):
                if after.bound.get(self.below, value) is not value:
                    found.setdefault(after.bound[self.below], []).append(
                        keeping_names(after, start)
                    )
        return {value: distinct_states(states) for value, states in found.items()}

    def children(self) -> Sequence[Node]:
        return self.link, self.end

    def root_operators(self) -> frozenset[str] | None:
        return (self.link if self.at_least else Either((self.link, self.end))).root_operators()

    def depth(self) -> int:
        return min(self.link.depth() * self.at_most + self.end.depth(), UNBOUNDED)

    def always_binds(self) -> set[Hashable]:
        return {self, *self.end.always_binds()}

    def ignoring(self, *attrs: str) -> Node:
        return self._varied(replace(self, link=self.link.ignoring(*attrs)))

    def __str__(self) -> str:
        return f"repeated({self.link}, {self.end})"


@dataclass(frozen=True, eq=False)
class Together(Node):
    roots: tuple[Node, ...]

    @property
    def looks_at_users(self) -> bool:
        return True

    def _match(self, value: Value, state: State) -> States:
        for after in self.roots[0].ways(value, state):
            yield from self._match_others([value], after)

    def _match_others(self, found: list[Value], state: State) -> States:
        if len(found) == len(self.roots):
            yield state.with_bound((ROOTS, found[0]), tuple(found))
            return
        pattern, *later = self.roots[len(found) :]
        if not all(self._may_match(root, found, state) for root in later):
            return
        others = _candidates(pattern, found, state)
        if not others:
            state.miss(_anchor(pattern, state) or found[0], "another user", "missing", pattern)
        for candidate in others:
            for after in pattern.ways(candidate, state):
                yield from self._match_others([*found, candidate], after)

    def _may_match(self, root: Node, found: list[Value], state: State) -> bool:
        """Rules out a root early: if it cannot match now, no choice of the earlier roots helps."""
        if root in self._negating or not (others := _candidates(root, found, state)):
            return True
        return any(any(root.ways(each, state)) for each in others)

    @cached_property
    def _negating(self) -> set[Node]:
        """The roots that cannot be ruled out early, since `~a` matches more as names are bound."""
        return {root for root in self.roots if any(isinstance(each, Not) for each in walk(root))}

    def children(self) -> Sequence[Node]:
        return self.roots

    def root_operators(self) -> frozenset[str] | None:
        return self.roots[0].root_operators()

    def ignoring(self, *attrs: str) -> Node:
        return self._varied(Together(tuple(root.ignoring(*attrs) for root in self.roots)))

    def __str__(self) -> str:
        return f"together({', '.join(map(str, self.roots))})"


def _anchor(root: Node, state: State) -> Value | None:
    """The latest value that `root` shares with the match so far. Constants, which repeat, last."""
    bound = (state.bound.get(key) for key in root.always_binds())
    shared = [each for each in bound if isinstance(each, Value) and each.is_live]
    return max(
        shared, key=lambda each: (each.op not in (CONSTANT, LITERAL), each.serial), default=None
    )


def _candidates(root: Node, found: list[Value], state: State) -> list[Value]:
    """Where `root` may match: first the values that follow the first root, in their order."""
    anchor, operators, first = _anchor(root, state), root.root_operators(), found[0]
    others = [
        each
        for each in _downstream([anchor] if anchor else [], root.depth())
        if (each.op in operators if operators else is_computed(each))
        if each not in found and each.epoch == first.epoch
    ]
    return sorted(others, key=lambda each: (each.serial < first.serial, each.serial))


def _downstream(values: Iterable[Value], depth: int) -> list[Value]:
    found = dict.fromkeys(values)
    frontier = list(found)
    while frontier and depth:
        frontier = list(
            {user: None for each in frontier for user in each.users if user not in found}
        )
        found |= dict.fromkeys(frontier)
        depth -= 1
    return list(found)
