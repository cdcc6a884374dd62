"""What to draw of a rewrite: the graph before and the graph after, as nodes and edges."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import networkx as nx
import tvm
from tvm import relax

from regraft.graph.operators import TAKE_A_TUPLE, TAKE_OPERANDS, callee_name
from regraft.graph.value import FENCE, INPUT, RETURN, Value
from regraft.indexing.tensors.describe import format_shape
from regraft.inspection.report.explain import Names, operations_of
from regraft.inspection.report.facts import IndexedOperation
from regraft.inspection.report.side_by_side import Box, Role, side_by_side
from regraft.inspection.rewriting import Rewriting
from regraft.inspection.text import format_bytes
from regraft.matcher.search import graphs_of
from regraft.tvm_helpers.expressions import ALIAS, CONSTANT, LITERAL, TUPLE


def picture(rewriting: Rewriting, whole: bool) -> nx.DiGraph:
    before, after = _dataflow(rewriting.before), _dataflow(rewriting.lowered)
    labels = _Labels.of(rewriting)
    untouched = (value for value in after if value.var not in labels.rules)
    kept = set(map(_identity, before)) & set(map(_identity, untouched))

    def role(value: Value, changed: Role) -> Role:
        return "kept" if _identity(value) in kept and value.var not in labels.rules else changed

    as_imported = _Labels(Names(), {}, {})
    for value in before:
        before.nodes[value]["box"] = as_imported.box(value, role(value, "matched"))
    for value in after:
        after.nodes[value]["box"] = labels.box(value, role(value, "new"))
    return side_by_side(before, after, whole)


def _dataflow(mod: tvm.IRModule) -> nx.DiGraph:
    flow = nx.DiGraph()
    for _, graph in graphs_of(mod):
        for value in filter(_is_drawn, graph.values):
            flow.add_node(value)
            flow.add_edges_from((source, value) for source in _sources(value))
    return flow


def _is_drawn(value: Value) -> bool:
    if value.op == CONSTANT:
        return value.shape != ()
    return value.op not in (ALIAS, FENCE, LITERAL, TUPLE)


def _sources(value: Value) -> Iterable[Value]:
    for source in value.inputs:
        yield from [source] if _is_drawn(source) else _sources(source)


def _identity(value: Value) -> tuple[str, str]:
    """A key that pairs a value before with itself after: its variable may be new, its name not."""
    return value.op, value.name


@dataclass(frozen=True)
class _Labels:
    names: Names
    operations: Mapping[relax.Var, IndexedOperation]
    rules: Mapping[relax.Var, Sequence[str]]
    """The rules that made each new variable."""

    @staticmethod
    def of(rewriting: Rewriting) -> "_Labels":
        names = Names()
        operations = {site.variable: each for site, each in operations_of(rewriting, names)}
        made = (each for each in rewriting.journal.made if each.var is not None)
        rules = {each.var: [each.history.rule] for each in made if each.history}
        rules |= {variable: each.rules for variable, each in operations.items() if each.rules}
        return _Labels(names, operations, rules)

    def box(self, value: Value, role: Role) -> Box:
        has_shape = value.op != RETURN and value.known_shape is not None
        shape = f"{value.dtype} {format_shape(value.shape)}" if has_shape else ""
        name = value.name if value.var is None else self.names.of_variable(value.var)
        if value.op in (INPUT, CONSTANT, RETURN):
            return Box(value.op, "input", name, [shape])
        title, fact = _title(value), shape
        if (operation := self.operations.get(value.var)) and operation.kernel is not None:
            role, title = "new", operation.notation
            if operation.in_place:
                role, fact = "in_place", "in place"
            elif operation.in_place is not None:
                role, fact = "copy", f"copies {format_bytes(operation.bytes_copied)}"
        first, *others = self.rules.get(value.var) or [""]
        maker = first and f"by {first}" + (f" and {len(others)} more" if others else "")
        return Box(value.op, role, title, [f"{name}: {fact}" if fact else name, maker])


def _title(value: Value) -> str:
    is_call = value.op in (*TAKE_A_TUPLE, *TAKE_OPERANDS)
    name = callee_name(value.operands[0]) if is_call else None
    return f"{value.op} {name}" if name else value.op
