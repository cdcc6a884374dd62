"""Dense operators on their way into fusion, and out of it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from regraft.describing.dense import computation_of
from regraft.describing.dense.layout import MOST_PARTS
from regraft.describing.indexed import (
    GATHER,
    Indexed,
    arrays_of,
    described,
    gather,
    is_indexed,
    weights_of,
)
from regraft.describing.views import is_view
from regraft.graph.attributes import normalised
from regraft.graph.value import Value
from regraft.indexing.access import Access, extents, flatten
from regraft.indexing.analysis.composition import is_in_order
from regraft.indexing.fusion.cost import best_product, cost
from regraft.indexing.fusion.inlining import inlined
from regraft.indexing.fusion.lanes import is_regular
from regraft.indexing.fusion.processor import processor
from regraft.indexing.fusion.siblings import together
from regraft.indexing.integers.algebra import Loop, product
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.nests import canonical, estimate, reordered
from regraft.indexing.operations import Gather
from regraft.indexing.reference import evaluate
from regraft.indexing.scalars import Fold, folds_in
from regraft.matcher import build, is_op, rule
from regraft.rewrites.rules.common import all_at_once
from regraft.rewrites.rules.fusing.fusion import COMPUTED
from regraft.tvm_helpers.expressions import CONSTANT, TUPLE

_MOST_FOLDED = 2**18
_MOST_STEPS = 2**12
_SMALL = 64


@rule(is_op("concat", "stack").ignoring())
def join_in_groups(root: Value) -> Value | None:
    """concat(many parts) -> concat(concat(some), concat(some), ...)

    TVM's kernel would ask every part about each element.
    """
    parts, axis = root.operands[0].operands, normalised(root, "axis")
    if root.operands[0].op != TUPLE or len(parts) <= MOST_PARTS or axis is None:
        return None
    if any(each.known_shape is None for each in (root, *parts)):
        return None
    join, starts = getattr(build, root.op), range(0, len(parts), MOST_PARTS)
    return build.concat([join(parts[at : at + MOST_PARTS], axis) for at in starts], axis)


@rule(COMPUTED)
def fold_constants(root: Value) -> Value | None:
    """a small computation on constants -> its result, unless that is larger than they are"""
    tensors = (x for x in root.operands if x.known_shape is not None)
    if any(x.op != CONSTANT for x in tensors):  # Only saves time.
        return None
    computation = computation_of(root)
    if computation is None or computation.symbols or computation.is_indexed:
        return None
    size = estimate(product(root.shape)) * np.dtype(root.dtype).itemsize
    most = _SMALL if computation.is_view else _MOST_FOLDED  # A view is free where it is read.
    # The reference takes the steps of a fold one by one.
    is_stepwise = any(isinstance(each, Fold) for each in folds_in(computation.body))
    if estimate(computation.steps) > (_MOST_STEPS if is_stepwise else most):
        return None
    arrays = arrays_of(computation.tensors)
    if not arrays or size > max(_SMALL, *(array.nbytes for array in arrays.values())):
        return None
    return build.const(evaluate(computation, arrays), root.dtype)


@rule(gather("computation").where(lambda value: not is_view(value), "being no view"))
def compute_once(computation: Gather) -> Value | None:
    """f(broadcast(x)) -> broadcast(f(x))"""
    used = [loop for loop in computation.loops if loop in computation.body.free_loops]
    if len(used) == len(computation.loops) or not computation.tensors:
        return None
    if not all(at_most(1, loop.extent) for loop in computation.loops if loop not in used):
        return None  # There may be no iteration in which its reads are in range.
    return _by_way_of(computation, used)


def _by_way_of(computation: Gather, order: Sequence[Loop]) -> Indexed:
    """`computation` as a view of a tensor that has the loops in `order` for its axes."""
    stored = Indexed(canonical(replace(reordered(computation, order), shape=extents(order))))
    return Indexed(replace(computation, body=Access(stored, flatten(order, extents(order)))))


@rule(COMPUTED)
def lift_dense(root: Value) -> Value | None:
    """any other operator that a body can express -> a kernel of ours, in vectors and on threads"""
    computation = None if isinstance(root, Indexed) else computation_of(root)
    if computation is None or (computation.is_view and is_in_order(computation)):
        return None
    return Indexed(computation)


@rule(gather("computation"))
def store_as_computed(root: Value, computation: Gather) -> dict[Value, Value] | None:
    """an intermediate that is computed across its rows -> the same, stored transposed

    So a network of convolutions comes to keep its channels last.
    """
    fastest, users = _fastest_loop(computation), root.users
    # An indexed user takes whole rows, which have to stay together.
    readers = [user for user in users if isinstance(user, Indexed) and not is_indexed(user)]
    if fastest is None or len(readers) < len(users) or root.is_kept:  # Only saves time.
        return None
    order = [*(loop for loop in computation.loops if loop != fastest), fastest]
    view = _by_way_of(computation, order).operation
    assert isinstance(view, Gather)
    return all_at_once({user: inlined(user.operation, root, view) for user in readers})


@rule(gather("computation"))
def store_together(root: Value, computation: Gather) -> dict[Value, Value] | None:
    """max(x), argmax(x) -> one kernel with two results, for two kernels that run the same fold"""
    if not computation.body.height:  # Only saves time.
        return None
    if computation.is_indexed or not computation.tensors:
        return None
    for sibling in root.operands[0].users:
        other = None if sibling is root else described(sibling, Gather)
        if other is None or sibling.op != GATHER or other.is_indexed:
            continue
        both = together(computation, other)
        if both is None or {root, sibling} & {*both.tensors}:
            continue
        apart = sum(cost(each, weights_of(each)) for each in (computation, other))
        if cost(both, weights_of(both)) < apart:
            results = Indexed(both)
            return {old: build.tuple_item(results, at) for at, old in enumerate((root, sibling))}
    return None


@rule(is_op("cumsum", "cumprod").ignoring())
def lift_scan(root: Value) -> Value | None:
    """cumsum(x, axis) -> a scan of ours on a GPU, where TVM's gives wrong results

    An inclusive sum along the last axis is left to a kernel that shares each row among threads.
    """
    is_last = root.rank and normalised(root, "axis") == root.rank - 1
    if root.op == "cumsum" and is_last and not root.attrs["exclusive"]:
        return None
    return None if (computation := computation_of(root)) is None else Indexed(computation)


def _fastest_loop(computation: Gather) -> Loop | None:
    """A loop that suits vectors better than the last one does."""
    lanes = processor().lanes
    loops = [loop for loop in computation.loops[:-1] if estimate(loop.extent) >= lanes]
    weights = weights_of(computation)
    if plan := best_product(computation, weights):
        return plan.product.column if plan.product.column in loops else None

    def irregular(loop: Loop) -> int:
        reads = (x for x in computation.reads if x.tensor not in weights or x.guards)
        return sum(not is_regular(access, loop, lanes) for access in reads)

    best = min(reversed(loops), key=irregular, default=None)
    return best if best and irregular(best) == 0 < irregular(computation.loops[-1]) else None
