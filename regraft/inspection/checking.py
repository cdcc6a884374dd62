"""Runs the rewritten module, and compares it with references that owe nothing to the rewrite."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from regraft.indexing.reference import Array
from regraft.inspection.comparing import Difference, difference, first_difference
from regraft.inspection.rewriting import Rewriting
from regraft.inspection.running import Program, device_for, entry_name, flattened
from regraft.inspection.sources import Source
from regraft.inspection.trial import Trial
from regraft.rewrites import donation


@dataclass(frozen=True)
class Comparison:
    subject: str
    status: Literal["same", "different", "skipped"]
    difference: Difference | None = None
    reason: str | None = None
    """Why it was skipped."""


def comparisons(
    rewriting: Rewriting, trial: Trial, source: Source | None, tolerance: float | None
) -> Iterator[Comparison]:
    entry = entry_name(rewriting.before)
    program = Program(rewriting.compiled(), entry, device_for(rewriting.options.target))
    arguments = program.arguments(trial.inputs)
    outputs = flattened(program.call(*arguments))
    yield _outcome("the graph before", first_difference(outputs, trial.outputs, tolerance))
    if source is not None:
        yield _against_source(source, trial, outputs, tolerance)
    # A write into a constant shows only in the next call.
    yield _outcome("a second call", first_difference(program.run(trial.inputs), outputs, tolerance))
    donated = _donated(rewriting, entry)
    changes = (
        difference(f"input `{name}`", tensor.numpy(), array, tolerance=0)
        for name, tensor, array in zip(trial.names, arguments, trial.inputs, strict=True)
        if name not in donated
    )
    yield _outcome("the inputs not donated", next(filter(None, changes), None))


def _outcome(subject: str, found: Difference | None) -> Comparison:
    return Comparison(subject, "different" if found else "same", found)


def _against_source(
    source: Source, trial: Trial, outputs: list[Array], tolerance: float | None
) -> Comparison:
    if not source.is_installed:
        return Comparison(source.name, "skipped", reason=f"run: pip install {source.package}")
    try:
        expected = source.run(dict(zip(trial.names, trial.inputs, strict=True)))
    except Exception as error:  # Each framework has classes of its own.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        return Comparison(source.name, "skipped", reason=f"it fails on these inputs: {cause}")
    found = first_difference(outputs, expected, tolerance)
    if found and trial.assigns_twice:
        reason = f"an assignment names an element twice, which it leaves undefined, and {found}"
        return Comparison(source.name, "skipped", reason=reason)
    return _outcome(source.name, found)


def _donated(rewriting: Rewriting, entry: str) -> set[str]:
    function, wanted = rewriting.before[entry], donation.as_list(rewriting.options.donate)
    asked = donation.requested(donation.entry_points(rewriting.before), wanted)[entry]
    return {str(parameter.name) for parameter in asked | donation.declared(function)}
