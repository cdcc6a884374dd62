"""The `match` subcommand."""

import contextlib
from typing import Any

from regraft.cli.options import Request
from regraft.cli.preparing import loaded
from regraft.cli.terminal import Exit, Outcome, Progress
from regraft.cli.user_code import parse_pattern
from regraft.formats.sniffing import sniff
from regraft.frontends.errors import ModelError
from regraft.inspection.text import printable
from regraft.matcher import Declined, Match, Pattern, Rule, Value
from regraft.matcher.engine.state import show
from regraft.matcher.explain import first_match, pattern_of, roots_to_try
from regraft.matcher.search import Graphs, find_in
from regraft.rewrites.own.relax_rules import graphs_for, why_not_among
from regraft.tvm_helpers.defaults import feeding


def match(request: Request, progress: Progress, pattern: str, at: str | None = None) -> Outcome:
    sought = parse_pattern(pattern, request.rule_files)
    graphs = _graphs(pattern_of(sought), request, progress)
    progress("Matching")
    if not (found := _matches(sought, graphs, at)):
        reason = why_not_among(sought, graphs, at, ())
        return Outcome(
            {"matches": [], "why_not": reason}, printable(f"No match: {reason}"), Exit.NO
        )
    facts = list(map(_match_facts, found))
    lines = [printable(_match_line(each)) for each in facts]
    return Outcome({"matches": facts, "why_not": None}, "\n".join(lines))


def _graphs(pattern: Pattern, request: Request, progress: Progress) -> Graphs:
    """The graphs that a rule with this pattern would see."""
    if not pattern.is_onnx:
        try:
            return graphs_for(pattern, feeding(loaded(request, progress), ()))
        except ModelError:
            if sniff(request.model) != "onnx":
                raise
    from regraft.cli.onnx_actions import graphs_to_match  # onnx is slow to import.

    return graphs_to_match(pattern, request, progress)


def _matches(sought: Pattern | Rule, graphs: Graphs, at: str | None) -> list[Match]:
    """The matches of a pattern, or those at which a rule would fire."""
    pattern = pattern_of(sought)
    if not isinstance(sought, Rule) and at is None:
        return find_in(pattern, graphs)
    roots = set(roots_to_try(pattern, graphs, at))
    found: dict[frozenset[Value], Match] = {}
    for function, graph in graphs:
        for root in filter(roots.__contains__, graph.values):
            with contextlib.suppress(Declined):
                if match := first_match(sought, root, function=function):
                    found.setdefault(frozenset(match.roots), match)
    return list(found.values())


def _match_facts(found: Match) -> dict[str, Any]:
    roots = [{"name": root.name, "op": root.op} for root in found.roots]
    captures = {name: _captured(item) for name, item in found.captures.items()}
    return {"function": found.function, **roots[0], "roots": roots, "captures": captures}


def _captured(item: object) -> Any:
    if isinstance(item, list | tuple):
        return list(map(_captured, item))
    if isinstance(item, Value):
        return (item.name or item.op) if item.is_live or item.var is None else f"{item.op}(...)"
    return item if item is None or isinstance(item, int | str) else show(item)


def _match_line(facts: dict[str, Any]) -> str:
    roots = (f"{facts['function']}.{root['name']}: {root['op']}" for root in facts["roots"])
    bound = "".join(f"  {key}={item}" for key, item in facts["captures"].items())
    return ", ".join(roots) + bound
