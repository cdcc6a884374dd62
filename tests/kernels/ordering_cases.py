"""Sorts and groupings with inputs, for every back end to run against the reference."""

from functools import partial

import numpy as np

from regraft.indexing.access import Access, Coordinate, Load, Offsets, Outside, loops_over
from regraft.indexing.ordering import Group
from regraft.indexing.scalars import apply, number
from tests.kernels.cases import Inputs, make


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
ORDERINGS = {name: make(recipe, name) for name, recipe in _GROUPS.items()}
