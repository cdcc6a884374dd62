"""Binary search, as a fixed number of gathers."""

from tvm import relax

from regraft import ops
from regraft.frontends import arrays
from regraft.frontends.arithmetic import Operator, apply
from regraft.frontends.builder import Builder, Expr, constant, dims

_MOST_STEPS = 32


def bisect(b: Builder, edges: Expr, keys: Expr, is_after: Operator) -> Expr:
    """For each key, the position of the first edge on the last axis that `is_after` it."""
    length, one = dims(edges)[-1], constant(1, "int64")
    steps = next((n for n in range(_MOST_STEPS) if b.proves(length < 2**n)), _MOST_STEPS)
    b.require(length < 2**steps)
    # A search that has already ended past the last edge goes on reading there.
    edges = arrays.pad(b, edges, edges.ty.ndim - 1, 0, 1, 0)
    low, high = (arrays.full(b, dims(keys), end, "int64") for end in (0, length))
    for _ in range(steps):
        middle = b.emit(relax.op.right_shift(low + high, one))
        goes_left = apply(b, is_after, b.emit(ops.gather_elements(edges, middle, -1)), keys)
        low = b.emit(relax.op.where(goes_left, low, relax.op.minimum(middle + one, high)))
        high = b.emit(relax.op.where(goes_left, middle, high))
    return low
