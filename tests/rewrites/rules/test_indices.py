from types import SimpleNamespace

import numpy as np
import pytest
from tvm import relax, tirx
from tvm.relax import op as R

from regraft.indexing.analysis.dependence import index_loops
from tests.rewrites.checks import Case, declines, fires, stays, written
from tests.support import assert_same, const, emit, floats, ints, module, run

n = tirx.Var("n", "int64")
X = floats(6, 3)


def wrap(i, size, zero=0):
    return R.where(R.less(i, const(zero, i.ty.dtype)), R.add(i, size), i)


def take_of(index):
    return lambda x, *rest: R.take(x, index(*rest), 0)


def test_wrap_with_a_length_from_shape_of():
    def body(x, i):
        return R.take(x, wrap(i, R.take(R.shape_to_tensor(R.shape_of(x)), const(0), 0)), 0)

    fires("absorb_wrap", body, lambda x, i: x[i], types={"x": (n, 3)}, x=X, i=ints(-6, 5, -1))


def test_wrap_as_tf2onnx_writes_it():
    def index(i):
        is_negative = R.astype(R.less(i, const(0, "int32")), "int32")
        return R.add(i, R.multiply(is_negative, const(6, "int32")))

    fires("absorb_wrap", take_of(index), lambda x, i: x[i], x=X, i=ints(-6, 5, dtype="int32"))


def test_an_index_wraps_only_once():
    mod = module(take_of(lambda i: wrap(i, const(6))), x=X, i=ints(0))
    with pytest.raises(IndexError, match="index -7 is out of bounds for axis 0 with size 6"):
        run(mod, X, ints(-7))


def test_a_wrap_that_is_not_absorbed_counts_once_too():
    def wrapped_by(size):
        return module(take_of(lambda i: R.flip(wrap(i, const(size)), 0)), x=X, i=ints(0, 0))

    kept = {"skip": ["absorb_index_view"]}
    assert_same(run(wrapped_by(6), X, ints(-6, 5), **kept), X[[5, 0]])
    assert_same(run(wrapped_by(4), X, ints(-6, 5), **kept), X[[5, -2]])
    with pytest.raises(IndexError, match="out of bounds for axis 0 with size 6"):
        run(wrapped_by(6), X, ints(-7, 0), **kept)


def test_a_wrap_by_another_length_keeps_that_length():
    body = take_of(lambda i: wrap(i, const(4)))
    fires("absorb_wrap", body, lambda x, i: x[[3, 5, 4]], x=X, i=ints(-1, 5, -6))


def test_a_test_against_another_number_is_no_wrap():
    body = take_of(lambda i: wrap(i, const(2), zero=2))
    declines("absorb_wrap", body, lambda x, i: x[[3, 2]], x=X, i=ints(1, 2))


def test_a_wrap_by_a_tensor_stays():
    declines(
        "absorb_wrap",
        take_of(wrap),
        lambda x, i, size: x[[3, 2]],
        because="not known",
        x=X,
        i=ints(-1, 2),
        size=ints(4),
    )


def test_a_narrow_wrap_by_a_negative_number_may_overflow():
    body = take_of(lambda i: wrap(i, const(-128, "int8")))
    declines("absorb_wrap", body, lambda x, i: x[[1]], x=X, i=ints(-127, dtype="int8"))


@pytest.mark.parametrize("rank", [2, 3, 4])
def test_both_layouts_of_gather_nd_are_read_directly(rank):
    x = floats(4, 5, 3)
    rows = np.random.default_rng(rank).integers(-4, 4, (*[3, 2, 2][: rank - 1], 2))
    expected = x[rows[..., 0], rows[..., 1]]
    fires("lift_gather_nd", R.gather_nd, lambda x, i: expected, x=x, i=rows)
    fires(
        "absorb_index_view",
        lambda x, i: R.gather_nd(x, R.permute_dims(i, [*range(1, rank), 0])),
        lambda x, i: expected,
        x=x,
        i=np.moveaxis(rows, -1, 0).copy(),
    )


@pytest.mark.parametrize(
    "expand",
    [lambda i: R.broadcast_to(i, (2, 3)), lambda i: R.tile(i, (1, 3)), lambda i: R.repeat(i, 3, 1)],
    ids=["broadcast", "tile", "repeat"],
)
def test_an_expanded_index_writes_rows(expand):
    journal = fires(
        "absorb_index_view",
        lambda x, i, v: R.scatter_elements(x, expand(R.expand_dims(i, 1)), v),
        written,
        x=X,
        i=ints(4, -6),
        v=floats(2, 3),
    )
    assert [loop.extent for loop in index_loops(journal.sites[0].operation)] == [2]


def test_coordinates_unstacked_by_take_and_split():
    def body(x, c):
        column = R.squeeze(emit(R.split(c, 2, axis=1))[1], 1)
        return R.index_tensor(x, [R.take(c, const(0), 1), column])

    c = ints([5, 1], [-1, 0], [2, -3])
    fires("absorb_index_view", body, lambda x, c: x[c[:, 0], c[:, 1]], x=X, c=c)


def test_a_widening_cast():
    body = take_of(lambda i: R.astype(i, "int64"))
    fires("absorb_index_cast", body, lambda x, i: x[i], x=X, i=ints(-1, 2, dtype="int8"))


def test_a_narrowing_cast_stays():
    body = take_of(lambda i: R.astype(i, "int32"))
    declines(
        "absorb_index_cast", body, lambda x, i: x[[1]], because="wider", x=X, i=ints(2**32 + 1)
    )


def test_a_cast_from_a_mask_stays():
    body = take_of(lambda i: R.astype(i, "int64"))
    mask = np.array([True, False])
    assert not declines("absorb_index_cast", body, lambda x, i: x[[1, 0]], x=X, i=mask).refusals


@pytest.mark.parametrize(
    "join",
    [
        lambda i, j: R.stack([i, j], axis=-1),
        lambda i, j: R.concat([R.expand_dims(i, 1), R.expand_dims(j, 1)], axis=1),
    ],
    ids=["stack", "concat"],
)
def test_stacked_coordinates(join):
    fires(
        "absorb_index_stack",
        lambda x, i, j: R.gather_nd(x, join(i, j)),
        lambda x, i, j: x[i, j],
        x=X,
        i=ints(5, -2, 0),
        j=ints(0, 2, -1),
    )


def test_joined_lists_of_points_stay():
    declines(
        "absorb_index_stack",
        take_of(lambda i, j: R.concat([i, j])),
        lambda x, i, j: x[[5, 1, 0]],
        because="joins points",
        x=X,
        i=ints(5, 1),
        j=ints(0),
    )


@pytest.mark.parametrize(
    ("index", "key"),
    [
        (lambda: R.arange(1, 6, 2), np.s_[1::2]),
        (lambda: const([4, 3, 2]), np.s_[4:1:-1]),
        (lambda: const([-3, -2, -1]), np.s_[3:]),
        (lambda: const([0, 1, 4, 5]), [0, 1, 4, 5]),
    ],
    ids=["arange", "falling", "negative", "two ramps"],
)
def test_a_range_becomes_a_window(index, key):
    v = floats(*X[key].shape)
    journal = fires(
        "absorb_index_range",
        lambda x, v: R.scatter_nd(x, R.expand_dims(index(), 1), v),
        lambda x, v: written(x, key, v),
        x=X,
        v=v,
    )
    [site] = journal.sites
    assert not site.operation.index_tensors and not site.operation.guards


def test_an_arange_is_a_batch_axis():
    journal = fires(
        "absorb_index_range",
        lambda x, i: R.index_tensor(x, [R.arange(0, n, 1), i]),
        lambda x, i: x[np.arange(6), i],
        types={"x": (n, 3), "i": ((n,), "int64")},
        x=X,
        i=ints(0, 2, -1, 1, 1, 0),
    )
    assert len(journal.sites[0].operation.guards) == 1


def test_an_uneven_constant_stays_a_table():
    declines("absorb_index_range", take_of(lambda: const([0, 1, 3])), lambda x: x[[0, 1, 3]], x=X)


def test_a_range_past_the_end_is_still_an_error():
    with pytest.raises(IndexError, match="index 6 is out of bounds"):
        run(module(take_of(lambda: R.arange(4, 7, 1)), x=X), X)


@pytest.mark.parametrize(
    ("index", "meaning"),
    [
        (lambda i: R.add(R.multiply(i, const(-1)), const(1)), lambda i: 1 - i),
        (lambda i: R.divide(i, const(2)), lambda i: np.trunc(i / 2).astype(int)),
        (lambda i: R.mod(i, const(2)), lambda i: np.fmod(i, 2)),
        (lambda i: R.floor_mod(i, const(4)), lambda i: i % 4),
        (lambda i: R.clip(i, 0, 2), lambda i: i.clip(0, 2)),
    ],
    ids=["affine", "divide", "mod", "floor_mod", "clip"],
)
def test_arithmetic(index, meaning):
    i = ints(-3, -2, 0, 5)
    fires("absorb_index_arithmetic", take_of(index), lambda x, i: x[meaning(i)], x=X, i=i)


def test_narrow_arithmetic_may_overflow():
    declines(
        "absorb_index_arithmetic",
        take_of(lambda i: R.multiply(i, const(4, "int8"))),
        lambda x, i: x[[4]],
        because="overflow",
        x=X,
        i=ints(65, dtype="int8"),
    )


def test_unsigned_arithmetic_stays():
    body = take_of(lambda i: R.minimum(i, const(2, "uint64")))
    big = ints(2**63 + 1, dtype="uint64")
    declines("absorb_index_arithmetic", body, lambda x, i: x[[2]], x=X, i=big)


@pytest.mark.parametrize("divisor", [lambda d: d, lambda d: const(-2)], ids=["tensor", "negative"])
def test_division_needs_a_known_positive_divisor(divisor):
    declines(
        "absorb_index_arithmetic",
        take_of(lambda i, d: R.floor_divide(i, divisor(d))),
        lambda x, i, d: x[i // -2],
        x=X,
        i=ints(5, -3),
        d=ints(-2),
    )


def test_long_arithmetic_is_computed_once():
    def index(i, j):
        for _ in range(12):
            i = emit(R.floor_mod(R.multiply(R.add(i, j), R.subtract(i, j)), const(6)))
        return i

    def meaning(x, i, j):
        for _ in range(12):
            i = (i + j) * (i - j) % 6
        return x[i]

    journal = Case(take_of(index), meaning, {"x": X, "i": ints(4, 3), "j": ints(1, 2)}).compiled()
    assert any("too much arithmetic" in each.reason for each in journal.refusals)


def paged(slots, rows=4, columns=4):
    return [R.floor_divide(slots, const(rows)), R.floor_mod(slots, const(columns))]


def test_block_and_offset_are_one_index():
    journal = fires(
        "join_flat_index",
        lambda x, s: R.index_tensor(x, paged(s)),
        lambda x, s: x[s // 4, s % 4],
        x=floats(3, 4, 2),
        s=ints(11, -12, -1, 5),
    )
    assert [guard.size for guard in journal.sites[0].operation.guards] == [12]


@pytest.mark.parametrize(("shape", "columns"), [((3, 5, 2), 4), ((3, 4, 2), 3)])
def test_blocks_of_another_length_are_two_indices(shape, columns):
    declines(
        "join_flat_index",
        lambda x, s: R.index_tensor(x, paged(s, 4, columns)),
        lambda x, s: x[s // 4, s % columns],
        x=floats(*shape),
        s=ints(11, -12, 5),
    )


@pytest.mark.parametrize(
    ("rows", "is_distinct"), [([5, 0, 1], True), ([5, 0, 5], False), ([5, 0, -1], False)]
)
def test_constant_indices_are_checked_for_duplicates(rows, is_distinct):
    (fires if is_distinct else declines)(
        "prove_distinct",
        lambda x, v: R.scatter_nd(x, const(np.array(rows)[:, None]), v),
        lambda x, v: written(x, rows, v),
        x=X,
        v=floats(3, 3),
    )


def test_a_start_known_only_at_run_time():
    def body(x, v, start):
        at = tirx.Var("at", "int64")
        relax.BlockBuilder.current().match_cast(R.tensor_to_shape(start), relax.ShapeType([at]))
        return R.slice_scatter(x, v, at, at + 2, 1)

    case = Case(
        body,
        lambda x, v, start: written(x, np.s_[3:5], v),
        {"x": X, "v": floats(2, 3), "start": ints(3)},
    )
    assert case.compiled().fired["lift_slice_scatter"]


def test_integer_values_are_not_taken_for_indices():
    def body(x, i):
        return R.take(R.astype(x, "int32"), i, 0)

    assert stays("absorb_index_cast", body, x=ints(1, 2), i=ints(0)) == []


def test_a_wrap_inside_arithmetic_is_not_the_axis_own():
    body = take_of(lambda i: R.subtract(wrap(i, const(6)), const(1)))
    fires("absorb_wrap", body, lambda x, i: x[[4, 5]], x=X, i=ints(-1, 0))


def test_constant_indices_on_a_symbolic_axis_may_meet():
    declines(
        "prove_distinct",
        lambda x, v: R.scatter_nd(x, const([[5], [0], [-1]]), v),
        lambda x, v: written(x, [5, 0, -1], v),
        types={"x": (n, 3)},
        x=X,
        v=floats(3, 3),
    )


HUGE = ints(2**63 - 1, 1, 2**62 + 12345, 7, 123456789012, -(2**63))
OVERFLOWING = {
    "a clamped sum": lambda op, c, i: op.minimum(op.maximum(i, c(0)) + c(1), c(4)),
    "a clamped product": lambda op, c, i: op.minimum(op.maximum(i, c(0)) * c(2), c(4)),
    "a product that wraps to a small number": lambda op, c, i: op.maximum(i, c(0)) * c(2),
    "a multiple of the modulus": lambda op, c, i: op.floor_mod(i * c(1000000005), c(5)),
    "a halved double": lambda op, c, i: op.floor_divide(i * c(2), c(2)),
    "a hash": lambda op, c, i: op.floor_mod(i * c(6364136223846793005) + c(11), c(5)),
    "a hash of a remainder": lambda op, c, i: op.floor_mod(
        op.floor_mod(i, c(1000)) * c(2**61 + 5), c(5)
    ),
    "two large factors": lambda op, c, i: op.floor_mod(i * c(2**40 + 1) * c(2**40 + 3), c(5)),
    "a hash of a range": lambda op, c, i: op.floor_mod(op.arange(6) * c(2**62 + 1), c(5)),
    "a hash of constants": lambda op, c, i: op.floor_mod(c([2**62 + 1] * 6) * c(6), c(5)),
}


@pytest.mark.parametrize("index", OVERFLOWING.values(), ids=OVERFLOWING)
def test_index_arithmetic_wraps_round_as_in_numpy(index):
    in_numpy = SimpleNamespace(**vars(np), floor_mod=np.mod)
    rows = index(in_numpy, np.array, HUGE)
    is_inside = (rows >= -6) & (rows < 6)
    expected = np.where(is_inside[:, None], X[rows.clip(-6, 5)], 0)
    mod = module(take_of(lambda i: index(R, const, i)), x=X, i=HUGE)
    assert_same(run(mod, X, HUGE, bounds="drop"), expected)


@pytest.mark.parametrize(
    ("rule", "index", "dtype"),
    [
        ("absorb_index_cast", lambda i: R.astype(i, "int64"), "int32"),
        ("absorb_wrap", lambda i: wrap(i, const(3)), "int64"),
    ],
)
def test_each_index_tensor_is_a_step_of_its_own(rule, index, dtype):
    journal = fires(
        rule,
        lambda x, i, j: R.index_tensor(x, [index(i), index(j)]),
        lambda x, i, j: x[i, j],
        x=floats(3, 3),
        i=ints(0, -1, dtype=dtype),
        j=ints(2, 1, dtype=dtype),
    )
    assert journal.fired[rule] == 2


def test_a_wrap_may_compute_its_index_three_times():
    def index(i):
        one, two, three = (R.reshape(i, (1,)) for _ in range(3))
        return R.where(R.less(one, const(0)), R.add(two, const(6)), three)

    with pytest.raises(IndexError, match="index -7 "):
        run(module(take_of(index), x=X, i=ints([0])), X, ints([-7]))


@pytest.mark.parametrize("other", range(3))
def test_a_choice_among_different_tensors_is_no_wrap(other):
    def uses(i, j):
        return [j if at == other else i for at in range(3)]

    def index(i, j):
        tested, moved, kept = uses(i, j)
        return R.where(R.less(tested, const(0)), R.add(moved, const(6)), kept)

    def meaning(x, i, j):
        tested, moved, kept = uses(i, j)
        return x[np.where(tested < 0, moved + 6, kept)]

    declines("absorb_wrap", take_of(index), meaning, x=X, i=ints(-1, -4), j=ints(-3, -2))
