"""Writes what the rules found for some ONNX values, on top of the values that are there."""

from collections.abc import Callable, Collection

import onnx_ir as ir

from regraft.describing.indexed import Indexed
from regraft.graph.value import Value
from regraft.onnx_rewriting.analysis.lifting import Lifted, parts_of
from regraft.onnx_rewriting.analysis.recognition import Recognition
from regraft.onnx_rewriting.emit import terms
from regraft.onnx_rewriting.emit.context import Context, Permissions
from regraft.onnx_rewriting.emit.costs import Costs
from regraft.onnx_rewriting.emit.lowering import Lowering
from regraft.onnx_rewriting.emit.operators import write_value
from regraft.onnx_rewriting.emit.terms import Term, Unwritable
from regraft.onnx_rewriting.sizes import SizeWriter


class Facts:
    """All that is known about one graph, once the rules have run."""

    def __init__(self, graph: ir.Graph, lifted: Lifted, found: Recognition) -> None:
        self.lifted, self.found, self.sizes = lifted, found, SizeWriter(lifted)
        self.operations = [x.operation for x in lifted.graph.values if isinstance(x, Indexed)]
        self.costs = Costs(self.operations)
        self.places = {node: place for place, node in enumerate(graph)}
        self.present = {
            (node.op_type, lifted.imported[value].dtype)
            for node in graph
            for value in node.inputs[node.op_type == "Where" :][:1]
            if value in lifted.imported
        }
        """Each operator of the graph with the dtype that it works on."""

    def place(self, value: ir.Value) -> int:
        """The position of the node that computes a value, or -1 if no node of this graph does."""
        node = value.producer()
        return -1 if node is None else self.places.get(node, -1)

    def existing(self, value: ir.Value) -> Term:
        known, is_constant = self.lifted.imported.get(value), value in self.lifted.constants
        dtype = "uint8" if known is None else known.dtype
        return terms.existing(value, self.sizes.shapes.get(value, ()), dtype, is_constant)

    def as_term(self, node: ir.Node) -> Term:
        """An existing node as a term, so that its cost can be estimated."""
        result = self.existing(node.outputs[0])
        inputs = [self.existing(each) for each in node.inputs if each is not None]
        attrs = {
            name: tuple(each.as_ints()) if name == "perm" else each.as_int()
            for name, each in node.attributes.items()
            if name in ("axis", "perm") and not node.domain
        }
        is_known = all(
            each is None or each in self.sizes.shapes for each in (*node.inputs, *node.outputs)
        )
        # Of any other node, only the call counts, as it does for Shape.
        op = node.op_type if is_known and not node.domain else "Shape"
        return terms.term(
            op, inputs, result.shape, result.dtype, **attrs, is_constant=result.is_constant
        )

    def absorbed_by(self, site: ir.Value) -> list[ir.Node]:
        """The node of a site, and those before it that the rules have made part of it."""
        nodes: dict[ir.Node, None] = {}
        pending = [site]
        while pending:
            node = pending.pop().producer()
            if node is not None and node in self.places and node not in nodes:
                nodes[node] = None
                pending += self.found.absorbed.intersection(node.inputs)
        return list(nodes)


class Writer:
    """Emits sites as terms. They must come in order, since later ones reuse earlier terms."""

    def __init__(
        self, facts: Facts, gone: Callable[[ir.Value], bool], opset: int, avoid: Collection[str]
    ) -> None:
        self._facts, self._is_gone, self._opset, self._avoid = facts, gone, opset, avoid
        self._lower = Lowering(
            opset, lambda size: facts.sizes.vector(size, self._existing), facts.present
        )
        self._written: dict[Value, Term] = {}
        self._limit, self._permissions = 0, Permissions()
        self.used: list[Value] = []
        """The Relax values that have been written."""

    def site(self, value: ir.Value, permissions: Permissions) -> Term:
        self._limit, self._permissions = self._facts.place(value), permissions
        root = self._facts.found.sites[value]
        for part in parts_of(root, self._facts.found.holders):
            if isinstance(part, Indexed):  # In order, so that a long chain needs no deep recursion.
                self._operand(part)
        return self._context().checked(self._operand(root))

    def elements(self, value: ir.Value, before: int) -> Term:
        """A tensor whose elements are known as numbers or sizes, from nodes `before` a place."""
        known, self._limit = self._facts.lifted.imported.get(value), before
        if known is None or known.elements is None:
            raise Unwritable("its elements are not known")
        if known.constant is not None:
            return terms.constant(known.constant, known.dtype)
        vector = terms.sizes(self._facts.sizes.shape(known.elements.ravel().tolist()))
        return self._lower(terms.cast(terms.reshape(vector, known.elements.shape), known.dtype))

    def _context(self) -> Context:
        return Context(
            self._operand,
            self._lower,
            self._facts.costs,
            self._opset,
            self._avoid,
            self._permissions,
        )

    def _is_usable(self, value: ir.Value) -> bool:
        return self._facts.place(value) < self._limit and not self._is_gone(value)

    def _existing(self, value: ir.Value) -> Term:
        if not self._is_usable(value):
            raise Unwritable(f"it needs `{value.name}`, which is not there yet")
        return self._facts.existing(value)

    def _operand(self, value: Value) -> Term:
        if value not in self._written:
            holder = next(filter(self._is_usable, self._facts.found.holders.get(value, ())), None)
            is_folded = value.array is not None and value.array.size <= terms.MOST_STORED
            if holder is None or is_folded:
                self._written[value] = write_value(self._context(), value)
                self.used.append(value)
            else:
                self._written[value] = terms.reshape(self._existing(holder), value.shape)
        return self._written[value]
