"""Sorts and groupings with inputs, for every back end to run against the reference."""

from functools import partial

import numpy as np

from regraft.indexing.access import Access, Coordinate, Load, Offsets, Outside, loops_over
from regraft.indexing.ordering import Group, Sort
from regraft.indexing.scalars import apply, number, reduced
from tests.kernels.cases import DTYPES, Inputs, make


def group_by(keys, count):
    loops = loops_over(keys.shape)
    return Group.of(loops, Access.at(keys, loops), count)


def random_groups(inputs: Inputs, items, count, dtype="int64", is_symbolic=False):
    """Some keys lie on either side of the groups."""
    keys = inputs.random.integers(-2, count + 2, items).astype(dtype)
    if is_symbolic:
        return group_by(inputs.given(keys, [inputs.size(items)]), inputs.size(count))
    return group_by(inputs.given(keys), count)


def sorted_groups(inputs: Inputs, swapped=None):
    keys = np.sort(inputs.random.integers(0, 700, 2500))
    if swapped:
        keys[swapped] = 0
    return group_by(inputs.given(keys), 800)


def guarded_groups(inputs: Inputs, outside=Outside.FAULT, low=-9, below=9):
    [i] = loops_over([70])
    coordinate = Coordinate(Load(inputs.indices(70, below=below, low=low), i), 9, True, outside)
    return Group.of([i], Access(Offsets(), coordinate, (coordinate,)), 9)


def computed_groups(inputs: Inputs):
    """The keys are read across their rows, and the iterations are numbered as they are read."""
    i, j = loops = loops_over([21, inputs.size(19)])
    keys = inputs.indices(j.extent, 21, below=40, dtype="int32")
    return Group.of(loops, apply("add", Access.at(keys, [j, i]), number(7, "int32")), 30)


def huge_keys(inputs: Inputs, dtype):
    """Cut down to 32 bits, each would be the key of a group."""
    keys = np.array([2**32 + 1, 1, 2**63, 0, 2**63 + 1], "uint64")
    return group_by(inputs.given(keys.view(dtype)), 2)


_GROUPS = {
    "group": partial(random_groups, items=3000, count=37),
    "more_groups_than_keys": partial(random_groups, items=20, count=500, dtype="int16"),
    "one_key": partial(random_groups, items=1, count=3),
    "no_keys": partial(random_groups, items=0, count=3),
    "no_groups": partial(random_groups, items=5, count=0),
    "symbolic_group": partial(random_groups, items=900, count=11, is_symbolic=True),
    "symbolic_no_keys": partial(random_groups, items=0, count=11, is_symbolic=True),
    "symbolic_no_groups": partial(random_groups, items=9, count=0, is_symbolic=True),
    "sorted_keys": sorted_groups,
    "sorted_but_for_one": partial(sorted_groups, swapped=1025),
    "sorted_but_for_the_last": partial(sorted_groups, swapped=-1),
    "wrapped_keys": guarded_groups,
    "skipped_keys": partial(guarded_groups, outside=Outside.SKIP, low=-20, below=20),
    "bad_key": partial(guarded_groups, below=12),
    "computed_keys": computed_groups,
    "huge_signed_keys": partial(huge_keys, dtype="int64"),
    "huge_unsigned_keys": partial(huge_keys, dtype="uint64"),
}


def sort_of(keys, kept=None, descending=False):
    loops = loops_over(keys.shape)
    kept = keys.shape[-1] if kept is None else kept
    return Sort.of(loops, Access.at(keys, loops), kept, descending)


def random_sort(inputs: Inputs, shape, kept=None, descending=False, dtype="float32"):
    return sort_of(inputs.values(*shape, dtype=dtype, special=True), kept, descending)


def symbolic_sort(inputs: Inputs, shape, kept=None, dtype="float32"):
    sizes = [inputs.size(each) for each in shape]
    return random_sort(inputs, sizes, None if kept is None else inputs.size(kept), True, dtype)


def patterned_sort(inputs: Inputs, kept=None, dtype="int64"):
    """Rows that rise, fall or stay level, that have a period, and that lie at the type's limits."""
    ramp, limits = np.arange(3000), np.iinfo(dtype)
    ends = [limits.min, limits.min + 1, limits.max - 1, limits.max]
    rows = [
        ramp,
        -ramp,
        0 * ramp,
        ramp % 16,
        -ramp // 2,
        np.full(3000, limits.max),
        np.resize(ends, 3000),
    ]
    return sort_of(inputs.given(np.array(rows, dtype)), kept)


def nearest(inputs: Inputs):
    """The keys are sums of integers, and so the same in any order."""
    queries, points = (inputs.indices(count, 3, below=50, dtype="int32") for count in (5, 333))
    i, j = loops = loops_over([5, 333])

    def square(along):
        step = apply("subtract", Access.at(queries, [i, *along]), Access.at(points, [j, *along]))
        return apply("multiply", step, step)

    return Sort.of(loops, reduced("add", [3], square), 7)


def gathered_keys(inputs: Inputs, below=40):
    table, ids = inputs.values(40), inputs.indices(90, 2, 3, below=below, low=-40)
    i, j, k = loops = loops_over([2, 3, 90])
    place = Coordinate(Load(ids, 6 * k + 3 * i + j), 40)
    return Sort.of(loops, Access(table, place, (place,)), 4, descending=True)


_SORTS = {
    "one_element": partial(random_sort, shape=[1]),
    "short_rows": partial(random_sort, shape=[5, 3, 7]),
    "best_of_short_rows": partial(random_sort, shape=[9, 50], kept=2, descending=True),
    "long_rows": partial(random_sort, shape=[5, 700], descending=True),
    "one_long_row": partial(random_sort, shape=[5001]),
    "wide_keys": partial(random_sort, shape=[2, 1500], dtype="float64"),
    "best_of_rows": partial(random_sort, shape=[6, 2111], kept=9),
    "best_of_one_row": partial(random_sort, shape=[9000], kept=100, descending=True),
    "most_of_a_row": partial(random_sort, shape=[800], kept=401),
    "flags": partial(random_sort, shape=[2, 1000], dtype="bool"),
    "first_flags": partial(random_sort, shape=[5, 777], kept=100, descending=True, dtype="bool"),
    "patterns": patterned_sort,
    "best_of_patterns": partial(patterned_sort, kept=5),
    "best_of_narrow_patterns": partial(patterned_sort, kept=20, dtype="int32"),
    "nearest": nearest,
    "gathered_keys": gathered_keys,
    "bad_index_of_a_key": partial(gathered_keys, below=42),
}
ORDERINGS = {name: make(recipe, name) for name, recipe in (_GROUPS | _SORTS).items()}
TYPED = {
    f"{dtype}_{kept}": make(
        partial(random_sort, shape=[2, 400], kept=kept, descending=bool(kept), dtype=dtype)
    )
    for dtype in DTYPES
    for kept in (None, 6)
}
SHAPES = [(0, 5), (5, 0), (1, 1), (1, 64), (7, 65), (2, 257), (1, 4100), (6, 1030)]


def of_any_size(keeps_all: bool, dtype: str):
    """Cases of one symbolic description, which therefore share a kernel."""
    for shape in SHAPES:
        for kept in [None] if keeps_all else {min(each, shape[1]) for each in (0, 1, 40, 4000)}:
            yield make(partial(symbolic_sort, shape=shape, kept=kept, dtype=dtype))
