"""Matching a list of patterns, one or more of which may stand for several items."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from regraft.matcher.state import State, States, show

MatchOne = Callable[[Any, Any, State], States]


@dataclass(frozen=True)
class Rest:
    """Any number of items, each of which must match `each`, if that is given."""

    name: str | None = None
    each: Any = None

    def __str__(self) -> str:
        return f"{'' if self.each is None else show(self.each)}...{self.name or ''}"


def rest(name: str | None = None, each: Any = None) -> Rest:
    """Any number of operands or array elements, as `...` is, captured as a tuple under `name`."""
    return Rest(name, each)


def may_fit(patterns: Sequence[Any], count: int) -> bool:
    fixed = sum(not isinstance(pattern, Rest) for pattern in patterns)
    return count == fixed or (count > fixed and fixed < len(patterns))


def match_in_order(
    patterns: Sequence[Any], items: Sequence[Any], state: State, match_one: MatchOne
) -> States:
    if not patterns:
        if not items:
            yield state
    elif isinstance(patterns[0], Rest):
        for count in range(len(items) + 1):
            if may_fit(patterns[1:], len(items) - count):
                for after in _match_rest(patterns[0], items[:count], state, match_one):
                    yield from match_in_order(patterns[1:], items[count:], after, match_one)
    elif items:
        for after in match_one(patterns[0], items[0], state):
            yield from match_in_order(patterns[1:], items[1:], after, match_one)


def match_in_any_order(
    patterns: Sequence[Any], items: Sequence[Any], state: State, match_one: MatchOne
) -> States:
    single = next((at for at, each in enumerate(patterns) if not isinstance(each, Rest)), None)
    if single is None:
        yield from match_in_order(patterns, items, state, match_one)
        return
    others = [*patterns[:single], *patterns[single + 1 :]]
    for at, item in enumerate(items):
        for after in match_one(patterns[single], item, state):
            yield from match_in_any_order(others, [*items[:at], *items[at + 1 :]], after, match_one)


def _match_rest(pattern: Rest, items: Sequence[Any], state: State, match_one: MatchOne) -> States:
    states = [state]
    for item in items if pattern.each is not None else ():
        found = (after for each in states for after in match_one(pattern.each, item, each))
        states = distinct_states([forgetting(after, state) for after in found])
    for each in states:
        if named := each.binding(pattern.name, tuple(items)) if pattern.name else each:
            yield named


def forgetting(state: State, before: State) -> State:
    """`state` with the unnamed patterns bound since `before` free to match something else."""
    kept = {k: v for k, v in state.bound.items() if isinstance(k, str) or k in before.bound}
    return state._replace(bound=kept)


def distinct_states(states: Sequence[State]) -> list[State]:
    """One state for each set of bindings, so that repetition does not multiply equal choices."""
    kept: list[State] = []
    for state in states:
        if all(state.bound != other.bound for other in kept):
            kept.append(state)
    return kept
