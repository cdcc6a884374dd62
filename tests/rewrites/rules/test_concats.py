import numpy as np
import pytest
from tvm import relax, tirx
from tvm.relax import op as R

import regraft
from regraft import ops
from tests.rewrites.checks import declines, fires, operators, stays, written
from tests.support import const, emit, floats, ints, module, run

n = tirx.Var("n", "int64")
X, V = floats(2, 6), floats(2, 2)


def cut(x, start, stop):
    return R.strided_slice(x, [1], [start], [stop])


def test_a_splice_is_a_write():
    fires(
        "splice_concat",
        lambda x, v: R.concat([cut(x, 0, 1), v, cut(x, -3, 6)], axis=-1),
        lambda x, v: written(x, np.s_[:, 1:3], v),
        types={"x": (n, 6), "v": (n, 2)},
        x=X,
        v=V,
    )


@pytest.mark.parametrize("widths", [(0, 2), (1, 1), (2, 0)])
def test_the_padding_of_a_slice_is_a_write(widths):
    fires(
        "pad_slice_by_concat",
        lambda x: R.nn.pad(cut(x, 1, 5), [0, 0, *widths], pad_value=-0.5),
        lambda x: np.pad(x[:, 1:5], [(0, 0), widths], constant_values=-0.5),
        types={"x": (n, 6)},
        leaves=None,
        x=X,
    )


def test_padding_of_two_axes_or_by_a_negative_width_stays():
    for widths in ([1, 0, 0, 1], [0, 0, -1, 3]):
        stays("pad_slice_by_concat", lambda x, w=widths: R.nn.pad(cut(x, 1, 5), w), x=X)


def test_padding_stays_if_tvm_loses_the_shape_of_the_concat():
    def body(x):
        return R.nn.pad(R.strided_slice(x, [0], [0], [2**63 - 1]), [0, 0, 0, 1])

    stays("pad_slice_by_concat", body, x=(n, n))


def test_a_splice_that_also_moves_a_part():
    fires(
        "splice_concat",
        lambda x, v: R.concat([cut(x, 0, 2), v, cut(x, 2, 4)], axis=1),
        lambda x, v: np.concatenate([x[:, :2], v, x[:, 2:4]], 1),
        leaves=None,
        x=X,
        v=V,
    )


def test_an_insertion_is_no_splice():
    declines(
        "splice_concat",
        lambda x, v: R.concat([R.strided_slice(x, [0], [0], [3]), v]),
        lambda x, v: np.concatenate([x[:3], v]),
        x=floats(6),
        v=floats(2),
    )


def test_a_sliding_window_is_two_copies():
    fires(
        "copy_shifted_parts",
        lambda x, v: R.concat([cut(x, 2, 6), v], axis=1),
        lambda x, v: np.concatenate([x[:, 2:], v], 1),
        leaves=["call_tir", "call_tir"],
        x=X,
        v=V,
    )


def test_simplify_keeps_a_roll_as_it_is():
    mod = module(lambda x: R.concat([cut(x, 2, 6), cut(x, 0, 2)], axis=1), x=X)
    assert operators(regraft.Simplify()(mod)) == ["strided_slice", "strided_slice", "concat"]


def test_a_rotary_embedding_is_left_to_fuse():
    declines(
        "copy_shifted_parts",
        lambda x: R.concat([-emit(cut(x, 3, 6)), cut(x, 0, 3)], axis=1),
        lambda x: np.concatenate([-x[:, 3:], x[:, :3]], 1),
        x=X,
    )


@pytest.mark.parametrize(
    "index",
    [
        lambda: const([4, 5, 6, 0, 1, 2, 3]),
        lambda: R.floor_mod(R.add(R.arange(0, 7, 1), const(-3)), const(7)),
    ],
    ids=["constant", "computed"],
)
def test_a_roll_by_index_is_two_copies(index):
    journal = fires(
        "split_rotation",
        lambda x: R.take(x, index(), 1),
        lambda x: np.roll(x, 3, 1),
        leaves=["call_tir", "call_tir"],
        x=floats(2, 7),
    )
    assert all("%" not in str(site.operation) for site in journal.sites)


def test_a_cycle_of_another_length_is_no_roll():
    declines(
        "split_rotation",
        lambda x: R.take(x, R.floor_mod(R.arange(2, 9, 1), const(5)), 1),
        lambda x: x[:, np.arange(2, 9) % 5],
        x=floats(2, 7),
    )


def test_a_roll_of_rows_that_are_indexed_stays_one_gather():
    declines(
        "split_rotation",
        lambda x, i: R.index_tensor(x, [i, const([1, 2, 0])]),
        lambda x, i: x[i, [1, 2, 0]],
        x=floats(4, 3),
        i=ints([3], [0]),
    )


def test_padding_slots_are_skipped():
    fires(
        "skip_padding",
        lambda x, i, j, v: ops.setitem(x, (i, j), v, skip_negative=True),
        lambda x, i, j, v: written(x, (1, 5), v[1]),
        x=X,
        i=ints(-1, 1, 0),
        j=ints(2, 5, -7),
        v=floats(3),
    )


def test_a_slot_past_the_end_is_still_an_error():
    inputs = {"x": X, "i": ints(2), "v": floats(6)}
    mod = module(lambda x, i, v: ops.setitem(x, i, v, skip_negative=True), **inputs)
    with pytest.raises(IndexError, match="index 2 is out of bounds for axis 0 with size 2"):
        run(mod, *inputs.values())


def padded_write(lowest=-1, keep=np.s_[1:], spare=1, shared=False):
    def body(x, i, v):
        padded = R.concat([R.zeros((spare,), "float32"), x])
        clamped = i if lowest is None else R.maximum(i, const(lowest))
        result = emit(R.index_put(padded, (R.add(clamped, const(1)),), v))
        return relax.Tuple([ops.getitem(result, keep), *[result] * shared])

    def meaning(x, i, v):
        result = written(np.pad(x, (spare, 0)), np.maximum(i, lowest or -9) + 1, v)
        return [result[keep], *[result] * shared]

    return body, meaning


@pytest.mark.parametrize(
    "differs",
    [{"lowest": -2}, {"lowest": None}, {"keep": np.s_[:-1]}, {"spare": 2}, {"shared": True}],
    ids=str,
)
def test_other_padded_writes_stay(differs):
    declines("skip_padding", *padded_write(**differs), x=floats(4), i=ints(-2, 1), v=floats(2))


def test_a_padded_write_at_a_known_place_stays():
    def body(x, v):
        padded = emit(R.concat([R.zeros((1,), "float32"), x]))
        return ops.getitem(emit(ops.setitem(padded, np.s_[:2], v)), np.s_[1:])

    declines("skip_padding", body, lambda x, v: written(x, 0, v[1]), x=floats(4), v=floats(2))


def test_a_concat_of_an_opaque_tuple_stays():
    def body(parts, i, v):
        result = R.index_put(R.concat(parts), (R.add(R.maximum(i, const(-1)), const(1)),), v)
        return ops.getitem(emit(result), np.s_[1:])

    parts = relax.TupleType([relax.TensorType((size,), "float32") for size in (1, 4)])
    stays("skip_padding", body, parts=parts, i=ints(0), v=(1,))


def test_a_clamp_from_above_marks_no_padding():
    def body(x, i, v):
        padded = R.concat([R.zeros((1,), "float32"), x])
        result = emit(R.index_put(padded, (R.minimum(i, const(-1)) + const(1),), v))
        return ops.getitem(result, np.s_[1:])

    declines("skip_padding", body, lambda x, i, v: x, x=floats(4), i=ints(2), v=floats(1))


def test_a_quotient_is_no_rotation():
    declines(
        "split_rotation",
        lambda x: R.take(x, R.floor_divide(R.arange(2, 7, 1), const(5)), 0),
        lambda x: x[[0, 0, 0, 1, 1]],
        x=floats(5),
    )
