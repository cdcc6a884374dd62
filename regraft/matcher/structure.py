"""Patterns for optional nodes, chains, and several roots."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from regraft.graph.value import Value, is_computed
from regraft.matcher.calls import as_pattern
from regraft.matcher.pattern import Pattern, Wildcard, require_pattern
from regraft.matcher.sequences import distinct_states, forgetting
from regraft.matcher.state import State, States

Wrap = Callable[[Pattern], Pattern]

_UNBOUNDED = 10**9

ROOTS = "roots"
"""With the first of several roots, the key under which a state holds them all."""


def optional(wrap: Wrap, inner: Any) -> Pattern:
    """`wrap(inner)`, or else just `inner`: `optional(op.nn.relu, x)`."""
    pattern = as_pattern(inner)
    return wrap(pattern) | pattern


def repeated(wrap: Wrap, inner: Any, at_least: int = 1, at_most: int | None = None) -> Pattern:
    """`wrap(wrap(... wrap(inner)))`, the longest chain first. Names must agree across links."""
    if at_least < 0 or (at_most is not None and at_most < at_least):
        raise ValueError(f"a chain cannot have at least {at_least} and at most {at_most} links")
    below = Wildcard()
    limit = _UNBOUNDED if at_most is None else at_most
    return Chain(wrap(below), below, as_pattern(inner), at_least, limit)


@dataclass(frozen=True, eq=False)
class Chain(Pattern):
    link: Pattern
    below: Pattern
    end: Pattern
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
        """Where one more link leads. A level at a time, so that long chains need no recursion."""
        found: dict[Value, list[State]] = {}
        for value, states in level.items():
            for after in (after for each in states for after in self.link.ways(value, each)):
                if after.bound.get(self.below, value) is not value:
                    found.setdefault(after.bound[self.below], []).append(forgetting(after, start))
        return {value: distinct_states(states) for value, states in found.items()}

    def children(self) -> Sequence[Pattern]:
        return self.link, self.end

    def root_operators(self) -> frozenset[str] | None:
        return (self.link if self.at_least else self.link | self.end).root_operators()

    def depth(self) -> int:
        return min(self.link.depth() * self.at_most + self.end.depth(), _UNBOUNDED)

    def always_binds(self) -> set[Hashable]:
        return {self, *self.end.always_binds()}

    def ignoring(self, *attrs: str) -> Pattern:
        return self._varied(replace(self, link=self.link.ignoring(*attrs)))

    def __str__(self) -> str:
        return f"repeated({self.link}, {self.end})"


def together(first: Pattern, *others: Pattern) -> Pattern:
    """Several different roots, each of which shares a name or a pattern with an earlier one."""
    shared = require_pattern(first).always_binds()
    for other in map(require_pattern, others):
        if shared.isdisjoint(other.always_binds()):
            raise ValueError(
                f"{other} shares no value with the roots before it; "
                "use one wildcard or name in both"
            )
        shared |= other.always_binds()
    return Together((first, *others))


@dataclass(frozen=True, eq=False)
class Together(Pattern):
    roots: tuple[Pattern, ...]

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
        pattern = self.roots[len(found)]
        shared = [state.bound.get(key) for key in pattern.always_binds()]
        anchor = max((each for each in shared if isinstance(each, Value)), key=_age, default=None)
        candidates = _downstream([anchor] if anchor else [], pattern.depth())
        operators = pattern.root_operators()
        others = [
            each
            for each in candidates
            if (each.op in operators if operators else is_computed(each))
            if each not in found and each.epoch == found[0].epoch
        ]
        if not others:
            state.miss(anchor or found[0], "another user", "missing", pattern)
        for candidate in others:
            for after in pattern.ways(candidate, state):
                yield from self._match_others([*found, candidate], after)

    def children(self) -> Sequence[Pattern]:
        return self.roots

    def root_operators(self) -> frozenset[str] | None:
        return self.roots[0].root_operators()

    def ignoring(self, *attrs: str) -> Pattern:
        return self._varied(Together(tuple(root.ignoring(*attrs) for root in self.roots)))

    def __str__(self) -> str:
        return f"together({', '.join(map(str, self.roots))})"


def _age(value: Value) -> int:
    return value.serial


def _downstream(values: Iterable[Value], depth: int) -> list[Value]:
    found = dict.fromkeys(values)
    frontier = list(found)
    while frontier and depth:
        frontier = list(
            {user: None for each in frontier for user in each.users if user not in found}
        )
        found |= dict.fromkeys(frontier)
        depth -= 1
    return sorted(found, key=_age)
