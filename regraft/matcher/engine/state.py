"""How far one attempt at a match has got. States are never changed, so backtracking is free."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tvm import relax

from regraft.graph.value import Value, plain
from regraft.tvm_helpers.expressions import CONSTANT, LITERAL, TUPLE

POSTPONED = object()
"""The key under which a state holds the conditions on sizes whose names are not yet bound."""


class Declined(Exception):
    """Raised by a rule that does not apply after all. The message is the reason."""


@dataclass(frozen=True)
class Miss:
    """One thing that failed: `subject` of `value` is `found`, and `wanted` was asked for.

    Without `wanted`, `subject` is the whole complaint.
    """

    value: Value
    subject: str
    found: object
    wanted: object


@dataclass
class Recorder:
    """Keeps the misses of the attempts that got furthest."""

    progress: int = -1
    misses: list[tuple["State", Miss]] = field(default_factory=list)

    def add(self, state: "State", miss: Miss) -> None:
        if state.progress > self.progress:
            self.progress, self.misses = state.progress, []
        if state.progress == self.progress:
            self.misses.append((state, miss))


@dataclass(slots=True)
class State:
    bound: Mapping[Hashable, Any]
    """What each name and each pattern object stands for."""
    calls: tuple[Value, ...] = ()
    """The calls that the pattern has looked into."""
    progress: int = 0
    is_strict: bool = False
    """Whether attributes that the pattern does not mention must have their defaults."""
    recorder: Recorder | None = None
    """Set only when a miss is being explained, so that ordinary matching builds no messages."""

    def advanced(self) -> "State":
        return replace(self, progress=self.progress + 1) if self.recorder else self

    def entering(self, call: Value) -> "State":
        calls = (*self.calls, call)
        return State(self.bound, calls, self.progress + 1, self.is_strict, self.recorder)

    def with_bound(self, key: Hashable, item: Any) -> "State":
        bound = {**self.bound, key: item}
        return State(bound, self.calls, self.progress, self.is_strict, self.recorder)

    def with_only(self, bound: Mapping[Hashable, Any]) -> "State":
        return State(bound, self.calls, self.progress, self.is_strict, self.recorder)

    def binding(self, key: Hashable, item: Any) -> "State | None":
        """This state with `key` bound to `item`, or None if it stands for something else."""
        if key in self.bound:
            return self if are_one(self.bound[key], item) else None
        return self.with_bound(key, item)

    def miss(self, value: Value, subject: str, found: object = None, wanted: object = None) -> None:
        if self.recorder:
            self.recorder.add(self, Miss(value, subject, found, wanted))


States = Iterator[State]


def are_one(first: Any, second: Any) -> bool:
    """Whether one name can stand for both. Equal constants and literals count as one value."""
    if first is second:
        return True
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(are_one, first, second))
    if not isinstance(first, Value) or not isinstance(second, Value):
        return bool(first == second)
    if first.op != second.op:
        return False
    if first.op in (TUPLE, "reshape"):
        return are_one(tuple(first.operands), tuple(second.operands))
    if first.op == LITERAL and isinstance(first.leaf, relax.ShapeExpr):
        return bool(plain(first.leaf, first.scope) == plain(second.leaf, second.scope))
    return first.op in (CONSTANT, LITERAL) and first.is_same_constant(second)


def show(item: object) -> str:
    if isinstance(item, tuple):
        return f"({', '.join(map(show, item))})"
    return "..." if item is Ellipsis else str(item)
