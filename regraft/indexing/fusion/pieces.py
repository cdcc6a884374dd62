"""Cutting a row where its addresses change course, as at the seams of a join or a padding.

Within a piece, the algebra proves each guard true or false and picks a side of each minimum.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from regraft.indexing.access import Access, Coordinate, Number
from regraft.indexing.integers.algebra import Atom, Index, Loop, atoms, is_fixed, stride_of
from regraft.indexing.integers.nonlinear import Extreme, Remainder
from regraft.indexing.integers.overflow import may_overflow
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.nests import likely_length
from regraft.indexing.operations import Operation
from regraft.indexing.scalars import (
    Apply,
    Scalar,
    accesses_in,
    at_iteration,
    folds_in,
    nodes,
    number,
    transformed,
)

_MOST_PIECES = 96
# Each piece has a copy of what follows the join. This many steps more are worth compiling.
_MOST_COPIED = 48


class Piece(NamedTuple):
    """The iterations of a row from `start`, under a `loop` of their own."""

    start: Index
    loop: Loop
    body: Scalar


def pieces_of(gather: Operation) -> list[Piece]:
    """A row in order. It stays whole if it has no seams, or if cutting makes too much code."""
    row, body = gather.loops[-1] if gather.loops else Loop(0, 1), gather.body
    whole = Piece(0, row, body)
    if any(row in each.free_loops for each in folds_in(body)):
        return [whole]
    done, pending = list[Piece](), [whole]
    while pending and len(done) + len(pending) <= _MOST_PIECES:
        piece = pending.pop()
        if (cut := next(_cuts(piece), None)) is None:
            done.append(piece)
        else:
            pending += [_part(piece, cut, piece.loop.extent), _part(piece, 0, cut)]
    is_small = sum(map(_steps, done)) <= _steps(whole) + _MOST_COPIED
    return done if is_small and not pending else [whole]


def _steps(piece: Piece) -> int:
    return sum(piece.loop in each.free_loops for each in nodes(piece.body))


def _cuts(piece: Piece) -> Iterator[Index]:
    """The counters at which something changes, and that provably leave a piece on each side."""
    loop, indices = piece.loop, (x for each in accesses_in(piece.body) for x in each.indices)
    for turn in (turn for atom in atoms(*indices) for turn in _turns(atom, loop)):
        stride = stride_of(turn, loop)
        rest = turn - stride * loop
        if stride == 0 or not isinstance(stride, int) or not is_fixed(rest) or may_overflow(turn):
            continue
        if isinstance(rest, int):
            cut: Index = -(rest // stride) if stride > 0 else rest // -stride + 1
        else:
            cut = -rest if stride == 1 else 0
        if cut not in (0, loop.extent) and at_most(0, cut) and at_most(cut, loop.extent):
            yield cut


def _turns(atom: Atom, loop: Loop) -> list[Index]:
    """`atom` changes course where one of these changes its sign."""
    if isinstance(atom, Coordinate):
        return [atom.index, atom.index - atom.size]
    if isinstance(atom, Extreme):
        return [atom.left - atom.right]
    if isinstance(atom, Remainder) and likely_length(loop.extent) < 2 * likely_length(atom.right):
        return [atom.left, atom.left - atom.right]
    return []


def _part(piece: Piece, begin: Index, end: Index) -> Piece:
    loop = replace(piece.loop, extent=end - begin)
    body = transformed(at_iteration(piece.body, {piece.loop: begin + loop}), decided)
    return Piece(piece.start + begin, loop, body)


def decided(node: Scalar) -> Scalar:
    """A read that always misses is zero, and a choice by a number is one of its sides."""
    if isinstance(node, Access) and any(map(_always_misses, node.guards)):
        return number(0, node.dtype)
    if isinstance(node, Apply) and node.function == "where":
        test, then, otherwise = node.operands
        if isinstance(test, Access) and isinstance(test.tensor, Number) and not test.guards:
            return then if test.tensor.value else otherwise
    return node


def _always_misses(guard: Coordinate) -> bool:
    if guard.wraps or may_overflow(guard.index):
        return False
    return at_most(guard.index, -1) or at_most(guard.size, guard.index)
