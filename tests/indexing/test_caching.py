"""Remembered results are the ones that would be computed, and hold on to nothing."""

import gc
import weakref

from regraft.indexing.access import Load, Operand, checked
from regraft.indexing.caching import sharing_results
from regraft.indexing.integers.algebra import Loop, Symbol, linear_form
from regraft.indexing.integers.nonlinear import divide
from regraft.indexing.integers.proofs import at_most


def test_what_holds_of_a_size_is_not_taken_for_an_equal_symbol_that_may_be_negative():
    size, signed = Symbol("n"), Symbol("n", is_size=False)
    with sharing_results():
        for n in (size, signed, size):
            assert at_most(0, 2 * n + 1) == n.is_size
            assert at_most(Loop(0, n), 2 * n) == n.is_size


def test_shared_results_let_go_of_their_tensors():
    tensor = Operand(0, (4,), "int64")
    alive = weakref.ref(tensor)
    with sharing_results():
        offset = 8 * checked(Load(tensor, Loop(0, 4)), 16) + Loop(1, 8)
        assert divide(offset, 8) is divide(offset, 8)
    del tensor, offset
    gc.collect()
    assert alive() is None


def test_a_linear_form_is_the_callers_to_change():
    row, column = Loop(0, 4), Loop(1, 8)
    offset = 8 * row + column + 3
    linear_form(offset)[0].clear()
    assert linear_form(offset) == ({row: 8, column: 1}, 3)
