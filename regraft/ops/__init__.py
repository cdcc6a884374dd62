"""Builders of indexed reads and writes, for people who write Relax by hand.

Each takes Relax expressions of known shape, static or symbolic, and returns one to emit. The
result is plain Relax that stock TVM computes correctly, and that `regraft.Lower` turns into one
kernel. Negative indices count from the end. Writes return a new tensor; among duplicate indices
the last wins.

`reduction` is "update", "add", "mul", "min", "max" or "mean", which counts the old element.
With `skip_negative`, a negative element of an index tensor marks padding, and is not written.
"""

from regraft.ops.builders import (
    gather_elements,
    gather_nd,
    getitem,
    index_put,
    masked_scatter,
    scatter_elements,
    scatter_nd,
    setitem,
    strided_set,
    take,
)

__all__ = [
    "gather_elements",
    "gather_nd",
    "getitem",
    "index_put",
    "masked_scatter",
    "scatter_elements",
    "scatter_nd",
    "setitem",
    "strided_set",
    "take",
]
