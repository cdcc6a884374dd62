"""The `verify` subcommand."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from regraft import testing
from regraft.cli.terminal import Exit, Outcome, Progress
from regraft.cli.user_code import named_rules_in
from regraft.formats.loading import load
from regraft.formats.onnx_file import read_model
from regraft.formats.sniffing import sniff
from regraft.frontends.errors import blaming
from regraft.graph.operators import unknown_name
from regraft.inspection.text import printable
from regraft.matcher import Rule


def verify(
    progress: Progress,
    file: Path,
    names: Sequence[str],
    examples: Sequence[Path],
    allow_code: bool,
    **options: Any,
) -> Outcome:
    verdicts = []
    for name, rule in _chosen(file, names).items():
        progress(f"Verifying {name}")
        graphs = [_example(path, rule, allow_code) for path in examples]
        graphs = [each for each in graphs if each is not None]
        verdicts.append(testing.verify(rule, name=name, examples=graphs, **options))
    passed = all(each.passed for each in verdicts)
    facts = {"passed": passed, "rules": list(map(_facts, verdicts))}
    return Outcome(facts, "\n".join(map(_text, verdicts)), Exit.OK if passed else Exit.NO)


def _chosen(file: Path, names: Sequence[str]) -> dict[str, Rule]:
    """The file's own rules by their variables, or those of them that are named."""
    own = named_rules_in(file)
    for name in set(names) - own.keys():
        raise ValueError(f"{file}: {unknown_name('rule', name, own)}")
    return {name: own[name] for name in names or own}


def _example(path: Path, rule: Rule, allow_code: bool) -> Any:
    """The file in the operator set of `rule`, or None if it has no form in that."""
    if not rule.is_onnx:
        return load(path, allow_code=allow_code)
    with blaming(path):
        return read_model(path) if sniff(path) == "onnx" else None


def _facts(verdict: testing.Verdict) -> dict[str, Any]:
    found = verdict.counterexample
    facts = asdict(replace(verdict, counterexample=None)) | {"passed": verdict.passed}
    return facts | {"counterexample": found and {"reason": found.reason, "code": found.code}}


def _text(verdict: testing.Verdict) -> str:
    status = "Passed" if verdict.passed else "Refuted" if verdict.counterexample else "Untested"
    label = click.style(f"{status:<9} ", fg="green" if verdict.passed else "red")
    return label + "\n".join(map(printable, str(verdict).splitlines()))
