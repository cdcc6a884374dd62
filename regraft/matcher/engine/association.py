"""Sums and products, however their terms are grouped."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from regraft.graph.value import Value
from regraft.matcher.engine.node import Narrowed, Node
from regraft.matcher.engine.state import State, States

ASSOCIATIVE = frozenset(
    [
        *("add", "multiply", "maximum", "minimum"),
        *("logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor"),
        *("Add", "Mul", "Max", "Min", "And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
    ]
)

REGROUPS = object()
"""A key that a state holds while it is inside `Regrouped`."""

Grouping = tuple[tuple[Value, ...], tuple[Value, ...]]
"""The terms of a sum or product, and the calls that join them."""


@dataclass(frozen=True, eq=False)
class Regrouped(Narrowed):
    """`inner`, with every sum and product in it in any association."""

    def _match(self, value: Value, state: State) -> States:
        if REGROUPS in state.bound:
            yield from self.inner.ways(value, state)
            return
        for after in self.inner.ways(value, state.with_bound(REGROUPS, True)):
            yield replace(after, bound={k: v for k, v in after.bound.items() if k is not REGROUPS})

    def depth(self) -> int:
        """The number of calls, since a balanced tree of them may match a chain."""
        return _size(self.inner)

    def always_binds(self) -> set[Hashable]:
        return super().always_binds() - _joints(self.inner)

    def __str__(self) -> str:
        return f"any_association({self.inner})"


def _size(node: Node) -> int:
    return max(node.depth(), 1 + sum(map(_size, node.children()))) if node.depth() else 0


def _joints(node: Node) -> set[Node]:
    """The inner sums and products, for which the graph may have no value."""
    inner = {each for each in node.children() if (each.root_operators() or set()) & ASSOCIATIVE}
    return inner.union(*map(_joints, node.children()))


def match_terms(terms: Sequence[Node], root: Value, state: State) -> States:
    """Match `terms`, in any order, with as many terms of the sum or product at `root`."""
    groupings = list(_groupings(root, root.op, len(terms)))
    if not groupings:
        state.miss(root, f"has fewer than {len(terms)} terms")
    for values, calls in groupings:
        if not state.recorder and not all(any(map(x.may_match, values)) for x in terms):
            continue  # Only saves time.
        entered = state
        for call in calls[1:]:
            entered = entered.entering(call)
        yield from _assignments(terms, values, entered)


def _groupings(value: Value, op: str, count: int) -> Iterator[Grouping]:
    if count == 1:
        yield (value,), ()
    elif value.op == op and len(value.operands) == 2:
        left, right = value.operands
        for on_the_left in range(1, count):
            for first, first_calls in _groupings(left, op, on_the_left):
                for second, second_calls in _groupings(right, op, count - on_the_left):
                    yield first + second, (value, *first_calls, *second_calls)


def _assignments(terms: Sequence[Node], values: tuple[Value, ...], state: State) -> States:
    if not terms:
        yield state
        return
    for value in dict.fromkeys(values):
        at = values.index(value)
        for after in terms[0].ways(value, state):
            yield from _assignments(terms[1:], values[:at] + values[at + 1 :], after)
