"""The subcommands, for a model that is imported into TVM."""

from dataclasses import asdict, replace
from pathlib import Path

import click

from regraft.cli import outcomes
from regraft.cli.options import Request
from regraft.cli.preparing import rewritten
from regraft.cli.terminal import Outcome, Progress
from regraft.cli.user_code import rules_in
from regraft.formats import save
from regraft.formats.saving import save_library
from regraft.frontends.errors import blaming
from regraft.inspection.report.catalogue import catalogue
from regraft.inspection.report.explain import report_of
from regraft.inspection.report.facts import donation_hints
from regraft.inspection.report.picture import picture
from regraft.inspection.text import printable
from regraft.inspection.verify.baseline import Baseline
from regraft.inspection.verify.bench import measure
from regraft.inspection.verify.check import comparisons, idle_rules
from regraft.inspection.verify.sources import source_of
from regraft.inspection.verify.trial import trials
from regraft.kernels import backend_for


def rewrite(request: Request, progress: Progress, output: Path) -> Outcome:
    rewriting = rewritten(request, progress, keeps_defaults_open=True)
    report = report_of(rewriting)
    if output.suffix.lower() == ".so":
        progress("Compiling")
        with blaming(output):
            save_library(rewriting.finished(), rewriting.target, output)
    else:
        progress("Saving")
        save(rewriting.for_stock_tvm(), output)
    form = ", in plain Relax, which checks no index" if rewriting.target is None else ""
    return Outcome(
        report.to_dict(), f"{report.summary()}\n{printable(f'Wrote     {output}{form}')}"
    )


def explain(request: Request, progress: Progress) -> Outcome:
    report = report_of(rewritten(request, progress))
    return Outcome(report.to_dict(), str(report))


def check(request: Request, progress: Progress, tolerance: float | None) -> Outcome:
    rewriting = rewritten(request, progress)
    backend_for(rewriting.target).device()
    progress("Running the model as it was")
    baseline = Baseline(rewriting.before)
    accepted = trials(rewriting, baseline, request.inputs, request.seed)
    trial = next(accepted)
    other = next(accepted, trial)
    progress("Running the rewritten model")
    source = source_of(request.model, request.allow_code)
    results = list(comparisons(rewriting, baseline, trial, other, source, tolerance))
    if idle := [name for name in rewriting.own_rules if not rewriting.journal.fired[name]]:
        results += idle_rules(report_of(rewriting).near_misses, idle)
    return outcomes.checked(trial, results)


def bench(request: Request, progress: Progress, seconds: float) -> Outcome:
    rewriting = rewritten(request, progress)
    backend_for(rewriting.target).device()
    progress("Making inputs")
    trial = next(trials(rewriting, Baseline(rewriting.before), request.inputs, request.seed))
    progress("Compiling and timing")
    source = source_of(request.model, request.allow_code)
    timing = measure(rewriting, trial, seconds, source if source and source.is_installed else None)
    donations = report_of(rewriting).suggested_donations
    timed = outcomes.timed(trial, timing, "with stock TVM")
    text = "\n".join([timed.text, *map(printable, donation_hints(donations))])
    return Outcome(timed.facts | {"suggested_donations": donations}, text)


def draw(request: Request, progress: Progress, output: Path, whole: bool) -> Outcome:
    # With dense kernels every node would be new, and the indexed ones would not stand out.
    rewriting = rewritten(replace(request, no_dense=True), progress)
    return outcomes.drawn(picture(rewriting, whole), output, progress)


def rules(progress: Progress, rule_files: tuple[Path, ...]) -> Outcome:
    stages = catalogue(rules_in(rule_files))
    entries = [entry for listed in stages.values() for entry in listed]
    width = max(len(entry.name) for entry in entries) + 2
    lines = []
    for purpose, listed in stages.items():
        lines += ["", click.style(purpose, bold=True)]
        for entry in listed:
            state = "" if entry.enabled else " (off by default)"
            lines.append(printable(f"  {entry.name:<{width}}{entry.summary}{state}"))
    return Outcome({"rules": list(map(asdict, entries))}, "\n".join(lines[1:]))
