"""What `check`, `bench` and `draw` print, whichever route the model took."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import networkx as nx

from regraft.cli.terminal import Exit, Outcome, Progress
from regraft.formats.saving import write_text
from regraft.frontends.errors import blaming
from regraft.inspection.report.drawing import WRITERS
from regraft.inspection.text import counted, format_seconds, printable, rounded, rows, times
from regraft.inspection.verify.bench import KernelTime, Timing
from regraft.inspection.verify.check import Comparison
from regraft.inspection.verify.trial import Trial

_COLOURS = {"same": "green", "different": "red", "skipped": "yellow", "inconclusive": "red"}
_MOST_NAMES = 6
_MOST_KERNELS = 10


def _on_inputs(trial: Trial, facts: dict[str, Any], lines: Iterable[str], code: Exit) -> Outcome:
    """An outcome that also describes the inputs of `trial`."""
    shapes = [f"{name} {tuple(shape)}" for name, shape in trial.shapes().items()]
    listed = ", ".join(shapes[:_MOST_NAMES]) + (", ..." if len(shapes) > _MOST_NAMES else "")
    first = printable(f"Inputs    {listed}; {len(trial.generated)} of {len(shapes)} generated")
    inputs = {"input_shapes": trial.shapes(), "generated_inputs": trial.generated}
    return Outcome(facts | inputs, "\n".join([first, *lines]), code)


def checked(trial: Trial, results: Sequence[Comparison]) -> Outcome:
    passed = all(each.passes for each in results)
    facts = {"passed": passed, "comparisons": list(map(asdict, results))}
    return _on_inputs(trial, facts, map(_comparison_line, results), Exit.OK if passed else Exit.NO)


def _comparison_line(comparison: Comparison) -> str:
    status = click.style(f"{comparison.status.capitalize():<9} ", fg=_COLOURS[comparison.status])
    detail = "; ".join(str(each) for each in (comparison.difference, comparison.reason) if each)
    return status + printable(comparison.subject + (f": {detail}" if detail else ""))


def timed(trial: Trial, timing: Timing, runtime: str) -> Outcome:
    lines = [
        f"Before    {format_seconds(timing.seconds_before)} a call, {runtime}",
        f"After     {format_seconds(timing.seconds_after)} a call",
        f"Speed-up  {rounded(timing.speedup)}x",
    ]
    if (source := timing.source) and source.seconds is not None:
        ratio = rounded(source.seconds / timing.seconds_after)
        time = format_seconds(source.seconds)
        lines.append(f"Source    {time} a call, under {source.name}: a speed-up of {ratio}x")
    elif source:
        lines.append(f"Source    no time under {source.name}: {source.reason}")
    lines += _kernel_lines(timing.kernels)
    facts = {**asdict(timing), "speedup": timing.speedup}
    return _on_inputs(trial, facts, map(printable, lines), Exit.OK)


def _kernel_lines(kernels: Sequence[KernelTime]) -> Iterator[str]:
    total, rest = sum(each.seconds for each in kernels), kernels[_MOST_KERNELS:]
    shown = [(each.seconds, times(each.name, each.calls)) for each in kernels[:_MOST_KERNELS]]
    shown += [(sum(each.seconds for each in rest), counted(len(rest), "other"))] if rest else []
    lines = (f"{time / total:>4.0%} {format_seconds(time):>8}  {name}" for time, name in shown)
    return rows("Kernels", lines)


def drawn(picture: nx.DiGraph, output: Path, progress: Progress) -> Outcome:
    progress("Drawing")
    text = WRITERS[output.suffix.lower()](picture)
    with blaming(output):
        write_text(text, output)
    text = f"Wrote     {output}, with {counted(len(picture), 'node')}"
    return Outcome({"output": str(output), "nodes": len(picture)}, printable(text))
