"""Keeps operators that TVM would fuse on the same side of each write in place.

Such a write ends its dataflow block, and fusion stops there. The writes cut a block into segments,
and every other value may lie in a range of them. Each producer is tied to its consumer where their
ranges allow, the largest tensors first, so that a cut falls on a small one.
"""

import itertools
from collections.abc import Mapping, Sequence

import networkx as nx

from regraft.describing.views import is_reshape
from regraft.graph.graph import Graph, bound_sources
from regraft.graph.value import MATCH_CAST, Value, is_bound
from regraft.graph.writing import schedule
from regraft.indexing.integers.algebra import Index, product
from regraft.indexing.nests import estimate
from regraft.rewrites.aliasing import has_kernel
from regraft.tvm_helpers.expressions import ALIAS

# TVM fuses nothing into the first, and nothing after the second. A gap here costs only speed.
_CONTRACTIONS = ("matmul", "einsum", "nn.conv", "nn.attention", "nn.max_pool", "nn.avg_pool")
_REDUCTIONS = ("sum", "mean", "max", "min", "prod", "std", "variance", "argmax", "argmin")


def may_fuse(producer: Value, consumer: Value) -> bool:
    if not all(each.op == ALIAS or has_kernel(each.op) for each in (producer, consumer)):
        return False
    return producer.op not in _REDUCTIONS and not consumer.op.startswith(_CONTRACTIONS)


def element_count(value: Value) -> Index:
    return product(value.known_shape or ())


def group_around(graph: Graph, writes: Mapping[Value, int | None]) -> None:
    """Reorder `graph`. `writes` gives the dataflow block from which each write was taken."""

    def place(value: Value) -> object:
        return writes.get(value, value.block), value.epoch, value.has_effects

    ordered: list[Value] = []
    for _, group in itertools.groupby(filter(is_bound, schedule(graph)), place):
        block = list(group)
        cuts = [each for each in block if each in writes]
        ordered += _Segments(block, cuts).ordered() if cuts else block
    for slot, value in enumerate(ordered):
        value.slot = slot


class _Segments:
    """The range of segments, from `_first` to `_last`, in which each value of a block may lie.

    Write number `n` lies at `2n + 1`, between the segments `2n` and `2n + 2`.
    """

    def __init__(self, block: Sequence[Value], writes: Sequence[Value]) -> None:
        self._block = block
        self._order = nx.DiGraph()
        self._order.add_nodes_from(block)
        self._order.add_edges_from(
            (x, each) for each in block for x in bound_sources(each) if x in self._order
        )
        self._writes = set(writes)
        self._home: dict[Value, int] = {}
        self._first: dict[Value, int] = {}
        self._last: dict[Value, int] = {}
        segment = last_check = 0
        for value in block:
            self._home[value] = segment + (value in self._writes)
            segment += 2 * (value in self._writes)
            last_check = segment if value.op == MATCH_CAST else last_check
            sources = (self._first[x] + (x in self._writes) for x in self._order.pred[value])
            self._first[value] = (
                self._home[value] if value in self._writes else max([last_check, *sources])
            )
        for value in reversed(block):
            users = (self._last[x] - (x in self._writes) for x in self._order.succ[value])
            # What can raise an error is not put off until after another write.
            may_raise = value.op in (MATCH_CAST, "call_tir")
            latest = min([self._home[value] if may_raise else segment, *users])
            self._last[value] = self._home[value] if value in self._writes else latest

    def ordered(self) -> list[Value]:
        edges = [edge for edge in self._order.edges if self._is_worth_tying(*edge)]
        for producer, consumer in sorted(edges, key=lambda edge: -estimate(element_count(edge[0]))):
            if self._first[consumer] <= self._last[producer]:
                self._order.add_edge(consumer, producer)
                self._no_earlier(producer, self._first[consumer])
                self._no_later(consumer, self._last[producer])
        for value in self._block:
            self._no_earlier(value, min(self._home[value], self._last[value]))
        return sorted(self._block, key=self._first.__getitem__)

    def _is_worth_tying(self, producer: Value, consumer: Value) -> bool:
        # A reshape is free only in the block of its readers.
        is_free = consumer not in self._writes and is_reshape(producer)
        return is_free or may_fuse(producer, consumer)

    def _no_earlier(self, value: Value, segment: int) -> None:
        pending = [value]
        while pending:
            if self._first[each := pending.pop()] < segment:
                self._first[each] = segment
                pending += self._order.successors(each)

    def _no_later(self, value: Value, segment: int) -> None:
        pending = [value]
        while pending:
            if self._last[each := pending.pop()] > segment:
                self._last[each] = segment
                pending += self._order.predecessors(each)
