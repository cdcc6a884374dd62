import numpy as np
import pytest
import torch
from tvm import relax, tirx
from tvm.relax import op as R

import regraft
from regraft.ops import getitem as get
from regraft.ops import setitem as put
from tests.dense.support import kernels_of
from tests.frontends.programs import Function, tensors
from tests.rewrites.checks import Case, declines, fires, operators, stays, written
from tests.support import assert_same, const, emit, floats, ints, module, run

X, V, AT = (floats(6, 4) * 9).round(), floats(3, 4), ints(0, -1, 2)
BAGS = ints([0, 5], [-2, 2], [1, 1])
TWO = const(2, "float32")


@pytest.mark.parametrize(
    ("body", "meaning"),
    [
        (lambda x, i: R.sum(get(x, i), 1), lambda x, i: x[i].sum(1)),
        (
            lambda x, i: R.sum(get(x, i) * get(x, R.flip(i, 0)), -1),
            lambda x, i: (x[i] * x[i[::-1]]).sum(-1),
        ),
        (
            lambda x, i: R.max(R.abs(get(x, i) - get(x, get(i, np.s_[:, :1]))), 1),
            lambda x, i: abs(x[i] - x[i[:, :1]]).max(1),
        ),
        (lambda x, i: (rows := emit(get(x, i))) * rows - rows, lambda x, i: x[i] * x[i] - x[i]),
    ],
    ids=["a bag", "a dot product", "a spread", "used thrice"],
)
def test_gathered_rows_are_never_built(body, meaning):
    fires("fuse_into_users", body, meaning, x=X, i=BAGS)


def test_message_passing_is_one_kernel():
    def body(x, w, src, dst):
        messages = R.abs(get(x, src) - get(x, dst)) * R.expand_dims(w, 1)
        return put(R.zeros(X.shape, "float32"), dst, emit(messages), "add")

    def meaning(x, w, src, dst):
        return written(X * 0, dst, abs(x[src] - x[dst]) * w[:, None], np.add)

    fires("fuse_into_users", body, meaning, x=X, w=floats(3), src=AT, dst=ints(1, 1, 4))


def test_the_values_of_a_write_are_computed_as_it_goes():
    fires(
        "fuse_operand",
        lambda x, i, v: put(x, i, emit(v * v * TWO), "add"),
        lambda x, i, v: written(x, i, v * v * 2, np.add),
        x=X,
        i=AT,
        v=V,
    )


def test_a_quantised_table_is_widened_only_where_it_is_read():
    fires(
        "fuse_operand",
        lambda t, s, i: get(emit(R.astype(t, "float32") * s), i),
        lambda t, s, i: (t.astype("float32") * s)[i],
        t=X.astype("int8"),
        s=floats(6, 1),
        i=AT,
    )


def test_an_index_is_computed_where_it_is_used():
    def body(x, f):
        at = R.where(f < TWO, R.floor(R.clip(f * TWO, 0.0, 5.0)), f)
        return R.take(x, R.astype(at, "int64"), 0)

    def meaning(x, f):
        return x[np.where(f < 2, np.floor((f * 2).clip(0, 5)), f).astype("int64")]

    fires("fuse_operand", body, meaning, x=X, f=np.array([-3, 0.6, 4.9], "float32"))
    with pytest.raises(IndexError, match="index 6 is out of bounds"):
        run(module(body, x=X, f=(1,)), X, np.array([6.5], "float32"))


def test_a_dropped_read_of_a_computed_tensor_is_zero():
    mod = module(lambda x, i: R.sum(R.take(x + TWO, i, 0), 0), x=X, i=AT)
    assert_same(run(mod, X, ints(1, 6, -7), bounds="drop"), X[1] + 2)


def test_what_is_read_many_times_is_stored():
    reasons = stays(
        "fuse_operand", lambda x, i: get(emit(R.tanh(x)), i), x=(100, 64), i=((10**5,), "int64")
    )
    assert reasons == ["recomputing it would cost more than storing it"]


def test_a_body_that_reads_the_base_runs_before_the_write():
    case = Case(
        lambda x, i: put(x, i, emit(get(x, R.flip(i, 0)) * TWO)),
        lambda x, i: written(x, i, x[i[::-1]] * 2),
        {"x": X, "i": AT},
    )
    assert any("is written first" in each.reason for each in case.compiled().refusals)
    assert [each.in_place for each in regraft.explain(case.module, donate="x").operations][-1]


def test_rows_of_the_old_value_are_not_read_after_a_write():
    def body(x, i, v):
        return emit(get(x, i)) + R.sum(put(x, i, v), 0)

    report = regraft.explain(module(body, x=X, i=AT, v=V), donate="x")
    assert [each.in_place for each in report.operations] == [None, True]


def test_a_base_is_no_operand():
    declines(
        "fuse_operand",
        lambda x, i, v: put(emit(x * x), i, v, "add"),
        lambda x, i, v: written(x * x, i, v, np.add),
        x=X,
        i=AT,
        v=V,
    )


def test_a_checked_index_does_not_pick_another():
    body, meaning = lambda x, i, j: get(get(x, i), j), lambda x, i, j: x[i][j]
    declines("fuse_into_users", body, meaning, because="one checked index", x=X, i=AT, j=ints(2, 0))


def test_products_and_long_sums_are_left_to_dense_kernels():
    def body(x, w, i):
        return relax.Tuple([R.matmul(get(x, i), w), R.sum(get(x, R.flip(i, 0)))])

    stays("fuse_into_users", body, x=X, w=(4, 4), i=((1000,), "int64"))


def test_fusing_an_operand_can_be_skipped():
    mod = module(lambda x, i, v: put(x, i, emit(v * TWO), "add"), x=X, i=AT, v=V)
    assert "fuse_operand" not in regraft.explain(mod, skip=["fuse_operand"]).rules_fired


def test_a_checked_shape_stops_no_fusion_and_is_still_checked():
    n, m = tirx.Var("n", "int64"), tirx.Var("m", "int64")

    def body(x, i, w):
        return relax.BlockBuilder.current().match_cast(get(x, i), w.ty) * w

    types = {"i": ((n,), "int64"), "w": (m, 4)}
    case = Case(body, lambda x, i, w: x[i] * w, {"x": X, "i": AT, "w": V}, types)
    case.compiled()
    assert case.lowered().count("call_tir") == 1
    assert "multiply" not in case.lowered()
    with pytest.raises(RuntimeError, match="needs n == m"):
        run(case.module, X, AT, V[:2])


def test_what_a_guard_establishes_lets_a_write_through_a_slice():
    def assign(x, v):
        y = x.clone()
        y[2:9:2, 1:3] = v
        return y

    x, v = floats(12, 4), floats(4, 2)
    shapes = (({0: torch.export.Dim.AUTO}, None),)
    mod = regraft.from_torch(
        torch.export.export(Function(assign), tensors([x, v]), dynamic_shapes=shapes)
    )
    assert len(regraft.explain(mod).operations) == 1
    assert_same(run(mod, x[:10], v), written(x[:10], np.s_[2:9:2, 1:3], v))
    with pytest.raises(RuntimeError, match="size mismatch"):
        run(mod, x[:5], v)


@pytest.mark.parametrize(
    ("index", "meaning"),
    [
        (lambda i: get(i, get(i, np.s_[2])), lambda i: i[i[2]]),
        (lambda i: R.sum(R.abs(i), 1), lambda i: abs(i).sum(1)),
        (lambda i: R.astype(R.abs(R.astype(i, "float32")), "uint64"), abs),
    ],
    ids=["a checked read", "a reduction", "unsigned"],
)
def test_an_index_that_is_kept_as_a_tensor(index, meaning):
    case = Case(
        lambda x, i: R.take(x, index(i), 0), lambda x, i: x[meaning(i)], {"x": X, "i": BAGS}
    )
    assert any("takes indices from it" in each.reason for each in case.compiled().refusals)


def test_a_kernel_stops_growing():
    def body(x):
        for _ in range(150):
            x = emit(R.abs(x) - x)
        return x

    assert len(kernels_of(module(body, x=X))) > 1


def test_a_base_that_is_also_the_values_is_stored():
    reasons = stays("fuse_operand", lambda x, i: put(y := emit(-x), i, y), x=V, i=AT)
    assert any("writes into it" in each for each in reasons)


def test_a_kernel_on_narrow_floats_only_moves():
    def body(x, f):
        return get(x, R.astype(R.floor(f), "int64"))

    reasons = stays("fuse_operand", body, x=((4, 4), "float8_e4m3fn"), f=(3,))
    assert any("no kernel computes" in each for each in reasons)


def test_a_product_is_not_computed_by_its_gather():
    stays("fuse_operand", lambda x, w, i: get(R.matmul(x, w), i), x=X, w=(4, 4), i=AT)


@pytest.mark.parametrize(("users", "kernels"), [(3, 3), (12, 13)])
def test_a_long_body_is_not_copied_into_many_users(users, kernels):
    def body(x):
        for _ in range(15):
            x = emit(R.abs(x) - TWO)
        return relax.Tuple([x * const(at + 3, "float32") for at in range(users)])

    lowered = regraft.Lower("llvm", dense=True)(module(body, x=(4,)))
    assert operators(lowered).count("call_tir") == kernels


@pytest.mark.parametrize("mask_shape", [(5,), (4, 1), (4, 5)], ids=str)
def test_the_tensors_of_an_index_keep_their_places(mask_shape):
    """The index is a product of the mask and its running sum, whose order fusion may change."""
    inputs = tensors((floats(4, 5), floats(*mask_shape, seed=1) > 0, floats(4, 5, seed=2)))
    model = regraft.Model(torch.export.export(Function(torch.masked_scatter), tuple(inputs)))
    assert model(*inputs).equal(torch.masked_scatter(*inputs))
