"""Shares the nodes of a functional graph out between PyTorch and regraft.

They run in stages: PyTorch has the even ones and regraft the odd ones. A view or a size belongs
to no stage, and is computed again by whoever uses it. So PyTorch's views alias as they do in
eager mode, and regraft is given whole tensors.
"""

import itertools
import logging
import operator
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from regraft.frontends.torch import translate  # noqa: F401  (converters)
from regraft.frontends.torch.registry import converter_of
from regraft.runtime.dynamo.corrections import discard
from regraft.runtime.dynamo.layouts import fills_its_storage
from regraft.runtime.dynamo.speed import slow_product

log = logging.getLogger("regraft.dynamo")

aten = torch.ops.aten

_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}
_ON_LAYOUT = (aten.as_strided, aten.as_strided_scatter, aten.as_strided_copy)


def mutations(graph: Graph) -> list[Node]:
    """AOTAutograd ends the graph with `input.copy_(new_value)` for each input that it mutates."""
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return [each for each in copies if each.args[0].op == "placeholder"]


def obstacle(node: Node) -> str | None:
    """Why regraft cannot or should not run a node, as far as that shows without trying."""
    if node.op != "call_function" or node.target is aten.copy_.default:
        return None
    if node.target is discard:
        return "nothing uses a result, which is computed only since that may raise"
    if not converter_of(node.target):
        return "regraft does not import this operator"
    if getattr(node.target, "overloadpacket", None) in _ON_LAYOUT and not _is_own(node.args[0]):
        return "it depends on the layout in memory"
    for value in tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)]):
        if isinstance(value, torch.SymFloat | torch.SymBool):
            return "it computes with Python's numbers"
        if not isinstance(value, torch.Tensor):
            continue
        if value.device.type != "cpu" or value.layout != torch.strided:
            return f"it uses a {value.layout} tensor on {value.device}"
        if value.dtype not in _DTYPES:
            return f"it uses {value.dtype}"
    if not _holds_tensors(node) and not _is_size(node):
        return "its result is not a tensor"
    if reason := slow_product(node):
        return reason
    unknown = [str(each.target) for each in _inner_calls(node) if not converter_of(each.target)]
    return f"regraft does not import {unknown[0]}, in a branch" if unknown else None


def addresses_storage(node: Node) -> bool:
    """Whether the node has a place in a storage built in, and that storage may be an input's."""
    if getattr(node.target, "overloadpacket", None) in _ON_LAYOUT:
        return not _is_own(node.args[0])
    return any(name.endswith("_storage_offset") for name in node.kwargs)


def _is_own(node: Node) -> bool:
    """Whether the graph makes this tensor, so that its storage holds just what was traced."""
    if is_free(source := producer(node)):
        return fills_its_storage(node) and _is_own(source.args[0])
    return source.op == "call_function" and fills_its_storage(node)


def _inner_calls(node: Node) -> Iterator[Node]:
    for operand in node.all_input_nodes:
        held = operand.op == "get_attr" and getattr(node.graph.owning_module, operand.target, None)
        for inner in held.graph.nodes if isinstance(held, GraphModule) else ():
            if inner.op == "call_function":
                yield from (inner, *_inner_calls(inner))


def _holds_tensors(node: Node) -> bool:
    return any(isinstance(each, torch.Tensor) for each in tree_leaves(node.meta.get("val")))


def _is_size(node: Node) -> bool:
    reads_elements = node.target is aten._local_scalar_dense.default
    return isinstance(node.meta.get("val"), int | torch.SymInt) and not reads_elements


def producer(node: Node) -> Node:
    """The operator behind one of several results, which goes wherever that goes."""
    return producer(node.args[0]) if node.target is operator.getitem else node


def _left_to_pytorch(
    graph: Graph, refused: Mapping[Node, str], writes: Collection[Node]
) -> dict[Node, str]:
    """The reason for each node that PyTorch has to run.

    Its nodes may address their operands by the strides that were traced. Ours have no gaps, so
    PyTorch also computes each tensor with gaps that it goes on to read.
    """
    reasons, read = {}, set(graph.output_node().all_input_nodes)
    for node in reversed(graph.nodes):
        if node.op != "call_function" or node in writes:
            continue
        is_view = producer(node) is not node or is_free(node)
        if producer(node) is node and (reason := refused.get(node) or obstacle(node)):
            reasons[node] = reason
        elif node in read and not is_view and not fills_its_storage(node):
            reasons[node] = "its result has gaps in memory, and PyTorch reads it"
        if node in reasons or (is_view and node in read and not _is_size(node)):
            read.update(node.all_input_nodes)
    return dict(reversed(reasons.items()))


class Partition:
    """`refused` gives the reason for each node that regraft has tried, and has left to PyTorch."""

    def __init__(self, graph: Graph, refused: Mapping[Node, str]) -> None:
        self.writes = dict.fromkeys(mutations(graph))
        self.reasons = _left_to_pytorch(graph, refused, self.writes)
        self.repeated: set[Node] = set()
        """The views, sizes and constants."""
        self.stage: dict[Node, int] = {}
        self._latest_in_pytorch = 0
        for node in graph.nodes:
            if node not in self.writes and node.op != "output":
                self._place(node)
        last = max(self.stage.values(), default=0)
        self.last = last + last % 2
        self.stage |= dict.fromkeys([*self.writes, graph.output_node()], self.last)
        for write in self.writes:
            self._hoist(write)

    def _place(self, node: Node) -> None:
        """As early as its operands allow. PyTorch's nodes keep their order, for their effects."""
        stage = max((self.stage[each] for each in node.all_input_nodes), default=0)
        source = producer(node)
        if source is not node:
            if source in self.repeated:
                self.repeated.add(node)
        elif node in self.reasons:
            stage = self._latest_in_pytorch = max(stage + stage % 2, self._latest_in_pytorch)
        elif node.op == "get_attr" or (node.op == "call_function" and is_free(node)):
            self.repeated.add(node)
        elif node.op == "call_function":
            stage += 1 - stage % 2
        self.stage[node] = stage

    def _hoist(self, write: Node) -> None:
        """Give a mutation to the stage that computes the new value, so that it can be in place."""
        old, new = write.args[:2]
        stage = self.stage[new]
        readers = (self.stage[each] for each in self.readers(old) if each is not write)
        if stage % 2 == 0 or write.users or self._overtakes(new):
            return
        if all(at % 2 and at <= stage for at in readers):
            self.stage[write] = stage

    def _overtakes(self, node: Node) -> bool:
        """Whether `node` runs ahead of an operator that the program has first, which may raise."""
        earlier = itertools.takewhile(lambda each: each is not node, self.stage)
        operators = (x for x in earlier if x not in self.repeated and x.target is not discard)
        return any(self.stage[each] > self.stage[node] for each in operators)

    def readers(self, node: Node, but_through: Collection[Node] = ()) -> Iterator[Node]:
        """The nodes that use `node`, directly or through views and sizes."""
        for user in node.users:
            if user not in self.repeated:
                yield user
            elif user not in but_through:
                yield from self.readers(user, but_through)

    def members(self) -> dict[int, list[Node]]:
        """The nodes of each stage, in order."""
        stages: dict[int, list[Node]] = {at: [] for at in range(self.last + 1)}
        for node, at in self.stage.items():
            if node not in self.repeated:
                stages[at].append(node)
        return stages


def is_free(node: Node) -> bool:
    target: Any = node.target
    is_view = getattr(target, "is_view", False) or target is aten._unsafe_view.default
    return _is_size(node) or is_view
