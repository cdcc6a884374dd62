"""The schedule for a scatter or a plain gather: steps, each of which moves one row."""

from dataclasses import dataclass, replace
from functools import cached_property

from regraft.indexing.access import Access, Coordinate, Load, extents, is_stored
from regraft.indexing.analysis.dependence import index_loops
from regraft.indexing.integers.algebra import (
    Index,
    Loop,
    atoms,
    linear_form,
    loops_in,
    product,
    stride_of,
    total,
)
from regraft.indexing.nests import estimate
from regraft.indexing.operations import Scatter
from regraft.kernels.cpu.machine import LINE, Machine
from regraft.kernels.cpu.schedules.schedule import Schedule, Sharing, Steps
from regraft.kernels.elements import Element

# Finding a row takes about as long as moving this many bytes.
_BYTES_PER_STEP = 16
# A core overlaps the misses of single elements by itself, in a tensor of up to this many caches.
_OVERLAPPED = 4


@dataclass(frozen=True)
class MoveScheduler:
    write: Scatter
    colliding: tuple[Loop, ...]
    """Found while the guards still said how far each index can reach."""
    machine: Machine

    def work(self, copied: Index) -> Index:
        """How many bytes could be copied in the time that it takes, with `copied` of the base."""
        # Each step of a body takes about as long as moving its result.
        elements = self.write.iterations * self.write.body.size + copied
        return product(extents(self._steps)) * _BYTES_PER_STEP + elements * self._element_size

    def small(self) -> Schedule:
        """One plain loop nest, which is also quick to compile."""
        write, row = self.write, self._row
        is_read_in_order = not write.is_move or stride_of(write.source.offset, row) in (0, 1)
        is_in_lines = is_read_in_order and stride_of(write.target.offset, row) == 1
        width = LINE // self._element_size if is_in_lines else 1
        return Schedule(self._steps, False, row, width, Steps(self._bands), self.colliding)

    def large(self, may_stream: bool = True) -> Schedule:
        plain, sharing = self.small(), self._sharing
        prefetched = self._unforeseeable(skips_steps=sharing is Sharing.OWNERS)
        streams = may_stream and plain.width > 1 and self.write.reduction == "update"
        steps = Steps(self._bands, sharing, prefetched, self._transposes, streams)
        return replace(plain, is_threaded=sharing is not Sharing.NONE, inner=steps)

    def on_copies(self) -> Schedule | None:
        """For integers that only one thread could combine otherwise: they may come in any order."""
        is_exact = "int" in self.write.dtype and self.write.reduction != "update"
        if not is_exact or self._sharing is not Sharing.NONE:
            return None
        steps = Steps(self._bands, Sharing.COPIES)
        return replace(self.small(), is_threaded=True, inner=steps, colliding=())

    @property
    def _element_size(self) -> int:
        return Element(self.write.dtype).size

    @cached_property
    def _windows(self) -> set[Loop]:
        """The loops that only step each address by a stride."""
        return set(self.write.loops).difference(index_loops(self.write))

    @cached_property
    def _row(self) -> Loop:
        """The innermost loop if it is a window. Otherwise rows are single elements."""
        loops = self.write.loops
        return loops[-1] if loops and loops[-1] in self._windows else Loop(len(loops), 1)

    @cached_property
    def _bands(self) -> tuple[Loop, ...]:
        """The loop that cuts a row of the target in pieces, as a weight for each head does."""
        if self.write.is_move or len(self.write.loops) < 3:
            return ()
        band = self.write.loops[-2]
        is_adjacent = stride_of(self.write.target.offset, band) == self._row.extent != 1
        return (band,) if is_adjacent and band in self._windows - {*self.colliding} else ()

    @cached_property
    def _steps(self) -> tuple[Loop, ...]:
        """The loops around the row and its bands; at least one."""
        around = tuple(x for x in self.write.loops if x not in (*self._bands, self._row))
        return around or (Loop(self._row.position + 1, 1),)

    @property
    def _sharing(self) -> Sharing:
        if not self.colliding:
            return Sharing.RANGES
        # Every owner reads every index, which costs more than moving a short row. And rows that
        # may overlap in part have no one owner.
        width = estimate(product(extents([*self._bands, self._row])))
        if width * self._element_size >= LINE and self._row not in self.colliding:
            return Sharing.OWNERS
        return Sharing.NONE if self.write.loops[0] in self.colliding else Sharing.RANGES

    @property
    def _transposes(self) -> bool:
        """Whether single elements are read from lines that an outer loop will come back for."""
        *outer, inner = self._steps
        if self._row.extent != 1 or set(outer) & set(self.colliding):
            return False
        offset = self.write.reads[0].offset
        return inner in loops_in(offset) and any(stride_of(offset, loop) == 1 for loop in outer)

    def _unforeseeable(self, skips_steps: bool) -> tuple[Access, ...]:
        """The accesses that would keep a step waiting, since the hardware cannot foresee them."""
        write, row = self.write, self._row
        reads = [x for x in write.reads if is_stored(x.tensor) and x.free_loops <= {*write.loops}]
        is_long = estimate(row.extent) * self._element_size >= self.machine.long_run
        if is_long and write.reduction == "update":  # Nothing waits for a run of stores.
            return tuple(filter(self._jumps, reads))
        if not skips_steps:
            return tuple(filter(self._jumps, (write.target, *reads)))
        rows = (x for x in reads if row in x.free_loops or x == write.body or self._jumps(x))
        return write.target, *rows

    def _jumps(self, access: Access) -> bool:
        """Whether an index that each step reads anew can move `access` out of the cache."""
        size = product(access.tensor.shape)
        span = total(
            part.size * stride if isinstance(part, Coordinate) else size
            for part, stride in linear_form(access.offset)[0].items()
            if self._steps[-1] in loops_in(*(x for x in atoms(part) if isinstance(x, Load)))
        )
        is_lone_move = self._row.extent == 1 and self.write.reduction == "update"
        room = self.machine.cache * (_OVERLAPPED if is_lone_move else 1)
        return not self._fits(size, room) and not self._fits(span, self.machine.batch)

    def _fits(self, elements: Index, room: int) -> bool:
        return isinstance(elements, int) and abs(elements) * self._element_size <= room
