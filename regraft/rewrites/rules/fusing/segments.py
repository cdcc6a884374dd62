"""Reducing scatters as loops over the groups of their index."""

import functools

from regraft.describing.dense import computation_of
from regraft.describing.dense.elements import FLOATS, INTEGERS
from regraft.describing.indexed import Indexed, as_value, described, gather, scatter, weights_of
from regraft.graph.value import Value
from regraft.indexing.access import Tensor
from regraft.indexing.analysis.composition import nests_coordinates
from regraft.indexing.analysis.folds import segment_loops
from regraft.indexing.fusion.cost import best_product, saving_by_groups
from regraft.indexing.grouping import Grouping, with_keys_known, with_reads_in_order
from regraft.indexing.integers.algebra import product
from regraft.indexing.nests import canonical, estimate
from regraft.indexing.operations import Gather, Operation, Scatter
from regraft.indexing.ordering import Group
from regraft.matcher import require, rule
from regraft.tvm_helpers.expressions import CONSTANT


def _existing(operation: Operation) -> Value | None:
    users = as_value(operation.tensors[0]).users
    return next((x for x in users if isinstance(x, Indexed) and x.operation == operation), None)


def _shared(operation: Operation) -> Value:
    return _existing(operation) or Indexed(operation)


def _is_constant(tensor: Tensor) -> bool:
    return as_value(tensor).op == CONSTANT


def _grouping(write: Scatter | None) -> Grouping | None:
    """Only a write that makes a whole new tensor: a gather cannot leave rows alone."""
    if write is None or write.dtype not in (*FLOATS, *INTEGERS):
        return None
    grouping = None if best_product(write, weights_of(write)) else Grouping.of(write)
    if grouping is None or (write.reduction == "update" and not grouping.only_marks):
        return None
    is_new = write.fills or computation_of(as_value(write.base)) is not None
    is_dense = estimate(product(write.shape)) <= 2 * estimate(write.iterations)
    return grouping if is_new and (write.fills or is_dense) else None


def _as_gather(grouping: Grouping) -> Value:
    result = grouping.gather(_shared(grouping.group))
    require(not nests_coordinates(result), "one checked index would pick another")
    return Indexed(result)


def _sharers(group: Group) -> list[Grouping]:
    """The scatters that could all use `group`."""
    users = as_value(group.tensors[0]).users
    found = (_grouping(described(user, Scatter)) for user in users)
    return [each for each in found if each is not None and each.group == group]


@rule(scatter("write"))
def group_scatter(write: Scatter) -> Value | None:
    """zeros[dst] += f(e) -> for each row, the sum of f over the edges that `group(dst)` gives it

    The sum stays in registers, and fuses with what follows. All scatters by one index share its
    grouping, which is free if the index is a constant. The order of each sum is kept.
    """
    if (grouping := _grouping(write)) is None:
        return None
    group = grouping.group
    is_constant = not group.symbols and all(map(_is_constant, group.tensors))
    is_free = is_constant or _existing(group) is not None
    sharers = [grouping] if is_free else _sharers(group)
    reason = "grouping the index would cost more than its users save by it"
    if saving_by_groups(sharers, is_free) <= 0:
        require(grouping.only_marks, reason)
        return None
    return _as_gather(grouping)


@rule(scatter("write"))
def group_for_order(write: Scatter) -> Value | None:
    """zeros[dst] += f(e) -> the same loops on a GPU, which need no atomics to keep their order"""
    is_rounded = write.dtype in FLOATS and write.reduction in ("add", "mul")
    return _as_gather(grouping) if is_rounded and (grouping := _grouping(write)) else None


@rule(gather("computation"))
def read_at_row(computation: Gather) -> Value | None:
    """x[dst[order[j]]], in the loop over group i of dst -> x[i], which is read once"""
    known = computation
    for tensor in computation.index_tensors:
        if group := described(tensor, Group):
            known = with_keys_known(known, tensor, group)
    return None if known == computation else Indexed(canonical(known))


@rule(gather("computation"))
def order_indices(computation: Gather) -> Value | None:
    """x[src[order[j]]] -> x[ordered_src[j]], where all loops over one grouping share ordered_src"""
    if not segment_loops(computation.body):  # Only saves time.
        return None
    ordered = with_reads_in_order(computation, functools.cache(_shared), _is_constant)
    return None if ordered == computation else Indexed(ordered)
