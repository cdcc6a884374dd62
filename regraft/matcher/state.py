"""How far one attempt at a match has got. States are never changed, so backtracking is free."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from regraft.graph.value import Value


@dataclass(frozen=True)
class Miss:
    """One thing that failed: `subject` of `value` is `found`, and `wanted` was asked for."""

    value: Value
    subject: str
    found: str
    wanted: str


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


class State(NamedTuple):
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
        return self._replace(progress=self.progress + 1) if self.recorder else self

    def entering(self, call: Value) -> "State":
        calls = (*self.calls, call)
        return State(self.bound, calls, self.progress + 1, self.is_strict, self.recorder)

    def binding(self, key: Hashable, item: Any) -> "State | None":
        """This state with `key` bound to `item`, or None if it stands for something else."""
        if key in self.bound:
            return self if _agree(self.bound[key], item) else None
        return State({**self.bound, key: item}, *self[1:])

    def miss(self, value: Value, describe: Callable[[], tuple[str, object, object]]) -> None:
        if self.recorder:
            subject, found, wanted = describe()
            self.recorder.add(self, Miss(value, subject, show(found), show(wanted)))


States = Iterator[State]


def _agree(first: Any, second: Any) -> bool:
    """One axis agrees with an array of just that axis."""
    return bool(first == second or first == (second,) or (first,) == second)


def show(item: object) -> str:
    if isinstance(item, tuple):
        return f"({', '.join(map(show, item))})"
    return "..." if item is Ellipsis else str(item)
