"""The facts about one rewrite of an ONNX model. Field names are the keys of `--json`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass

import onnx

from regraft.describing.indexed import Indexed, as_value
from regraft.frontends.onnx.values import all_nodes
from regraft.indexing.access import Tensor
from regraft.inspection.report.facts import NearMiss
from regraft.inspection.report.notation import notation
from regraft.inspection.text import counted, listed, printable, rows, times
from regraft.onnx_rewriting import ModelRewrite
from regraft.onnx_rewriting.driver import AVOIDABLE, Change
from regraft.onnx_rewriting.opsets import opset_of


@dataclass(frozen=True)
class Replacement:
    outputs: list[str]
    """The values that are computed anew."""
    notation: list[str]
    rules: list[str]
    removed: list[str]
    added: list[str]


@dataclass(frozen=True)
class Kept:
    node: str
    op: str
    reason: str


@dataclass(frozen=True)
class Report:
    replacements: list[Replacement]
    kept: list[Kept]
    operators_before: dict[str, int]
    operators_after: dict[str, int]
    opset_before: int
    opset_after: int
    near_misses: list[NearMiss]

    def summary(self) -> str:
        return "\n".join(map(printable, self._summary()))

    def __str__(self) -> str:
        entries = (line for each in self.replacements for line in _describe(each))
        kept = [f"Kept      {each.op} {each.node!r}: {each.reason}" for each in self.kept]
        misses = map(str, self.near_misses)
        return "\n".join(map(printable, [*entries, *kept, *misses, *self._summary()]))

    def _summary(self) -> Iterator[str]:
        before, after = Counter(self.operators_before), Counter(self.operators_after)
        places = counted(len(self.replacements), "place")
        yield f"Rewrote   {places if self.replacements else 'nothing'}"
        yield from _tally("Removed", (before - after).elements())
        yield from _tally("Added", (after - before).elements())
        yield f"Nodes     {before.total()} before, {after.total()} after"
        if self.opset_after != self.opset_before:
            yield f"Opset     {self.opset_before} before, {self.opset_after} after"


def _describe(replacement: Replacement) -> Iterator[str]:
    first, *others = replacement.notation or [""]
    yield f"{', '.join(replacement.outputs)}:  {first}".rstrip()
    yield from (f"  {'and':<10}{line}" for line in others)
    for label in ("rules", "removed", "added"):
        yield from (f"  {line}" for line in _tally(label, getattr(replacement, label)))
    yield ""


def _tally(label: str, names: Iterable[str]) -> Iterator[str]:
    return rows(label, listed(times(*each) for each in Counter(names).items()))


def report_of(result: ModelRewrite) -> Report:
    anew = result.computed_anew
    kept = [
        Kept(node.name or node.outputs[0].name or "", node.op_type, reason)
        for node, reason in result.kept.items()
        if node.op_type in AVOIDABLE and node.outputs[0].name not in anew
        if not (node.name or "").startswith("regraft_")
    ]
    models = result.before, result.after
    before, after = map(_operators, models)
    own = [Replacement(x.outputs, [], [x.rule], x.removed, x.added) for x in result.applied]
    replacements = [*own, *map(replacement_of, result.changes)]
    misses = [NearMiss(*astuple(each)) for each in result.near_misses()]
    old, new = map(opset_of, models)
    return Report(replacements, kept, before, after, old, new, misses)


def _operators(model: onnx.ModelProto) -> dict[str, int]:
    return dict(Counter(node.op_type for node in all_nodes(model)))


def replacement_of(change: Change) -> Replacement:
    holders, plan = change.facts.found.holders, change.plan

    def name(tensor: Tensor) -> str:
        if (array := as_value(tensor).array) is not None and array.size == 1:
            return str(array.item())
        return next(
            (each.name for each in holders.get(as_value(tensor), ()) if each.name), tensor.name
        )

    described = [each for each in plan.written if isinstance(each, Indexed)]
    histories = (reversed(list(each.history or ())) for each in plan.written)
    return Replacement(
        outputs=[site.name or "" for site in plan.sites],
        notation=[notation(each.operation, name(each), name) for each in described],
        rules=list(dict.fromkeys(rule for history in histories for rule in history)),
        removed=[node.op_type for node in plan.freed],
        added=change.added,
    )
