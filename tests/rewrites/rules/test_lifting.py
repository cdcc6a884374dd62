import ml_dtypes
import numpy as np
import pytest
from tvm import relax, tirx
from tvm.relax import op as R

from tests.rewrites.checks import Case, fires, stays, written
from tests.support import const, floats, ints, module, run, stated

n = tirx.Var("n", "int64")


@pytest.mark.parametrize("mode", ["fast", "clip", "wrap"])
@pytest.mark.parametrize("axis", [None, 1])
def test_take(mode, axis):
    fires(
        "lift_take",
        lambda x, i: R.take(x, i, axis, mode),
        lambda x, i: np.take(x, i, axis, mode="raise" if mode == "fast" else mode),
        x=floats(2, 4) if axis else floats(4),
        i=ints(3, -1, 0) if mode == "fast" else ints(9, -1, -6),
    )


def test_take_at_a_constant_is_left_to_fuse():
    fires(
        "lift_take",
        lambda x: R.take(x, relax.prim_value(-1), 1),
        lambda x: x[:, -1],
        leaves=["strided_slice", "reshape"],
        x=floats(2, 4, 3),
    )


@pytest.mark.parametrize("axis", [None, 0])
def test_take_with_nan(axis):
    x = floats(3, 2) if axis == 0 else floats(3)
    fires(
        "take_with_nan",
        lambda x, i: R.take(x, i, axis, "nan"),
        lambda x, i: np.stack([x[2], x[0] * np.nan, x[0] * np.nan]),
        leaves=None,
        x=x,
        i=ints(2, -1, 3),
    )


def test_take_with_nan_from_nothing():
    Case(
        lambda x, i: R.take(x, i, 0, "nan"),
        lambda x, i: np.full(1, np.nan, "float32"),
        {"x": floats(0), "i": ints(0)},
    ).compiled()


def test_integers_have_no_nan():
    reasons = stays("take_with_nan", lambda x, i: R.take(x, i, 0, "nan"), x=ints(1, 2), i=ints(0))
    assert reasons == ["int64 has no NaN"]


def test_gather_nd_with_batch_axes():
    fires(
        "lift_gather_nd",
        lambda x, i: R.gather_nd(x, i, batch_dims=1),
        lambda x, i: x[np.arange(2)[:, None], i[..., 0]],
        x=floats(2, 4, 3),
        i=ints([[1], [-1]], [[0], [2]]),
    )


def test_gather_elements():
    fires(
        "lift_gather_elements",
        lambda x, i: R.gather_elements(x, i, axis=-1),
        lambda x, i: np.take_along_axis(x, i, -1),
        x=floats(2, 4),
        i=ints([1, -1, 1], [0, 2, 3], dtype="int32"),
    )


def test_index_tensor_broadcasts_its_indices():
    fires(
        "lift_index_tensor",
        lambda x, i, j: R.index_tensor(x, [i, j]),
        lambda x, i, j: x[i, j],
        x=floats(3, 4, 2),
        i=ints([2], [-3]),
        j=ints(0, 3, -1),
    )


@pytest.mark.parametrize(
    ("reduction", "ufunc"),
    [("update", None), ("add", np.add), ("mul", np.multiply), ("max", np.maximum)],
)
def test_scatter_nd(reduction, ufunc):
    fires(
        "lift_scatter_nd",
        lambda x, i, v: R.scatter_nd(x, i, v, reduction),
        lambda x, i, v: written(x, i[:, 0], v, ufunc),
        x=floats(4, 3),
        i=ints([1], [-1], [1]),
        v=floats(3, 3),
    )


def test_scatter_elements():
    fires(
        "lift_scatter_elements",
        lambda x, i, v: R.scatter_elements(x, i, v, axis=1, reduction="add"),
        lambda x, i, v: written(x, (np.arange(2)[:, None], i), v, np.add),
        x=floats(2, 4),
        i=ints([1, -3], [0, 2]),
        v=floats(2, 2),
    )


def test_scatter_mean_counts_the_old_element():
    fires(
        "scatter_mean",
        lambda x, i, v: R.scatter_elements(x, i, v, reduction="mean"),
        lambda x, i, v: np.float32([4, 5]),
        leaves=None,
        x=np.float32([3, 5]),
        i=ints(0, 0),
        v=np.float32([3, 6]),
    )


def test_index_put_accumulates():
    fires(
        "lift_index_put",
        lambda x, i, j, v: R.index_put(x, (i, j), v, accumulate=True),
        lambda x, i, j, v: written(x, (i, j), v, np.add),
        x=floats(3, 3),
        i=ints(0, 2, 0),
        j=ints(1, -1, 1),
        v=floats(3),
    )


def test_slice_scatter_with_a_symbolic_length():
    fires(
        "lift_slice_scatter",
        lambda x, v: R.slice_scatter(x, v, 1, n + 1, 1, axis=1),
        lambda x, v: written(x, np.s_[:, 1:4], v),
        types={"v": (2, n)},
        x=floats(2, 6),
        v=floats(2, 3),
    )


def test_a_call_without_shapes_is_left_alone():
    unknown = relax.TensorType(ndim=2, dtype="float32")
    reasons = stays("lift_take", lambda x, i: R.take(x, i, 0), x=unknown, i=ints(0))
    assert reasons == ["the shape of `x` is not known"]


@pytest.mark.parametrize("dtype", [None, "int4", "float32x4"])
def test_elements_that_kernels_cannot_move_are_left_alone(dtype):
    x = relax.TensorType((3, 2), dtype)
    reasons = stays("lift_take", lambda x, i: R.take(x, i, 0), x=x, i=ints(0))
    assert reasons == [f"no kernel does this with {dtype or 'an unknown dtype'}"]


def test_packed_indices_are_left_alone():
    assert stays("lift_take", lambda x, i: R.take(x, i, 0), x=(3,), i=((2,), "int4"))


def test_float8_is_moved_but_not_added():
    x, v = (floats(size).astype(ml_dtypes.float8_e4m3fn) for size in (4, 2))
    inputs = {"x": x, "i": ints([3], [0]), "v": v}
    result = run(module(R.scatter_nd, **inputs), *inputs.values())
    assert result.tobytes() == written(x, [3, 0], v).tobytes()
    assert stays("lift_scatter_nd", lambda x, i, v: R.scatter_nd(x, i, v, "add"), **inputs)


def test_values_that_do_not_fit_are_left_alone():
    [reason] = stays(
        "lift_index_put", lambda x, v: R.index_put(x, (const([0, 1, 2]),), v), x=(4,), v=(2,)
    )
    assert "cannot broadcast" in reason


def test_a_call_whose_type_contradicts_its_operands_is_left_alone():
    def body(x, i):
        return stated(R.take(x, i, 0), relax.TensorType((3,), "float32"))

    assert stays("lift_take", body, x=(4,), i=ints(0)) == [
        "its operands do not give the shape (3,)"
    ]


def test_bounds_that_are_no_integers_are_left_alone():
    def body(x, v):
        call = R.slice_scatter(x, v, 0, 1, 1)
        arguments = [x, v, relax.prim_value(0.5), *call.args[3:]]
        return stated(relax.Call(call.op, arguments, call.attrs), x.ty)

    assert stays("lift_slice_scatter", body, x=(4,), v=(1,)) == ["its bounds are not integers"]


@pytest.mark.parametrize("dtype", ["int4", "float8_e4m3fnx2"])
def test_elements_that_are_not_one_of_whole_bytes_are_left(dtype):
    assert stays("lift_take", lambda x, i: R.take(x, i, 0), x=((4,), dtype), i=ints(0))
