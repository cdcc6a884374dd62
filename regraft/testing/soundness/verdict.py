"""What a search found, and how that is printed."""

import textwrap
from dataclasses import dataclass
from typing import Any

from regraft.testing.soundness.operator_set import Inputs


@dataclass(frozen=True)
class Counterexample:
    reason: str
    graph: Any
    """A Relax module, or an ONNX model."""
    inputs: Inputs
    code: str
    """Python that fails for as long as the rule is wrong on this graph."""


@dataclass(frozen=True)
class Proof:
    """Every index value gave the same result, in every graph within these bounds."""

    rank: int
    size: int
    graphs: int
    inputs: int


@dataclass(frozen=True)
class Verdict:
    rule: str
    graphs: int
    """How many different graphs the rule was given."""
    fired: int
    compared: int
    """On how many inputs a graph was compared with its rewrite."""
    rounded: int
    """How many of those differed, but by no more than rounding or overflow explains."""
    dtypes: tuple[str, ...]
    """The dtypes of the inputs that were compared."""
    ranks: tuple[int, ...]
    unexercised: tuple[str, ...]
    """The alternatives in the pattern that took part in no rewrite."""
    remarks: tuple[str, ...] = ()
    """What else limits the verdict."""
    proof: Proof | None = None
    counterexample: Counterexample | None = None

    @property
    def passed(self) -> bool:
        return self.compared > 0 and not self.counterexample

    @property
    def summary(self) -> str:
        if self.counterexample:
            return f"{self.rule} is refuted: {self.counterexample.reason}"
        if not self.fired:
            return f"{self.rule} never fired, on {self.graphs} graphs"
        counts = f"fired on {self.fired} of {self.graphs} graphs"
        if not self.compared:
            return f"{self.rule} {counts}, but none could be compared"
        return f"{self.rule} {counts}, and kept the results of {self.compared} inputs"

    @property
    def details(self) -> list[str]:
        if self.counterexample:
            return ["", *self.counterexample.code.splitlines()]
        lines = []
        if self.dtypes:
            lines.append(
                f"dtypes {', '.join(self.dtypes)}; ranks {', '.join(map(str, self.ranks))}"
            )
        if self.rounded:
            lines.append(f"{self.rounded} inputs differed by rounding or overflow alone")
        if proof := self.proof:
            lines.append(
                f"proved up to rank {proof.rank} and size {proof.size}: "
                f"all {proof.inputs} cases of {proof.graphs} graphs"
            )
        idle = [f"never exercised: {each}" for each in self.unexercised if self.fired]
        return [*lines, *idle, *self.remarks]

    def __str__(self) -> str:
        return "\n".join([self.summary, *(textwrap.indent(each, "    ") for each in self.details)])
