"""Reading a vector whose lanes lie close together, but not side by side.

That is so in resizing, padding and strided pooling. Two loads and two permutations then take the
place of a load for each lane. Whether the lanes are close enough is tested as the kernel runs.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tvm import tirx

from regraft.indexing.access import Access, Load, is_stored
from regraft.indexing.fusion.lanes import lane_stride
from regraft.indexing.fusion.unpacking import all_hold, can_be_unpacked, split_along, unpacked
from regraft.indexing.integers.algebra import Loop, atoms, loops_in, product
from regraft.kernels.addressing import all_of
from regraft.kernels.code import Buffer, Expr, first_lanes, int64
from regraft.kernels.cpu.elementary.registers import Register
from regraft.kernels.cpu.machine import Machine
from regraft.kernels.cpu.support import instruction
from regraft.kernels.elements import Element, reinterpret, splat

if TYPE_CHECKING:
    from regraft.kernels.cpu.evaluation.vectors import Vectors

_PERMUTED_LANES = (8, 16)
_FAR = 2**30


def may_fit_a_window(access: Access, loop: Loop, width: int, machine: Machine) -> bool:
    """Whether to try. Loaded indices are mostly scattered, unless several rows share them."""
    if not machine.permutes or min(width, machine.lanes) not in _PERMUTED_LANES:
        return False
    if (
        Element(access.dtype).size != 4
        or not is_stored(access.tensor)
        or not can_be_unpacked(access)
    ):
        return False
    if (stride := lane_stride(access.offset, loop, width)) is not None:
        return bool(access.guards) and stride in (-2, -1, 2)  # LLVM sees to the others.
    shared, varying = split_along(access.offset, loop)
    loads = [atom for atom in atoms(varying) if isinstance(atom, Load)]
    return not loads or (bool(loops_in(shared)) and loops_in(*loads) <= {loop})


def read_window(at: "Vectors", access: Access) -> Expr:
    """The vector of `access`, in the form that memory holds."""
    assert at.lanes is not None
    code, loop, width = at.code, at.lanes.loop, at.lanes.width
    own_guards = [guard for guard in access.guards if loop in loops_in(guard)]
    holds = at.existing(at.value(all_hold(own_guards, loop)), tirx.const(False), "bool")
    mask, lanes = Register(at.arithmetic, splat(holds, width)), min(width, at.machine.lanes)
    start, offsets, are_even = _addresses(at, access, loop, width)
    buffer, size = at.scope.buffers[access.tensor], at.scope.value(product(access.tensor.shape))
    result = code.array_of("window", Element(access.dtype).zero(width))
    shared_guards = (at.scope.is_inside(x) for x in access.guards if x not in own_guards)
    for _ in code.provided(all_of(shared_guards)):
        for first in range(0, width, lanes):
            window = _Window(buffer, start, *(_part(x, first, lanes) for x in (offsets, mask)))
            values = window.read(size, are_even)
            code.store(result, tirx.Ramp(int64(first), int64(1), lanes), values)
    return at.arithmetic.keep(tirx.BufferLoad(result, [first_lanes(width)]))


def _addresses(
    at: "Vectors", access: Access, loop: Loop, width: int
) -> tuple[Expr, Register, bool]:
    """A place in the tensor, each lane's offset from there, and whether those are constants."""
    stride = lane_stride(access.offset, loop, width)
    if isinstance(stride, int):
        shared = access.offset
        offsets = tirx.Ramp(tirx.const(0, "int32"), tirx.const(stride, "int32"), width)
    else:
        size, (shared, varying) = product(access.tensor.shape), split_along(access.offset, loop)
        dtype = "int32" if isinstance(size, int) and size < _FAR else "int64"
        offsets = splat(at.value(unpacked(varying, loop, dtype)), width)
    start = at.code.let("start", at.scope.value(shared))
    return start, Register(at.arithmetic, at.arithmetic.keep(offsets)), isinstance(stride, int)


@dataclass(frozen=True)
class _Window:
    """One register of the elements at `start + offsets`, with zeros outside `mask`."""

    buffer: Buffer
    start: Expr
    offsets: Register
    mask: Register

    def read(self, size: Expr, are_even: bool) -> Expr:
        steps, lanes = self.offsets.steps, self.offsets.lanes
        wanted = self.offsets if are_even else self.offsets.where(self.mask, _FAR)
        lowest = tirx.call_llvm_pure_intrin(wanted.dtype, "llvm.vector.reduce.smin", wanted.value)
        lowest = steps.keep(lowest)
        places = Register(steps, instruction("sub", wanted.value, splat(lowest, lanes)))
        places = places if are_even else places.where(self.mask, 0)
        first = steps.code.let("first", self.start + lowest.astype("int64"))
        is_far = ((places < 0) | (places > 2 * lanes - 1)).any()
        result = steps.code.local("lanes", str(self.buffer.dtype), lanes)
        with steps.code.when(tirx.all(tirx.Not(is_far), first >= 0, first + 2 * lanes <= size)):
            steps.code.store(result, first_lanes(lanes), self._permuted(first, places))
        with steps.code.otherwise():
            steps.code.store(result, first_lanes(lanes), self._lane_by_lane())
        return tirx.BufferLoad(result, [first_lanes(lanes)])

    def _permuted(self, first: Expr, places: Register) -> Expr:
        lanes, places = places.lanes, places.astype("int32")
        halves = (tirx.Ramp(first + at, int64(1), lanes) for at in (0, lanes))
        low, high = (_chosen(tirx.BufferLoad(self.buffer, [half]), places) for half in halves)
        bits = low.where(places < lanes, high).where(self.mask, 0)
        return reinterpret(str(self.buffer.dtype), bits.value)

    def _lane_by_lane(self) -> Expr:
        code, lanes = self.offsets.steps.code, self.offsets.lanes
        offsets = code.array_of("offsets", self.offsets.astype("int64").value)
        is_read = code.array_of("is_read", self.mask.astype("uint8").value)
        values = code.array_of("values", Element(str(self.buffer.dtype)).zero(lanes))
        with code.loop("lane", lanes) as lane, code.when(is_read[lane] != 0):
            code.store(values, lane, self.buffer[self.start + offsets[lane]])
        return tirx.BufferLoad(values, [first_lanes(lanes)])


def _part(vector: Register, first: int, count: int) -> Register:
    if count == vector.lanes:
        return vector
    lanes = [tirx.const(first + at, "int32") for at in range(count)]
    return vector.step(lambda whole: tirx.Shuffle([whole], lanes), vector)


def _chosen(table: Expr, places: Register) -> Register:
    """Places count modulo the number of lanes."""
    return places.step(lambda at: instruction("permute", reinterpret("int32", table), at), places)
