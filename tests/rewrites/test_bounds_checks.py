"""No rewrite loses a bounds check, and no write is made after the operation that fails."""

import numpy as np
import pytest
import torch

import regraft
from tests.frontends.programs import Function

TABLE = torch.arange(12.0).reshape(4, 3)
GOOD, BAD = torch.tensor([1, 2, 0]), torch.tensor([6, 2, 0])


def model_of(function, *inputs, **options):
    return regraft.Model(torch.export.export(Function(function), inputs), **options)


def put_back(x, i):
    x = x.clone()
    x[i] = x[i]
    return x


def overwritten(x, i):
    x = x * 2
    x[i] = 1
    x[:] = 5
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i][1:],
        lambda x, i: x[i].exp()[-1] + 1,
        lambda x, i: x.index_copy(0, torch.tensor([0, 1]), x[i][1:]),
        lambda x, i: torch.zeros_like(x[i]),
        lambda x, i: (x[i], x + 1)[1],
        put_back,
        overwritten,
    ],
    ids=["sliced", "fused", "written", "only its shape", "unused", "put back", "overwritten"],
)
def test_an_index_is_checked_although_its_row_is_not_needed(function):
    model = model_of(function, TABLE, GOOD)
    torch.testing.assert_close(model(TABLE, GOOD), function(TABLE, GOOD))
    with pytest.raises(IndexError, match="index 6 is out of bounds"):
        model(TABLE, BAD)


def test_a_part_of_each_row_is_still_read_by_one_kernel():
    program = torch.export.export(Function(lambda x, i: x[i][:, 1:] * 2), (TABLE, GOOD))
    report = regraft.explain(regraft.from_torch(program), "cpu")
    assert {"absorb_result_view", "fuse_into_users"} <= set(report.rules_fired)


def read_then_mark(combine):
    def function(table, marks, i):
        rows = table[i]
        marks[i] = 2
        return combine(rows, marks)

    return function


def write_then_mark(table, marks, i):
    old = table.clone()
    table[i] = 0
    marks[i] = 2
    return old * marks.sum()


def divide_then_mark(table, marks, i):
    quotients = 12 // (i - 6)
    marks[i] = 2
    return quotients


@pytest.mark.parametrize(
    "function",
    [
        read_then_mark(lambda rows, marks: rows),
        read_then_mark(lambda rows, marks: rows.T * 2),
        read_then_mark(lambda rows, marks: rows + marks[:3]),
        write_then_mark,
        divide_then_mark,
    ],
    ids=["returned", "fused", "fused with the write's result", "old value read later", "division"],
)
def test_nothing_is_written_after_the_operation_that_fails(function):
    model, marks = model_of(function, TABLE.clone(), torch.zeros(8), GOOD), torch.zeros(8)
    with pytest.raises((IndexError, RuntimeError)):
        model(TABLE.clone(), marks, BAD)
    assert not marks.any()
    expected = function(TABLE.clone(), torch.zeros(8), GOOD)
    torch.testing.assert_close(model(TABLE.clone(), marks, GOOD), expected)
    np.testing.assert_array_equal(marks, [2, 2, 2, 0, 0, 0, 0, 0])
