"""Bodies that give the same bits in every kernel that computes them.

A kernel may add up floats in any order. If a sort computed such a sum, and the gather of the
sorted values computed it again, those values could be out of order in their last bit.
"""

from dataclasses import replace

from regraft.indexing.access import Access
from regraft.indexing.operations import Gather
from regraft.indexing.scalars import (
    Apply,
    Fold,
    Reduce,
    Scalar,
    apply,
    at_iteration,
    map_folds,
    nodes,
    number,
)

_LONGEST_UNROLLED = 16


def repeatable(computation: Gather) -> Gather | None:
    """`computation` with each element's own short sum written out, if that settles every bit."""

    def unrolled(node: Reduce | Fold) -> Scalar:
        is_sum = isinstance(node, Reduce) and node.reduction == "add" and "float" in node.dtype
        return _unrolled(node) if is_sum and node.free_loops >= {*computation.loops} else node

    body = map_folds(computation.body, unrolled)
    return None if any(map(_may_vary, nodes(body))) else replace(computation, body=body)


def _unrolled(total: Reduce | Fold) -> Scalar:
    [loop, *others], [term] = total.loops, total.operands
    if others or not isinstance(loop.extent, int) or loop.extent > _LONGEST_UNROLLED:
        return total
    result: Scalar = number(0, total.dtype)
    for at in range(loop.extent):
        result = apply("add", result, at_iteration(term, {loop: at}))
    return result


def _may_vary(node: Scalar) -> bool:
    is_extreme = isinstance(node, Reduce) and node.reduction in ("min", "max")
    return "float" in node.dtype and not (is_extreme or isinstance(node, Access | Apply))
