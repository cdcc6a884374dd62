"""Explains a miss, by matching again with a recorder."""

from regraft.graph.value import FENCE
from regraft.matcher.pattern import Pattern, require_pattern
from regraft.matcher.rules import Declined, Rule
from regraft.matcher.search import Program, candidates, graphs_of, matches_at
from regraft.matcher.state import Miss, Recorder, show


def why_not(sought: Pattern | Rule, program: Program) -> str | None:
    """The one thing that stops the closest partial match, or None if there is a match."""
    rule = sought if isinstance(sought, Rule) else None
    pattern = sought.pattern if isinstance(sought, Rule) else require_pattern(sought)
    recorder, refusal, tried = Recorder(), None, None
    for _, graph in graphs_of(program):
        for value in candidates(pattern, graph):
            tried = value
            for match in matches_at(pattern, value, rule is not None, recorder):
                try:
                    if rule is None or rule.replacements(match):
                        return None
                except Declined as reason:
                    refusal = refusal or f"{value}: the rule declined: {reason}"
    if refusal or recorder.misses:
        return refusal or _describe(recorder)
    if tried is not None:
        return f"{tried}: does not match {pattern}"
    wanted = " or ".join(sorted(pattern.root_operators() or ["binding"]))
    return f"the graph has no {wanted}"


def _describe(recorder: Recorder) -> str:
    state, first = min(recorder.misses, key=lambda entry: entry[1].value.op != FENCE)
    alike = [miss for _, miss in recorder.misses if _same_failure(miss, first)]
    options = list(dict.fromkeys(show(miss.wanted) for miss in alike))
    wanted = options[0] if len(options) == 1 else f"one of {', '.join(options)}"
    matched = [call for call in dict.fromkeys(state.calls) if call is not first.value]
    context = f" (after matching {', '.join(map(str, matched[-4:]))})" if matched else ""
    if first.wanted is None:
        return f"{first.value}: {first.subject}{context}"
    return f"{_finding(first)}, wanted {wanted}{context}"


def _finding(miss: Miss) -> str:
    if miss.value.op == FENCE and miss.subject == "operator":
        return f"`{miss.value.name}`: is behind a call with side effects"
    return f"{miss.value}: {f'{miss.subject} ' if miss.subject else ''}is {show(miss.found)}"


def _same_failure(one: Miss, other: Miss) -> bool:
    return one.value is other.value and one.subject == other.subject
