"""Which kernels a scatter gets, by what may collide, by its sizes and by the device."""

from functools import partial

from tvm import tirx

from regraft.indexing.access import Access, Result, extents, flatten
from regraft.indexing.algebra import product
from regraft.indexing.dependence import is_bijective
from regraft.indexing.nests import estimate
from regraft.indexing.operations import Operation, Scatter
from regraft.kernels.code import Expr
from regraft.kernels.gpu.atomics import has_atomics_for, reduce_atomically
from regraft.kernels.gpu.collisions import Collisions
from regraft.kernels.gpu.electing import MAX_POINTS, elect_by_hashing
from regraft.kernels.gpu.ordering import in_order, one_by_one
from regraft.kernels.gpu.program import Program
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
    scatter = _as_scatter(operation)
    collisions = Collisions.of(scatter)

    def over_the_base() -> str:
        start_from_base(program, scatter)
        return f"{'copy' if scatter.copies_base else 'fill'}, then {write()}"

    write = partial(_write, program, collisions, settings.deterministic)
    if settings.in_place or not _shows_base(scatter):
        return write()
    inverse = Inverse.of(collisions)
    if inverse is None or not _is_worth_pulling(program, inverse):
        return over_the_base()
    return program.choose(
        _can_elect(program, collisions), partial(pull, program, inverse), over_the_base
    )


def _as_scatter(operation: Operation) -> Scatter:
    """A gather is a scatter that writes its result from start to end."""
    if isinstance(operation, Scatter):
        return operation
    shape, loops = operation.shape, operation.loops
    target = Access(Result(shape, operation.dtype), flatten(loops, extents(loops)))
    return Scatter(shape, loops, operation.source, target, None, distinct=True)


def _shows_base(scatter: Scatter) -> bool:
    is_covered = scatter.reduction == "update" and is_bijective(scatter.target, scatter.loops)
    return scatter.base is not None and not is_covered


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
    atomically = partial(reduce_atomically, program, scatter)
    return program.choose(has_atomics_for(program, scatter), atomically, ordered)


def _elect(program: Program, collisions: Collisions) -> str:
    return program.choose(
        _can_elect(program, collisions),
        partial(elect_by_hashing, program, collisions),
        partial(one_by_one, program, collisions),
    )


def _can_elect(program: Program, collisions: Collisions) -> Expr:
    return program.at_most(collisions.point_count, MAX_POINTS)


def _is_worth_pulling(program: Program, inverse: Inverse) -> bool:
    collisions, scatter = inverse.collisions, inverse.collisions.scatter
    size = program.element.size
    if collisions.rivals and scatter.reduction != "update":
        return False
    if size * widest_lanes(program, inverse.row_sizes) < _MIN_PULLED_BYTES:
        return False
    if not collisions.points:
        return True
    cells = estimate(inverse.cells)
    is_table_cheap = cells * _MIN_ROW_PER_OWNER <= estimate(product(scatter.shape)) or (
        cells <= _MAX_CELLS_PER_POINT * estimate(collisions.point_count)
    )
    few = has_few_rivals(program, collisions) if collisions.rivals else tirx.const(True)
    needs_election_anyway = isinstance(few, tirx.IntImm) and not few.value
    saves_a_launch = estimate(scatter.iterations) * size >= program.limits.bytes_per_launch
    return (
        program.device.has_atomics and is_table_cheap and (needs_election_anyway or saves_a_launch)
    )
