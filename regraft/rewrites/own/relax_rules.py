"""Applying a user's rules to a module, and searching one, with gathers and scatters if need be."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import tvm
from tvm import relax

from regraft.graph.graph import Graph
from regraft.graph.operators import DESCRIBED
from regraft.graph.value import Value
from regraft.matcher import Declined, Match, Pattern, Rule
from regraft.matcher.engine.calls import operators_in
from regraft.matcher.explain import first_match, pattern_of, roots_to_try, why_not_in
from regraft.matcher.pattern import require_pattern
from regraft.matcher.search import Graphs, Program, as_module, find_in, graphs_of, graphs_to_search
from regraft.rewrites.driver.built_in import Absorber, descriptions_in, finish, in_plain_relax
from regraft.rewrites.driver.worklist import Driver, RuleSet, rewrite_function
from regraft.rewrites.journal import recording
from regraft.rewrites.options import Options, rule_list
from regraft.rewrites.tvm_repairs.empty_slices import with_empty_slices_repaired
from regraft.rewrites.tvm_repairs.operators import with_numbers_shielded
from regraft.rewrites.tvm_repairs.size_aliases import without_size_aliases
from regraft.tvm_helpers.modules import map_functions


def on_plain_relax(rules: Rule | Iterable[Rule]) -> list[Rule]:
    """The rules that can run before the built-in ones."""
    for rule in (listed := rule_list(rules)):
        if rule.is_onnx:
            raise ValueError(
                f"rule {rule.name} is on ONNX's operators, and this is Relax already; "
                "give it to Model or rewrite_onnx, with the ONNX model"
            )
    return [rule for rule in listed if not rule.needs_descriptions]


class Rewriter:
    """The work of `Rewrite`. `fired` counts the rewrites of each rule."""

    def __init__(self, rules: Sequence[Rule], fired: Counter[str] | None) -> None:
        self._first = RuleSet(on_plain_relax(rules), ranked=True)
        self._all = RuleSet(rules, ranked=True)
        self._fired = Counter() if fired is None else fired

    def __call__(self, mod: tvm.IRModule) -> tvm.IRModule:
        return map_functions(mod, self._rewritten) if self._all.rules else mod

    def _rewritten(self, name: str, function: relax.Function) -> relax.Function:
        if self._first.rules:
            function = rewrite_function(function, functools.partial(self._apply, self._first))
        if self._first.rules == self._all.rules:
            return function
        count = self._fired.total()
        changed = edit_descriptions(name, function, functools.partial(self._apply, self._all))
        return changed if self._fired.total() > count else function

    def _apply(self, rules: RuleSet, graph: Graph) -> None:
        (driver := Driver(graph)).run(rules)
        self._fired.update(driver.fired)


def edit_descriptions(
    name: str, function: relax.Function, edit: Callable[[Graph], None]
) -> relax.Function:
    """Lifts the gathers and scatters of `function`, applies `edit`, and emits plain Relax again."""
    absorber = Absorber.chosen(Options(), keeps_plain=True)

    def edit_graph(graph: Graph) -> None:
        with recording():  # Only the user's rules are this pass's to report.
            absorber.lift(graph)
        edit(graph)
        with recording():
            absorber.absorb(name, graph)
            for value in descriptions_in(graph):
                finish(name, graph, value, in_plain_relax(value), None)

    direct = with_empty_slices_repaired(without_size_aliases(function))
    return with_numbers_shielded(rewrite_function(direct, edit_graph))


def graphs_for(pattern: Pattern, program: Program) -> Graphs:
    """The graphs of `program`, as a rule with this pattern sees them in the pipeline."""
    if DESCRIBED.isdisjoint(operators_in(pattern.node)):
        return graphs_to_search(pattern, program)
    direct = map_functions(as_module(program), lambda _, f: without_size_aliases(f))
    return with_descriptions(pattern, graphs_of(direct))


def with_descriptions(pattern: Pattern, graphs: Sequence[tuple[str, Graph]]) -> Graphs:
    """`graphs`, with their gathers and scatters made if `pattern` names those."""
    with recording():
        for _, graph in graphs if DESCRIBED & operators_in(pattern.node) else ():
            Absorber.chosen(Options(), keeps_plain=False).lift(graph)
    return graphs


def find(pattern: Pattern, program: Program) -> list[Match]:
    """The matches of `pattern` in a module or function: one for each root, or set of roots.

    If it names `gather` or `scatter`, it sees the indexed operators as those.
    """
    return find_in(pattern, graphs_for(require_pattern(pattern), program))


def why_not(
    sought: Pattern | Rule, program: Program, *, at: str | None = None, among: Iterable[Rule] = ()
) -> str | None:
    """The one thing that stops a pattern from matching or a rule from firing; None if nothing.

    `at` names the variable that should be the root, as "lv3" or "main.lv3". `among` is the list
    of rules that a rule is applied in, one of which may take its nodes.
    """
    return why_not_among(sought, graphs_for(pattern_of(sought), program), at, rule_list(among))


def why_not_among(
    sought: Pattern | Rule, graphs: Graphs, at: str | None, rules: Sequence[Rule]
) -> str | None:
    """`why_not`, on graphs that it may rewrite."""
    if rules and sought not in rules:
        raise ValueError("`among` is the whole list of rules, with the one asked about")
    reason = why_not_in(sought, graphs, at)
    if not isinstance(sought, Rule) or (reason and (at or not rules)):
        return reason
    matches = _accepted(sought, graphs, at)
    downstream = {value: value.users for _, graph in graphs for value in graph.values}
    for value in downstream:
        value.history = None
    drivers = _run(sought, rules or [sought], graphs)
    if at is None and any(driver.fired[sought.name] for driver in drivers):
        return None
    reasons = [_obstacle(sought, match, drivers, downstream) for match in matches]
    return reason or (reasons[0] if all(reasons) else None)


def _accepted(rule: Rule, graphs: Graphs, at: str | None) -> list[Match]:
    found = []
    for root in roots_to_try(rule.pattern, graphs, at):
        with suppress(Declined):
            found.append(first_match(rule, root))
    return list(filter(None, found))


def _run(sought: Rule, rules: Sequence[Rule], graphs: Graphs) -> list[Driver]:
    alike = [each for each in rules if each.is_onnx == sought.is_onnx]
    phases = [
        [each for each in alike if not each.needs_descriptions],
        alike if sought.needs_descriptions else [],
    ]
    with recording():
        drivers = [Driver(graph) for _, graph in graphs]
        for driver in drivers:
            for phase in phases:
                driver.run(RuleSet(phase, ranked=True))
    return drivers


def _obstacle(
    rule: Rule, match: Match, drivers: Sequence[Driver], users: dict[Value, list[Value]]
) -> str | None:
    """Why `rule` did not fire at a match that it accepts, or None if it did."""
    for driver in drivers:
        if reason := driver.refusals.get(match.root, {}).get(rule.name):
            return f"{match.root}: the rule was refused: {reason}"
    reached = [match.root, *match.calls]
    for value in reached:
        if value.history:  # It was replaced. Any other value went when its users did.
            taker = value.history.rule
            return None if taker == rule.name else f"{match.root}: rule {taker} took {value} first"
        reached += [] if value.is_live else [each for each in users[value] if each not in reached]
    return None
