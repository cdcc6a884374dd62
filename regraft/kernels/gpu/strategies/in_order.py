"""Collisions resolved in index order, without atomics: bit for bit what NumPy gives."""

from functools import partial

from tvm import tirx

from regraft.kernels.gpu.code import GpuCode, count_of
from regraft.kernels.gpu.ordering.merging import merge_sort
from regraft.kernels.gpu.strategies.collisions import Collisions
from regraft.kernels.gpu.strategies.direct import write_alone
from regraft.kernels.gpu.vectors import Vectors, by_alignment, row_sizes


def in_order(code: GpuCode, collisions: Collisions) -> str:
    limits = code.limits
    independent = count_of(collisions.groups + collisions.windows)
    is_parallel_enough = tirx.any(
        code.at_most(count_of(collisions.colliding), limits.serial_steps),
        code.at_most(limits.resident_threads, independent),
    )
    return code.choose(
        is_parallel_enough,
        lambda: one_by_one(code, collisions),
        lambda: _sort_and_fold(code, collisions),
    )


def one_by_one(code: GpuCode, collisions: Collisions) -> str:
    """One launch, in which each thread goes through all the writes to its own columns."""
    scatter, colliding = collisions.scatter, collisions.colliding
    loops = [loop for loop in scatter.loops if loop not in colliding]

    def launch(lanes: int) -> None:
        vectors, count = Vectors(code, loops, lanes), code.scope.value(count_of(colliding))
        with code.each(loops, lanes) as piece, code.steps("write", count) as write:
            scope = code.with_indices(code.at(piece.scope, colliding, write), scatter.indices)
            with code.when(scope.is_valid(scatter.target)):
                write_alone(vectors, scope, scatter, vectors.values(scope, scatter))

    return f"indices taken in order, {by_alignment(code, row_sizes(scatter, loops), launch)}"


def _sort_and_fold(code: GpuCode, collisions: Collisions) -> str:
    """Sort the points by row. The first point of each row then folds all of them into it."""
    scatter = collisions.scatter
    loops = (*collisions.points, *collisions.windows)

    def fold(lanes: int) -> None:
        vectors = Vectors(code, loops, lanes)
        with code.each(loops, lanes) as piece:
            first = piece.scope.value(collisions.point).astype(points.count.ty)
            key = code.let("key", points.key(first))
            is_first = tirx.any(first <= 0, points.key(tirx.max(first - 1, 0)) < key)
            with code.when(tirx.all(key >= 0, is_first)):
                end = points.first_not(code, lambda other: other <= key, first + 1, points.count)
                row = code.at(piece.scope, collisions.points, points.number(first))
                total, row = vectors.new(), code.with_indices(row, scatter.target.indices)
                vectors.load(row, scatter.target, total)
                with code.steps("write", end - first) as write:
                    point = code.let("point", points.number(first + write))
                    scope = code.at(piece.scope, collisions.points, point)
                    scope = code.with_indices(scope, scatter.indices)
                    vectors.combine(scatter.reduction, total, vectors.values(scope, scatter))
                vectors.store(row, scatter.target, total)

    with code.unless_empty(scatter.iterations):
        row_of = partial(collisions.key, code)
        points = merge_sort(code, [], collisions.points, row_of, collisions.key_type)
        moved = by_alignment(code, row_sizes(scatter, loops) if collisions.windows else [1], fold)
    return f"indices sorted, {moved}"
