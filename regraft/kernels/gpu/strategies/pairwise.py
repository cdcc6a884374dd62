"""Assignment with few indices, in one launch: each block looks for later writes to its rows."""

from collections.abc import Callable
from functools import partial

from tvm import tirx

from regraft.indexing.access import extents, flatten
from regraft.indexing.integers.algebra import Index, Loop
from regraft.indexing.integers.nonlinear import divide, maximum, minimum
from regraft.kernels.code import Expr
from regraft.kernels.gpu.code import GpuCode, Grid, Piece, Thread, count_of, load
from regraft.kernels.gpu.strategies.collisions import Collisions
from regraft.kernels.gpu.strategies.direct import write_directly
from regraft.kernels.gpu.vectors import row_sizes, widest_lanes

# This many comparisons hide behind the memory traffic of one piece.
_FREE_COMPARISONS = 4


def has_few_collisions(code: GpuCode, collisions: Collisions) -> Expr:
    """Whether comparing every pair of points in a group is faster than building a hash table."""
    outer, row = _outer_and_row(collisions)
    limits, colliding = code.limits, count_of(collisions.colliding)
    lanes = widest_lanes(code, row_sizes(collisions.scatter, row))
    rows, row_pieces = count_of(outer), maximum(divide(count_of(row), lanes)[0], 1)
    in_block = minimum(rows, _rows_in_tile(limits.threads, row_pieces))
    budget = limits.comparisons_per_launch + _FREE_COMPARISONS * rows * row_pieces
    return tirx.all(
        code.at_most(in_block * colliding, limits.serial_steps * limits.threads),
        code.at_most(rows * colliding, budget),
    )


def compare_pairwise(code: GpuCode, collisions: Collisions) -> str:
    outer, row = _outer_and_row(collisions)
    keep = partial(_find_overwritten_rows, code, collisions)
    moved = write_directly(code, collisions.scatter, outer + row, keep)
    return f"duplicates found in the same launch, {moved}"


def _outer_and_row(collisions: Collisions) -> tuple[tuple[Loop, ...], tuple[Loop, ...]]:
    """The outer and the inner loops. Windows go inside, unless that would spoil coalescing."""
    loops = collisions.scatter.loops
    if loops[-1] in collisions.windows:
        return collisions.points, collisions.windows
    return loops, ()


def _rows_in_tile(tile: int, row_pieces: Index) -> Index:
    """How many rows a block can touch."""
    if isinstance(row_pieces, int) and (tile % row_pieces == 0 or row_pieces % tile == 0):
        return max(tile // row_pieces, 1)
    return minimum(divide(tile - 1, row_pieces)[0] + 2, tile)


def _find_overwritten_rows(
    code: GpuCode, collisions: Collisions, grid: Grid, thread: Thread
) -> Callable[[Piece], Expr]:
    """Compare each row of this block with the rest of its group. The result is in shared memory."""
    outer, row = _outer_and_row(collisions)
    colliding, value = collisions.colliding, code.scope.value
    row_pieces = maximum(grid.pieces_in(row), 1)
    rows = minimum(_rows_in_tile(grid.tile, row_pieces), count_of(outer))
    first_row = tirx.truncdiv(thread.block * grid.tile, value(row_pieces))

    most_rows = rows if isinstance(rows, int) else grid.tile
    is_last = code.array("is_last", "int32", most_rows, "shared")
    with code.together("row", rows, thread) as place:
        code.store(is_last, place, tirx.const(1, "int32"))
    code.barrier()
    pairs = (Loop.named("row", rows), Loop.named("rival", count_of(colliding)))
    with code.together("pair", count_of(pairs), thread) as pair:
        place, write = map(code.at(code.scope, pairs, pair).value, pairs)
        our_row = tirx.min(first_row + place, value(count_of(outer) - 1))
        ours = code.at(code.scope, outer, our_row)
        theirs = code.at(ours, colliding, write)
        keys = [code.keep("key", collisions.key(code, scope)) for scope in (ours, theirs)]
        is_later = write > ours.value(flatten(colliding, extents(colliding)))
        with code.when(tirx.all(is_later, tirx.EQ(*keys))):
            code.store(is_last, place, tirx.const(0, "int32"))
    code.barrier()

    def is_kept(piece: Piece) -> Expr:
        return load(is_last, tirx.truncdiv(piece.number, value(row_pieces)) - first_row).equal(1)

    return is_kept
