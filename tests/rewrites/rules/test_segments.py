"""Scatters as loops over groups, and products that skip missing rows."""

from functools import partial

import numpy as np
import pytest
from tvm import tirx
from tvm.relax import op

import regraft
from regraft import ops
from regraft.rewrites.journal import recording
from tests import needs
from tests.kernels.cpu.harness import on_threads
from tests.kernels.gpu import pocl
from tests.rewrites.checks import Case, declines, fires, stays, written
from tests.support import assert_same, call, const, emit, floats, module

NODES, EDGES, WIDTH = 50, 3000, 128
DENSE = {"dense": True}
RANDOM = np.random.default_rng(0)
# Under Zipf's law a few rows get most of the edges. The last gets none.
DST = np.minimum(RANDOM.zipf(1.3, EDGES) - 1, NODES - 2)
SRC, X, V = RANDOM.integers(NODES, size=EDGES), floats(NODES, WIDTH), floats(EDGES, WIDTH)


def scattered(dst, v, how="add", base=None):
    v = emit(v)
    base = op.zeros((NODES, *v.ty.shape.values[1:]), "float32") if base is None else base
    return emit(ops.setitem(base, (dst,), v, how))


def summed(dst, v, ufunc=np.add):
    return written(np.zeros((NODES, *v.shape[1:]), "float32"), dst, v, ufunc)


@pytest.mark.parametrize(("how", "ufunc"), [("add", np.add), ("max", np.maximum)])
def test_a_grouped_scatter_has_the_same_bits_on_any_number_of_threads(how, ufunc):
    body, reference = partial(scattered, how=how), partial(summed, ufunc=ufunc)
    case = Case(body, reference, {"dst": DST - NODES, "v": V})
    with recording() as journal:
        executable = regraft.compile(case.module)
    assert journal.fired["group_scatter"]
    for threads in (1, 2, 5):
        result = on_threads(threads, partial(call, executable, *case.arrays))
        assert_same(result, reference(*case.arrays))


def test_what_follows_a_grouped_scatter_fuses():
    fires(
        "group_scatter",
        lambda dst, v: op.nn.relu(scattered(dst, v)),
        lambda dst, v: np.maximum(summed(dst, v), 0),
        leaves=["call_tir"] * 2,
        options=DENSE,
        dst=DST,
        v=V,
    )


def test_a_constant_index_is_grouped_for_narrower_rows():
    narrow = V[:, :4].copy()
    fires(
        "group_scatter",
        lambda v: scattered(const(DST), v),
        partial(summed, DST),
        leaves=None,
        v=narrow,
    )
    declines("group_scatter", scattered, summed, because="would cost more", dst=DST, v=narrow)


def test_a_grouped_scatter_of_no_rows_and_of_bad_ones():
    count = tirx.Var("count", "int64")
    mod = module(scattered, dst=((count,), "int64"), v=(count, 512))
    with recording() as journal:
        strict, lenient = regraft.compile(mod), regraft.compile(mod, bounds="drop")
    assert journal.fired["group_scatter"] == 2
    dst, v = np.array([3, NODES, 3, -NODES - 1]), floats(4, 512)
    assert_same(call(strict, dst[:0], v[:0]), summed(dst[:0], v[:0]))
    assert_same(call(lenient, dst, v), summed(dst[::2], v[::2]))
    with pytest.raises(IndexError, match=f"index {NODES} is out of bounds"):
        call(strict, dst, v)


def test_a_write_into_an_input_is_not_grouped():
    stays("group_scatter", lambda x, dst, v: scattered(dst, v, base=x), x=X, dst=DST, v=V)


def test_a_few_rows_of_a_large_computed_base_are_not_grouped():
    def body(x, v):
        return scattered(const(DST[: int(v.ty.shape[0])]), v, base=emit(op.exp(x)))

    for count, is_grouped in [(24, False), (25, True)]:
        assert lowered_by(body, x=(NODES, 4096), v=(count, 4096))["group_scatter"] == is_grouped


def test_a_write_into_a_tensor_that_is_stored_anyway_is_not_grouped():
    def body(x, dst, v):
        return scattered(dst, v, base=emit(op.astype(x, "float16")))

    halves = V.astype("float16")
    assert not lowered_by(body, x=X.astype("float64"), dst=DST, v=halves)["group_scatter"]


def test_rows_of_8_bit_floats_are_not_grouped():
    def body(v):
        return ops.setitem(op.zeros(X.shape, "float8_e4m3fn"), (const(DST),), v)

    assert not lowered_by(body, v=((WIDTH,), "float8_e4m3fn"))["group_scatter"]


def test_a_product_that_ends_in_a_scatter_keeps_its_tiles():
    def body(v, w):
        return scattered(const(DST), op.matmul(v, w))

    assert not lowered_by(body, v=(EDGES, 8), w=(8, 512))["group_scatter"]


def test_constant_indices_into_a_symbolic_number_of_rows_are_not_grouped_for_free():
    def body(x, v):
        return scattered(const(DST), v, base=op.zeros_like(x))

    assert not lowered_by(body, x=(tirx.Var("n", "int64"), 1), v=(EDGES, 1))["group_scatter"]


def lowered_by(body, target="cpu", options=DENSE, **inputs):
    with recording() as journal:
        regraft.Lower(target, **options)(module(body, **inputs))
    return journal.fired


@pytest.mark.parametrize(
    ("body", "dtype"),
    [
        (lambda dst, v: ops.setitem(op.zeros((NODES,), "int32"), (dst,), v, "add"), "int32"),
        (lambda dst, v: ops.setitem(v, (dst,), op.exp(v), "add"), "float32"),
    ],
    ids=["integers", "into an input"],
)
def test_sums_that_a_gpu_does_not_group(body, dtype):
    options, v = {"deterministic": True}, ((EDGES,), dtype)
    assert not lowered_by(body, pocl.TARGET, options, dst=DST, v=v)["group_for_order"]


def test_an_assignment_of_different_rows_is_not_grouped():
    body, reference = partial(scattered, how="update"), partial(summed, ufunc=None)
    declines("group_scatter", body, reference, dst=DST, v=V)


def test_a_scatter_by_two_indices_is_not_grouped():
    def body(dst, v):
        return ops.setitem(op.zeros((NODES, NODES, WIDTH), "float32"), (dst, const(SRC)), v, "add")

    stays("group_scatter", body, dst=DST, v=V)


def differences(x, src, dst, at):
    return scattered(dst, op.subtract(op.take(x, src, 0), op.take(x, at, 0)))


def test_a_read_at_the_key_becomes_one_at_the_row():
    fires(
        "read_at_row",
        lambda x, src, dst: differences(x, src, dst, dst),
        lambda x, src, dst: summed(dst, x[src] - x[dst]),
        leaves=None,
        x=X,
        src=SRC,
        dst=DST,
    )


@pytest.mark.parametrize("is_longer", [False, True])
def test_a_read_at_another_index_or_on_another_axis_stays(is_longer):
    """A negative key names another row of a longer table."""
    x = floats(NODES + is_longer, WIDTH)
    journal = declines(
        "read_at_row",
        lambda x, src, dst: scattered(dst, op.take(x, dst if is_longer else src, 0)),
        lambda x, src, dst: summed(dst, x[dst if is_longer else src]),
        x=x,
        src=SRC,
        dst=DST - NODES,
    )
    assert journal.fired["group_scatter"]


def test_the_layers_of_one_graph_share_its_ordered_sources():
    def layer(x, src, dst):
        return scattered(dst, op.take(x, src, 0))

    fires(
        "order_indices",
        lambda x, src, dst: layer(layer(x, src, dst), src, dst),
        lambda x, src, dst: summed(dst, summed(dst, x[src])[src]),
        leaves=["call_tir"] * 4,
        options=DENSE,
        x=X,
        src=SRC,
        dst=DST,
    )


def test_rows_that_are_read_by_the_grouping_alone_need_no_other_order():
    journal = declines("order_indices", scattered, summed, dst=DST, v=V)
    assert journal.fired["group_scatter"]


@needs.OPENCL
@pytest.mark.parametrize(
    ("how", "deterministic", "is_grouped"),
    [("add", True, True), ("add", False, False), ("max", True, False)],
)
def test_only_a_sum_that_has_to_repeat_is_grouped_on_a_gpu(how, deterministic, is_grouped):
    v = V[:, :8] if is_grouped else np.round(V[:, :8]) + 0
    mod = module(lambda dst, v: scattered(dst, v, how), dst=DST, v=v)
    with recording() as journal:
        result = pocl.run(mod, DST, v.copy(), deterministic=deterministic)
    assert bool(journal.fired["group_for_order"]) == is_grouped
    assert_same(result, summed(DST, v, np.add if how == "add" else np.maximum))


ROWS, WEIGHTS = (np.round(each * 3) + 0 for each in (floats(20, 32), floats(9 * 32, 32)))
NEIGHBOURS = np.maximum(RANDOM.integers(-40, 20, (30, 9)), -1)


def convolved(x, table, weights, missing=0.0):
    is_there = op.expand_dims(op.greater_equal(table, const(0)), 2)
    rows = op.where(is_there, op.take(x, table, 0), const(missing, "float32"))
    return op.matmul(op.reshape(emit(rows), (30, -1)), weights)


def convolution(x, table, weights, missing=0.0):
    with np.errstate(invalid="ignore"):
        rows = np.where(table[..., None] >= 0, x[table], np.float32(missing))
        return (rows.reshape(30, -1, 1) * weights).sum(1)


def with_constant(weights, **options):
    body = partial(convolved, weights=const(weights, "float32"), **options)
    return body, partial(convolution, weights=weights, **options)


def test_missing_neighbours_are_skipped():
    fires("skip_missing_rows", *with_constant(WEIGHTS), options=DENSE, x=ROWS, table=NEIGHBOURS)


def test_missing_neighbours_are_skipped_in_an_einsum():
    def body(x, table):
        is_there = op.expand_dims(table >= const(0, "int64"), -1)
        rows = op.where(is_there, op.take(x, table, 0), const(0, "float32"))
        weights = WEIGHTS.reshape(NEIGHBOURS.shape[1], ROWS.shape[1], -1)
        return op.einsum([rows, const(weights, "float32")], "nkc,kcd->nd")

    meaning = with_constant(WEIGHTS)[1]
    fires("skip_missing_rows", body, meaning, options=DENSE, x=ROWS, table=NEIGHBOURS)


def test_zero_times_a_weight_that_may_be_infinite_is_not_skipped():
    weights, reason = written(WEIGHTS, (3, 4), np.inf), "not finite constants"
    declines("skip_missing_rows", *with_constant(weights), because=reason, x=ROWS, table=NEIGHBOURS)
    inputs = {"x": ROWS, "table": NEIGHBOURS, "weights": weights}
    declines("skip_missing_rows", convolved, convolution, because=reason, **inputs)


def test_neighbours_that_are_filled_with_ones_or_cheap_are_not_skipped():
    inputs = {"options": DENSE, "x": ROWS, "table": NEIGHBOURS}
    declines("skip_missing_rows", *with_constant(WEIGHTS, missing=1.0), **inputs)
    declines("skip_missing_rows", *with_constant(WEIGHTS[:, :4].copy()), **inputs)


def present(x, table):
    is_there = op.expand_dims(table >= const(0), -1)
    return emit(op.where(is_there, op.take(x, table, 0), const(0, "float32")))


@pytest.mark.parametrize(
    ("x", "table", "depth"),
    [((20, 32), (30,), 32), ((20, 1), (30, 9), 9)],
    ids=["a whole sum is missing", "single elements are missing"],
)
def test_a_sum_that_has_no_two_levels_skips_nothing(x, table, depth):
    def body(x, table):
        rows = op.reshape(present(x, table), (30, depth))
        return op.matmul(rows, const(floats(depth, 512), "float32"))

    assert not lowered_by(body, x=x, table=(table, "int64"))["skip_missing_rows"]


def test_weights_that_are_a_range_skip_nothing():
    def body(x, table):
        rows = op.where(op.expand_dims(table >= const(0), 2), op.take(x, table, 0), const(0))
        weights = op.reshape(op.arange(288 * 999), (288, 999))
        return op.matmul(op.reshape(rows, (30, 288)), weights)

    assert not lowered_by(body, x=((20, 32), "int64"), table=NEIGHBOURS)["skip_missing_rows"]


def test_rows_of_few_multiplications_are_not_worth_a_branch():
    body = partial(convolved, weights=const(floats(9 * 2, 112), "float32"))
    assert not lowered_by(body, x=(20, 2), table=NEIGHBOURS)["skip_missing_rows"]


def test_an_edge_that_is_out_of_range_is_in_row_zero_if_it_is_dropped():
    """Its read of `dst` gives zero, which the grouping has to see."""
    at = np.arange(1, EDGES + 1)
    mod = module(lambda dst, at, v: scattered(emit(op.take(dst, at, 0)), v), dst=DST, at=at, v=V)
    with recording() as journal:
        executable = regraft.compile(mod, bounds="drop")
    assert journal.fired["group_scatter"]
    assert_same(call(executable, DST, at, V), summed(np.append(DST[1:], 0), V))


def test_weights_that_are_computed_in_the_product_skip_nothing():
    def body(x, table):
        weights = op.astype(const(WEIGHTS, "int8"), "float32") * const(floats(32), "float32")
        return convolved(x, table, emit(weights))

    assert not lowered_by(body, x=ROWS, table=NEIGHBOURS)["skip_missing_rows"]
