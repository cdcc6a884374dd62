"""Runs the rules on a lifted graph, and says which ONNX values they have something new for."""

from collections import defaultdict
from dataclasses import dataclass, replace

import onnx_ir as ir

from regraft.describing.indexed import described
from regraft.describing.views import viewed
from regraft.graph.value import INPUT, Value
from regraft.indexing.operations import Scatter
from regraft.onnx_rewriting.analysis.lifting import Lifted, parts_of
from regraft.onnx_rewriting.analysis.regions import INDEXED
from regraft.onnx_rewriting.analysis.relax_rules import RelaxRuleResults, apply_own_rules
from regraft.onnx_rewriting.nodes import is_standard
from regraft.rewrites.driver.built_in import Absorber
from regraft.rewrites.options import Options, rule_list

_LEFT_OUT = frozenset(
    [
        # These fuse steps that ONNX would have to take one by one again.
        *("fuse_gather", "reduce_in_place"),
        # It changes an intermediate value, which a node that stays might still read.
        "drop_overwritten_write",
    ]
)


@dataclass(frozen=True)
class Recognition:
    sites: dict[ir.Value, Value]
    """The outputs that may be worth computing anew, in order, and how the rules compute them."""
    holders: dict[Value, list[ir.Value]]
    """The ONNX values that equal a Relax value, in order."""
    absorbed: set[ir.Value]
    """The values that the rules need no longer."""
    own: RelaxRuleResults
    """What the user's rules did."""


def recognise(lifted: Lifted, options: Options) -> Recognition:
    graph, named = lifted.graph, set(lifted.values.values())
    parts = {value: parts_of(x, named) for value, x in lifted.values.items()}

    absorber = Absorber.chosen(replace(options, rules=()), keeps_plain=True)
    rules = rule_list(options.rules)
    own = apply_own_rules(lifted, rules, absorber) if rules else RelaxRuleResults()
    replace(absorber, skipped=absorber.skipped | _LEFT_OUT).absorb("main", graph)

    latest = {value: graph.latest(x) for value, x in lifted.values.items()}
    live = {value: x for value, x in latest.items() if x.is_live and x.readers}
    holders = defaultdict(list)
    for value, x in live.items():
        holders[x].append(value)
    is_changed = {value for value in parts if not graph.successors.keys().isdisjoint(parts[value])}
    sites = {
        value: x
        for value, x in live.items()
        if (node := value.producer()) and len(node.outputs) == 1
        if value in is_changed or _is_candidate(node, x, is_first=holders[x][0] is value)
    }
    return Recognition(sites, dict(holders), latest.keys() - live.keys(), own)


def _is_candidate(node: ir.Node, x: Value, is_first: bool) -> bool:
    """Whether a node that no rule changed may still have a cheaper form.

    The importer may have simplified an indexed node, and a slice of a write may not need the write.
    """
    is_imported = x.op != INPUT or not is_first
    return (is_imported and is_standard(node, *INDEXED)) or bool(described(viewed(x), Scatter))
