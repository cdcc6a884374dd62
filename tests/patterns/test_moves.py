"""The view of a gather or scatter, against NumPy, and the patterns that are built on it."""

import random

import numpy as np
import pytest
from tvm import te
from tvm.relax import op as R

import regraft
from regraft import ops, patterns
from regraft.graph.value import INPUT
from regraft.matcher import Value, build, op, rule
from regraft.testing import assert_keeps_values, assert_matches, assert_no_match, module
from tests.rewrites.checks import written
from tests.support import assert_same, const, floats, ints

PAIR = ((2,), "int64")


def evaluated(value, arrays):
    """The plain Relax that a view is made of, in NumPy."""
    if value.op == INPUT:
        return arrays[value.name]
    if value.op == "constant":
        return value.array
    if value.op == "arange":
        return np.arange(value.shape[0])
    x, *others = (evaluated(each, arrays) for each in value.operands if each.rank is not None)
    if value.op in ("reshape", "broadcast_to"):
        return getattr(np, value.op)(x, value.shape)
    if value.op in ("permute_dims", "flip"):
        return getattr(np, value.op)(x, *value.attrs.values())
    return getattr(np, value.op)(x, *others)


def random_key(rng, shape):
    def part(size):
        start, positions = rng.randrange(size - 1), [rng.randrange(-size, size) for _ in range(3)]
        slices = [slice(None), slice(start, None, rng.choice([1, 2])), slice(start + 1, None, -1)]
        return rng.choice([*slices, start, np.array(positions), np.array(positions)])

    return tuple(map(part, shape))


@pytest.mark.parametrize("seeds", [range(24), pytest.param(range(24, 400), marks=pytest.mark.slow)])
def test_the_view_of_a_write_is_the_same_write_in_numpy(seeds):
    for seed in seeds:
        x = floats(3, 4, 5)
        key = random_key(random.Random(seed), x.shape)
        indices = {f"i{at}": each for at, each in enumerate(key) if isinstance(each, np.ndarray)}
        arrays = {"x": x, "v": floats(*x[key].shape, seed=1), **indices}

        def body(x, v, *tensors, key=key):
            given = iter(tensors)
            parts = [next(given) if isinstance(each, np.ndarray) else each for each in key]
            return ops.setitem(x, tuple(parts), v)

        mod = module(body, **{name: (a.shape, str(a.dtype)) for name, a in arrays.items()})
        (match,) = regraft.find(op.scatter, mod)
        view = patterns.indexing(match.root)
        parts = [evaluated(each, arrays) if isinstance(each, Value) else each for each in view.key]
        assert all(each.min() >= 0 for each in parts if isinstance(each, np.ndarray))
        data, values = evaluated(view.data, arrays), evaluated(view.values, arrays)
        assert values.shape == data[tuple(parts)].shape, seed
        result = written(data, tuple(parts), values).reshape(x.shape)
        assert_same(result, written(x, key, arrays["v"]))


def test_the_view_of_a_read_and_of_a_reduction():
    (read,) = regraft.find(op.gather, module(lambda x, i: R.take(x, i, 1), x=("n", 4), i=PAIR))
    view = patterns.indexing(read.root)
    assert (view.data.name, view.indexed_axes, view.values) == ("x", [1], None) and view.is_whole(0)
    adding = module(lambda x, i, v: ops.setitem(x, i, v, reduction="add"), x=(4,), i=PAIR, v=(2,))
    assert patterns.indexing(regraft.find(op.scatter, adding)[0].root).reduction == "add"
    assert_no_match(patterns.cache_write(), adding, because="reduces by add")
    with pytest.raises(TypeError, match="is not a gather or a scatter"):
        patterns.indexing(view.data)


def setting(*key):
    def body(x, i, v):
        return ops.setitem(x, tuple(i if each == "i" else each for each in key), v)

    return module(body, x=(3, 8, 4), i=PAIR, v=())


ALL = slice(None)


def test_cache_write():
    (match,) = assert_matches(patterns.cache_write(axis=-2), setting(ALL, "i"))
    assert [match[name].shape for name in ("cache", "positions", "values")] == [
        (3, 8, 4),
        (2,),
        (3, 2, 4),
    ]
    assert_no_match(patterns.cache_write(), setting(slice(2), "i"), because="a part of axis 0")
    assert_no_match(patterns.cache_write(), setting("i", ALL, "i"), because="not neighbours")
    assert_no_match(patterns.cache_write(), setting(ALL, slice(2)), because="writes a slice")


def test_a_page_and_a_slot_are_one_position():
    mod = module(
        lambda x, i, j, v: ops.setitem(x, (i, j), v), x=(3, 8, 4), i=PAIR, j=PAIR, v=(2, 4)
    )
    (match,) = assert_matches(patterns.cache_write(axis=0), mod)
    assert match["cache"].shape == (24, 4)
    for i, j, expected in [([1, -1], [-1, 2], [15, 18]), ([0, 3], [8, 0], [-1, -1])]:
        assert evaluated(match["positions"], {"i": ints(*i), "j": ints(*j)}).tolist() == expected


def test_slice_assignment():
    (match,) = assert_matches(patterns.slice_assignment(), setting(-1, slice(2, None, 3)))
    assert match["key"] == (slice(2, 3, 1), slice(2, 6, 3), slice(0, 4, 1))
    assert match["values"].shape == (1, 2, 4)
    assert_no_match(patterns.slice_assignment(), setting("i"), because="not a slice")


@pytest.mark.parametrize("stored", ["rows", "columns"])
@pytest.mark.parametrize("wanted", ["rows", "columns"])
def test_point_gather(stored, wanted):
    @rule(patterns.point_gather(layout=wanted))
    def by_rows(root, data, indices):
        assert indices.shape == ((3, 2) if wanted == "rows" else (2, 3))
        rows = indices if wanted == "rows" else build.permute_dims(indices)
        return build.call_te(read_points, data, rows)

    points = ints([0, 1], [-1, 4], [2, -2])
    points = points if stored == "rows" else points.T.copy()
    mod = module(
        lambda x, i: ops.gather_nd(x, i, layout=stored), x=(4, 5, 2), i=(points.shape, "int64")
    )
    assert_keeps_values(by_rows, mod, {"i": points})


def read_points(data, rows):
    shape = (rows.shape[0], data.shape[2])
    return te.compute(shape, lambda point, at: data[rows[point, 0], rows[point, 1], at])


def test_near_misses_of_point_gather():
    inner = module(lambda x, i: R.take(x, i, 1), x=(3, 4), i=PAIR)
    assert_no_match(patterns.point_gather(), inner, because="no coordinates on its leading axes")
    sliced = module(lambda x: R.take(x, const([1, 2]), 0), x=(3, 4))
    assert_no_match(patterns.point_gather(), sliced, because="no coordinates on its leading axes")
    with pytest.raises(ValueError, match="'rows' or 'columns'"):
        patterns.point_gather(layout="diagonal")


@pytest.mark.parametrize(
    ("parts", "past", "because"),
    [
        (lambda past, new: [past, new, new], "p", "does not join two tensors"),
        (lambda past, new: [past, R.zeros((2, 4), "float32")], "p", "only makes room"),
        (lambda past, new: [-past, new], "p", "does not start with an input"),
        (lambda past, new: [past, new], 3, "of a fixed length"),
    ],
)
def test_a_concatenation_that_is_no_append(parts, past, because):
    mod = module(lambda past, new: R.concat(parts(past, new)), past=(past, 4), new=(2, 4))
    assert_no_match(patterns.cache_write(), mod, because=because)


def test_a_slice_at_a_symbolic_position_is_a_cache_write_only_without_a_step():
    def stepping(step):
        def body(y, x, v):
            start = y.ty.shape[0]
            return R.slice_scatter(x, v, start, start + 2 * step, step, 0)

        return module(body, y=("p",), x=("p + 4", 4), v=(2, 4))

    assert_matches(patterns.cache_write(), stepping(1))
    assert_no_match(patterns.cache_write(), stepping(2), because="writes a slice")
