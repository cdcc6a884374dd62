"""Writes at the positions of a mask, as TVM's own ONNX importer leaves them.

Their result has the shape of the base whatever the mask holds, so it needs neither `nonzero`,
which calls back into Python, nor a size that is known only when the function runs.
"""

from regraft.graph.value import Value
from regraft.matcher import capture, op, require, rule, wildcard
from regraft.ops import masks
from regraft.ops.shaping import cast

_base, _mask = capture("base"), capture("mask")
_columns = op.match_cast(op.nonzero(_mask))
_rows = op.permute_dims(_columns, axes=(1, 0))
# No position is negative, so it does not matter what a wrap would make of one.
_positions = _rows | op.where(op.less(_rows, 0), wildcard(), _rows)
_prefix = op.strided_slice(capture("source"), axes=(0,), begin=(0,), strides=(1,))
_repeated = (
    op.broadcast_to(capture("row"), wildcard()) | op.full(wildcard(), capture("row")).ignoring()
)


@rule(op.scatter_nd(_base, _positions, _prefix.ignoring(), reduction="update"))
def deal_under_mask(base: Value, mask: Value, source: Value) -> Value:
    """scatter_nd(x, nonzero(m).T, v[:count]) -> where(m, v[cumsum(m) - 1], x)

    This is `masked_scatter`, and `x[m] = v` in the TorchScript exporter. The slice has one row
    for each position, since `scatter_nd` accepts no other length.
    """
    # `set_masked` would repeat a single row, where a longer mask is an error here.
    require(source.shape[0] != 1, "there is only one row to deal")
    return _written(base, mask, source)


@rule(op.scatter_nd(_base, _positions, _repeated.named("values"), reduction="update"))
def fill_under_mask(base: Value, mask: Value, values: Value, row: Value) -> Value:
    """scatter_nd(x, nonzero(m).T, broadcast(row)) -> where(m, row, x)"""
    is_one_row = len(row.shape) < len(values.shape) or row.shape[0] == 1
    require(is_one_row, f"`{row.name}` is not the same for every position")
    return _written(base, mask, cast(row, base.dtype))


def _written(base: Value, mask: Value, values: Value) -> Value:
    covers = mask.shape and mask.shape == base.shape[: len(mask.shape)]
    require(covers, f"`{mask.name}` does not have the shape of the axes that it indexes")
    return masks.set_masked(base, 0, cast(mask, "bool"), values, is_exact=False)


RULES = (deal_under_mask, fill_under_mask)
