"""Descriptions at the edge of what a NumPy key can say."""

import pytest
from tvm import tirx

from regraft import patterns
from regraft.describing.indexed import Indexed
from regraft.indexing.access import Access, Coordinate, Load, Result, loops_over
from regraft.indexing.operations import Gather, Scatter
from regraft.indexing.scalars import apply
from regraft.matcher import Declined
from regraft.matcher.search import graphs_of
from tests.support import module

[(_, GRAPH)] = graphs_of(
    module(lambda x, i, n: (x, i, n), x=(9, 9), i=((4,), "int64"), n=(tirx.Var("n", "int64"),))
)
X, INDICES, STEP = GRAPH.result.operands[0].operands
ROW, COLUMN = LOOPS = loops_over([4, 3])
PICKED = Coordinate(Load(INDICES, ROW), 9)


def reading(*positions):
    return Gather((4, 3), LOOPS, Access.at(X, positions))


def writing(body):
    target = Access.at(Result((9, 9), "float32"), [PICKED, COLUMN])
    return Scatter((9, 9), LOOPS, body, target, X)


@pytest.mark.parametrize(
    ("operation", "because"),
    [
        (writing(apply("add", *(Access.at(X, x) for x in (LOOPS, LOOPS[::-1])))), "computes"),
        (writing(Access.at(X, [PICKED, COLUMN])), "checks more"),
        (Gather((4, 3), LOOPS, Access(X, COLUMN, (PICKED,))), "checks more"),
        (reading(ROW, 0), "repeats a slice"),
        (reading(COLUMN, PICKED), "another order"),
    ],
    ids=["arithmetic", "gathered values", "an idle index", "a broadcast", "a transpose"],
)
def test_no_key_says_it(operation, because):
    with pytest.raises(Declined, match=because):
        patterns.indexing(Indexed(operation))


@pytest.mark.parametrize(
    ("operation", "axes"),
    [
        (reading(ROW + COLUMN, 0), [0]),
        (reading(PICKED, ROW), [0, 1]),
        (Gather((4,), (ROW,), Access(X, ROW * STEP.shape[0])), [0]),
    ],
    ids=["windows", "an element of each row", "a symbolic step"],
)
def test_a_regular_position_that_is_no_slice(operation, axes):
    assert patterns.indexing(Indexed(operation)).indexed_axes == axes
