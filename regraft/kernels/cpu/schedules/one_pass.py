"""Schedules that write a scatter's base and its updates together, and so each element once."""

from dataclasses import replace

from regraft.indexing.analysis.dependence import index_loops, magnitude
from regraft.indexing.integers.algebra import Loop, linear_form, loops_in, product, stride_of, total
from regraft.indexing.integers.nonlinear import divide_simply, exact_quotient
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.nests import estimate
from regraft.indexing.operations import Scatter
from regraft.kernels.cpu.machine import LINE, Machine
from regraft.kernels.cpu.schedules.schedule import Columns, Schedule, Sweep
from regraft.kernels.elements import Element

# A shorter row costs less to write twice than to look up.
_SHORTEST_ROW = 2 * LINE
# With fewer planes, sorting a point takes longer than writing it.
_FEWEST_PLANES = 8


def in_one_pass(write: Scatter, plain: Schedule, machine: Machine) -> Schedule | None:
    """`plain` is the schedule that takes the steps of `write` one by one."""
    if not write.is_move or write.source.guards:
        return None
    inner: Sweep | Columns | None
    if stride_of(write.target.offset, plain.vector) == 1:
        inner = _sweep(write, plain.vector) if plain.width > 1 else None
    else:
        planes = (x for x in write.loops if x not in (*index_loops(write), *plain.colliding))
        inner = next(filter(None, (_columns(write, plane, machine) for plane in planes)), None)
    return None if inner is None else replace(plain, is_threaded=True, inner=inner)


def _sweep(write: Scatter, row: Loop) -> Sweep | None:
    is_short = estimate(row.extent) * Element(write.dtype).size < _SHORTEST_ROW
    if write.reduction != "update" or is_short:
        return None
    strides, origin = linear_form(write.target.offset - row)
    pitches = [magnitude(stride) or 0 for stride in strides.values()] or [product(write.shape)]
    for pitch in [*pitches, row.extent]:
        counts = [exact_quotient(stride, pitch) for stride in strides.values()]
        whole = [count for count in counts if count is not None]
        if len(whole) == len(counts) and at_most(row.extent, pitch):
            slot = total(part * count for part, count in zip(strides, whole, strict=True))
            return Sweep(origin, pitch, slot)
    return None


def _columns(write: Scatter, plane: Loop, machine: Machine) -> Columns | None:
    target, source = write.target.offset, write.source.offset
    width = stride_of(target, plane)
    if stride_of(source, plane) not in (0, 1) or estimate(plane.extent) < _FEWEST_PLANES:
        return None
    if not at_most(0, width) or estimate(width) * Element(write.dtype).size < machine.long_run:
        return None
    if (parts := divide_simply(target, width)) is None:
        return None
    groups = exact_quotient(product(write.shape), width * plane.extent)
    group, column = exact_quotient(parts[0] - plane, plane.extent), parts[1]
    if groups is None or group is None or plane in loops_in(group, column):
        return None
    return Columns(plane, groups, width, group, column)
