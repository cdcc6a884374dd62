"""Runs the rewritten module, and compares it with references that share no code with it."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from regraft.indexing.reference import Array
from regraft.inspection.report.facts import NearMiss
from regraft.inspection.rewriting import Rewriting
from regraft.inspection.text import first_line
from regraft.inspection.verify.baseline import Baseline
from regraft.inspection.verify.calling import FlatModel
from regraft.inspection.verify.loop import Loop
from regraft.inspection.verify.sources import Source
from regraft.inspection.verify.trial import Trial
from regraft.rewrites.journal import Refusal
from regraft.testing.comparison import Difference, first_difference, is_all_nan, unequal
from regraft.testing.running import CALL_ERRORS, flattened
from regraft.tvm_helpers import donation
from regraft.tvm_helpers.donation import entry_name

_TAKEN = "another rule took what it matches"


class BlindCheckWarning(UserWarning):
    """An output is all NaN, so comparing it proves nothing."""


@dataclass(frozen=True)
class Comparison:
    subject: str
    status: Literal["same", "different", "skipped", "inconclusive"]
    difference: Difference | None = None
    reason: str | None = None
    """Why it was skipped or is inconclusive, or what is known about the difference."""

    @property
    def passes(self) -> bool:
        return self.status in ("same", "skipped")


def comparisons(
    rewriting: Rewriting,
    baseline: Baseline,
    trial: Trial,
    other: Trial,
    source: Source | None,
    tolerance: float | None,
) -> Iterator[Comparison]:
    """Every comparison of `check`, on `trial`. The `other` inputs are for the calls in between."""
    entry = entry_name(rewriting.before)
    compiled = rewriting.compiled()
    runner = FlatModel(compiled, trial.names)
    arguments = runner.arguments(trial.inputs)
    try:
        outputs = flattened(runner.call(*arguments))
    except CALL_ERRORS as error:
        yield failure("the graph before", error)
        return
    yield against_original("the graph before", outputs, trial.outputs, tolerance)
    if source is not None:
        yield _against_source(source, baseline, trial, outputs, tolerance)
    donated = _donated(rewriting, entry)
    caches = appending.caches if (appending := compiled.manifest.appending) else ()
    grown = {compiled.manifest.inputs[each.input].name: each.output for each in caches}
    updates = {**donation.updates(rewriting.before[entry]), **grown}
    loop = Loop(runner, baseline, trial, donated, updates, tolerance)
    try:
        yield _outcome("a second call", loop.differences(other, outputs))
    except CALL_ERRORS as error:
        yield failure("a second call", error)
    yield _outcome("the inputs not donated", loop.changed_inputs(arguments, trial.inputs))


def against_original(
    subject: str, outputs: list[Array], original: list[Array], tolerance: float | None
) -> Comparison:
    """Compares with the outputs before the rewrite. One that is all NaN is inconclusive."""
    found = first_difference(outputs, original, tolerance)
    blind = [at for at, output in enumerate(original) if is_all_nan(output)]
    if found or not blind:
        return _outcome(subject, [found])
    reason = f"output {blind[0]} is NaN throughout"
    warnings.warn(f"{reason}; give other inputs with --inputs", BlindCheckWarning, 2)
    return Comparison(subject, "inconclusive", reason=reason)


def idle_rules(misses: Iterable[Refusal | NearMiss], idle: Iterable[str]) -> list[Comparison]:
    """A line for each of the user's rules that never fired, and so was not checked."""
    reasons = {each.rule: each.reason for each in reversed(list(misses))}
    return [
        Comparison(f"rule {name}", "skipped", reason=f"it never fired: {reasons.get(name, _TAKEN)}")
        for name in idle
    ]


def failure(subject: str, error: Exception) -> Comparison:
    """The rewritten model raised on inputs that the original accepts."""
    return Comparison(subject, "different", reason=f"it now fails: {first_line(error)}")


def _outcome(subject: str, differences: Iterable[Difference | None]) -> Comparison:
    found = next(filter(None, differences), None)
    return Comparison(subject, "different" if found else "same", found)


def _against_source(
    source: Source, baseline: Baseline, trial: Trial, outputs: list[Array], tolerance: float | None
) -> Comparison:
    if not source.is_installed:
        return Comparison(source.name, "skipped", reason=f"run: pip install {source.package}")
    inputs = trial.by_name()
    try:
        expected = source.run(inputs)
    except Exception as error:  # Each framework has classes of its own.
        cause = first_line(error)
        return Comparison(source.name, "skipped", reason=f"it fails on these inputs: {cause}")
    outputs = outputs[: len(expected)]  # A source does not return what it mutates.
    if not (found := first_difference(outputs, expected, tolerance)):
        return Comparison(source.name, "same")
    expected = _without_duplicate_writes(expected, outputs, baseline, trial)
    if certain := first_difference(outputs, expected, tolerance):
        return Comparison(source.name, "different", certain, source.diagnose(inputs, tolerance))
    reason = f"an assignment names an element twice, which it leaves undefined, and {found}"
    return Comparison(source.name, "skipped", reason=reason)


def _without_duplicate_writes(
    expected: list[Array], outputs: list[Array], baseline: Baseline, trial: Trial
) -> list[Array]:
    """`expected`, but with our own elements where they depend on which duplicate is written."""
    try:
        others, assigns_twice = baseline.run(trial.inputs, last_wins=False)
    except IndexError:  # Then even the indices depend on it.
        return outputs
    if not assigns_twice:
        return expected
    adjusted = list(expected)
    for at, (theirs, ours, one, other) in enumerate(
        zip(expected, outputs, trial.outputs, others, strict=False)
    ):
        if one.shape != other.shape:
            adjusted[at] = ours
        elif theirs.shape == ours.shape == one.shape and theirs.dtype == ours.dtype:
            adjusted[at] = np.where(unequal(one, other), ours, theirs)
    return adjusted


def _donated(rewriting: Rewriting, entry: str) -> set[str]:
    function, wanted = rewriting.before[entry], donation.as_list(rewriting.options.donate)
    asked = donation.requested(donation.entry_points(rewriting.before), wanted)[entry]
    return {str(parameter.name) for parameter in asked | donation.declared(function)}
