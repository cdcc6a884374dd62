"""Which kernels a scatter gets, by what may collide, by its sizes and by the device."""

from functools import partial

from tvm import tirx

from regraft.indexing.algebra import product
from regraft.indexing.dependence import shows_base
from regraft.indexing.nests import estimate
from regraft.indexing.operations import Operation, Scatter, as_scatter
from regraft.kernels.gpu.atomics import has_atomics_for, reduce_atomically
from regraft.kernels.gpu.collisions import Collisions
from regraft.kernels.gpu.electing import elect_by_hashing, fits_a_ballot
from regraft.kernels.gpu.histograms import is_crowded, sum_by_block
from regraft.kernels.gpu.ordering import in_order, one_by_one
from regraft.kernels.gpu.program import Program, Strategy
from regraft.kernels.gpu.pulling import Inverse, pull
from regraft.kernels.gpu.pushing import push, start_from_base
from regraft.kernels.gpu.scanning import has_few_rivals, scan
from regraft.kernels.gpu.vectors import widest_lanes
from regraft.kernels.settings import Settings

# Narrower accesses cannot keep up with a plain copy.
_MIN_PULLED_BYTES = 4
# A table of owners is cheap beside the result if a row has so many elements,
# and cheaper than hashing if it has at most so many cells for each point.
_MIN_ROW_PER_OWNER = 8
_MAX_CELLS_PER_POINT = 8


def emit(program: Program, operation: Operation, settings: Settings) -> str:
    scatter = as_scatter(operation)
    collisions = Collisions.of(scatter)

    def over_the_base(write: Strategy) -> str:
        start_from_base(program, scatter)
        return f"{'copy' if scatter.copies_base else 'fill'}, then {write()}"

    write = partial(_write, program, collisions, settings.deterministic)
    if settings.in_place or not shows_base(scatter):
        return write()
    inverse = Inverse.of(collisions)
    if inverse is None or not _is_worth_pulling(program, inverse):
        return over_the_base(write)
    return program.choose(
        fits_a_ballot(program, collisions),
        partial(pull, program, inverse),
        partial(over_the_base, partial(one_by_one, program, collisions)),
    )


def _write(program: Program, collisions: Collisions, deterministic: bool) -> str:
    scatter = collisions.scatter
    if not collisions.rivals:
        return push(program, scatter)
    ordered = partial(in_order, program, collisions)
    if scatter.reduction == "update":
        return program.choose(
            has_few_rivals(program, collisions),
            partial(scan, program, collisions),
            partial(_elect, program, collisions) if program.device.has_atomics else ordered,
        )
    # Integers reach the same result in any order.
    if deterministic and program.element.is_float:
        return ordered()
    unordered = partial(_reduce_in_any_order, program, scatter)
    return program.choose(has_atomics_for(program, scatter), unordered, ordered)


def _reduce_in_any_order(program: Program, scatter: Scatter) -> str:
    return program.choose(
        is_crowded(program, scatter),
        partial(sum_by_block, program, scatter),
        partial(reduce_atomically, program, scatter),
    )


def _elect(program: Program, collisions: Collisions) -> str:
    return program.choose(
        fits_a_ballot(program, collisions),
        partial(elect_by_hashing, program, collisions),
        partial(one_by_one, program, collisions),
    )


def _is_worth_pulling(program: Program, inverse: Inverse) -> bool:
    collisions, scatter = inverse.collisions, inverse.collisions.scatter
    if collisions.rivals and scatter.reduction != "update":
        return False
    if program.element.size * widest_lanes(program, inverse.row_sizes) < _MIN_PULLED_BYTES:
        return False
    if not collisions.points:
        return True
    return program.device.has_atomics and _is_worth_a_table(program, inverse)


def _is_worth_a_table(program: Program, inverse: Inverse) -> bool:
    collisions, scatter = inverse.collisions, inverse.collisions.scatter
    cells = estimate(inverse.cells)
    is_table_cheap = cells * _MIN_ROW_PER_OWNER <= estimate(product(scatter.shape)) or (
        cells <= _MAX_CELLS_PER_POINT * estimate(collisions.point_count)
    )
    few = has_few_rivals(program, collisions) if collisions.rivals else tirx.const(True)
    needs_election_anyway = isinstance(few, tirx.IntImm) and not few.value
    written = estimate(scatter.iterations) * program.element.size
    saves_a_launch = written >= program.limits.bytes_per_launch
    return is_table_cheap and (needs_election_anyway or saves_a_launch)
