"""The rule under test: applies it to one graph, and compares the results before and after."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import numpy as np

from regraft.graph.value import Value
from regraft.matcher import Declined, Match, Rule, RuleError, by_example
from regraft.matcher.engine.captures import Tested
from regraft.matcher.engine.node import Constrained, walk
from regraft.matcher.engine.state import Recorder
from regraft.matcher.rules import NothingToDo
from regraft.testing.soundness import inputs as drawing
from regraft.testing.soundness.graphs.draws import Hints
from regraft.testing.soundness.inputs import Domain
from regraft.testing.soundness.judging import Agreement, judge
from regraft.testing.soundness.operator_set import Inputs, OperatorSet, Runnable, Unrunnable
from regraft.testing.soundness.standard import Standard, skips_positions

MOST_REWRITES = 25
"""The limit for one graph. It is odd, so that a rule that undoes itself still changes that."""

_MASKED = "; this write came from a mask, so a position outside its axis has to write nothing"


@dataclass
class Attempt:
    """The record of applying the rule to one graph, and of comparing the results."""

    graph: Any
    matches: list[Match] = field(default_factory=list)
    """The matches that the rule did not decline."""
    recorder: Recorder | None = None
    refusal: str = ""
    before: Runnable | None = None
    after: Runnable | None = None
    fault: str = ""
    """Why this graph refutes the rule."""
    inputs: Inputs = field(default_factory=dict)
    """The inputs on which it refutes the rule."""
    judgements: Counter[Agreement] = field(default_factory=Counter)
    obstacle: str = ""
    """Why the reference cannot run it."""
    cost: int = 0
    """Roughly how many microseconds the runs took, counted so that it is always the same."""


@dataclass(frozen=True, eq=False)
class _Watched(Rule):
    """A copy of the rule that records its matches and refusals in the last of `attempts`."""

    attempts: list[Attempt] = field(default_factory=list)

    def offers(
        self, value: Value, recorder: Recorder | None = None, function: str = ""
    ) -> Iterator[Match]:
        return super().offers(value, recorder or self.attempts[-1].recorder, function)

    def replacements(self, match: Match) -> dict[Value, Value]:
        attempt = self.attempts[-1]
        if len(attempt.matches) == MOST_REWRITES:
            raise NothingToDo("it has fired often enough")
        attempt.matches.append(match)
        try:
            return super().replacements(match)
        except Declined as reason:
            attempt.matches.pop()
            attempt.refusal = str(reason)
            raise


class Subject:
    """A rule, with the operator set that it is written for and the standard it has to meet."""

    def __init__(self, rule: Rule, name: str, operators: OperatorSet, standard: Standard) -> None:
        self.rule, self.name, self.operators, self.hints = rule, name, operators, _hints(rule)
        self.standard = standard
        self.cost_of_a_term = operators.cost_of_a_term * (6 if rule.needs_descriptions else 1)
        self._watched = _Watched(rule.pattern, rule.function)

    @np.errstate(all="ignore")
    def apply(self, graph: Any, explains: bool = False) -> Attempt:
        """Run the rule. With `explains`, record how close it came to a match."""
        attempt = Attempt(graph, recorder=Recorder() if explains else None)
        self._watched.attempts[:] = [attempt]
        try:
            rewritten = self.operators.rewritten(self._watched, graph)
        except RuleError as error:
            attempt.before, attempt.fault = self.operators.runnable(graph), str(error)
        else:
            attempt.before, attempt.after = rewritten or (None, None)
        return attempt

    def case(self, attempt: Attempt, inputs: Inputs) -> tuple[Inputs, Domain]:
        """Given `inputs` as a case for `compare`."""
        assert attempt.before
        shapes = ((each.shape, inputs[each.name].shape) for each in attempt.before.parameters)
        pairs = (pair for both in shapes for pair in zip(*both, strict=False))
        return inputs, Domain(attempt.before, {n: size for n, size in pairs if isinstance(n, str)})

    def drawn(
        self, attempt: Attempt, sizes: Mapping[str, int], random: np.random.Generator, count: int
    ) -> Iterator[tuple[Inputs, Domain]]:
        """Random inputs for the graph of `attempt`, which was made for these `sizes`."""
        assert attempt.before
        usual = {name: sizes.get(name, 3) for name in drawing.symbols_of(attempt.before.parameters)}
        numbers = [*self.hints.numbers, *drawing.numbers_in(attempt.before.constants)]
        if sizes and _ties_symbols(attempt.before):
            return
        domains: dict[tuple[int, ...], Domain] = {}
        for _, style in zip(range(count), drawing.styles(random), strict=False):
            lengths = drawing.lengths(random, usual)
            domain = domains.setdefault(tuple(lengths.values()), Domain(attempt.before, lengths))
            runs = domain.runs
            inputs = domain.drawn(random, style, numbers, self.standard)
            attempt.cost += (domain.runs - runs) * attempt.before.cost
            yield inputs, domain

    def compare(self, attempt: Attempt, cases: Iterable[tuple[Inputs, Domain]]) -> None:
        """Judge `attempt` until one of the cases refutes it.

        A rule that raised is refuted only by a graph that has a meaning on some input.
        """
        error, attempt.fault = attempt.fault, ""
        before, after = attempt.before, attempt.after or attempt.before
        assert before and after
        try:
            for inputs, domain in cases:
                elements = sum(each.size for each in inputs.values())
                attempt.cost += (before.cost + after.cost) * (1 + elements // 400) + 300
                judgement = judge(before, after, attempt.matches[0], inputs, domain, self.standard)
                if isinstance(judgement, str) or (error and judgement is not Agreement.VOID):
                    hint = _MASKED if not error and skips_positions(attempt.matches[0]) else ""
                    attempt.fault, attempt.inputs = error or f"{judgement}{hint}", inputs
                    return
                attempt.judgements[judgement] += 1
        except Unrunnable as obstacle:
            attempt.obstacle = str(obstacle)


def _ties_symbols(graph: Runnable) -> bool:
    """Whether sizes of the graph fit together only by chance, as `n + 2` and 5 do for 3."""
    lengths = dict(zip(drawing.symbols_of(graph.parameters), (7, 4, 6), strict=False))
    return Domain(graph, lengths).fails_for_its_shapes


def is_by_example(rule: Rule) -> bool:
    return getattr(rule.function, "__module__", "") == by_example.__module__


def _hints(rule: Rule) -> Hints:
    nodes = list(walk(rule.pattern.node))
    functions = [rule.function, *(each.test for each in nodes if isinstance(each, Tested))]
    if is_by_example(rule):
        functions = []  # A rule by example has no code of its own.
    literals = [each for function in functions for each in _literals(function)]
    stated = [str(each.wanted) for each in nodes if isinstance(each, Constrained)]
    texts = " ".join([*stated, *(each for each in literals if isinstance(each, str))])
    numbers = [x for x in literals if isinstance(x, int | float) and abs(x) < 2**31]
    dtypes = re.findall(r"\b(?:u?int(?:8|16|32|64)|b?float16|float32|float64|bool)\b", texts)
    return Hints(tuple(dict.fromkeys(numbers)), tuple(dict.fromkeys(dtypes)))


def _literals(function: Any) -> Iterator[object]:
    """What is written in a function, and the values of the global names that it reads."""
    function = getattr(function, "func", function)  # It may be a partial.
    pending: list[object] = [getattr(function, "__code__", None)]
    while pending:
        if isinstance(item := pending.pop(), CodeType):
            pending += [*item.co_consts, *map(function.__globals__.get, item.co_names)]
        elif isinstance(item, tuple | frozenset):
            pending += sorted(item, key=repr)
        else:
            yield item
