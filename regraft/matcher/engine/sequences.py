"""Matching a list of patterns, one or more of which may stand for several items."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from regraft.graph.value import Value
from regraft.matcher.engine.state import POSTPONED, State, States, show

MatchOne = Callable[[Any, Any, State], States]


@dataclass(frozen=True)
class Rest:
    """Any number of items, each of which must match `each`, if that is given."""

    name: str | None = None
    each: Any = None
    pack: Callable[[Sequence[Any]], tuple[Any, ...]] = tuple
    """What `name` stands for, given the items."""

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
    """Matches `items` in order. It keeps its own stack, so that a list can be of any length."""
    stack = [(0, iter([(0, state)]))]
    while stack:
        at, ways = stack[-1]
        for start, after in ways:
            if at < len(patterns):
                stack.append((at + 1, _steps(patterns, at, items, start, after, match_one)))
                break
            if start == len(items):
                yield after
        else:
            stack.pop()


def _steps(
    patterns: Sequence[Any],
    at: int,
    items: Sequence[Any],
    start: int,
    state: State,
    match_one: MatchOne,
) -> Iterator[tuple[int, State]]:
    """Each way for one pattern to take items from `start` on, with where it leaves off."""
    pattern = patterns[at]
    if isinstance(pattern, Rest):
        later = patterns[at + 1 :]
        for end in range(start, len(items) + 1):
            if may_fit(later, len(items) - end):
                for after in _match_rest(pattern, items[start:end], state, match_one):
                    yield end, after
    elif start < len(items):
        for after in match_one(pattern, items[start], state):
            yield start + 1, after


def match_in_any_order(
    patterns: Sequence[Any], items: Sequence[Any], state: State, match_one: MatchOne
) -> States:
    """Matches `items` as a set: each pattern takes its items from anywhere, the rests last."""
    if not patterns:
        yield from () if items else (state,)
        return
    first, *others = sorted(patterns, key=lambda pattern: isinstance(pattern, Rest))
    counts = range(len(items) + 1) if isinstance(first, Rest) else [1]
    for count in (count for count in counts if may_fit(others, len(items) - count)):
        for places in itertools.combinations(range(len(items)), count):
            taken = [items[at] for at in places]
            left = [item for at, item in enumerate(items) if at not in places]
            for after in match_in_order([first], taken, state, match_one):
                yield from match_in_any_order(others, left, after, match_one)


def _match_rest(pattern: Rest, items: Sequence[Any], state: State, match_one: MatchOne) -> States:
    states = [state]
    for item in items if pattern.each is not None else ():
        found = (after for each in states for after in match_one(pattern.each, item, each))
        states = distinct_states([keeping_names(after, state) for after in found])
    for each in states:
        if named := each.binding(pattern.name, pattern.pack(items)) if pattern.name else each:
            yield named
        elif items and isinstance(items[0], Value):
            wanted = f"{pattern.name}, which is {show(each.bound[pattern.name])}"
            each.miss(items[0], "the list from here", tuple(items), wanted)


def keeping_names(state: State, before: State) -> State:
    """`state` with the unnamed patterns bound since `before` free to match something else."""
    kept = {
        key: item
        for key, item in state.bound.items()
        if isinstance(key, str) or key is POSTPONED or key in before.bound
    }
    return state.with_only(kept)


def distinct_states(states: Sequence[State]) -> list[State]:
    """One state for each set of bindings, so that repetition does not multiply equal choices."""
    kept: list[State] = []
    for state in states:
        if all(state.bound != other.bound for other in kept):
            kept.append(state)
    return kept
