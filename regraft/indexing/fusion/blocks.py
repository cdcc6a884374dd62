"""The parts of a gather that run in vectors down its columns, though not along its rows."""

from collections.abc import Iterator
from typing import NamedTuple

from regraft.indexing.fusion.lanes import is_regular
from regraft.indexing.fusion.processor import processor
from regraft.indexing.integers.algebra import Loop
from regraft.indexing.nests import likely_length
from regraft.indexing.operations import Operation
from regraft.indexing.scalars import Apply, Scalar, accesses_in

_SHORTEST = 8


class Blocking(NamedTuple):
    """The `transposed` parts of a body read memory in order along `row`."""

    row: Loop
    transposed: tuple[Scalar, ...]


def blocking_of(gather: Operation) -> Blocking | None:
    """A loop along which all the reads are contiguous that are not so along the last."""
    if (
        len(gather.loops) < 2
        or gather.body.height
        or likely_length(gather.loops[-1].extent) < _SHORTEST
    ):
        return None
    *outer, column = gather.loops
    irregular = [each for each in gather.reads if not is_regular(each, column, processor().lanes)]
    for row in reversed(outer) if irregular else ():
        are_contiguous = (
            row in x.free_loops and is_regular(x, row, processor().lanes) for x in irregular
        )
        if likely_length(row.extent) >= _SHORTEST and all(are_contiguous):
            return Blocking(row, tuple(dict.fromkeys(_parts(gather.body, row, column))))
    return None


def _parts(node: Scalar, row: Loop, column: Loop) -> Iterator[Scalar]:
    """The largest parts of `node` that suit `row` and do not suit `column`."""
    reads = accesses_in(node)
    if all(is_regular(each, column, processor().lanes) for each in reads):
        return
    is_tuple = isinstance(node, Apply) and node.function == "tuple"
    if is_tuple or not all(is_regular(each, row, processor().lanes) for each in reads):
        for operand in node.operands:
            yield from _parts(operand, row, column)
    else:
        yield node
