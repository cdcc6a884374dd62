"""The strides with which a graph was traced. PyTorch's nodes may have them built in."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import optimization_hint, statically_known_true
from torch.utils._pytree import tree_leaves


def hint(size: Any) -> int:
    """A size as it was in the call that was traced."""
    return int(optimization_hint(size, fallback=2))


def axis_order(value: torch.Tensor) -> list[int]:
    """The axes from the outermost to the innermost. One of length 1 lies inside its equal."""
    return sorted(
        range(value.ndim), key=lambda at: (-hint(value.stride(at)), hint(value.shape[at]) == 1)
    )


def memory_order(node: Node) -> list[int] | None:
    """A tensor's `axis_order`, unless its elements lie in row-major order anyway.

    Tensors pass between stages in that order. So a transposed weight is not copied, and a result
    has the strides that PyTorch expects.
    """
    if not isinstance(value := node.meta["val"], torch.Tensor):
        return None
    order, long = axis_order(value), [at for at, n in enumerate(value.shape) if hint(n) > 1]
    return None if [at for at in order if at in long] == long else order


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(at) for at in range(len(order))]


def fills_its_storage(node: Node) -> bool:
    """Whether the node's tensors have no gaps or repeats, as is true of every result of ours."""
    values = tree_leaves(node.meta.get("val"))
    return all(_is_dense(each) for each in values if isinstance(each, torch.Tensor))


def _is_dense(value: torch.Tensor) -> bool:
    if value.layout != torch.strided:
        return False
    if any(statically_known_true(size == 0) for size in value.shape):
        return True
    count: Any = 1
    for at in reversed(axis_order(value)):
        if not (_equal(value.shape[at], 1) or _equal(value.stride(at), count)):
            return False
        count = count * value.shape[at]
    stored = value.untyped_storage().nbytes()
    return _equal(value.storage_offset(), 0) and hint(stored) <= hint(count) * value.itemsize


def _equal(size: Any, other: Any) -> bool:
    """For sizes of at least 1, since PyTorch writes a stride as `Max(1, size)`."""
    if isinstance(difference := size - other, int):
        return difference == 0
    expr = difference.node.expr
    return bool(expr.xreplace({x: 101 + 2 * at for at, x in enumerate(expr.free_symbols)}) == 0)


def laid_out(result: torch.Tensor, order: Sequence[int], is_permuted: bool) -> torch.Tensor:
    """A new `result`, with the strides of `order`. If it `is_permuted`, its axes are in that order.

    It is changed in place, since autograd refuses a write into a view that was made under
    `no_grad`.
    """
    shape = [result.shape[at] for at in inverse(order)] if is_permuted else result.shape
    strides, stride = [0] * len(order), 1
    for at in reversed(order):
        strides[at], stride = stride, stride * max(shape[at], 1)
    return result.as_strided_(shape, strides)
