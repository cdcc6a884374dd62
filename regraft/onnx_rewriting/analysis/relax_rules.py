"""A user's rules on Relax, applied to a lifted graph so that they see whole nodes only."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from regraft.describing.indexed import Indexed
from regraft.graph.value import INPUT, MATCH_CAST, Value
from regraft.matcher import Match, Rule, require
from regraft.matcher.explain import why_not_in
from regraft.onnx_rewriting.analysis.lifting import Lifted, parts_of
from regraft.onnx_rewriting.analysis.regions import INDEXED
from regraft.onnx_rewriting.nodes import is_standard
from regraft.rewrites.driver.built_in import Absorber
from regraft.rewrites.driver.worklist import Driver, RuleSet
from regraft.rewrites.journal import Refusal
from regraft.tvm_helpers.expressions import ALIAS, CONSTANT, LITERAL, TUPLE, TUPLE_ITEM

_GLUE = frozenset(
    [
        *(ALIAS, CONSTANT, INPUT, LITERAL, MATCH_CAST, TUPLE, TUPLE_ITEM),
        *("astype", "broadcast_to", "expand_dims", "full", "permute_dims", "reshape", "squeeze"),
    ]
)
"""What the importer puts around the operators that do a node's work."""

_INDEXED_IN_RELAX = ("gather_elements", "gather_nd", "scatter_elements", "scatter_nd", "take")


@dataclass
class RelaxRuleResults:
    """What the rules did to one graph."""

    replaced: set[ir.Node] = field(default_factory=set)
    fired: set[str] = field(default_factory=set)
    misses: list[Refusal] = field(default_factory=list)
    """Where a rule declined, and why one that neither fired nor declined does not match."""


def apply_own_rules(lifted: Lifted, rules: Sequence[Rule], absorber: Absorber) -> RelaxRuleResults:
    named, result = set(lifted.values.values()), RelaxRuleResults()
    owners: dict[Value, ir.Node] = {}
    work: dict[ir.Node, set[Value]] = {}
    for value, x in lifted.values.items():
        if (node := value.producer()) and x not in owners:
            parts = [
                each for each in parts_of(x, named) if each.op not in (CONSTANT, INPUT, LITERAL)
            ]
            owners |= {each: node for each in parts if each not in owners}
            work.setdefault(node, set()).update(_work_of(node, parts))

    def admit(match: Match) -> None:
        for call in (each for each in match.calls if not isinstance(each, Indexed)):
            if node := owners.get(call):
                is_whole = all(each in match.calls or not each.is_live for each in work[node])
                require(is_whole, f"it matches only a part of the {node.op_type} node")

    def run(chosen: Sequence[Rule]) -> None:
        (driver := Driver(lifted.graph, admit=admit)).run(RuleSet(chosen, ranked=True))
        for firing in driver.firings:
            result.fired.add(firing.rule)
            result.replaced.update(owners[each] for each in firing.replaced if each in owners)
        result.misses += _refusals(driver, owners)

    run([rule for rule in rules if not rule.needs_descriptions])
    result.misses += _idle([rule for rule in rules if not rule.needs_descriptions], lifted, result)
    if described := [rule for rule in rules if rule.needs_descriptions]:
        absorber.lift(lifted.graph)
        owners |= {lifted.graph.latest(x): node for x, node in list(owners.items())}
        run(described)
        result.misses += _idle(described, lifted, result)
    return result


def _work_of(node: ir.Node, parts: Sequence[Value]) -> list[Value]:
    """The values that a match has to hold if it holds any of the node's."""
    if is_standard(node, *INDEXED):  # The rest wraps and checks the indices.
        return [each for each in parts if each.op in _INDEXED_IN_RELAX] or list(parts)
    return [each for each in parts if each.op not in _GLUE]


def _refusals(driver: Driver, owners: dict[Value, ir.Node]) -> Iterator[Refusal]:
    for value, reasons in driver.refusals.items():
        name = owners[value].outputs[0].name if value in owners else value.name
        for rule, reason in reasons.items() if value.is_live else ():
            yield Refusal("main", name, rule, reason)


def _idle(rules: Sequence[Rule], lifted: Lifted, result: RelaxRuleResults) -> list[Refusal]:
    reported = result.fired | {each.rule for each in result.misses}
    idle = (rule for rule in rules if rule.name not in reported)
    reasons = ((rule.name, why_not_in(rule, [("main", lifted.graph)])) for rule in idle)
    return [Refusal(None, None, name, reason) for name, reason in reasons if reason]
