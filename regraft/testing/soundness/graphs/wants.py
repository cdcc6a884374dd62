"""What an operator asks of an operand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from regraft.testing.soundness.graphs.terms import Shape, Term


@dataclass(frozen=True)
class Want:
    """Wishes for an operand. An input or a constant meets them, and a call takes them as hints."""

    shape: Shape | None = None
    dtype: str | None = None
    ranks: tuple[int, int] = (0, 5)
    """The least and the greatest rank, if no shape is wanted."""
    limit: Any = None
    """For an index, the length of its axis, or of one axis for each column."""
    is_positive: bool = False
    is_bound: bool = False
    """Whether it is only compared or selected, so that an infinity is a likely constant."""
    elements: Any = None
    """For a tensor of sizes or axes, what it should hold."""
    name: str = ""
    fixed: Callable[["Want"], Term] | None = None
    """Makes an operand that cannot be an input, such as a shape."""
    field: Callable[[int, Sequence[Term]], "Want"] | None = None
    """For a tuple: what is wanted of the field at a position, given those before it."""
    counts: Sequence[int] = (2, 2, 2, 1, 3)
    """For a tuple, how many fields it may have."""

    def having(self, **changes: Any) -> "Want":
        return replace(self, **changes)
