"""Explains a miss, by matching again with a recorder."""

from regraft.graph.operators import unknown_name
from regraft.graph.value import FENCE, Value, is_bound
from regraft.matcher.engine.calls import other_spellings
from regraft.matcher.engine.state import Declined, Miss, Recorder, State, show
from regraft.matcher.match import Match
from regraft.matcher.pattern import Pattern, require_pattern
from regraft.matcher.rules import Rule, TooManyOffers
from regraft.matcher.search import (
    Graphs,
    Program,
    candidates,
    graphs_to_search,
    matches_at,
    require_plain_relax,
)


def why_not(sought: Pattern | Rule, program: Program, *, at: str | None = None) -> str | None:
    """The one thing that stops the closest partial match, or None if there is a match.

    `at` names the variable that should be the root, as "lv3" or "main.lv3".
    """
    require_plain_relax(pattern_of(sought), "regraft.why_not")
    return why_not_in(sought, graphs_to_search(pattern_of(sought), program), at)


def pattern_of(sought: Pattern | Rule) -> Pattern:
    return sought.pattern if isinstance(sought, Rule) else require_pattern(sought)


def why_not_in(sought: Pattern | Rule, graphs: Graphs, at: str | None = None) -> str | None:
    pattern, recorder, refusal = pattern_of(sought), Recorder(), None
    tried = roots_to_try(pattern, graphs, at)
    for value in tried:
        try:
            if first_match(sought, value, recorder):
                return None
        except Declined as reason:
            refusal = refusal or f"{value}: the rule declined: {reason}"
    if refusal or recorder.misses:
        return refusal or _describe(recorder)
    if tried:
        return f"{tried[-1]}: does not match {pattern}"
    is_onnx = any(graph.result.is_onnx for _, graph in graphs)
    roots = (pattern.root_operators() or {"binding"}) - other_spellings(pattern.node, is_onnx)
    wanted = " or ".join(sorted(roots))
    return f"the graph has no {wanted}"


def first_match(
    sought: Pattern | Rule, root: Value, recorder: Recorder | None = None, function: str = ""
) -> Match | None:
    """For a rule, the first match that it accepts. Raises its first refusal if there is none."""
    if not isinstance(sought, Rule):
        return next(matches_at(sought, root, False, recorder, function), None)
    reasons: list[Declined] = []
    try:
        for match in sought.offers(root, recorder, function):
            try:
                sought.replacements(match)
                return match
            except Declined as reason:
                reasons.append(reason)
    except TooManyOffers as limit:
        raise Declined(f"{reasons[0]} ({limit})") from None
    if reasons:
        raise reasons[0]
    return None


def roots_to_try(pattern: Pattern, graphs: Graphs, at: str | None) -> list[Value]:
    if at is None:
        return [value for _, graph in graphs for value in candidates(pattern, graph)]
    bound = [(name, each) for name, graph in graphs for each in graph.values if is_bound(each)]
    named = [each.resolved for name, each in bound if at in (each.name, f"{name}.{each.name}")]
    if not named:
        raise ValueError(unknown_name("variable", at, [each.name for _, each in bound]))
    return named


def _describe(recorder: Recorder) -> str:
    # An alternative that failed early ties with the one that went on, but has bound less.
    state, first = max(
        recorder.misses, key=lambda entry: (entry[1].value.op == FENCE, _captured(entry[0]))
    )
    alike = [miss for _, miss in recorder.misses if _same_failure(miss, first)]
    options = list(dict.fromkeys(show(miss.wanted) for miss in alike))
    wanted = options[0] if len(options) == 1 else f"one of {', '.join(options)}"
    matched = [call for call in dict.fromkeys(state.calls) if call is not first.value]
    context = f" (after matching {', '.join(map(str, matched[-4:]))})" if matched else ""
    if first.wanted is None:
        return f"{first.value}: {first.subject}{context}"
    return f"{_finding(first)}, wanted {wanted}{context}"


def _captured(state: State) -> int:
    return sum(isinstance(key, str) for key in state.bound)


def _finding(miss: Miss) -> str:
    if miss.value.op == FENCE and miss.subject == "operator":
        return f"`{miss.value.name}`: is behind a call with side effects"
    return f"{miss.value}: {f'{miss.subject} ' if miss.subject else ''}is {show(miss.found)}"


def _same_failure(one: Miss, other: Miss) -> bool:
    return one.value is other.value and one.subject == other.subject
