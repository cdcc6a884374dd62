"""Which kernels a scatter gets, by what may collide, by its sizes and by the device."""

from functools import partial

from tvm import tirx

from regraft.indexing.analysis.dependence import shows_base
from regraft.indexing.analysis.folds import independent_loops, scan_in
from regraft.indexing.integers.algebra import product
from regraft.indexing.nests import estimate
from regraft.indexing.operations import Operation, Scatter, as_scatter
from regraft.indexing.ordering import Ordering
from regraft.kernels.gpu.code import GpuCode, Strategy
from regraft.kernels.gpu.ordering import emit_ordering
from regraft.kernels.gpu.strategies.atomics import has_atomics_for, reduce_atomically
from regraft.kernels.gpu.strategies.collisions import Collisions
from regraft.kernels.gpu.strategies.direct import start_from_base, write_directly
from regraft.kernels.gpu.strategies.histograms import is_crowded, sum_by_block
from regraft.kernels.gpu.strategies.in_order import in_order, one_by_one
from regraft.kernels.gpu.strategies.inverse import Inverse, write_inverted
from regraft.kernels.gpu.strategies.last_writer import find_by_hashing, fits_a_tag
from regraft.kernels.gpu.strategies.pairwise import compare_pairwise, has_few_collisions
from regraft.kernels.gpu.vectors import widest_lanes
from regraft.kernels.settings import Settings

# Narrower accesses cannot keep up with a plain copy.
_MIN_INVERTED_BYTES = 4
# A table of owners is cheap beside the result if a row has so many elements,
# and cheaper than hashing if it has at most so many cells for each point.
_MIN_ROW_PER_OWNER = 8
_MAX_CELLS_PER_POINT = 8


def emit(code: GpuCode, operation: Operation, settings: Settings) -> str:
    """Emits the launches for `operation`, and says in a few words how they work."""
    if isinstance(operation, Ordering):
        return emit_ordering(code, operation)
    scatter = as_scatter(operation)
    if scan_in(operation):
        with code.each(independent_loops(operation)) as row:
            code.evaluator(row.scope).compute(operation)
        return "scan, with a thread for each row"
    collisions = Collisions.of(scatter)

    def over_the_base(write: Strategy) -> str:
        start_from_base(code, scatter)
        return f"{'copy' if scatter.copies_base else 'fill'}, then {write()}"

    write = partial(_write, code, collisions, settings.deterministic)
    if settings.in_place or not shows_base(scatter):
        return write()
    inverse = Inverse.of(collisions)
    if inverse is None or not _is_worth_inverting(code, inverse):
        return over_the_base(write)
    return code.choose(
        fits_a_tag(code, collisions),
        partial(write_inverted, code, inverse),
        partial(over_the_base, partial(one_by_one, code, collisions)),
    )


def _write(code: GpuCode, collisions: Collisions, deterministic: bool) -> str:
    scatter = collisions.scatter
    if not collisions.colliding:
        return write_directly(code, scatter)
    ordered = partial(in_order, code, collisions)
    if scatter.reduction == "update":
        return code.choose(
            has_few_collisions(code, collisions),
            partial(compare_pairwise, code, collisions),
            partial(_last_writer_wins, code, collisions) if code.device.has_atomics else ordered,
        )
    # Integers reach the same result in any order.
    if deterministic and code.element.is_float:
        return ordered()
    unordered = partial(_reduce_in_any_order, code, scatter)
    return code.choose(has_atomics_for(code, scatter), unordered, ordered)


def _reduce_in_any_order(code: GpuCode, scatter: Scatter) -> str:
    return code.choose(
        is_crowded(code, scatter),
        partial(sum_by_block, code, scatter),
        partial(reduce_atomically, code, scatter),
    )


def _last_writer_wins(code: GpuCode, collisions: Collisions) -> str:
    return code.choose(
        fits_a_tag(code, collisions),
        partial(find_by_hashing, code, collisions),
        partial(one_by_one, code, collisions),
    )


def _is_worth_inverting(code: GpuCode, inverse: Inverse) -> bool:
    collisions, scatter = inverse.collisions, inverse.collisions.scatter
    if collisions.colliding and scatter.reduction != "update":
        return False
    if code.element.size * widest_lanes(code, inverse.row_sizes) < _MIN_INVERTED_BYTES:
        return False
    if not collisions.points:
        return True
    return code.device.has_atomics and _is_worth_a_table(code, inverse)


def _is_worth_a_table(code: GpuCode, inverse: Inverse) -> bool:
    collisions, scatter = inverse.collisions, inverse.collisions.scatter
    cells = estimate(inverse.cells)
    is_table_cheap = cells * _MIN_ROW_PER_OWNER <= estimate(product(scatter.shape)) or (
        cells <= _MAX_CELLS_PER_POINT * estimate(collisions.point_count)
    )
    few = has_few_collisions(code, collisions) if collisions.colliding else tirx.const(True)
    needs_table_anyway = isinstance(few, tirx.IntImm) and not few.value
    written = estimate(scatter.iterations) * code.element.size
    saves_a_launch = written >= code.limits.bytes_per_launch
    return is_table_cheap and (needs_table_anyway or saves_a_launch)
