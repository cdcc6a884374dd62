"""Imports one ONNX graph as Relax. A node that is left out becomes parameters and results."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
import onnx_ir as ir
from tvm import relax

from regraft.frontends.builder import Expr
from regraft.frontends.onnx.converters import stock
from regraft.frontends.onnx.folding import fold
from regraft.frontends.onnx.values import CONVERTERS, Node, Value, emitted
from regraft.graph import value as relax_value
from regraft.graph.graph import Graph, in_order
from regraft.graph.sizes import SizeContext
from regraft.onnx_rewriting import weights
from regraft.onnx_rewriting.analysis.regions import INDEXED
from regraft.onnx_rewriting.analysis.shapes import ShapeTracker, SizeRecorder, dtype_of
from regraft.onnx_rewriting.nodes import constant_tensor, has_graphs, is_standard
from regraft.tvm_helpers.expressions import identity

# These fail on inputs whose sizes disagree, so their import may rely on that.
_STRICT = INDEXED | {"Concat", "ConstantOfShape", "Flatten", "Range", "Reshape", "Slice", "Split"}
_STRICT |= {"Squeeze", "Tile", "Unsqueeze"}
_SEEN_BY_THE_RULES = _STRICT | {
    *("Abs", "Add", "And", "Cast", "CastLike", "Clip", "Div", "Equal", "Expand", "Greater"),
    *("GreaterOrEqual", "Identity", "Less", "LessOrEqual", "Max", "Min", "Mod", "Mul", "Neg"),
    *("Not", "Or", "Shape", "Size", "Sub", "Transpose", "Where", "Xor"),
}
# These import as several gathers and scatters, which the rules would then try to rewrite.
_NEVER_IMPORTED = ("Compress", "NonMaxSuppression", "NonZero", "TensorScatter", "Unique")
_REDUCTIONS = {"ReduceMax": relax.op.max, "ReduceMean": relax.op.mean, "ReduceMin": relax.op.min}
_RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
_SMALL, _LONGEST_TABLE = 1024, 2**24


class TrackedGraph(Graph):
    """Remembers what took the place of each value."""

    def __init__(self, body: relax.SeqExpr, outer: SizeContext) -> None:
        super().__init__(body, outer)
        self.successors: dict[relax_value.Value, relax_value.Value] = {}

    def replace(
        self,
        old: relax_value.Value,
        new: relax_value.Value,
        spare: Container[relax_value.Value] = (),
    ) -> list[relax_value.Value]:
        self.successors[old] = new
        self.successors.pop(new, None)
        return super().replace(old, new, spare)

    def latest(self, value: relax_value.Value) -> relax_value.Value:
        while value in self.successors:
            value = self.successors[value]
        return value.resolved


@dataclass(frozen=True)
class Lifted:
    graph: TrackedGraph
    imported: dict[ir.Value, Value]
    """What is known of each value whose shape is, in the order of their definition."""
    values: dict[ir.Value, relax_value.Value]
    """Its Relax value, for each that has one."""
    constants: set[ir.Value]
    """The values that are the same in every run."""
    sizes: SizeRecorder


def lift(
    graph: ir.Graph,
    opsets: Mapping[str, int],
    folder: Path | None,
    region: Container[ir.Node] | None,
) -> Lifted:
    """Imports what of `region` the built-in rules look at. Without one, all that can be."""
    lifter = _Lifter(opsets, folder, whole=region is None)
    nodes = [node for node in graph if region is None or node in region]
    body = lifter.b.body(lambda: lifter.graph(graph, nodes))
    lifted = TrackedGraph(body, SizeContext(each.ty for each in lifter.b.params))
    by_leaf = {identity(each.leaf): each for each in lifted.values if each is not lifted.result}
    for each in reversed(lifted.values):
        each.is_kept = each is lifted.result
        lifted.collect(each)
    imported = {value: x for value, x in lifter.scope.items() if x is not None}
    leaves = {value: identity(x.expr) for value, x in imported.items() if x.expr is not None}
    values = {value: by_leaf[leaf] for value, leaf in leaves.items() if leaf in by_leaf}
    return Lifted(lifted, imported, values, lifter.constants, lifter.b)


class _Lifter:
    def __init__(self, opsets: Mapping[str, int], folder: Path | None, whole: bool) -> None:
        self.b = SizeRecorder()
        self.scope: dict[ir.Value, Value | None] = {}
        self.constants: set[ir.Value] = set()
        self._opsets, self._folder, self._whole = opsets, folder, whole
        self._shapes = ShapeTracker(self.b, opsets)
        self._imported: set[ir.Node] = set()

    def graph(self, graph: ir.Graph, nodes: Sequence[ir.Node]) -> list[Expr]:
        for value in graph.inputs:
            self._operand(value)
        for node in nodes:
            self._add(node)
        return self._results()

    def _operand(self, value: ir.Value) -> Value | None:
        """Looks a value up. Inputs, initialisers and outer values are defined at first use."""
        if value not in self.scope:
            self.scope[value] = self._stored(value) or self._shapes.parameter(value)
        return self.scope[value]

    def _stored(self, value: ir.Value) -> Value | None:
        """A constant, if it may matter what it holds. Weights are left unread."""
        if (tensor := constant_tensor(value)) is None:
            return None
        self.constants.add(value)
        value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
        is_table = dtype_of(value) in ("int32", "int64") and tensor.size <= _LONGEST_TABLE
        is_external = isinstance(tensor, ir.ExternalTensor)
        is_wanted = is_table or (not is_external and (self._whole or tensor.size <= _SMALL))
        if not is_wanted or (dtype := dtype_of(value)) is None:
            return None
        elements = weights.elements_of(tensor, self._folder)
        return None if elements is None else Value(dtype, elements)

    def _add(self, node: ir.Node) -> None:
        if is_standard(node, "Constant"):
            self._operand(node.outputs[0])
            return
        inputs = [None if each is None else self._operand(each) for each in node.inputs]
        is_known = not has_graphs(node) and inputs.count(None) == node.inputs.count(None)
        proto = ir.serde.serialize_node(node) if is_known else onnx.NodeProto()
        call = Node(proto, inputs, self._opsets.get(node.domain, 1), self.b)
        if is_known and (outputs := self._import(node, call)):
            self._imported.add(node)
            for value, result in zip(node.outputs, outputs, strict=False):
                self._shapes.learn(value, result.shape)
                self.scope[value] = result
        else:
            types = self._shapes.inferred(proto, inputs) if is_known else {}
            for value in node.outputs:
                self.scope[value] = self._shapes.parameter(value, types.get(value.name or ""))
        if is_known and not node.domain:
            self._note_source(node, call)

    def _note_source(self, node: ir.Node, call: Node) -> None:
        is_fixed = not node.op_type.startswith(_RANDOM)
        is_fixed &= all(each is None or each in self.constants for each in node.inputs)
        for value in node.outputs:
            x = self.scope[value]
            if x is not None:
                x.source = x.source or call
            if is_fixed or (x is not None and x.constant is not None):
                self.constants.add(value)

    def _import(self, node: ir.Node, call: Node) -> list[Value] | None:
        is_open = is_standard(node, "Squeeze") and not call.has(1) and "axes" not in call.attrs
        if is_open and not all(isinstance(size, int) for size in call.value(0).shape):
            return None  # Its rank depends on whether a symbolic size is one.
        self.b.may_assume = node.op_type in _STRICT
        try:
            outputs = self._converted(node, call)
            is_plain = all(x.dtype != "sequence" and x.shape is not None for x in outputs)
        except Exception:  # TVM raises every class there is. The node then stays as it is.
            return None
        return outputs if is_plain and len(outputs) >= len(node.outputs) else None

    def _converted(self, node: ir.Node, call: Node) -> list[Value]:
        op = node.op_type
        if not node.domain and (folded := fold(call, call.inputs)):
            return folded
        is_wanted = self._whole or (op in _SEEN_BY_THE_RULES and not node.domain)
        # ONNX knows nothing of another domain's shapes, so only an import can tell them.
        is_wanted |= bool(node.domain) and any(each.shape is None for each in node.outputs)
        if not is_wanted or op in _NEVER_IMPORTED:
            return []
        if self._whole and not node.domain and (plain := _as_one_operator(call)) is not None:
            return emitted(self.b, plain)
        if is_standard(node, "ScatterND"):
            call = self._with_fitted_updates(call)
        if converter := CONVERTERS.get(f"{node.domain}.{op}".removeprefix(".")):
            return emitted(self.b, converter(self.b, call))
        return emitted(self.b, stock.convert(self.b, call)) if stock.knows(node.domain, op) else []

    def _with_fitted_updates(self, scatter: Node) -> Node:
        """Moves the shape check of a ScatterND from its indices to its updates.

        The rules cannot see through a check, and it is the indices that they need to see.
        """
        x, indices, updates = map(scatter.value, range(3))
        *points, depth = indices.shape
        is_mask = indices.source is not None and indices.source.op == "Transpose"
        if is_mask or updates.elements is not None or not self.b.follows_shapes(points):
            return scatter
        fitted = self.b.conform(scatter.tensor(2), [*points, *x.shape[depth:]])
        return replace(scatter, inputs=[x, indices, replace(updates, expr=fitted)])

    def _results(self) -> list[Expr]:
        """The imported values that are outputs, are read by a node left out, or are unused."""
        return [
            x.expr
            for value, x in self.scope.items()
            if x is not None and x.elements is None and value.producer() in self._imported
            if value.is_graph_output()
            or not value.uses()
            or not self._imported.issuperset(value.consumers())
        ]


def _as_one_operator(call: Node) -> Expr | None:
    """A reduction without the importer's casts, for users' rules."""
    if call.op in _REDUCTIONS and not call.attrs.get("noop_with_empty_axes"):
        keepdims = bool(call.attrs.get("keepdims", 1))
        return _REDUCTIONS[call.op](call.tensor(0), call.axes(1) or None, keepdims)
    return None


def parts_of(
    root: relax_value.Value, named: Container[relax_value.Value]
) -> list[relax_value.Value]:
    """`root`, and the values between it and those that are `named`."""
    return list(in_order([root], skip=lambda each: each is not root and each in named))
