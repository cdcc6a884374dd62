"""Reading and writing up to 16 bytes of a row with one instruction."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tvm import tirx

from regraft.indexing.access import Access, is_stored
from regraft.indexing.analysis.dependence import index_loops
from regraft.indexing.integers.algebra import Index, Loop, linear_form, stride_of
from regraft.indexing.integers.nonlinear import divide
from regraft.indexing.operations import Reduction, Scatter
from regraft.kernels.addressing import Scope, all_of
from regraft.kernels.code import Buffer, Expr
from regraft.kernels.gpu.code import GpuCode, load

Operands: TypeAlias = dict[Access, Buffer]


def row_sizes(scatter: Scatter, loops: Sequence[Loop]) -> list[Index]:
    """What a number of lanes has to divide, for the last of `loops` to run in aligned vectors."""
    if not loops or loops[-1] in index_loops(scatter) or scatter.body.height:
        return [1]
    row = loops[-1]
    steps = [stride_of(access.offset, row) for access in scatter.accesses]
    if steps[0] != 1 or any(step not in (0, 1) for step in steps):
        return [1]
    sizes = [row.extent]
    for access, step in zip(scatter.accesses, steps, strict=True):
        if step == 1:
            strides, start = linear_form(access.offset - row)
            sizes += [start, *strides.values()]
    return sizes


def widest_lanes(code: GpuCode, sizes: Iterable[Index], max_lanes: int = 16) -> int:
    """The most lanes that `sizes` allow, if the symbolic ones turn out to be multiples of it."""
    lanes = max(min(code.device.vector_bytes // code.element.size, max_lanes), 1)
    for size in sizes:
        while isinstance(left := divide(size, lanes)[1], int) and left:
            lanes //= 2
    return lanes


def by_alignment(
    code: GpuCode, sizes: Sequence[Index], emit: Callable[[int], None], max_lanes: int = 16
) -> str:
    """Call `emit` with the widest lanes, and also with one lane if symbols may spoil those."""
    widest = widest_lanes(code, sizes, max_lanes)
    remainders = dict.fromkeys(divide(size, widest)[1] for size in sizes)
    is_aligned = all_of(code.at_most(remainder, 0) for remainder in remainders)

    for can_use_widest in code.either(is_aligned):
        emit(widest if can_use_widest else 1)
    if widest == 1:
        return "elements"
    proviso = "" if isinstance(is_aligned, tirx.IntImm) else " if the sizes allow"
    return f"{widest * code.element.size}-byte vectors{proviso}"


@dataclass(frozen=True)
class Vectors:
    """Moves `lanes` elements at a time, along the last of `loops`, between memory and registers."""

    code: GpuCode
    loops: Sequence[Loop]
    lanes: int

    def new(self) -> Buffer:
        return self.code.local("value", self.code.element.storage, self.lanes)

    def elements(self, vector: Buffer) -> list[Expr]:
        return [load(vector, _int32(lane)) for lane in range(self.lanes)]

    def load(self, scope: Scope, access: Access, into: Buffer) -> None:
        """Read `access`, whose guards must hold."""
        buffer = scope.buffers[access.tensor]
        offset = self.code.keep("offset", scope.value(access.offset))
        if self.lanes == 1 or stride_of(access.offset, self.loops[-1]) == 1:
            self.code.store(into, self._whole, load(buffer, self._span(offset)))
        else:
            self._set(into, [self.code.let("element", load(buffer, offset))] * self.lanes)

    def read(self, scope: Scope, access: Access, is_wanted: Expr) -> Buffer:
        """Read `access`, or zeros if it is not wanted or a guard misses."""
        vector = self.new()
        self._set(vector, [tirx.const(0, self.code.element.storage)] * self.lanes)
        with self.code.when(tirx.all(is_wanted, scope.is_valid(access))):
            self.load(scope, access, vector)
        return vector

    def read_operands(self, scope: Scope, scatter: Scatter, is_wanted: Expr) -> Operands:
        """Reads ahead those of the body's operands that have the result's type."""
        reads = (x for x in scatter.reads if is_stored(x.tensor) and x.dtype == scatter.dtype)
        outside = (x for x in reads if x.free_loops <= set(scatter.loops))
        return {access: self.read(scope, access, is_wanted) for access in outside}

    def values(self, scope: Scope, scatter: Scatter, operands: Operands | None = None) -> Buffer:
        """The body in each lane, from `operands` if those have been read."""
        if operands is None:
            operands = self.read_operands(scope, scatter, tirx.const(True))
        if scatter.is_move:
            return operands[scatter.source]
        arithmetic, values = self.code.arithmetic, self.new()
        first, row = self.code.evaluator(scope), self.loops[-1:] if self.lanes > 1 else []
        for lane in range(self.lanes):
            at = first.given({loop: scope.value(loop) + lane for loop in row}) if lane else first
            for access, vector in operands.items():
                at.known[access] = arithmetic.loaded(self.elements(vector)[lane], access.dtype)
            self.code.store(values, _int32(lane), at.stored(scatter.body))
        return values

    def combine(self, reduction: Reduction, old: Buffer, new: Buffer) -> None:
        """Combines `new` into `old`."""
        if reduction == "update":
            self.code.store(old, self._whole, load(new, self._whole))
        else:
            combined = partial(self.code.element.combine, reduction)
            self._set(old, map(combined, self.elements(old), self.elements(new)))

    def store(self, scope: Scope, access: Access, vector: Buffer) -> None:
        place = self._span(self.code.keep("offset", scope.value(access.offset)))
        self.code.store(scope.buffers[access.tensor], place, load(vector, self._whole))

    def _set(self, vector: Buffer, elements: Iterable[Expr]) -> None:
        """Stores lane by lane, since TVM's CUDA for vectors of narrow types does not compile."""
        for lane, element in enumerate(elements):
            self.code.store(vector, _int32(lane), element)

    @property
    def _whole(self) -> Expr:
        return self._span(_int32(0))

    def _span(self, offset: Expr) -> Expr:
        if self.lanes == 1:
            return offset
        # TVM emits a vector access only where it sees for itself that the offset is aligned.
        aligned = (offset >> self.lanes.bit_length() - 1) * self.lanes
        return tirx.Ramp(aligned, tirx.IntImm(offset.ty, 1), self.lanes)


def _int32(number: int) -> Expr:
    return tirx.IntImm("int32", number)
