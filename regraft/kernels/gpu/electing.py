"""Set with many indices: atomics elect the last point for each row, and only that one writes.

A ballot is a point's number plus one, so that zero means nobody and the largest ballot wins.
"""

from dataclasses import dataclass

from tvm import tirx

from regraft.indexing.access import loops_over
from regraft.indexing.algebra import Index
from regraft.kernels.code import Buffer, Expr
from regraft.kernels.gpu.collisions import Collisions
from regraft.kernels.gpu.program import Piece, Program, address, load
from regraft.kernels.gpu.pushing import push

_POINT_BITS = 31
_SLOTS_PER_POINT = 2
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64


def fits_a_ballot(program: Program, collisions: Collisions) -> Expr:
    # From a plain comparison TVM would learn that a size is huge, and overflow in its analysis.
    return (program.scope.value(collisions.point_count).astype("int64") >> _POINT_BITS) <= 0


def ballot_of(point: Expr) -> Expr:
    return (point + 1).astype("uint32")


def cleared(program: Program, name: str, size: Index) -> Buffer:
    table = program.array(name, "uint32", size)
    with program.each(loops_over([size])) as piece:
        program.store(table, piece.number, _uint32(0))
    return table


def elect_by_hashing(program: Program, collisions: Collisions) -> str:
    """Three launches, whose time and memory depend on the indices and not on the tensor."""

    def has_won(piece: Piece) -> Expr:
        return box.has_won(piece.scope.value(collisions.point))

    with program.unless_empty(collisions.scatter.iterations):
        memory = cleared(program, "box", (_SLOTS_PER_POINT + 1) * collisions.point_count)
        box = _BallotBox(program, collisions, memory)
        with program.each(collisions.points) as piece:
            key = program.keep("key", collisions.key(program, piece.scope))
            with program.when(key >= 0):
                box.vote(key, ballot_of(piece.number))
        moved = push(program, collisions.scatter, keep=lambda grid, thread: has_won)
    return f"last writer elected in a hash table, {moved}"


@dataclass(frozen=True)
class _BallotBox:
    """`memory` holds a flag for each point that has lost, and then a hash table of ballots.

    A slot needs no key, since that can be computed again from the ballot in it.
    """

    program: Program
    collisions: Collisions
    memory: Buffer

    def has_won(self, point: Expr) -> Expr:
        return tirx.EQ(load(self.memory, point), _uint32(0))

    def vote(self, key: Expr, ballot: Expr) -> None:
        program, device = self.program, self.program.device
        count = self.collisions.point_count
        dtype = program.scope.width((_SLOTS_PER_POINT + 1) * count)
        first = program.scope.value(count).astype(dtype)
        slots = first * _SLOTS_PER_POINT
        home = tirx.truncmod(_hash(key), slots.astype("uint64"))
        slot = program.variable("slot", home.astype(dtype))
        is_searching = program.variable("is_searching", _uint32(1))
        with program.repeat_while(tirx.NE(is_searching.get(), _uint32(0))):
            place = address(self.memory, first + slot.get())
            holder = program.let("holder", device.compare_and_swap(place, _uint32(0), ballot))
            is_searching.set(holder)
            with program.when(tirx.NE(holder, _uint32(0))):
                held_key = self.collisions.key_of(program, holder.astype(dtype) - 1)
                with program.when(tirx.EQ(held_key, key)):
                    # Each meeting of two ballots has one loser, so all but the largest lose once.
                    loser = tirx.min(program.let("met", device.fetch_max(place, ballot)), ballot)
                    program.store(self.memory, loser.astype(dtype) - 1, _uint32(1))
                    is_searching.set(_uint32(0))
            following = slot.get() + 1
            slot.set(tirx.Select(following < slots, following, tirx.IntImm(dtype, 0)))


def _hash(key: Expr) -> Expr:
    """Keys are multiples of a row's length, so their high bits have to reach the low ones."""
    mixed = key.astype("uint64") * tirx.reinterpret("uint64", tirx.IntImm("int64", _GOLDEN_RATIO))
    return mixed ^ (mixed >> tirx.const(32, "uint64"))


def _uint32(number: int) -> Expr:
    return tirx.const(number, "uint32")
