import numpy as np
import pytest
from tvm import relax, tirx
from tvm.relax import op as R

import regraft
from tests.rewrites.checks import Case, operators, stays, written
from tests.support import const, emit, floats

X = floats(2, 3, 4)


def positions(mask, wrapped=False):
    """The rows of `nonzero` and their count, as TVM's ONNX importer spells them."""
    count = tirx.Var("count", "int64")
    shape = relax.TensorType((mask.ty.ndim, count), "int64")
    rows = emit(R.permute_dims(relax.BlockBuilder.current().match_cast(R.nonzero(mask), shape)))
    if wrapped:
        rows = R.where(R.less(rows, const(0)), R.add(rows, const([2, 3])), rows)
    return rows, count


def prefix(source, count, start=0):
    return R.strided_slice(source, [0], [start], [start + count], [1], assume_inbound=True)


def becomes_static(rule, body, reference, **inputs):
    case = Case(body, reference, inputs)
    assert case.compiled().fired[rule]
    simple = regraft.Simplify()(case.module)
    assert "nonzero" not in operators(simple)
    assert "match_cast" not in simple.script()


@pytest.mark.parametrize(("limit", "wrapped"), [(0, True), (-9, False), (9, False)])
def test_rows_are_dealt_in_order(limit, wrapped):
    def body(x, mask, source):
        rows, count = positions(mask, wrapped)
        return R.scatter_nd(x, rows, prefix(source, count))

    becomes_static(
        "deal_under_mask",
        body,
        lambda x, mask, source: written(x, mask, source[: mask.sum()]),
        x=X,
        mask=floats(2, 3) > limit,
        source=floats(7, 4),
    )


@pytest.mark.parametrize("row", [floats(4), floats(1, 1)])
def test_one_row_fills_every_position(row):
    def body(x, mask, row):
        rows, count = positions(mask)
        return R.scatter_nd(x, rows, R.broadcast_to(row, (count, 4)))

    becomes_static(
        "fill_under_mask",
        body,
        lambda x, mask, row: written(x, mask != 0, row),
        x=X,
        mask=np.maximum(floats(2, 3), 0),
        row=row,
    )


@pytest.mark.parametrize(
    ("shape", "start", "reduction"),
    [((2, 2), 0, "update"), ((2, 3), 1, "update"), ((2, 3), 0, "add")],
)
def test_other_writes_stay(shape, start, reduction):
    def body(x, mask, source):
        rows, count = positions(mask)
        return R.scatter_nd(x, rows, prefix(source, count, start), reduction)

    stays("deal_under_mask", body, x=X, mask=floats(*shape) > 0, source=floats(7, 4))


def test_a_single_row_is_not_repeated():
    def body(x, mask, source):
        rows, count = positions(mask)
        return R.scatter_nd(x, rows, prefix(source, count))

    stays("deal_under_mask", body, x=X, mask=floats(2, 3) > 0, source=floats(1, 4))


def test_a_row_for_each_position_is_no_fill():
    def body(x, mask, column):
        rows, count = positions(mask)
        return R.scatter_nd(x, rows, R.broadcast_to(prefix(column, count), (count, 4)))

    stays("fill_under_mask", body, x=X, mask=floats(2, 3) > 0, column=floats(7, 1))


def test_a_mask_without_axes_indexes_the_first_axis():
    def body(x, mask, row):
        count = tirx.Var("count", "int64")
        found = relax.TensorType((1, count), "int64")
        rows = R.permute_dims(relax.BlockBuilder.current().match_cast(R.nonzero(mask), found))
        return R.scatter_nd(x, rows, R.broadcast_to(row, (count, 4)))

    stays("fill_under_mask", body, x=(3, 4), mask=np.array(True), row=(4,))
