"""What the passes did and what they left, for whoever is listening."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tvm import relax

from regraft.graph.value import Value
from regraft.indexing.integers.algebra import Index
from regraft.indexing.operations import Operation


@dataclass(frozen=True)
class Site:
    """One indexed operation, after all rules. `variable` is bound to its result."""

    function: str
    variable: relax.Var
    operation: Operation
    rules: tuple[str, ...]
    """The rules that made it, in order."""
    strategy: str | None
    """How its kernel works; None if it is spelled in plain Relax."""


@dataclass(frozen=True)
class Refusal:
    """A rule whose pattern matches what is left at `value`, and why it did not apply.

    Without a `value`, it says why the rule matches nowhere.
    """

    function: str | None
    value: str | None
    rule: str
    reason: str


@dataclass(frozen=True)
class Placement:
    """Whether the write bound to `variable` is made in place."""

    function: str
    variable: relax.Var
    size: Index
    """The bytes of the base, which are copied unless the write is in place."""
    strategy: str
    obstacle: str | None = None
    """Why the base is copied; None if it is not."""
    would_donate: tuple[str, ...] = ()
    """The parameters whose donation would remove the copy."""


@dataclass
class Journal:
    fired: Counter[str] = field(default_factory=Counter)
    made: list[Value] = field(default_factory=list)
    """The values that rules built."""
    sites: list[Site] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    placements: list[Placement] = field(default_factory=list)


_current: ContextVar[Journal | None] = ContextVar("journal", default=None)


@contextmanager
def recording() -> Iterator[Journal]:
    """Collect what the passes that run inside this block do."""
    token = _current.set(fresh := Journal())
    try:
        yield fresh
    finally:
        _current.reset(token)


def journal() -> Journal:
    """The journal being kept, or one that nobody will read."""
    return _current.get() or Journal()
