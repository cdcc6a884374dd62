"""The values of a loop's body, for all of its iterations together.

A `Value` is the same in all iterations, `Each` has an axis for them, `Rows` is a slice whose ends
they choose, and `Growing` is a list that they append to.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
from tvm import relax

from regraft.frontends import arrays
from regraft.frontends.builder import Builder, Expr, Size, dims
from regraft.frontends.onnx.values import Node, Run, Value


class Sequential(Exception):
    """The iterations cannot be emitted together."""


@dataclass(frozen=True, eq=False)
class Each:
    """Iteration i has `x[i]`. If `shift` is known, that is one number: i + shift."""

    x: Expr
    shift: int | None = None


@dataclass(frozen=True, eq=False)
class Span:
    """Iteration i takes the positions from `begins[i]` to `ends[i]` at which `mask` is set.

    Unless they are equal, these are in order and lie between zero and `length`.
    """

    begins: Expr
    ends: Expr
    length: Size
    mask: Expr | None = None


@dataclass(frozen=True, eq=False)
class Rows:
    """Each iteration has the rows of `x` that are in its span."""

    x: Expr
    span: Span


@dataclass(frozen=True, eq=False)
class Growing:
    """A carried list. Iteration i has appended `items[i]` to `origin`, if `mask[i]` is set."""

    origin: "Growing | None" = None
    items: Expr | None = None
    mask: Expr | None = None


Item: TypeAlias = Value | Each | Rows | Growing
Batched = Callable[..., Item | list[Item]]
"""Takes the iterations, the node and its inputs."""
Kind = TypeVar("Kind")

BATCHED: dict[str, Batched] = {}


def batches(*op_types: str) -> Callable[[Batched], Batched]:
    def register(batched: Batched) -> Batched:
        BATCHED.update(dict.fromkeys(op_types, batched))
        return batched

    return register


def expect(condition: object) -> None:
    if not condition:
        raise Sequential


def of_kind(kind: type[Kind], item: object) -> Kind:
    if not isinstance(item, kind):
        raise Sequential
    return item


def integers(item: Item | None) -> list[int]:
    """The elements of a constant."""
    return [int(n) for n in of_kind(np.ndarray, of_kind(Value, item).constant).flat]


@dataclass(frozen=True)
class Iterations:
    """`count` iterations of a graph. A node is emitted when its output is first asked for."""

    b: Builder
    run: Run
    opset: int
    count: Size
    outer: Callable[[str], Item]
    """Looks a name up in the graphs around this one."""
    producers: dict[str, onnx.NodeProto] = field(default_factory=dict)
    known: dict[str, Item] = field(default_factory=dict)
    active: Expr | None = None
    """Which iterations run this graph, if it is an arm of an If."""

    @staticmethod
    def around(node: Node, run: Run) -> "Iterations":
        """The graph that holds `node`, which runs once."""
        return Iterations(node.b, run, node.opset, 1, lambda x: run(_graph([], [], [x]), [])[0])

    def repeated(self, count: Size) -> "Iterations":
        """The iterations of an inner loop, which may use only this graph's invariant values."""
        return Iterations(self.b, self.run, self.opset, count, self._invariant)

    def inside(self, graph: onnx.GraphProto, arguments: Sequence[Item]) -> "Iterations":
        known: dict[str, Item] = {x.name: Value.stored(x) for x in graph.initializer}
        known.update(zip((x.name for x in graph.input), arguments, strict=True))
        producers = {name: proto for proto in graph.node for name in proto.output}
        return replace(self, outer=self.named, producers=producers, known=known)

    def only(self, flags: Expr) -> "Iterations":
        both = flags if self.active is None else relax.op.logical_and(self.active, flags)
        return replace(self, active=self.b.emit(both))

    def named(self, name: str) -> Item:
        if name not in self.known and (proto := self.producers.get(name)):
            self.known.update(zip(proto.output, self._outputs(proto), strict=False))
        return self.known[name] if name in self.known else self.outer(name)

    def _invariant(self, name: str) -> Value:
        return of_kind(Value, self.named(name))

    def _outputs(self, proto: onnx.NodeProto) -> Sequence[Item]:
        expect(proto.domain in ("", "ai.onnx"))
        items = [self.named(name) if name else None for name in proto.input]
        node = Node(proto, [x if isinstance(x, Value) else None for x in items], self.opset, self.b)
        if node.inputs == items and node.op not in ("If", "Loop"):
            return self.converted(node, node.inputs)
        expect(node.op in BATCHED)
        outputs = BATCHED[node.op](self, node, *items)
        return outputs if isinstance(outputs, list) else [outputs]

    def converted(self, node: Node, values: Sequence[Any]) -> list[Value]:
        """The outputs of `node` on these inputs, by the importer's own converter."""
        given = {name: x for name, x in zip(node.proto.input, values, strict=True) if name}
        return self.run(_graph([node.proto], list(given), node.proto.output), list(given.values()))

    def counter(self, start: int) -> Each:
        return Each(arrays.ramp(self.b, start, self.count), start)

    def each(self, item: Item | None) -> Expr:
        """The values of all iterations, also where they are the same."""
        if isinstance(item, Value):
            expect(item.dtype != "sequence")
            return arrays.broadcast_to(self.b, item.tensor(self.b), [self.count, *item.shape])
        return of_kind(Each, item).x

    def numbers(self, item: Item | None) -> Expr:
        """A vector of the one number that each iteration has."""
        x = self.each(item)
        expect(all(map(arrays.is_one, dims(x)[1:])))
        return arrays.reshape(self.b, x, [self.count])

    def where(self, flags: Expr, yes: Expr, no: Expr) -> Expr:
        """Chooses for each iteration."""
        flags = arrays.unsqueeze(self.b, flags, range(1, yes.ty.ndim))
        return self.b.emit(relax.op.where(flags, yes, no))


def _graph(
    nodes: Sequence[onnx.NodeProto], inputs: Sequence[str], outputs: Sequence[str]
) -> onnx.GraphProto:
    given, made = ([onnx.ValueInfoProto(name=x) for x in names] for names in (inputs, outputs))
    return onnx.helper.make_graph(nodes, "part", given, made)
