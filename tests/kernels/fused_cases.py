"""Descriptions with bodies. Their numbers are small and whole, so that sums are exact."""

from dataclasses import replace
from functools import partial, reduce

import numpy as np

from regraft.indexing.access import (
    Access,
    Coordinate,
    Load,
    Offsets,
    Outside,
    Result,
    checked,
    loops_over,
)
from regraft.indexing.combiners import (
    exponential_sum,
    extreme_with_position,
    no_exponentials,
    reducing,
)
from regraft.indexing.computed import Computed
from regraft.indexing.operations import Gather, Scatter
from regraft.indexing.reference import ELEMENTARY
from regraft.indexing.scalars import apply, cast, folded, integer, number, reduced
from tests.kernels.cases import Inputs, make, numpy_dtype


def whole(new: Inputs, *shape, dtype="float32"):
    array = new.random.integers(1, 4, new._shape(shape)) * new.random.choice([-1, 1])
    return new.given(array.astype(numpy_dtype(dtype)), shape)


def picked(indices, positions, size):
    return checked(Load(indices, Access.at(indices, positions).offset), size)


def gather(shape, body):
    return Gather(tuple(shape), loops_over(shape), body(*loops_over(shape)))


def bags(new, how="add", width=70, length=5, dtype="float32", below=11):
    table, ids = whole(new, 11, width, dtype=dtype), new.indices(6, length, below=below)

    def element(bag, column):
        def row(k):
            return cast(Access.at(table, [picked(ids, [bag, *k], 11), column]), "float32")

        return cast(reduced(how, [length], row), dtype)

    return gather([6, width], element)


def edge_dots(new, width=37):
    x, ends = whole(new, 9, width), new.indices(2, 21, below=9)

    def term(edge, k):
        return apply("multiply", *(Access.at(x, [picked(ends, [n, edge], 9), *k]) for n in (0, 1)))

    return gather([21], lambda edge: reduced("add", [width], partial(term, edge)))


def product(new, rows, depth, columns, is_transposed=False):
    x = whole(new, rows, depth)
    y = whole(new, *(columns, depth)[:: 1 if is_transposed else -1])
    bias = whole(new, columns)

    def element(row, column):
        def term(k):
            right = Access.at(y, [column, *k][:: 1 if is_transposed else -1])
            return apply("multiply", Access.at(x, [row, *k]), right)

        return apply("add", reduced("add", [depth], term), Access.at(bias, [column]))

    return gather([rows, columns], element)


def product_by_group(new, rows, depth, columns, is_transposed=False, groups=5, below=None):
    """Each row picks its matrix and its bias."""
    x, picks = whole(new, rows, depth), new.indices(rows, below=below or 5)
    y = whole(new, groups, *(columns, depth)[:: 1 if is_transposed else -1])
    bias = whole(new, groups, columns)

    def element(row, column):
        group = picked(picks, [row], groups)

        def term(k):
            right = Access.at(y, [group, *[column, *k][:: 1 if is_transposed else -1]])
            return apply("multiply", Access.at(x, [row, *k]), right)

        return apply("add", reduced("add", [depth], term), Access.at(bias, [group, column]))

    return gather([rows, columns], element)


def padded_and_counted(new):
    x = new.values(3, 20, special=True)

    def element(row, column):
        inside = Access.at(x, [row, checked(column - 7, 20, False, Outside.SKIP)])
        return apply(
            "where", apply("less", integer(column), integer(row + 30)), inside, number(1, "float32")
        )

    return gather([3, 41], element)


def only_padding(new):
    """One guard misses in every iteration, as for a window that lies beside its image."""
    x, y = new.values(3, 1, 41), new.values(41)

    def element(row, column):
        beside = Access.at(x, [row, checked(-1, 1, False, Outside.SKIP), column])
        return apply("add", beside, Access.at(y, [column]))

    return gather([3, 41], element)


def wrapping(new, dtype):
    x, y, ids = new.values(7, 19, dtype=dtype), new.values(19, dtype=dtype), new.indices(5, below=7)

    def element(at, column):
        a, b = Access.at(x, [picked(ids, [at], 7), column]), Access.at(y, [column])
        mixed = apply("subtract", apply("multiply", a, b), apply("abs", a))
        return apply("less", cast(mixed, "int8"), cast(apply("add", a, a), "int8"))

    return gather([5, 19], element)


def summed_functions(new, names):
    x = new.given(np.abs(new.random.standard_normal(40)).astype("float32"))
    terms = lambda at: (apply(name, Access.at(x, [at])) for name in names)  # noqa: E731
    return gather([40], lambda at: reduce(partial(apply, "add"), terms(at)))


def computed_index(new, reach=3):
    x, f = new.values(6, 18), new.given(np.linspace(-reach, reach - 0.1, 10, dtype="float32"))

    def element(at, column):
        doubled = apply("multiply", Access.at(f, [at]), number(2, "float32"))
        return Access.at(x, [checked(Computed(cast(apply("floor", doubled), "int64")), 6), column])

    return gather([10, 18], element)


def weighted_heads(new):
    x, out, w = whole(new, 8, 4, 16), whole(new, 8, 4, 16), whole(new, 30, 4, dtype="float16")
    src, dst = new.indices(30, below=8), new.indices(30, below=8)
    edge, head, k = loops = loops_over([30, 4, 16])
    weight = cast(Access.at(w, [edge, head]), "float32")
    body = apply("multiply", Access.at(x, [picked(src, [edge], 8), head, k]), weight)
    target = Access.at(Result(out.shape, "float32"), [picked(dst, [edge], 8), head, k])
    return Scatter(out.shape, loops, body, target, out, "add")


def scattered_bags(new):
    pooled, out = bags(new), whole(new, 4, 70)
    bag, column = pooled.loops
    row = picked(new.indices(6, below=4), [bag], 4)
    target = Access.at(Result(out.shape, "float32"), [row, column])
    return replace(Scatter(out.shape, pooled.loops, pooled.body, target, out), reduction="max")


def segments(new, how="add", width=70, dtype="float32", edges=(0, 3, 3, 4, 19, 20), below=11):
    table, ids = whole(new, 11, width, dtype=dtype), new.indices(20, below=below)
    count, edges = len(edges) - 1, new.given(np.array(edges))
    base = whole(new, count, width, dtype=dtype)

    def element(segment, column):
        def items(j):
            return [Access.at(table, [picked(ids, [j], 11), column])]

        start, bounds = (
            Access.at(base, [segment, column]),
            [Load(edges, segment + x) for x in (0, 1)],
        )
        return folded(reducing(how, dtype, False), [start], 20, items, bounds)[0]

    return gather([count, width], element)


def checked_offsets(new, edges):
    edges = new.given(np.array(edges))

    def element(at):
        guard = Coordinate(Load(edges, at), Load(edges, at + 1) + 1, False, Outside.DISORDER)
        return Access(Offsets(), guard, (guard,))

    return gather([edges.shape[0] - 1], element)


def along(axis, counter, other):
    return [counter, other][:: 1 if axis == 0 else -1]


def positions_of_maxima(new, axis, length=75):
    shape = along(axis, length, 19)
    x = new.values(*shape, special=True)
    nothing = number(-np.inf, "float32"), number(2**31 - 1, "int32")

    def element(other):
        def items(j):
            return [Access.at(x, along(axis, j, other)), cast(integer(j), "int32")]

        return folded(extreme_with_position("max", "float32", "int32"), nothing, length, items)[1]

    return gather([19], element)


def running_sums(new, axis, length=37, may_reorder=True, dtype="float32"):
    x = whole(new, *along(axis, length, 21), dtype=dtype)

    def element(*loops):
        def items(j):
            return [Access.at(x, along(axis, j, loops[1 - axis]))]

        how, bounds = reducing("add", dtype, may_reorder), [0, loops[axis] + 1]
        [total] = folded(how, [number(0, dtype)], length, items, bounds)
        return apply("subtract", total, Access.at(x, loops))

    return gather(x.shape, element)


def softmax_in_one_pass(new):
    x = new.given(new.random.standard_normal((3, 700)).astype("float32"))

    def element(row, column):
        def items(j):
            return [Access.at(x, [row, j]), number(1, "float32")]

        high, total = folded(exponential_sum("float32"), no_exponentials("float32"), 700, items)
        shifted = apply("subtract", Access.at(x, [row, column]), high)
        return apply("divide", apply("exp", shifted), total)

    return gather([3, 700], element)


_VALID = {
    "segment_sums": segments,
    "segment_maxima": partial(segments, how="max", dtype="bfloat16", width=150),
    "segment_numbers": partial(segments, how="mul", dtype="int32", width=1),
    "segment_symbolic": lambda new: segments(new, width=new.size(21)),
    "segment_wild_bounds": partial(segments, edges=(-(2**62), 7, 2, 2**62, 20, -1, 9)),
    "offsets_in_order": partial(checked_offsets, edges=(0, 2, 2, 9)),
    "argmax_of_rows": partial(positions_of_maxima, axis=1),
    "argmax_of_columns": partial(positions_of_maxima, axis=0),
    "argmax_symbolic": lambda new: positions_of_maxima(new, 1, new.size(3)),
    "scan_of_rows": partial(running_sums, axis=1),
    "scan_of_columns": partial(running_sums, axis=0, dtype="int64"),
    "scan_in_order": partial(running_sums, axis=1, may_reorder=False, dtype="float16"),
    "scan_symbolic": lambda new: running_sums(new, 1, new.size(33)),
    "bag_sums": bags,
    "bag_maxima": partial(bags, how="max", dtype="bfloat16"),
    "bag_symbolic": lambda new: bags(new, width=new.size(21), length=new.size(3)),
    "bag_empty": lambda new: bags(new, how="min", length=new.size(0)),
    "edge_dots": edge_dots,
    "edge_dots_symbolic": lambda new: edge_dots(new, new.size(70)),
    "product_direct": partial(product, rows=7, depth=9, columns=70),
    "product_packed": partial(product, rows=100, depth=9, columns=70, is_transposed=True),
    "product_dots": partial(product, rows=3, depth=100, columns=19, is_transposed=True),
    "product_symbolic": lambda new: product(new, new.size(7), new.size(5), new.size(67)),
    "by_group_direct": partial(product_by_group, rows=23, depth=9, columns=70),
    "by_group_packed": partial(product_by_group, rows=300, depth=9, columns=70, is_transposed=True),
    "by_group_dots": partial(product_by_group, rows=6, depth=100, columns=19, is_transposed=True),
    "by_group_mostly_unused": partial(product_by_group, rows=40, depth=9, columns=33, groups=50),
    "by_group_symbolic": lambda new: product_by_group(
        new, new.size(17), new.size(5), new.size(67), groups=new.size(5)
    ),
    "by_group_no_rows": lambda new: product_by_group(new, new.size(0), 9, 70),
    "padded_and_counted": padded_and_counted,
    "only_padding": only_padding,
    "wrapping_int32": partial(wrapping, dtype="int32"),
    "wrapping_uint8": partial(wrapping, dtype="uint8"),
    "roundings": partial(summed_functions, names=["floor", "ceil", "trunc", "rint", "abs"]),
    "computed_index": computed_index,
    "weighted_heads": weighted_heads,
    "scattered_bags": scattered_bags,
}
_FAULTY = {
    "segment_bad_index": partial(segments, below=14),
    "offsets_that_fall": partial(checked_offsets, edges=(0, 5, 2, 9)),
    "by_group_bad_index": partial(product_by_group, rows=60, depth=9, columns=70, below=7),
    "bag_bad_index": partial(bags, below=14),
    "computed_bad_index": partial(computed_index, reach=4),
}

FUSED_FAULTY = {name: make(recipe, name) for name, recipe in _FAULTY.items()}
FUSED = {name: make(recipe, name) for name, recipe in _VALID.items()} | FUSED_FAULTY

INEXACT = make(
    partial(summed_functions, names=["sqrt", *sorted(set(ELEMENTARY) - {"power", "atan2"})])
)
"""Its last bits depend on the device."""
