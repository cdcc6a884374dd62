"""Sizes that a pattern gives as an expression of names, such as "2*n"."""

from dataclasses import dataclass, replace
from typing import Any

from regraft.graph.formulas import Formula
from regraft.graph.value import Value
from regraft.indexing.integers.algebra import Index, Symbol, atoms, substitute
from regraft.indexing.integers.nonlinear import exact_quotient
from regraft.matcher.engine.attributes import AttributePattern, Reading
from regraft.matcher.engine.state import POSTPONED, State, States

_UNKNOWN = Symbol("?", origin="the unknown of an equation")


@dataclass(frozen=True)
class Size(AttributePattern):
    """Equates a size with `formula`: now if that is linear in one unbound name, or else later."""

    formula: Formula

    def match_attribute(self, reading: Reading, state: State) -> States:
        if isinstance(size := reading.value, Index) and (after := self.equated(size, state)):
            yield after

    def equated(self, size: Index, state: State) -> State | None:
        known = {name: state.bound[name] for name in self.formula.names if name in state.bound}
        unknown = sorted(self.formula.names - known.keys())
        if not all(isinstance(each, Index) for each in known.values()):
            return None
        if len(unknown) > 1:
            return self._postponed(size, state)
        try:
            wanted = self.formula.evaluate(known | dict.fromkeys(unknown, _UNKNOWN))
        except ZeroDivisionError:
            return None
        if _UNKNOWN not in atoms(wanted):
            return state if wanted == size else None
        if (line := _as_line(wanted)) is None:
            return self._postponed(size, state)
        slope, offset = line
        solution = exact_quotient(size - offset, slope)
        if solution is None or (isinstance(solution, int) and solution < 0):
            return None
        return state.with_bound(unknown[0], solution)

    def _postponed(self, size: Index, state: State) -> State:
        return state.with_bound(POSTPONED, (*state.bound.get(POSTPONED, ()), (self, size)))

    def names(self) -> set[str]:
        return set(self.formula.names)

    def __str__(self) -> str:
        return str(self.formula)


def _as_line(index: Index) -> tuple[Index, Index] | None:
    """The slope and the offset of an index that is linear in the unknown."""
    if any(_UNKNOWN in atoms(*atom.parts) for atom in atoms(index)):
        return None
    offset, at_one = (substitute(index, {_UNKNOWN: at}.get) for at in (0, 1))  # type: ignore[arg-type]
    slope = at_one - offset
    return (slope, offset) if index == _UNKNOWN * slope + offset else None


def check_postponed(state: State, root: Value) -> State | None:
    """`state` after its postponed conditions, or None if one fails or cannot be decided."""
    waiting: Any = state.bound.get(POSTPONED)
    while waiting:
        current = replace(state, bound={**state.bound, POSTPONED: ()})
        for wanted, size in waiting:
            if (after := wanted.equated(size, current)) is None:
                state.miss(root, "a size", size, wanted)
                return None
            current = after
        if len(current.bound[POSTPONED]) == len(waiting):
            state.miss(root, f"nothing else in the pattern fixes the names in {waiting[0][0]}")
            return None
        state, waiting = current, current.bound[POSTPONED]
    return state
