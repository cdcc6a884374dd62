"""What a rule is held to: what may be assumed, and whether it may round differently."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from regraft.describing.indexed import Indexed
from regraft.graph.operators import unknown_name
from regraft.indexing.access import Outside
from regraft.matcher import Match, Rule, Value
from regraft.testing.reference.indexed import NumpyOperators
from regraft.testing.reference.table import Array
from regraft.testing.soundness.operator_set import Run

Assumption: TypeAlias = str | Callable[..., Any]
Captures = Mapping[str, Any]

_SMALL = 2**15


def _integers(tensors: Iterable[Any]) -> list[Array]:
    return [each for each in tensors if isinstance(each, np.ndarray) and each.dtype.kind in "iu"]


def skips_positions(match: Match) -> bool:
    """Whether it holds a write through a mask, which is defined for positions out of range."""
    guards = (x for call in match.calls if isinstance(call, Indexed) for x in call.operation.guards)
    return any(each.outside in (Outside.SKIP, Outside.PADDING) for each in guards)


def _are_small(run: Run, _: Captures) -> bool:
    return all(
        each.dtype.name in ("int32", "int64") and (np.abs(each.astype(float)) < _SMALL).all()
        for each in _integers(run.tensors)
    )


def _are_distinct(run: Run, _: Captures) -> bool:
    operators = NumpyOperators()
    for name, operands, attrs in run.writes:
        assigning = {"accumulate": False} if name == "index_put" else {"reduction": "update"}
        getattr(operators, name)(*operands, **attrs | assigning)
    return not operators.has_assigned_twice


ASSUMPTIONS: dict[str, Callable[[Run, Captures], bool]] = {
    "finite": lambda run, _: all(np.isfinite(each).all() for each in run.floats),
    "in_range": lambda run, _: True,  # Or else there would be no run.
    "distinct": _are_distinct,
    "non_negative": lambda _, captures: all((x >= 0).all() for x in _integers(captures.values())),
    "non_empty": lambda run, _: all(each.size for each in run.tensors),
    "no_overflow": _are_small,
}
"""Each says whether it holds for a run of the original graph."""


@dataclass(frozen=True)
class Standard:
    exact: bool = False
    assumed: frozenset[str] = frozenset()
    conditions: tuple[Callable[..., Any], ...] = ()
    """Each takes some captures by name, with arrays for the tensors."""

    is_for_descriptions: bool = False
    """A rule on a gather or a scatter is told that a bad position reads zero and writes nothing."""

    @staticmethod
    def of(assume: Assumption | Iterable[Assumption], exact: bool, rule: Rule) -> "Standard":
        listed = [assume] if isinstance(assume, str) or callable(assume) else list(assume)
        names = [each for each in listed if not callable(each)]
        for name in names:
            if name not in ASSUMPTIONS:
                problem = unknown_name("assumption", str(name), ASSUMPTIONS)
                raise ValueError(f"{problem} (there are {', '.join(ASSUMPTIONS)})")
        return Standard(
            exact, frozenset(names), tuple(filter(callable, listed)), rule.needs_descriptions
        )

    @property
    def names(self) -> set[str]:
        """What the conditions ask about."""
        return {name for each in self.conditions for name in inspect.signature(each).parameters}

    @property
    def assumes_valid_indices(self) -> bool:
        """Whether a rewrite may drop an IndexError.

        Conditions cannot be tested on a run that fails, so they may have excluded it.
        """
        return "in_range" in self.assumed or bool(self.conditions) or self.is_for_descriptions

    def admits(self, run: Run, match: Match) -> bool:
        if not self.assumed and not self.conditions:  # Only saves time.
            return True
        if "in_range" in self.assumed and skips_positions(match):
            return False
        captures = {
            name: run.array_of(each) if isinstance(each, Value) else each
            for name, each in match.captures.items()
        }
        if not all(ASSUMPTIONS[name](run, captures) for name in self.assumed):
            return False
        asked = ((each, inspect.signature(each).parameters) for each in self.conditions)
        with np.errstate(all="ignore"):
            return all(np.all(each(*map(captures.get, names))) for each, names in asked)
