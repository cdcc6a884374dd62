"""Relax's sorts as kernels of our own."""

import numpy as np
import pytest
import torch
from tvm import relax, tirx
from tvm.relax import op

import regraft
from regraft.indexing.operations import Gather
from regraft.indexing.ordering import Sort
from regraft.kernels import Backend
from regraft.kernels.recipe import recipes_in
from tests import needs
from tests.kernels.ascend.support import run_on_npu
from tests.kernels.gpu import pocl, tools
from tests.kernels.gpu.harness import cuda_target
from tests.rewrites.checks import Case, declines, operators, stays, written
from tests.support import assert_same, call, const, emit, floats, module, run

X = np.round(floats(5, 70, 3) * 4)
X[0, ::9], X[1, 3], X[2, 5] = np.nan, np.inf, -0.0
N, K = tirx.Var("n", "int64"), tirx.Var("k", "int64")
SYMBOLIC = {"x": (5, N, 3)}


def slow(case):
    return pytest.param(case, marks=pytest.mark.slow)


def order(x, axis, descending=False):
    return torch.from_numpy(x).argsort(dim=axis, descending=descending, stable=True).numpy()


def ordered(x, axis, descending=False):
    return np.take_along_axis(x, order(x, axis, descending), axis)


def first(x, count, axis=1, start=0):
    return op.strided_slice(x, [axis], [start], [count])


def lifted(rule, body, reference, types=None, **inputs):
    """The sorts that `body` becomes. Stock TVM, which `fires` also runs, misorders a NaN."""
    case = Case(body, reference, inputs, types)
    assert case.compiled().fired[rule]
    lowered = regraft.Lower("llvm", dense=True)(case.module)
    assert not {"argsort", "sort", "topk", "median"} & set(operators(lowered))
    operations = (recipe.operation for recipe in recipes_in(lowered).values())
    return [each for each in operations if isinstance(each, Sort)]


@pytest.mark.parametrize(("axis", "falling", "dtype"), [(1, True, "int32"), (-1, False, "int64")])
def test_argsort(axis, falling, dtype):
    lifted(
        "lift_argsort",
        lambda x: op.argsort(x, axis, falling, dtype),
        lambda x: order(x, axis, falling).astype(dtype),
        x=X,
    )


def test_sort():
    lifted("sort_by_positions", lambda x: op.sort(x, 0, True), lambda x: ordered(x, 0, True), x=X)


@pytest.mark.parametrize(
    ("given", "types"), [("both", SYMBOLIC), ("values", None), ("indices", None)]
)
def test_topk(given, types):
    def reference(x):
        values, indices = ordered(x, 1, True)[:, :4], order(x, 1, True)[:, :4].astype("int32")
        return {"both": [values, indices], "values": values, "indices": indices}[given]

    lifted("lift_topk", lambda x: op.topk(x, 4, 1, given), reference, types, x=X)


def test_topk_of_too_few_raises():
    mod = module(lambda x: op.topk(x, 4, 1, "indices"), **SYMBOLIC)
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        run(mod, X[:, :3].copy())


def test_median():
    def reference(x):
        return np.sort(x, None)[(x.size - 1) // 2], ordered(x, 1)[:, 34], order(x, 1)[:, 34]

    def body(x):
        along = emit(op.median(x, 1))
        return op.median(x), along[0], along[1]

    lifted("lift_median", body, reference, x=X[1:])


PREFIXES = {
    "positions": (
        lambda x: first(op.argsort(x, 1, False, "int64"), 6),
        lambda x: order(x, 1)[:, :6],
    ),
    "values": (lambda x: first(op.sort(x, 1), 6, start=2), lambda x: ordered(x, 1)[:, 2:6]),
}


@pytest.mark.parametrize("types", [None, slow(SYMBOLIC)], ids=["static", "symbolic"])
@pytest.mark.parametrize("name", PREFIXES)
def test_only_a_prefix_is_sorted(name, types):
    [sort] = lifted("sort_only_prefix", *PREFIXES[name], types, x=X)
    assert str(sort.kept) in ("6", "min(6, s0)")


def test_the_longest_prefix_is_sorted():
    def body(x):
        positions = emit(op.argsort(x, 1))
        return first(positions, 9), op.gather_elements(x, first(positions, 2), 1)

    def reference(x):
        return order(x, 1)[:, :9].astype("int32"), ordered(x, 1)[:, :2]

    assert [each.kept for each in lifted("sort_only_prefix", body, reference, x=X)] == [9]


WHOLE = {
    "returned": (lambda at: (first(at, 3), at), lambda at: (at[:, :3], at)),
    "computed with": (lambda at: (first(at, 3), at + at), lambda at: (at[:, :3], at + at)),
    "a suffix": (lambda at: first(at, 70, start=60), lambda at: at[:, 60:]),
    "another axis": (lambda at: first(at, 2, axis=0), lambda at: at[:2]),
    "reversed": (lambda at: first(op.flip(at, 1), 3), lambda at: at[:, ::-1][:, :3]),
}


@pytest.mark.parametrize("name", WHOLE)
def test_more_than_a_prefix_is_used(name):
    body, reference = WHOLE[name]
    declines(
        "sort_only_prefix",
        lambda x: body(emit(op.argsort(x, 1, dtype="int64"))),
        lambda x: reference(order(x, 1)),
        x=X,
    )


def added_at(at):
    result = np.zeros(70, "float32")
    np.add.at(result, at, 1)
    return result


def add_at(at):
    return regraft.ops.setitem(op.zeros([70], "float32"), emit(at), 1.0, "add")


def test_a_write_at_sorted_positions_has_no_duplicates():
    lifted(
        "write_by_permutation",
        lambda x: add_at(first(op.argsort(x, 0, True, "int64"), 9, axis=0)),
        lambda x: added_at(order(x, 0, True)[:9]),
        x=X[1, :, 0].copy(),
    )


REPEATED = {
    "several rows": (lambda at: at, lambda at: at),
    "one row twice": (lambda at: op.tile(first(at, 1, 0), [2, 1]), lambda at: at[[0, 0]]),
    "computed": (lambda at: first(at, 1, 0) // const(2), lambda at: at[:1] // 2),
}


@pytest.mark.parametrize("name", REPEATED)
def test_positions_that_may_repeat(name):
    body, reference = REPEATED[name]
    declines(
        "write_by_permutation",
        lambda x: add_at(body(emit(op.argsort(x, 1, False, "int64")))),
        lambda x: added_at(reference(order(x, 1))),
        x=X[..., 0].copy(),
    )


def test_positions_that_no_sort_gave_may_repeat():
    declines(
        "write_by_permutation",
        lambda x, at: (add_at(at), op.argsort(x, 0, False, "int64")),
        lambda x, at: (added_at(at), order(x, 0)),
        x=X[1, :, 0].copy(),
        at=np.array([3, 3, 5]),
    )


def test_keys_are_computed_in_the_sort():
    mod = module(lambda x: op.topk(op.sigmoid(x), 3, 1, dtype="int64"), x=(4, 5000))
    assert operators(regraft.Lower("llvm")(mod)) == ["call_tir", "call_tir"]


@pytest.mark.parametrize(("width", "kernels"), [(3, 2), (40, 3)])
def test_sums_come_out_in_order(width, kernels):
    """The points are permutations of one another, so their sums differ only by rounding."""
    points = np.random.default_rng(0).permuted(np.tile(floats(width), (2, 2000, 1)), axis=2)
    mod = module(lambda x: op.topk(op.sum(x * x, 2), 10, 1, dtype="int64"), x=points)
    assert (np.diff(run(mod, points)[0]) <= 0).all()
    assert len(operators(regraft.Lower("llvm", dense=True)(mod))) == kernels


def test_a_median_along_several_axes_is_left():
    stays("lift_median", lambda x: op.median(x, [0, 1]), x=X)


def test_positions_that_are_written_into_are_all_sorted():
    def body(x):
        at = emit(op.argsort(x, 1))
        return op.slice_scatter(at, op.zeros([5, 1, 3], "int32"), 0, 1, 1, axis=1), first(at, 2)

    def reference(x):
        at = order(x, 1).astype("int32")
        return written(at, np.s_[:, 0], 0), at[:, :2]

    declines("sort_only_prefix", body, reference, x=X)


def test_positions_from_a_longer_axis_stay_checked():
    def body(x, table):
        return first(op.take(table, op.argsort(x, 0, False, "int64"), 0), 2, axis=0)

    x, table = np.arange(9, dtype="float32"), floats(5)
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        run(module(body, x=x, table=table), x, table)


def test_a_sort_of_unknown_shape_is_left():
    stays("lift_argsort", op.argsort, x=relax.TensorType(ndim=2, dtype="float32"))


@pytest.mark.parametrize("dtype", ["float32", *map(slow, ["float16", "bool", "uint32", "uint64"])])
def test_what_is_left_to_tvm_gets_integer_keys(dtype):
    def body(x):
        best = emit(op.topk(x, 4, 1, dtype="int64"))
        return best[0], best[1], op.sort(x, 1), op.argsort(x, 1, dtype="int64")

    x = (X if "float" in dtype else np.nan_to_num(X, posinf=0).astype("int64") << 20).astype(dtype)
    keys = x.astype("float64")
    best, at = order(keys, 1, True)[:, :4], order(keys, 1)
    expected = np.take_along_axis(x, best, 1), best, np.take_along_axis(x, at, 1), at
    skipped = ["lift_topk", "lift_argsort", "sort_by_positions"]
    assert_same(run(module(body, x=x), x, skip=skipped), expected)


def best_and_sorted(x):
    best = emit(op.topk(op.negative(x), 4, 1, dtype="int64"))
    return best[0], best[1], op.sort(x, 0)


@pytest.mark.parametrize(
    "run_there",
    [
        pytest.param(pocl.run, marks=needs.OPENCL, id="opencl"),
        pytest.param(run_on_npu, marks=[needs.CXX, pytest.mark.slow], id="npu"),
    ],
)
def test_on_a_device(run_there):
    expected = ordered(-X, 1, True)[:, :4], order(-X, 1, True)[:, :4], ordered(X, 0)
    assert_same(run_there(module(best_and_sorted, x=X), X), expected)


@pytest.mark.slow
@needs.NVCC
def test_it_compiles_for_cuda():
    executable = regraft.compile(module(best_and_sorted, **SYMBOLIC), cuda_target(90))
    assert b"regraft_sort" in tools.nvcc(tools.device_source(executable.mod), 90)


def test_a_back_end_of_ones_own_is_not_asked_to_sort(monkeypatch):
    asked = []

    class Own(Backend):
        accepts = staticmethod(lambda target: True)

        def kernel(self, operation, settings):
            asked.append(type(operation))

    monkeypatch.setattr(regraft.kernels, "_BACKENDS", [Own, *regraft.kernels._BACKENDS])
    assert_same(run(module(lambda x: op.sort(x, 1), x=X), X), ordered(X, 1))
    assert set(asked) == {Gather}


def test_simplify_leaves_a_sort():
    mod = module(best_and_sorted, x=X)
    assert operators(regraft.Simplify()(mod)) == operators(mod)


@pytest.mark.slow
@needs.OPENCL
def test_a_gpu_partitions_by_a_scan():
    mod = module(lambda m: op.argsort(op.astype(m, "int64"), 0, True, "int64"), m=((N,), "bool"))
    assert "cumsum" in operators(regraft.Lower(pocl.TARGET)(mod))
    executable = pocl.compile(mod)
    for length in (0, 1, 3000):
        mask = floats(length) > 0
        assert_same(call(executable, mask), order(mask, 0, True))


@pytest.mark.parametrize(
    "x",
    [(), ((5,), "float8_e4m3fn"), relax.TensorType((5,), "float32", relax.VDevice("llvm"))],
    ids=["a scalar", "8-bit floats", "on another device"],
)
def test_keys_that_no_kernel_of_ours_takes(x):
    stays("lift_argsort", op.argsort, x=x)


def test_an_empty_mask_needs_no_scan():
    mod = module(lambda m: op.argsort(op.astype(m, "int64"), 0, True, "int64"), m=((0,), "bool"))
    report = regraft.explain(mod, pocl.TARGET, skip=["drop_empty_work"])
    assert "partition_by_scan" not in report.rules_fired


def test_a_write_by_a_remainder_of_its_counter_has_no_position_to_ask_about():
    def body(x):
        return add_at(op.arange(0, N, 1, "int64") % const(7)), op.argsort(x, 0)

    stays("write_by_permutation", body, x=(N,))


def test_values_that_are_sorted_through_a_view_are_summed_in_one_order():
    def body(x, i):
        sums = emit(op.sum(op.take(x * x, i, 1), 2))
        return op.argsort(op.flip(sums, 1), 1, dtype="int64"), op.abs(sums)

    points = np.random.default_rng(0).permuted(np.tile(floats(3), (2, 2000, 1)), axis=2)
    rows = np.arange(2000)
    at, sums = run(module(body, x=points, i=rows), points, rows, dense=False)
    assert (np.diff(np.take_along_axis(sums[:, ::-1], at, 1)) >= 0).all()
