"""Whole modules through TVM's real CUDA runtime, on a GPU or over the stand-in for its driver."""

import json
import os
import re
from functools import partial
from unittest import mock

import numpy as np
import onnx
import pytest
import tvm
from click.testing import CliRunner
from tvm import relax, tirx

import regraft
from regraft import ops
from regraft.cli import main as command
from regraft.kernels.targets import resolve_target
from tests import needs
from tests.cli.conftest import STEP
from tests.kernels.gpu import tools
from tests.kernels.gpu.harness import cuda_target, on_cuda
from tests.kernels.gpu.standin import on_stand_in, take_launches
from tests.support import assert_same, emit, floats, ints, module, to_numpy

N = tirx.Var("n", "int64")
TABLE = floats(9, 4)


def on_gpu(executable):
    return relax.VirtualMachine(executable, tvm.cuda())


def call(machine, *arrays):
    return to_numpy(machine["main"](*(tvm.runtime.tensor(each, tvm.cuda()) for each in arrays)))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


def square(library, x):
    rows = len(x) if library is np else x.ty.shape[0]
    return library.matmul(*[library.reshape(x, (rows, 2, 2))] * 2)


ROW_FUNCTIONS = {
    "sum": (lambda x: relax.op.sum(x, 1), lambda x: x.sum(1)),
    "softmax": (lambda x: relax.op.nn.softmax(x, 1), softmax),
    "cumsum": (lambda x: relax.op.cumsum(x, 1), lambda x: x.cumsum(1)),
    "sort": (lambda x: relax.op.sort(x, 1), lambda x: np.sort(x, 1)),
    "cumprod": (lambda x: relax.op.cumprod(x, 1), lambda x: x.cumprod(1)),
    "matmul": (partial(square, relax.op), partial(square, np)),
}


def of_row_functions(*quick):
    """All but the `quick` ones are marked as slow."""
    names = (pytest.param(x, marks=[] if x in quick else pytest.mark.slow) for x in ROW_FUNCTIONS)
    return pytest.mark.parametrize("name", list(names))


@of_row_functions("sum", "softmax")
@on_stand_in
def test_no_rows_launch_nothing(name):
    function, reference = ROW_FUNCTIONS[name]
    mod = module(lambda t, i: function(emit(ops.getitem(t, i))), t=TABLE, i=((N,), "int64"))
    machine = on_gpu(regraft.compile(mod, "gpu", bounds="drop"))
    for rows in (ints(3, -1, 3), ints()):
        result = call(machine, TABLE, rows)
        np.testing.assert_allclose(result, reference(TABLE[rows]), 1e-5, 1e-6, strict=True)
        assert bool(take_launches()) == bool(rows.size)


@pytest.mark.parametrize("is_symbolic", [False, pytest.param(True, marks=pytest.mark.slow)])
@on_stand_in
def test_a_long_batch_is_cut_into_launches(is_symbolic):
    function, shape = lambda x: relax.op.matmul(x, x), (65_536, 2, 2)
    mod = module(function, x=(N, *shape[1:]) if is_symbolic else shape)
    with mock.patch.dict(os.environ, STANDIN_DRY="1"):
        call(on_gpu(regraft.compile(mod, "gpu")), floats(*shape))
    sizes = {size for _, grid in take_launches() for size in grid[1:]}
    assert {65_535, shape[0] - 65_535} <= sizes


@of_row_functions("sum", "cumsum", "matmul")
@on_stand_in
def test_the_parts_of_a_grid_add_up_to_the_whole(name):
    """With a limit of five blocks, since emulating 65,535 takes too long."""
    function, reference = ROW_FUNCTIONS[name]
    limits = {f"blockIdx.{axis}": 5 for axis in "xyz"}
    with mock.patch.dict("regraft.kernels.gpu.passes.grids._MOST_BLOCKS", limits):
        machine = on_gpu(regraft.compile(module(function, x=(N, 4)), "gpu"))
    for x in (floats(count, 4) for count in (1, 5, 6, 12)):
        np.testing.assert_allclose(call(machine, x), reference(x), 1e-5, 1e-6, strict=True)
    grids = [grid for _, grid in take_launches()]
    if name in ("sort", "cumprod"):  # These are our kernels, which keep to the one long axis.
        assert {tuple(grid[1:]) for grid in grids} == {(1, 1)}
    else:
        assert max(map(max, grids)) == 5


@on_stand_in
def test_the_stand_in_refuses_what_stock_tvm_launches():
    function, shape = lambda x: relax.op.cumsum(x, 1), (70_000, 4)
    machine = on_gpu(tvm.compile(module(function, x=shape), resolve_target("gpu")))
    with pytest.raises(RuntimeError, match=r"invalid argument\s+grid=\(1,70000,1\)"):
        call(machine, floats(*shape))


def weighted_sums(x_shape, w_shape, axis):
    x, w = floats(*x_shape), floats(*w_shape)
    return module(lambda x, w: relax.op.sum(x * w, axis), x=x, w=w), x, w, (x * w).sum(axis)


@pytest.mark.parametrize(
    "sizes",
    [
        ((2, 6, 4), (6, 4), 2),
        ((9, 40, 64), (9, 1, 64), 2),
        ((3, 40, 6), (40, 6), 1),
        ((70, 8), (8,), 1),
    ],
    ids=str,
)
@on_cuda
def test_a_product_of_a_matrix_and_a_vector(sizes):
    mod, x, w, expected = weighted_sums(*sizes)
    result = call(on_gpu(regraft.compile(mod, "gpu")), x, w)
    np.testing.assert_allclose(result, expected, 1e-5, 1e-5)


@on_cuda
def test_stock_tvm_still_gets_one_of_them_wrong():
    """Once it does not, the schedules need not be verified."""
    mod, x, w, expected = weighted_sums((2, 6, 4), (6, 4), 2)
    assert not np.allclose(
        call(on_gpu(tvm.compile(mod, resolve_target("gpu"))), x, w), expected, 1e-3
    )


@on_cuda
def test_a_product_of_matrices_whose_size_is_a_quotient():
    def body(x):
        odd = emit(relax.op.nn.max_pool1d(x, 2, 2, padding=(2, 1)))
        return relax.op.matmul(relax.op.permute_dims(odd, [0, 2, 1]), odd)

    x = np.abs(floats(1, 6, 41))
    pooled = np.pad(x, ((0, 0), (0, 0), (2, 1)), constant_values=np.finfo("f").min)
    pooled = pooled.reshape(1, 6, 22, 2).max(3)
    result = call(on_gpu(regraft.compile(module(body, x=(1, 6, N)), "gpu")), x)
    np.testing.assert_allclose(result[:, 1:, 1:], (pooled.mT[:, 1:] @ pooled[..., 1:]), 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@on_cuda
def test_a_product_along_a_symbolic_length(dtype):
    """It chooses zeros if that length is zero, and the schedule vectorises the choice."""
    mod = module(relax.op.matmul, x=((40, N), dtype), y=((N, 24), dtype))
    machine = on_gpu(regraft.compile(mod, "gpu"))
    for length in (0, 19):
        x, y = (floats(*shape).round().astype(dtype) for shape in ((40, length), (length, 24)))
        np.testing.assert_array_equal(call(machine, x, y), x @ y)


@on_cuda
def test_an_operator_that_no_rule_schedules():
    mod = module(lambda x: relax.op.nn.adaptive_avg_pool1d(x, 3), x=(N, 30, 7))
    machine = on_gpu(regraft.compile(mod, "gpu"))
    for x in (floats(5, 30, 7), floats(0, 30, 7)):
        expected = np.stack([x[..., at : at + 3].mean(2) for at in (0, 2, 4)], 2)
        np.testing.assert_allclose(call(machine, x), expected, 1e-5, 1e-6)


@on_cuda
def test_an_operator_on_which_every_rule_raises():
    def body(x, y):
        joined = emit(relax.op.expand_dims(relax.op.concat([x, y, -x], 1), 2))
        twice = relax.op.broadcast_to(joined, (4, 2 * N + 16, 2))
        return relax.op.exp(relax.op.reshape(twice, (4, 4 * N + 32)))

    x, y = floats(4, 19), floats(4, 16)
    result = call(on_gpu(regraft.compile(module(body, x=(4, N), y=y), "gpu")), x, y)
    np.testing.assert_allclose(result, np.exp(np.hstack([x, y, -x]).repeat(2, 1)), 1e-5)


@on_cuda
def test_the_negative_of_an_unsigned_number():
    x = ints(0, 1, 200, dtype="uint8")
    assert_same(call(on_gpu(regraft.compile(module(relax.op.negative, x=x), "gpu")), x), -x)


@needs.NVCC
def test_a_schedule_has_to_fit_in_shared_memory():
    def body(x, w):
        convolved = emit(relax.op.nn.conv1d(x, w, padding=2, groups=2))
        return relax.op.exp(relax.op.strided_slice(convolved, [2], [0], [-1]))

    executable = regraft.compile(module(body, x=(2, 8, 20_000), w=(8, 4, 4)), cuda_target(90))
    assert b"conv1d" in tools.nvcc(tools.device_source(executable.mod), 90)


@on_cuda
def test_barriers_under_a_guard():
    """A grid of at most 2³¹ - 1 blocks needs no cutting, but may still be empty."""
    rows = tirx.Var("rows", "int64")
    part = tirx.min(rows, 5)

    def body(x):
        return relax.op.nn.softmax(
            relax.op.strided_slice(x, [0], [0], [part], assume_inbound=True), 1
        )

    machine = on_gpu(regraft.compile(module(body, x=(rows, 4)), "gpu"))
    for x in (floats(7, 4), floats(0, 4)):
        np.testing.assert_allclose(call(machine, x), softmax(x[:5]), 1e-5, strict=True)


@on_stand_in
def test_gpu_means_the_device_at_hand():
    for name in ("gpu", "cuda"):
        assert resolve_target(name).attrs["arch"] == "sm_90"


@on_stand_in
def test_check_and_bench(tmp_path):
    onnx.save(onnx.parser.parse_model(STEP), path := str(tmp_path / "step.onnx"))
    options = [path, "--target", "gpu", "--donate", "cache", "--json"]
    for words in (["check"], ["bench", "--seconds", "0.01"]):
        done = CliRunner().invoke(command, [*words, *options], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        assert json.loads(done.stdout)
        assert any("regraft_scatter" in name for name, _ in take_launches())


def write_then_read(x, at, rows, picks):
    return ops.getitem(emit(ops.setitem(x, at, rows)), (slice(None), picks))


def checked(**options):
    mod = module(write_then_read, x=TABLE, at=((N,), "int64"), rows=(N, 4), picks=ints(0, 0))
    return regraft.compile(mod, "gpu", **options)


def out_of_bounds(index, axis, size):
    message = f"index {index} is out of bounds for axis {axis} with size {size}"
    return pytest.raises(IndexError, match=f"^{re.escape(message)}$")


@pytest.mark.parametrize("count", [3, 700])
@on_cuda
def test_a_call_raises_for_its_first_bad_index(count):
    machine, rows = on_gpu(checked()), floats(count, 4)
    good = np.arange(count) % 18 - 9
    bad = good.copy()
    bad[count // 2 :] = [-10, *range(2**40, 2**40 + (count - 1) // 2)]
    expected = TABLE.copy()
    expected[good] = rows
    with out_of_bounds(-10, axis=0, size=9):
        call(machine, TABLE, bad, rows, ints(4, 0))
    assert_same(call(machine, TABLE, good, rows, ints(3, -4)), expected[:, [3, -4]])
    with out_of_bounds(4, axis=1, size=4):
        call(machine, TABLE, good, rows, ints(1, 4))
    regraft.check_indices(machine)


@on_cuda
def test_an_exported_library_raises(tmp_path):
    checked(donate=["x"]).export_library(tmp_path / "model.so")
    machine = on_gpu(tvm.runtime.load_module(tmp_path / "model.so"))
    with out_of_bounds(9, axis=0, size=9):
        call(machine, TABLE, ints(9), floats(1, 4), ints(0, 0))
    assert_same(call(machine, TABLE, ints(), floats(0, 4), ints(0, 0)), TABLE[:, [0, 0]])


@on_cuda
def test_dropping_is_a_choice_and_stock_tvm_raises_too():
    mod = module(ops.getitem, t=TABLE, i=ints(0, 0))
    dropping = on_gpu(regraft.compile(mod, "gpu", bounds="drop"))
    assert_same(call(dropping, TABLE, ints(9, 9)), np.zeros((2, 4), "float32"))
    stock = on_gpu(tvm.compile(regraft.Lower("gpu")(mod), resolve_target("gpu")))
    with out_of_bounds(9, axis=0, size=9):
        call(stock, TABLE, ints(1, 9))
    assert_same(call(stock, TABLE, ints(1, -1)), TABLE[[1, -1]])


@pytest.mark.parametrize("count", [2, 300])
@pytest.mark.parametrize("is_stock", [False, pytest.param(True, marks=pytest.mark.slow)])
@on_cuda
def test_nothing_is_written_after_a_bad_index(count, is_stock):
    def body(before, cache, after, table, picks, at):
        before = emit(ops.setitem(before, 0, 1.0))
        rows = emit(relax.op.cumsum(emit(ops.getitem(table, picks)), 0))
        cache = emit(ops.setitem(cache, at, rows))
        return relax.Tuple([before, cache, ops.setitem(after, slice(1, 3), ops.getitem(cache, 8))])

    good, names = np.arange(count) % 9, ["before", "cache", "after"]
    mod = module(body, **dict.fromkeys([*names, "table"], TABLE), picks=good, at=good)
    if is_stock:
        written = regraft.UseInPlace(names)(regraft.Lower("gpu")(mod))
        target = resolve_target("gpu")
        executable = tvm.compile(written, target, relax_pipeline=relax.get_default_pipeline(target))
    else:
        executable = regraft.compile(mod, "gpu", donate=names)
    bad = np.where(np.arange(count) == count - 1, 9, good)
    for indices in ((bad, good), (good, bad)):
        tensors = [tvm.runtime.tensor(x, tvm.cuda()) for x in (*[TABLE] * 4, *indices)]
        with out_of_bounds(9, axis=0, size=9):
            on_gpu(executable)["main"](*tensors)
        assert_same(to_numpy(tensors[1:3]), [TABLE, TABLE])


@on_cuda
def test_a_bad_index_stops_a_call_with_side_effects():
    seen = []
    tvm.register_global_func("regraft.tests.see", lambda x: seen.append(x), override=True)

    def body(table, picks):
        rows = emit(ops.getitem(table, picks))
        emit(
            relax.Call(relax.ExternFunc("regraft.tests.see"), [rows], ty_args=[relax.TupleType([])])
        )
        return rows

    builder = relax.BlockBuilder()
    parameters = list(module(ops.getitem, t=TABLE, i=ints(0))["main"].params)
    with builder.function("main", parameters, pure=False):
        builder.emit_func_output(body(*parameters))
    machine = on_gpu(regraft.compile(builder.get(), "gpu"))
    call(machine, TABLE, ints(8))
    with out_of_bounds(9, axis=0, size=9):
        call(machine, TABLE, ints(9))
    assert len(seen) == 1


@on_stand_in
def test_checking_a_decoding_step_costs_one_launch():
    def body(keys, values, table, token, at):
        row = emit(relax.op.cumsum(emit(ops.getitem(table, token)), 0))
        return relax.Tuple([ops.setitem(keys, at, row), ops.setitem(values, at, row)])

    mod = module(body, keys=TABLE, values=TABLE, table=TABLE, token=ints(0), at=ints(0))
    counts = {}
    for bounds in ("drop", "error"):
        machine = on_gpu(regraft.compile(mod, "gpu", bounds=bounds, donate=["keys", "values"]))
        call(machine, TABLE, TABLE, TABLE, ints(3), ints(4))
        counts[bounds] = len(take_launches())
    assert counts["error"] == counts["drop"] + 1


@on_stand_in
def test_a_model_runs_a_fused_kernel_and_reports_a_bad_index():
    mod = module(lambda t, i: relax.op.sum(ops.getitem(t, i), 0), t=TABLE, i=((N,), "int64"))
    model = regraft.Model(mod, "gpu")
    np.testing.assert_allclose(model(TABLE, ints(3, -1)), TABLE[[3, -1]].sum(0), 1e-6)
    assert take_launches()
    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        model(TABLE, ints(3, 9))
