"""The subcommands, for a model that stays in ONNX."""

from dataclasses import asdict
from pathlib import Path

import onnx

from regraft.cli import outcomes
from regraft.cli.options import Request
from regraft.cli.preparing import blaming_rules, options_of
from regraft.cli.terminal import Outcome, Progress
from regraft.frontends.errors import blaming
from regraft.inspection.onnx_route import files, running
from regraft.inspection.onnx_route.picture import picture
from regraft.inspection.onnx_route.report import report_of
from regraft.inspection.text import printable
from regraft.inspection.verify.check import idle_rules
from regraft.inspection.verify.trial import Trial
from regraft.matcher import Pattern
from regraft.matcher.search import Graphs, graphs_to_search
from regraft.onnx_rewriting import ModelRewrite, Settings, rewrite_model
from regraft.onnx_rewriting.driver import lifted_graphs, require_valid
from regraft.onnx_rewriting.own_rules import fix_sizes, weight_reader
from regraft.rewrites.own.relax_rules import with_descriptions
from regraft.testing.onnx_runtime import require_onnx_runtime


def _read(request: Request, progress: Progress) -> onnx.ModelProto:
    progress("Reading the model")
    with blaming(request.model):
        model = files.read(request.model)
        fix_sizes(model, dict(request.sizes))
    return model


def graphs_to_match(pattern: Pattern, request: Request, progress: Progress) -> Graphs:
    """The model's own graphs, or for a pattern on Relax as much of them as can be imported."""
    model = _read(request, progress)
    if pattern.is_onnx:
        return graphs_to_search(pattern, model, weight_reader(request.model))
    return with_descriptions(pattern, lifted_graphs(model, request.model))


def _rewritten(request: Request, progress: Progress) -> ModelRewrite:
    settings = Settings(request.opset, request.avoid, options_of(request), request.model)
    model = _read(request, progress)
    progress("Rewriting")
    with blaming_rules(settings.options):
        return rewrite_model(model, settings)


def rewrite(request: Request, progress: Progress, output: Path) -> Outcome:
    result = _rewritten(request, progress)
    if result.applied:
        require_valid(result)
    report = report_of(result)
    progress("Saving")
    with blaming(output):
        files.write(result.after, output, request.model)
    return Outcome(asdict(report), f"{report.summary()}\n{printable(f'Wrote     {output}')}")


def explain(request: Request, progress: Progress) -> Outcome:
    report = report_of(_rewritten(request, progress))
    return Outcome(asdict(report), str(report))


def _tried(request: Request, progress: Progress) -> tuple[ModelRewrite, Trial]:
    require_onnx_runtime()
    result = _rewritten(request, progress)
    progress("Running the model as it was")
    return result, running.trial_of(result.before, request.model, request.inputs, request.seed)


def check(request: Request, progress: Progress, tolerance: float | None) -> Outcome:
    result, trial = _tried(request, progress)
    progress("Running the rewritten model")
    comparison = running.comparison(result, request.model.parent, trial, tolerance)
    idle = idle_rules(result.near_misses(), [x for x in result.rules if x not in result.fired()])
    return outcomes.checked(trial, [comparison, *idle])


def bench(request: Request, progress: Progress, seconds: float) -> Outcome:
    result, trial = _tried(request, progress)
    progress("Timing")
    timing = running.timing(result, request.model.parent, trial, seconds)
    return outcomes.timed(trial, timing, "under ONNX Runtime")


def draw(request: Request, progress: Progress, output: Path, whole: bool) -> Outcome:
    return outcomes.drawn(picture(_rewritten(request, progress), whole), output, progress)
