"""Trying every case of a rule that only moves data, at small sizes.

Such a graph does the same whatever its floats are. So floats that all differ stand for any, and
what is left is finite: the graphs within a bound, and the values of their indices.
"""

import math
from collections.abc import Callable, Hashable

from regraft.testing.soundness.graphs.choices import Bound, Choices, Invalid
from regraft.testing.soundness.graphs.terms import Program
from regraft.testing.soundness.inputs import Domain
from regraft.testing.soundness.judging import Agreement
from regraft.testing.soundness.subject import Attempt, Subject
from regraft.testing.soundness.verdict import Proof

_BOUNDS = [Bound(*each) for each in ((1, 1), (1, 2), (2, 2), (2, 3), (3, 3), (4, 3), (4, 4))]


class Prover:
    def __init__(self, subject: Subject, make: Callable[[Choices], Program], budget: float) -> None:
        self._subject, self._make, self._budget = subject, make, budget
        self._seen: set[Hashable] = set()
        self._graphs = self._inputs = 0
        self.refuting: tuple[Choices, Attempt] | None = None

    def run(self) -> Proof | None:
        """The largest bound that the budget reaches. Each includes those before it."""
        proof = None
        for bound in _BOUNDS:
            if not self._holds_within(bound):
                break
            if self._inputs:
                proof = Proof(bound.rank, bound.size, self._graphs, self._inputs)
        return None if self.refuting else proof

    def _holds_within(self, bound: Bound) -> bool:
        choices: Choices | None = Choices({}, bound=bound)
        while choices and self._budget > 0:
            try:
                program = self._make(choices)
                if not self._holds_for(program, choices):
                    return False
            except Invalid:
                pass
            self._budget -= choices.cost
            choices = choices.successor()
        return choices is None

    def _holds_for(self, program: Program, choices: Choices) -> bool:
        if program.key in self._seen:
            return True
        self._seen.add(program.key)
        self._budget -= self._subject.cost_of_a_term * len(program.terms)
        attempt = self._subject.apply(self._subject.operators.built(program))
        if not (before := attempt.before):
            return True
        after, domain = attempt.after or before, Domain(before, {})
        reach = _BOUNDS[-1].size + 2
        count = math.prod(len(each) for listed in domain.options(reach).values() for each in listed)
        if count * (before.cost + after.cost) > self._budget or not (
            before.only_moves and after.only_moves
        ):
            return False
        self._subject.compare(attempt, ((each, domain) for each in domain.every(reach)))
        self._budget -= attempt.cost + domain.runs * before.cost
        self._graphs += attempt.judgements[Agreement.SAME] > 0
        self._inputs += attempt.judgements[Agreement.SAME]
        if attempt.fault:
            self.refuting = choices, attempt
        return not (attempt.fault or attempt.obstacle or attempt.judgements[Agreement.ROUNDING])
