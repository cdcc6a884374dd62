"""`x[mask] = values` and `masked_scatter`, which exporters write as a ScatterND at NonZero(mask).

The result has the shape of `x` whatever the mask holds, so nothing here depends on the data.
"""

import math

from tvm import relax

from regraft import ops
from regraft.frontends import arrays, checks
from regraft.frontends.builder import Builder, Expr, Size, equal
from regraft.frontends.onnx.converters.shapes import slices
from regraft.frontends.onnx.values import Node, Value


def masked_write(b: Builder, scatter: Node) -> Expr | None:
    """The result of a ScatterND whose indices are the positions of a mask, and None for others."""
    mask = _mask_behind(scatter.value(1))
    shape = scatter.value(0).shape
    if mask is None or not mask.shape or len(mask.shape) > len(shape):
        return None
    # The positions of a smaller mask are valid indices too, but it does not line up with `x`.
    if not all(map(b.proves, map(equal, mask.shape, shape))):
        return None
    x, rank = scatter.tensor(0), len(mask.shape)
    chosen = b.conform(arrays.cast(b, mask.tensor(b), "bool"), shape[:rank])
    # A count that was computed from the mask is right. Any other may differ from the mask's.
    if (count := scatter.value(2).shape[:1]) and b.follows_inputs(count[0]):
        checks.require_values_for(b, chosen, count[0])
    chosen = arrays.unsqueeze(b, chosen, range(rank, len(shape)))
    updates = _unflattened(scatter.value(2))
    if (repeated := _repeated_row(updates)) is not None and math.prod(repeated.shape) == 1:
        return relax.op.where(chosen, arrays.reshape(b, repeated.tensor(b), []), x)
    source = _at_least(b, updates, b.simplify(math.prod(shape)))
    return ops.masked_scatter(x, arrays.broadcast_to(b, chosen, shape), source)


def _mask_behind(indices: Value) -> Value | None:
    transpose = indices.source
    if transpose is None or transpose.op != "Transpose" or transpose.attrs.get("perm") == [0, 1]:
        return None
    nonzero = transpose.value(0).source
    return nonzero.value(0) if nonzero is not None and nonzero.op == "NonZero" else None


def _unflattened(updates: Value) -> Value:
    """Looks through reshapes. Updates are used in row-major order, whatever their shape."""
    while updates.source is not None and updates.source.op in ("Flatten", "Reshape"):
        updates = updates.source.value(0)
    return updates


def _repeated_row(updates: Value) -> Value | None:
    """The static tensor that the updates repeat along their first axis."""
    expand = updates.source
    if expand is None or expand.op != "Expand":
        return None
    row = expand.value(0)
    is_static = all(isinstance(size, int) for size in row.shape)
    if is_static and (len(row.shape) < len(updates.shape) or row.shape[:1] == [1]):
        return row
    return None


def _at_least(b: Builder, updates: Value, count: Size) -> Expr:
    """A tensor that starts with the updates, and whose size does not depend on the mask.

    No more than `count` elements are used, and one for each chosen position is always there.
    """
    node = updates.source
    if node is not None and node.op == "Slice" and _is_prefix(node):
        return node.tensor(0)
    row, rest = _repeated_row(updates), updates.shape[1:]
    if row is not None and all(isinstance(size, int) and size > 0 for size in rest):
        rows = b.simplify((count + math.prod(rest) - 1) // math.prod(rest))
        return arrays.broadcast_to(b, row.tensor(b), [rows, *rest])
    return updates.tensor(b)


def _is_prefix(node: Node) -> bool:
    match list(slices(node).items()):
        case [(0, (int(0), _, int(1)))]:
            return True
    return False
