"""The choices from which a graph is made, each under a label.

Making a graph is a function of its choices alone. So one mechanism varies a graph (forget some
choices), shrinks it (take earlier options) and lists all small graphs (count through them).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Bound:
    """The greatest rank and the greatest length of an axis that a pattern leaves free."""

    rank: int
    size: int


class Choices:
    """Takes what is `given`, and draws the rest. Without `random`, it takes the first option.

    With a `bound`, the choices are being counted through, and those that only add variety are off.
    """

    def __init__(
        self, given: Mapping[str, Any], random: Random | None = None, bound: Bound | None = None
    ) -> None:
        self.bound = bound
        self.taken: dict[str, Any] = {}
        self._given, self._random = given, random
        self._options: dict[str, Sequence[Any]] = {}

    @property
    def cost(self) -> int:
        """Roughly how many microseconds it took to make a graph from these choices."""
        return 25 * (len(self.taken) + 4)

    def pick(self, label: str, options: Sequence[T]) -> T:
        """One of `options`, which start with the simplest. One that is repeated is likelier."""
        if not options:
            raise Invalid(f"there is no {label}")
        known = self.taken if label in self.taken else self._given
        choice: T
        if label in known and known[label] in options:
            choice = known[label]
        else:
            choice = self._random.choice(options) if self._random else options[0]
        self.taken[label], self._options[label] = choice, options
        return choice

    def vary(self, label: str, options: Sequence[T]) -> T:
        """As `pick`, for a choice that a proof leaves at its first option."""
        return options[0] if self.bound else self.pick(label, options)

    def sometimes(self, label: str, one_in: int) -> bool:
        return self.vary(label, [False] * (one_in - 1) + [True])

    def _split(self, label: str) -> tuple[list[Any], list[Any]]:
        """The options before the one that was taken, and those after it."""
        options = list(dict.fromkeys(self._options[label]))
        at = options.index(self.taken[label])
        return options[:at], options[at + 1 :]

    def simpler(self, label: str) -> list[Any]:
        return self._split(label)[0] if label in self.taken else []

    def mutated(self, random: Random) -> "Choices":
        share, surely = random.choice([0.03, 0.1, 0.3]), random.choice([*self.taken, ""])
        kept = (label for label in self.taken if label != surely and random.random() > share)
        return Choices({label: self.taken[label] for label in kept}, random)

    def successor(self) -> "Choices | None":
        """The next choices in counting order, once these have been used."""
        given = dict(self.taken)
        for label in reversed(self.taken):
            if later := self._split(label)[1]:
                return Choices(given | {label: later[0]}, bound=self.bound)
            del given[label]
        return None


class Invalid(Exception):
    """These choices make no well-formed graph."""
