"""Descriptions mean what NumPy means, whatever shape their loops are given."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from regraft.indexing.access import Access, Load, Operand, Result, checked, loops_over
from regraft.indexing.analysis.composition import Inverse, through
from regraft.indexing.analysis.dependence import colliding_loops
from regraft.indexing.analysis.tables import formula_for
from regraft.indexing.integers.algebra import Symbol
from regraft.indexing.operations import Scatter
from regraft.indexing.reference import Nest, evaluate
from regraft.indexing.storage.serial import from_json, to_json
from regraft.indexing.tensors import describe, keys

SEEDED = settings(max_examples=100, deadline=None, derandomize=True, database=None)


def operand(position, array):
    return Operand(position, array.shape, str(array.dtype))


def as_tuple(key):
    return key if isinstance(key, tuple) else (key,)


@SEEDED
@given(st.data())
def test_a_view_of_a_view(data):
    x = np.arange(48).reshape(data.draw(st.sampled_from([(48,), (6, 8), (2, 4, 6)])))
    first = as_tuple(data.draw(arrays.basic_indices(x.shape, allow_newaxis=True)))
    y = np.asarray(x[first]).reshape(-1)
    second = as_tuple(data.draw(arrays.basic_indices(y.shape)))
    inner, outer = (
        keys.select(operand(0, x), first).read(),
        keys.select(operand(1, y), second).read(),
    )
    both = replace(outer, body=through(outer.source, inner))
    np.testing.assert_array_equal(evaluate(both, {operand(0, x): x}), y[second])


@SEEDED
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(-6, 6)), min_size=1, max_size=3))
def test_loops_that_are_said_not_to_collide_do_not(nest):
    loops = loops_over(extent for extent, _ in nest)
    offset = 50 + sum(loop * stride for loop, (_, stride) in zip(loops, nest, strict=True))
    one = Operand(0, (), "int64")
    write = Scatter((100,), loops, Access(one, 0), Access(Result((100,), "int64"), offset), one)
    free = [loop for loop in loops if loop not in colliding_loops(write)]
    table = Nest(loops, {}, {})
    counters = zip(table.each(offset), *map(table.each, free), strict=True)
    assert len(set(counters)) == len(set(table.each(offset)))


@pytest.mark.parametrize(("length", "collides"), [(4, False), (5, True)])
def test_a_wrapping_window_meets_itself_if_it_is_longer_than_its_axis(length, collides):
    [loop] = loops_over([length])
    start, one = Operand(0, (), "int64"), Operand(1, (), "int64")
    target = Access.at(Result((4,), "int64"), [checked(Load(start, 0) + loop, 4)])
    assert bool(colliding_loops(Scatter((4,), (loop,), Access(one, 0), target, one))) == collides


def test_the_inverse_of_a_flipped_transpose():
    row, column = loops = loops_over([3, 4])
    access = Access.at(Operand(0, (4, 3), "int64"), [3 - column, row])
    assert Inverse.of(access, loops).counters(5) == {row: 2, column: 2}
    assert Inverse.of(Access.at(Operand(0, (5, 3), "int64"), [column, row]), loops) is None


@SEEDED
@given(arrays.arrays("int64", st.sampled_from([(4,), (6,), (2, 3)]), elements=st.integers(0, 3)))
def test_a_formula_gives_the_table(table):
    loops, tensor = loops_over(table.shape), operand(0, table)
    formula = formula_for(Load(tensor, Access.at(tensor, loops).offset), table)
    np.testing.assert_array_equal(Nest(loops, {tensor: table}, {}).each(formula), table.ravel())


def a_scatter():
    x, i = Operand(0, (Symbol("n"), 3), "float32"), Operand(2, (2,), "int32")
    return describe.take(x, i, 0).write(Operand(1, (2, 3), "float32"), "add")


FORMAT_1 = Path(__file__).with_name("format_1.json").read_text()


def test_a_stored_description_opens():
    stored = from_json(FORMAT_1)
    x, v, i = np.ones((4, 3), "float32"), np.ones((2, 3), "float32"), np.int32([-1, 3])
    inputs = dict(zip(stored.tensors, [x, v, i], strict=True))
    assert evaluate(stored, inputs, {stored.symbols[0]: 4})[:, 0].tolist() == [1, 1, 1, 3]
    assert from_json(to_json(a_scatter())) == stored


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match=r"format 4.*upgrade regraft"):
        from_json(FORMAT_1.replace('"format":1', '"format":4'))
