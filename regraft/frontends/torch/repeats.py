"""Traces the layers that a model repeats only once.

A stretch of nodes that writes nothing and returns only new memory is a function of its operands.
An opaque operator stands in for it while the rest is traced, and is then replaced by its trace.
"""

import contextlib
import copy
import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from regraft.frontends.torch.registry import Node, is_write, name_of

# Starting the tracer takes about as long as tracing this many nodes.
_FEWEST_NODES = 12
_LAYER = re.compile(r"(.*?\.)??\d+(?=\.|$)")


class Functional(NamedTuple):
    """A graph that returns the new values of the arguments at `mutated`, then its own results."""

    module: GraphModule
    mutated: list[int]


Tracer = Callable[[GraphModule, Sequence[Any]], Functional]


class _Inseparable(Exception):
    """The graph cannot be traced in parts, since a stretch might mean something else alone."""


def traced_by_layers(module: GraphModule, examples: Sequence[Any], trace: Tracer) -> Functional:
    """Traces `module`, with each repeated layer traced once. On any failure it is traced whole."""
    with contextlib.suppress(Exception):
        return _traced_apart(copy.deepcopy(module.graph), module, examples, trace)
    return trace(module, examples)


def _traced_apart(
    graph: Graph, root: GraphModule, examples: Sequence[Any], trace: Tracer
) -> Functional:
    _require_separable(graph)
    bodies: list[Graph] = []
    for stretches in _repeated(graph):
        if (body := _traced_alone(stretches[0], trace)) is not None:
            for stretch in stretches:
                _outline(stretch, len(bodies))
            bodies.append(body)
    if not bodies:
        raise _Inseparable
    token = _bodies.set(bodies)
    try:
        whole = trace(GraphModule(root, graph), examples)
    finally:
        _bodies.reset(token)
    for call in whole.module.graph.find_nodes(op="call_function", target=_STAND_IN):
        _inline(call, bodies[call.args[0]])
    _require_separable(whole.module.graph)
    return whole


def _require_separable(graph: Graph) -> None:
    """Raises if the trace of a node may depend on more than its operands.

    `as_strided` reads beyond its operand, and earlier nodes constrain a size that depends on data.
    """
    for node in graph.nodes:
        example = node.meta.get("val")
        has_sizes = isinstance(
            example, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
        )
        if "strided" in name_of(node.target) or (has_sizes and free_unbacked_symbols(example)):
            raise _Inseparable


@dataclass(frozen=True)
class _Stretch:
    """Nodes that could all run where the last of them does."""

    nodes: dict[Node, None]

    @property
    def operands(self) -> list[Node]:
        """The tensors, then the sizes."""
        read = (x for node in self.nodes for x in node.all_input_nodes if x not in self.nodes)
        return sorted(dict.fromkeys(read), key=lambda node: not _is_tensor(node))

    @property
    def results(self) -> list[Node]:
        return [node for node in self.nodes if any(x not in self.nodes for x in node.users)]

    def key(self) -> Hashable:
        places = {node: _Place(at) for at, node in enumerate([*self.operands, *self.nodes])}
        written = [torch.fx.map_arg((x.args, x.kwargs), places.__getitem__) for x in self.nodes]
        text = repr([[*map(_layout, self.operands)], written, [places[x] for x in self.results]])
        return text, *(node.target for node in self.nodes)


@dataclass(frozen=True)
class _Place:
    at: int


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _layout(node: Node) -> str:
    x = node.meta.get("val")
    return f"{x.dtype} {x.device} {x.shape} {x.stride()}" if _is_tensor(node) else repr(x)


def _repeated(graph: Graph) -> Iterator[list[_Stretch]]:
    alike = defaultdict(list)
    for layer, nodes in itertools.groupby(graph.nodes, _layer_of):
        if layer and len((stretch := _without_views_passed_on(list(nodes))).nodes) >= _FEWEST_NODES:
            alike[stretch.key()].append(stretch)
    return (stretches for stretches in alike.values() if len(stretches) > 2)


def _layer_of(node: Node) -> str | None:
    """The numbered module that a node is in, such as `layers.3`. A write is in none."""
    if is_write(node.target) or node.op != "call_function":
        return None
    paths = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
    return next((found[0] for found in map(_LAYER.match, paths) if found), None)


def _without_views_passed_on(nodes: list[Node]) -> _Stretch:
    """The nodes, without views of earlier memory that are used later and so may be written."""
    inside, views = dict.fromkeys(nodes), set()
    for node in nodes:
        is_earlier = all(x in views or x not in inside for x in node.all_input_nodes)
        if is_earlier and getattr(node.target, "is_view", False):
            views.add(node)
    for node in reversed(nodes):
        if node in views and any(user not in inside for user in node.users):
            del inside[node]
    return _Stretch(inside)


def _traced_alone(stretch: _Stretch, trace: Tracer) -> Graph | None:
    """Traces a stretch, if it is a function from tensors and sizes to new tensors."""
    examples = [node.meta.get("val") for node in stretch.operands]
    takes_plain = all(isinstance(x, torch.Tensor | torch.SymInt) for x in examples)
    if not takes_plain or not stretch.results or not all(map(_is_tensor, stretch.results)):
        return None
    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in stretch.operands}
    for node in stretch.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in stretch.results))
    traced, mutated = trace(GraphModule({}, graph), examples)
    ends = [*filter(_is_tensor, _parameters(traced.graph)), *_results(traced.graph)]
    is_shared = len({node.meta["val"].untyped_storage()._cdata for node in ends}) < len(ends)
    return None if mutated or is_shared or traced.graph.find_nodes(op="get_attr") else traced.graph


def _parameters(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def _results(graph: Graph) -> list[Node]:
    return list(graph.output_node().args[0])


_bodies: ContextVar[list[Graph]] = ContextVar("traces of the stretches")
_library = torch.library.Library("regraft", "FRAGMENT")
_library.define("stretch(int body, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
_STAND_IN = torch.fx.node.has_side_effect(torch.ops.regraft.stretch.default)  # It may raise.


def _new_results(body: int, tensors: Any, sizes: Any) -> list[torch.Tensor]:
    examples = (node.meta["val"] for node in _results(_bodies.get()[body]))
    return [x.new_empty_strided(x.shape, x.stride()) for x in examples]


torch.library.register_fake(_STAND_IN, _new_results, lib=_library)


def _outline(stretch: _Stretch, body: int) -> None:
    operands, last = stretch.operands, next(reversed(stretch.nodes))
    tensors, graph = list(filter(_is_tensor, operands)), last.graph
    with graph.inserting_before(last.next):
        call = graph.call_function(_STAND_IN, (body, tensors, operands[len(tensors) :]))
        for at, result in enumerate(stretch.results):
            picked = graph.call_function(operator.getitem, (call, at))
            result.replace_all_uses_with(picked, propagate_meta=True)
    for node in reversed(stretch.nodes):
        graph.erase_node(node)


def _inline(call: Node, body: Graph) -> None:
    _, tensors, sizes = call.args
    copies = dict(zip(_parameters(body), [*tensors, *sizes], strict=True))
    if any(_layout(assumed) != _layout(actual) for assumed, actual in copies.items()):
        raise _Inseparable
    with call.graph.inserting_before(call):
        results = call.graph.graph_copy(body, copies)
    for picked in list(call.users):
        picked.replace_all_uses_with(results[picked.args[1]])
        call.graph.erase_node(picked)
    call.graph.erase_node(call)
