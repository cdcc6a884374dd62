"""The search for a graph that refutes a rule."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from random import Random
from typing import Any

import numpy as np

from regraft.rewrites.own.relax_rules import why_not
from regraft.testing.soundness.coverage import Coverage
from regraft.testing.soundness.graphs.choices import Choices, Invalid
from regraft.testing.soundness.graphs.draws import Draws
from regraft.testing.soundness.graphs.generator import Generator
from regraft.testing.soundness.graphs.mutation import Mutator
from regraft.testing.soundness.graphs.terms import Program
from regraft.testing.soundness.judging import Agreement
from regraft.testing.soundness.proof import Prover
from regraft.testing.soundness.shrinking import counterexample, shrunk
from regraft.testing.soundness.subject import MOST_REWRITES, Attempt, Subject
from regraft.testing.soundness.verdict import Counterexample, Proof, Verdict

# Work is counted in rough microseconds, and not timed, so that a seed fixes the whole search.
_SEARCH, _PROOF = 6_500_000, 5_000_000

_INPUTS, _INPUTS_OF_AN_EXAMPLE = 6, 36
_MOST_REPEATS = 300
_KEPT = 8
_DECLINED, _FIRED = 10**6, 10**7
"""The progress of a graph that matched. Both exceed any that the matcher reports for a miss."""


class Search:
    """Draws graphs afresh, and varies those that came closest to being rewritten."""

    def __init__(self, subject: Subject, examples: Sequence[Any], seed: int, effort: float) -> None:
        self._subject, self._examples, self._effort = subject, examples, effort
        self._random, self._arrays = Random(seed), np.random.default_rng(seed)
        self._coverage = Coverage(subject.rule.pattern.node)
        self._mutable: list[Program] = []
        self._seen: set[Hashable] = set()
        self._parents: dict[tuple[int, Hashable], list[Choices]] = {}
        """The graphs to vary, by how far the rule got on them and by their class."""
        self._spent = self._graphs = self._fired = 0
        self._only_moves = False
        self._judgements: Counter[Agreement] = Counter()
        self._types: set[tuple[str, int]] = set()
        self._remarks: Counter[str] = Counter()
        self._failures: Counter[str] = Counter()
        self._closest: Attempt | None = None

    def run(self) -> Verdict:
        as_given = self._try_examples()
        found, proof = self._explore() or as_given, None
        if not found and self._only_moves:
            prover = Prover(self._subject, self._program, self._effort * _PROOF)
            proof = prover.run()
            if prover.refuting:
                found = shrunk(self._subject, self._program, *prover.refuting, self._arrays)
        return self._verdict(found, proof)

    def _program(self, choices: Choices) -> Program:
        draws, operators = Draws(choices, self._subject.hints), self._subject.operators
        source = draws.vary("source", range(len(self._mutable) + 1))
        if source:
            return Mutator(self._mutable[source - 1], operators, draws.within(source)).program()
        return Generator(self._subject.rule.pattern.node, operators, draws).program()

    def _try_examples(self) -> Counterexample | None:
        """Tries each example unchanged. A failure is reported unless the search finds its own."""
        found = None
        for at, example in enumerate(self._examples):
            attempt = self._attempt(example, {}, _INPUTS_OF_AN_EXAMPLE)
            if attempt.fault and not found:
                imports = ["from regraft.testing import assert_sound_on"]
                found = counterexample(self._subject, attempt, imports, [f"graph = examples[{at}]"])
            try:
                self._mutable.append(self._subject.operators.read(example))
            except Invalid as reason:
                self._remarks[f"example {at} is tried only as it is: {reason}"] = 0
        return found

    def _explore(self) -> Counterexample | None:
        repeats = 0
        while self._spent < self._effort * _SEARCH and repeats < _MOST_REPEATS:
            choices = self._next()
            try:
                program = self._program(choices)
                repeats = repeats + 1 if program.key in self._seen else 0
                graph = None if repeats else self._subject.operators.built(program)
            except Invalid as reason:
                self._failures[str(reason)] += 1
                continue
            finally:
                self._spent += choices.cost
            if graph is None:
                continue
            self._seen.add(program.key)
            self._spent += self._subject.cost_of_a_term * len(program.terms)
            attempt = self._attempt(graph, program.sizes, _INPUTS)
            if attempt.fault:
                return shrunk(self._subject, self._program, choices, attempt, self._arrays)
            kept = self._parents.setdefault(_progress_and_class(attempt, program), [])
            kept[:] = [*kept[-_KEPT:], choices]
        return None

    def _next(self) -> Choices:
        random = self._random
        if len(self._seen) < 20 or random.random() < 0.35:
            return Choices({}, random)
        best = max(progress for progress, _ in self._parents)
        is_greedy = random.random() < 0.8
        kinds = [each for each in self._parents if each[0] == best or not is_greedy]
        return random.choice(self._parents[random.choice(kinds)]).mutated(random)

    def _attempt(self, graph: Any, sizes: dict[str, int], count: int) -> Attempt:
        attempt = self._subject.apply(graph, explains=not self._fired)
        self._graphs += 1
        if attempt.before is None:
            if not self._closest or _progress(attempt) > _progress(self._closest):
                self._closest = attempt
            return attempt
        self._subject.compare(attempt, self._subject.drawn(attempt, sizes, self._arrays, count))
        self._fired += 1
        self._spent += attempt.cost
        self._judgements += attempt.judgements
        if attempt.obstacle:
            self._remarks[f"not compared, since {attempt.obstacle}"] += 1
        if len(attempt.matches) == MOST_REWRITES:
            self._remarks[f"perhaps endless: stopped after {MOST_REWRITES} rewrites"] += 1
        if _was_compared(attempt) and attempt.after:
            self._only_moves |= attempt.before.only_moves and attempt.after.only_moves
            self._types |= {(each.dtype, len(each.shape)) for each in attempt.before.parameters}
            for match in attempt.matches:
                self._coverage.add(match)
        return attempt

    def _verdict(self, found: Counterexample | None, proof: Proof | None) -> Verdict:
        remarks = [
            f"{text} ({n} graphs)" if n else text for text, n in self._remarks.most_common(5)
        ]
        return Verdict(
            self._subject.name,
            self._graphs,
            self._fired,
            compared=self._judgements[Agreement.SAME] + self._judgements[Agreement.ROUNDING],
            rounded=self._judgements[Agreement.ROUNDING],
            dtypes=tuple(sorted({dtype for dtype, _ in self._types})),
            ranks=tuple(sorted({rank for _, rank in self._types})),
            unexercised=self._coverage.unexercised,
            remarks=(*remarks, *([] if self._fired else self._why_idle())),
            proof=proof,
            counterexample=found,
        )

    def _why_idle(self) -> list[str]:
        if self._closest:
            reason = self._closest.refusal or why_not(self._subject.rule, self._closest.graph)
            first = f"on the closest graph: {reason}"
        else:
            first = f"no graph could be made: {max(self._failures, key=self._failures.__getitem__)}"
        return [first, "give graphs on which it fires as examples"]


def _was_compared(attempt: Attempt) -> bool:
    return attempt.judgements.total() > attempt.judgements[Agreement.VOID]


def _progress(attempt: Attempt) -> int:
    if _was_compared(attempt):
        return _FIRED
    if attempt.refusal or attempt.before:
        return _DECLINED
    return attempt.recorder.progress if attempt.recorder else -1


def _progress_and_class(attempt: Attempt, program: Program) -> tuple[int, Hashable]:
    """How far the rule got, and a class of graphs, each of which is varied equally often."""
    if attempt.before and attempt.after:
        matched = frozenset(call.op for match in attempt.matches for call in match.calls)
        made = frozenset(attempt.after.operators) - frozenset(attempt.before.operators)
        types = frozenset(each.dtype for each in program.inputs)
        captures = attempt.matches[0].captures.values()
        attrs = tuple(str(each) for each in captures if isinstance(each, int | str | tuple))
        ranks = frozenset(each.rank for each in program.inputs)
        return _progress(attempt), (matched, made, types, ranks, attrs, bool(program.sizes))
    return _progress(attempt), re.sub(r"[^a-z]", "", attempt.refusal)[:40]
