"""The algebra's simplifications and proofs, against plain evaluation on random expressions."""

import itertools
import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from regraft.indexing.access import flatten, loops_over, unflatten
from regraft.indexing.integers.algebra import Loop, Symbol, substitute
from regraft.indexing.integers.nonlinear import divide, maximum, minimum, undo_divisions
from regraft.indexing.integers.proofs import at_most

N, SHIFT = Symbol("n"), Symbol("shift", is_size=False)
ROW, COLUMN = Loop(0, N), Loop(1, 4)
POINTS = [
    {N: n, SHIFT: shift, ROW: row, COLUMN: column}
    for n, shift, column in itertools.product([1, 2, 5], [-3, 0, 2], range(4))
    for row in range(n)
]
SEEDED = settings(max_examples=150, deadline=None, derandomize=True, database=None)

BINARY = [(each, each) for each in (operator.add, operator.sub, operator.mul)]
BINARY += [(minimum, min), (maximum, max)]


def leaf(index):
    return index, [point.get(index, index) for point in POINTS]


def combined(pair, left, right):
    return pair[0](left[0], right[0]), list(map(pair[1], left[1], right[1]))


def divided(half, left, right):
    values = [divmod(*pair)[half] for pair in zip(left[1], right[1], strict=True)]
    return divide(left[0], right[0])[half], values


divisors = st.sampled_from([2, 3, 4, 8, N]).map(leaf)
indices = st.recursive(
    (st.sampled_from([N, SHIFT, ROW, COLUMN]) | st.integers(-4, 8)).map(leaf),
    lambda inner: (
        st.builds(combined, st.sampled_from(BINARY), inner, inner)
        | st.builds(divided, st.sampled_from([0, 1]), inner, divisors)
    ),
    max_leaves=6,
)
"""An index, and its value at each point as Python's own arithmetic gives it."""


def values_of(index):
    return [substitute(index, point.get) for point in POINTS]


@SEEDED
@given(indices)
def test_simplification_keeps_values(index):
    assert values_of(undo_divisions(index[0])) == index[1]


@SEEDED
@given(indices, indices)
def test_what_is_proved_holds(small, large):
    holds = all(map(operator.le, small[1], large[1]))
    assert holds or not at_most(small[0], large[0])


def test_loop_bounds_are_used():
    assert at_most(4 * ROW + COLUMN, 4 * N - 1)
    assert not at_most(4 * ROW + COLUMN, 4 * N - 2)
    assert not at_most(0, SHIFT)


def test_unflatten_undoes_flatten_without_a_division():
    shape = (3, N, N + 1, 2)
    loops = loops_over(shape)
    assert unflatten(flatten(loops, shape), shape) == loops


def test_unflatten_agrees_with_numpy():
    assert unflatten(17, (2, 1, 3, 4)) == np.unravel_index(17, (2, 1, 3, 4))
