"""Assignment with many indices: atomics find the last point for each row, and only that one writes.

A tag is a point's number plus one, so that zero means nobody and the largest tag wins.

Atomics on one address queue up, and padding or a mask sends most points to one row. So points are
taken last to first, and one gives up without an atomic if its warp or the table has a larger tag.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from regraft.indexing.access import loops_over
from regraft.indexing.integers.algebra import Index
from regraft.kernels.code import Buffer, Expr
from regraft.kernels.gpu.code import GpuCode, Piece, address, load
from regraft.kernels.gpu.strategies.collisions import Collisions
from regraft.kernels.gpu.strategies.direct import write_directly

_POINT_BITS = 31
_SLOTS_PER_POINT = 2
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64


def fits_a_tag(code: GpuCode, collisions: Collisions) -> Expr:
    """Whether the points are few enough for a tag of 32 bits."""
    # From a plain comparison TVM would learn that a size is huge, and overflow in its analysis.
    return (code.scope.value(collisions.point_count).astype("int64") >> _POINT_BITS) <= 0


def tag_of(point: Expr) -> Expr:
    return (point + 1).astype("uint32")


@contextmanager
def last_to_first(code: GpuCode, collisions: Collisions) -> Iterator[Expr]:
    """A launch with one thread for each point, which is given by its number."""
    with code.each(loops_over([collisions.point_count])) as piece:
        yield code.keep("point", code.scope.value(collisions.point_count - 1) - piece.number)


def cleared(code: GpuCode, name: str, size: Index) -> Buffer:
    table = code.array(name, "uint32", size)
    with code.each(loops_over([size])) as piece:
        code.store(table, piece.number, _uint32(0))
    return table


def find_by_hashing(code: GpuCode, collisions: Collisions) -> str:
    """Clears a hash table, finds the last writers in it, and writes: three launches.

    Their time and memory depend on the number of indices, and not on the size of the tensor.
    """

    def has_won(piece: Piece) -> Expr:
        return writers.has_won(piece.scope.value(collisions.point))

    with code.unless_empty(collisions.scatter.iterations):
        memory = cleared(code, "writers", (_SLOTS_PER_POINT + 1) * collisions.point_count)
        writers = _LastWriters(code, collisions, memory)
        with last_to_first(code, collisions) as point:
            key = collisions.key_of(code, point)
            with code.when(key >= 0):
                with code.when(code.device.is_first_in_warp(key)):
                    writers.record(key, tag_of(point))
                with code.otherwise():
                    writers.mark_lost(point)
        moved = write_directly(code, collisions.scatter, keep=lambda grid, thread: has_won)
    return f"last writer found in a hash table, {moved}"


@dataclass(frozen=True)
class _LastWriters:
    """`memory` holds a flag for each point that has lost, and then a hash table of tags.

    A slot needs no key, since that can be computed again from the tag in it.
    """

    code: GpuCode
    collisions: Collisions
    memory: Buffer

    def has_won(self, point: Expr) -> Expr:
        return tirx.EQ(load(self.memory, point), _uint32(0))

    def mark_lost(self, point: Expr) -> None:
        self.code.store(self.memory, point, _uint32(1))

    def record(self, key: Expr, tag: Expr) -> None:
        code, device = self.code, self.code.device
        count = self.collisions.point_count
        dtype = code.scope.width((_SLOTS_PER_POINT + 1) * count)
        first = code.scope.value(count).astype(dtype)
        slots = first * _SLOTS_PER_POINT
        home = tirx.truncmod(_hash(key), slots.astype("uint64"))
        slot = code.variable("slot", home.astype(dtype))
        is_searching = code.variable("is_searching", _uint32(1))
        with code.repeat_while(tirx.NE(is_searching.get(), _uint32(0))):
            place = address(self.memory, first + slot.get())
            seen = code.variable("seen", device.peek(place, "uint32"))
            with code.when(tirx.EQ(seen.get(), _uint32(0))):
                seen.set(device.compare_and_swap(place, _uint32(0), tag))
            holder = code.let("holder", seen.get())
            is_searching.set(holder)
            with code.when(tirx.NE(holder, _uint32(0))):
                held_key = self.collisions.key_of(code, holder.astype(dtype) - 1)
                with code.when(tirx.EQ(held_key, key)):
                    with code.when(holder < tag):
                        seen.set(device.fetch_max(place, tag))
                    # Each meeting of two tags has one loser, so all but the largest lose once.
                    self.mark_lost(tirx.min(seen.get(), tag).astype(dtype) - 1)
                    is_searching.set(_uint32(0))
            following = slot.get() + 1
            slot.set(tirx.Select(following < slots, following, tirx.IntImm(dtype, 0)))


def _hash(key: Expr) -> Expr:
    """Mixes a key's high bits into its low ones, since keys are multiples of a row's length."""
    mixed = key.astype("uint64") * tirx.reinterpret("uint64", tirx.IntImm("int64", _GOLDEN_RATIO))
    return mixed ^ (mixed >> tirx.const(32, "uint64"))


def _uint32(number: int) -> Expr:
    return tirx.const(number, "uint32")
