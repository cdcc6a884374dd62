"""The facts about one rewrite, as data and as text. Field names are the keys of `--json`."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from itertools import starmap
from typing import Any, Literal

from regraft.inspection.text import counted, format_bytes, listed, printable, rows, times

Bytes = int | str
"""A number, or a formula in the symbolic sizes."""

_MOST_KERNELS = 6


@dataclass(frozen=True)
class IndexedOperation:
    function: str
    name: str
    """The variable that holds the result."""
    kind: Literal["read", "write", "ordering"]
    notation: str
    rules: list[str]
    kernel: str | None
    """How its kernel works; None if it stays in plain Relax."""
    in_place: bool | None
    """None for a read, and for a write that has no kernel or no base to copy."""
    copy_reason: str | None
    bytes_copied: Bytes
    shared_by: list[str] = field(default_factory=list)
    """For a grouping, the operations that loop over its groups."""


@dataclass(frozen=True)
class NearMiss:
    function: str | None
    name: str | None
    rule: str
    reason: str

    def __str__(self) -> str:
        place = f" at {self.function}.{self.name}" if self.name else ""
        return f"Near miss{place}: {self.rule}: {self.reason}"


@dataclass(frozen=True)
class Report:
    """What regraft does to a module. Print it, or read its fields."""

    operations: list[IndexedOperation]
    near_misses: list[NearMiss]
    rules_fired: Mapping[str, int]
    bytes_before: Bytes
    bytes_after: Bytes
    suggested_donations: list[str]
    """The parameters whose donation would remove a copy."""
    bytes_saved: Bytes = 0
    """`bytes_before - bytes_after`, which may be negative."""
    plain_loops: Mapping[str, int] = field(default_factory=dict)
    """How often each operator runs as TVM's plain loops, on one thread of a CPU."""

    def to_dict(self) -> dict[str, Any]:
        """What `regraft explain --json` prints."""
        return asdict(self)

    def summary(self) -> str:
        """The few lines that `regraft rewrite` prints."""
        return "\n".join(map(printable, self._summary()))

    def __str__(self) -> str:
        operations = (line for each in self.operations for line in _describe(each))
        return "\n".join(map(printable, [*operations, *self._misses(), *self._summary()]))

    def _misses(self) -> Iterator[str]:
        yield from map(str, self.near_misses)
        if self.near_misses:
            yield ""

    def _summary(self) -> Iterator[str]:
        kinds = Counter(each.kind for each in self.operations)
        found = (counted(kinds[kind], kind) for kind in dict.fromkeys(["read", "write", *kinds]))
        yield f"Found     {', '.join(found)}"
        yield from rows("Rules", listed(starmap(times, self.rules_fired.items())) or ["none"])
        yield from rows("Kernels", self._kernels())
        slow = listed(starmap(times, self.plain_loops.items()))
        yield from rows(
            "Slow", ["These run as TVM's plain loops, on one thread:", *slow] if slow else []
        )
        if placed := [each.in_place for each in self.operations if each.in_place is not None]:
            yield f"In place  {sum(placed)} of {counted(len(placed), 'write')}"
        yield f"Moved     {self._moved()}"
        yield from donation_hints(self.suggested_donations)

    def _moved(self) -> str:
        """The bytes before and after. Of two formulas, which share most terms, the difference."""
        before, after = format_bytes(self.bytes_before), format_bytes(self.bytes_after)
        if isinstance(self.bytes_before, int) or isinstance(self.bytes_after, int):
            return f"{before} a call before, {after} after"
        less, more = (each and format_bytes(each) for each in _by_sign(self.bytes_saved))
        if less:
            return f"{less} a call less than before" + (f", and {more} more" if more else "")
        return f"{more} a call more than before" if more else f"{after} a call, as before"

    def _kernels(self) -> Iterator[str]:
        kernels = Counter(f"{each.kind}: {each.kernel}" for each in self.operations if each.kernel)
        yield from starmap(times, kernels.most_common(_MOST_KERNELS))
        if len(kernels) > _MOST_KERNELS:
            yield f"and {len(kernels) - _MOST_KERNELS} more"


def _by_sign(amount: Bytes) -> tuple[Bytes, Bytes]:
    """The sum of the positive terms of `amount`, and that of the negative ones, negated."""
    if isinstance(amount, int):
        return max(amount, 0), max(-amount, 0)
    terms: list[str] = []
    for piece in re.split(r"(?= [+-] )", amount):
        is_in_brackets = terms and terms[-1].count("(") > terms[-1].count(")")
        terms.append(terms.pop() + piece if is_in_brackets else piece)
    positive, negative = (
        " + ".join(x.lstrip(" +-") for x in terms if x.lstrip().startswith("-") == is_negative)
        for is_negative in (False, True)
    )
    return positive, negative


def _describe(operation: IndexedOperation) -> Iterator[str]:
    yield f"{operation.function}.{operation.name}:  {operation.notation}"
    yield from (f"  {line}" for line in rows("rules", listed(operation.rules)))
    yield f"  kernel    {operation.kernel or 'none; it stays in plain Relax'}"
    if operation.shared_by:
        yield from (f"  {line}" for line in rows("used by", listed(operation.shared_by)))
    if operation.in_place:
        yield "  in place  yes"
    elif operation.copy_reason:
        cost = f"which copies {format_bytes(operation.bytes_copied)}"
        yield f"  in place  no, {cost}: {operation.copy_reason}"
    yield ""


def donation_hints(names: list[str]) -> Iterator[str]:
    flags = " ".join(f"--donate {shlex.quote(name)}" for name in names)
    saving = "a copy, if the old value is" if len(names) == 1 else "copies, if the old values are"
    if names:
        yield f"Hint      {flags} would remove {saving} not needed"
