"""What the search needs of an operator set, besides making its graphs."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from regraft.graph.value import Value
from regraft.matcher import Rule
from regraft.testing.parameters import Parameter
from regraft.testing.reference.table import Array, is_float
from regraft.testing.soundness.graphs.terms import Program
from regraft.testing.soundness.graphs.vocabulary import Vocabulary

Inputs = Mapping[str, Array]

ERRORS = (IndexError, ValueError, ArithmeticError)
"""What a run raises for a bad index, for shapes that do not fit, and for an undefined result."""


@dataclass(frozen=True)
class Arithmetic:
    """How to compute with floats."""

    is_wide: bool = False
    """In float64 throughout, but for what a cast rounds."""
    noise: float = 0
    """By how much to disturb, relatively, each float that may have been rounded."""
    seed: int = 0

    def disturbed(self, array: Array, place: int) -> Array:
        """A number of four significant bits or fewer is taken to be exact, and stays."""
        if not self.noise:
            return array
        fraction = np.frexp(array.astype(np.float64))[0] * 16
        errors = np.random.default_rng([self.seed, place]).uniform(-1, 1, array.shape)
        with np.errstate(all="ignore"):
            moved = (array * (1 + self.noise * errors)).astype(array.dtype)
        return np.where(fraction == np.round(fraction), array, moved)


@dataclass
class Run:
    """The results of one run of a graph, and what happened on the way."""

    outputs: list[Array]
    array_of: Callable[[Value], Array | None]
    tensors: list[Array] = field(default_factory=list)
    """All that it read or computed."""
    writes: list[tuple[str, list[Any], dict[str, Any]]] = field(default_factory=list)
    """Each indexed write, as Relax's operator with its operands and attributes."""
    leaves_range: bool = False
    """Whether a float overflowed or underflowed on the way, other than in a cast."""

    @property
    def floats(self) -> list[Array]:
        return list(filter(is_float, self.tensors))

    @contextlib.contextmanager
    def watching_range(self, is_cast: bool) -> Iterator[list[Any]]:
        """Sets `leaves_range` if one operator does. The caller puts its results in the list."""
        flags: list[str] = []
        results: list[Any] = []
        with np.errstate(
            all="ignore", over="call", under="call", call=lambda x, _: flags.append(x)
        ):
            yield results
        for each in results if flags and not is_cast else ():
            if isinstance(each, np.ndarray | np.generic):
                self.leaves_range |= bool((np.isinf(each) | (each == 0)).any())


class Unrunnable(Exception):
    """The reference cannot run this graph, which says nothing about the rule."""


class Runnable(Protocol):
    """A graph that the reference can evaluate."""

    parameters: list[Parameter]
    constants: list[Array]
    operators: list[str]
    has_indices: bool
    """Whether it may raise an `IndexError`."""
    cost: int
    """Roughly how many microseconds a run on small tensors takes."""

    @property
    def only_moves(self) -> bool:
        """Whether its results are floats, which it only copies."""

    def run(self, inputs: Inputs, arithmetic: Arithmetic = ...) -> Run: ...


class OperatorSet(Vocabulary):
    """Builds, rewrites and runs graphs: Relax modules, or ONNX models."""

    cost_of_a_term: int
    """Roughly how many microseconds it takes to build and to match one term."""

    @abstractmethod
    def built(self, program: Program) -> Any:
        """The graph of a program. Raises `Invalid` if it is ill-formed."""

    @abstractmethod
    def source(self, program: Program) -> tuple[list[str], list[str]]:
        """A counterexample's imports, and its lines that build `program` as `graph`."""

    @abstractmethod
    def read(self, graph: Any) -> Program:
        """A graph as a program. Raises `Invalid` if it holds what a program cannot."""

    @abstractmethod
    def runnable(self, graph: Any) -> Runnable: ...

    @abstractmethod
    def rewritten(self, rule: Rule, graph: Any) -> tuple[Runnable, Runnable] | None:
        """The graph before and after, or None if the rule does not fire. May raise `RuleError`."""
