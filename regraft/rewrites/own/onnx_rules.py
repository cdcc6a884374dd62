"""Applies rules on ONNX's own operators to a model as it stands."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import onnx

from regraft.graph.onnx.model import graphs_of_model
from regraft.graph.onnx.types import WeightReader
from regraft.graph.onnx.value import NodeValue
from regraft.graph.onnx.writing import write_back
from regraft.graph.value import Value
from regraft.matcher import Rule
from regraft.rewrites.driver.worklist import Driver, Firing, RuleSet
from regraft.rewrites.journal import Refusal
from regraft.rewrites.options import rule_list
from regraft.tvm_helpers.modules import collector_paused


@dataclass(frozen=True)
class Applied:
    """One rewrite: the values that a rule computed anew, and the operators that went and came."""

    rule: str
    outputs: list[str]
    removed: list[str]
    added: list[str]


@dataclass
class Outcome:
    model: onnx.ModelProto
    applied: list[Applied] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)

    @property
    def fired(self) -> Counter[str]:
        return Counter(each.rule for each in self.applied)


@collector_paused()
def apply_rules(
    model: onnx.ModelProto, rules: Rule | Iterable[Rule], read_weight: WeightReader | None = None
) -> Outcome:
    """Rewrites a copy of `model` until none of `rules` applies. The earlier rule wins."""
    listed, outcome = rule_list(rules), Outcome(onnx.ModelProto())
    for rule in (each for each in listed if not each.is_onnx):
        raise ValueError(f"rule {rule.name} names no operator of op.onnx, so it is for Relax")
    outcome.model.CopyFrom(model)
    ranked, graphs = RuleSet(listed, ranked=True), graphs_of_model(outcome.model, read_weight)
    for function, outermost in graphs:
        for graph in outermost.with_inner():
            (driver := Driver(graph)).run(ranked)
            outcome.applied += map(_applied, driver.firings)
            outcome.refusals += [
                Refusal(function, value.name, rule, reason)
                for value, reasons in driver.refusals.items()
                for rule, reason in reasons.items()
                if value.is_live
            ]
    if outcome.applied:
        write_back(outcome.model, [graph for _, graph in graphs])
    for graph in [inner for _, each in graphs for inner in each.with_inner()]:
        graph.dissolve()
    return outcome


def _applied(firing: Firing) -> Applied:
    def operators(values: Iterable[Value]) -> list[str]:
        return [each.op for each in values if isinstance(each, NodeValue)]

    outputs = [each.name for each in firing.replaced if each.name]
    return Applied(firing.rule, outputs, operators(firing.removed), operators(firing.added))
