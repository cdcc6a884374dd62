"""Turning a changed description into a value, if a kernel can work from it."""

from regraft.graph.value import Value
from regraft.indexing.composition import nests_coordinates
from regraft.indexing.nests import canonical, divides_a_loop
from regraft.indexing.operations import Operation
from regraft.matcher import require
from regraft.patterns.indexed import Indexed


def call(operation: Operation) -> Value:
    operation = canonical(operation)
    require(not nests_coordinates(operation), "one checked index would pick another")
    return Indexed(operation)


def no_slower(new: Operation, old: Operation) -> Value:
    """`new`, unless it has lost the contiguous rows of `old`."""
    new = canonical(new)
    require(
        divides_a_loop(old) or not divides_a_loop(new),
        "the view cuts across the axes that are indexed, so each address would need a division",
    )
    return call(new)
