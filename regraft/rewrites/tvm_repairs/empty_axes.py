"""On an empty axis, TVM's reductions and products write nothing, and its scans write too much.

A repair leaves alone what it has repaired, so several passes may run it on one function.
"""

import math

from tvm.target import Target

from regraft.describing.dense.elements import FLOATS, INTEGERS
from regraft.graph.attributes import normalised
from regraft.graph.build import build
from regraft.graph.value import Value
from regraft.indexing.integers.algebra import Index, product
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.reference import identity
from regraft.kernels import backend_for
from regraft.matcher import capture, op
from regraft.matcher.search import matches_at
from regraft.rewrites.tvm_repairs.nans import with_operands
from regraft.tvm_helpers.expressions import TUPLE

_CONVOLUTIONS = (f"nn.conv{rank}d{kind}" for rank in (1, 2, 3) for kind in ("", "_transpose"))
_REDUCTIONS = {
    **dict.fromkeys(("sum", "mean", "matmul", "einsum", *_CONVOLUTIONS), "add"),
    "prod": "mul",
    "max": "max",
    "min": "min",
}
# The repair of NaNs puts so many operators between a maximum and its guard.
_STEPS_OF_NAN_REPAIR = 3
_IS_POSITIVE = op.greater(op.sum(capture("range")), 0)


def with_empty_axis_handled(call: Value) -> Value | None:
    """A replacement for a reduction, a product or a scan along an axis that may be empty."""
    is_scan = call.op in ("cumsum", "cumprod")
    if not (is_scan or call.op in _REDUCTIONS) or call.known_shape is None or call.ty.vdevice:
        return None
    return _padded_scan(call) if is_scan else _guarded_reduction(call)


def _guarded_reduction(call: Value) -> Value | None:
    count = _reduced_count(call)
    if count == 1 or call.dtype not in (*FLOATS, *INTEGERS) or _is_guarded(call, count):
        return None
    is_undefined = call.op == "mean" and call.dtype in FLOATS
    number = math.nan if is_undefined else identity(_REDUCTIONS[call.op], call.dtype)
    of_nothing = build.const(number, call.dtype)
    if count == 0:
        return build.full(call.shape, of_nothing, call.dtype)
    # Fusion fails on a symbol that is a value beside sizes that are sums. It stops at a reduction.
    counted = build.sum(build.arange(count, count + 1, 1, "int64"))
    return build.where(build.greater(counted, 0), with_operands(call, *call.operands), of_nothing)


def _reduced_count(call: Value) -> Index:
    """The product of the reduced lengths that may be zero. The last operand has them all.

    A length that the result has too is left out: if that is zero, there is nothing to write.
    """
    last = call.operands[-1]
    tensors = last.operands if last.op == TUPLE else [last]
    lengths = dict.fromkeys(length for x in tensors for length in x.known_shape or ())
    return product(n for n in lengths if n not in call.shape and not at_most(1, n))


def _is_guarded(value: Value, count: Index, steps: int = _STEPS_OF_NAN_REPAIR) -> bool:
    """Whether `value` is used only where `count` is positive."""

    def guards(user: Value) -> bool:
        if user.op != "where" or user.operands[2] is value:
            return False
        ranges = (found["range"] for found in matches_at(_IS_POSITIVE, user.operands[0]))
        return any(x.op == "arange" and x.scope.index(x.operands[0].leaf) == count for x in ranges)

    def leads_to_guard(user: Value) -> bool:
        return steps > 0 and user.op in ("equal", "where") and _is_guarded(user, count, steps - 1)

    return all(guards(user) or leads_to_guard(user) for user in value.users)


def _padded_scan(call: Value) -> Value | None:
    """Scans one element more, and drops it. On a GPU, regraft replaces TVM's scans by its own."""
    target, axis = Target.current(allow_none=True), normalised(call, "axis") or 0
    if at_most(1, length := call.shape[axis]):
        return None
    if target is not None and not backend_for(target).kernels_run_on_host:
        return None
    x = call.operands[0]
    x = build.reshape(x, call.shape) if call.attrs["axis"] is None else x
    spare = build.zeros((*call.shape[:axis], 1, *call.shape[axis + 1 :]), x.dtype)
    scan = getattr(build, call.op)
    scanned = scan(build.concat([x, spare], axis), axis, call.dtype, bool(call.attrs["exclusive"]))
    return build.strided_slice(scanned, [axis], [0], [length], assume_inbound=True)
