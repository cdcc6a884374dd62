"""A stable radix sort, from the lowest digit up, of words that hold a key above its index.

Only the bits of `key - least key` are sorted, so small integers take few passes whatever their
type. If those bits do not fit beside the index, the next round loads the higher ones.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from regraft.indexing.integers.algebra import Index
from regraft.kernels.code import Expr, int64
from regraft.kernels.cpu.counting import Counters, Team
from regraft.kernels.cpu.loops import Span, blocks
from regraft.kernels.cpu.ordering.bits import WORD, bit_length, unsigned
from regraft.kernels.cpu.ordering.keys import extremes
from regraft.kernels.cpu.scratch import Array, Scratch, Variable, type_to_count
from regraft.kernels.cpu.support import instruction

# The counters of a longer digit, and the lines that it writes to, would not stay in the cache.
_LONGEST_DIGIT = 11


@contextmanager
def order_by_radix(
    team: Team, keys: Array, count: Expr, most: Index
) -> Iterator[Callable[[Expr], Expr]]:
    """Sorts `count <= most` keys. Yields a function from a sorted position to its key's index."""
    code, counting = team.code, type_to_count(most)
    with Scratch(code) as scratch:
        least, greatest = _range(team, keys, count, scratch)
        key_bits = code.let("key_bits", bit_length(_difference(greatest, least)))
        words = _Words(
            team,
            count,
            code.let("index_bits", bit_length(unsigned(count))),
            scratch.array("words", "uint64", 2 * count),
            Variable(code, "half", 0),
            Counters.new(team, scratch, 2**_LONGEST_DIGIT, counting),
        )
        words.fill(lambda place: place, lambda index: _difference(keys[index], least))
        words.sort(key_bits)
        if keys.dtype == "int64" or counting == "int64":
            with Span(int64(1), blocks(key_bits, words.room)).each(code, "round") as number:
                done = code.let("done", number * words.room)
                words.fill(
                    words.indices(), lambda at: _difference(keys[at], least) >> unsigned(done)
                )
                words.sort(key_bits - done)
        yield words.indices()


def _range(team: Team, keys: Array, count: Expr, scratch: Scratch) -> tuple[Expr, Expr]:
    if team.is_alone:
        return extremes(keys, Span.below(count))
    found = scratch.array("extremes", keys.dtype, 2 * team.size)
    with team.phase() as worker:
        share = worker.share(count).named(team.code, "share")
        pair = extremes(keys, share)
        for at, key in enumerate(pair):
            found[2 * worker.number + at] = tirx.Select(share.length > 0, key, keys[0])
    return extremes(found, Span.below(2 * team.size))


def _difference(key: Expr, least: Expr) -> Expr:
    difference = instruction("sub", key.astype("int64"), least.astype("int64"))
    return tirx.reinterpret("uint64", difference)


@dataclass(frozen=True)
class _Words:
    """`count` words, which each pass moves from one half of `memory` to the other."""

    team: Team
    count: Expr
    index_bits: Expr
    memory: Array
    start: Variable
    counters: Counters

    @property
    def room(self) -> Expr:
        """How many bits of a key a word holds."""
        return WORD - self.index_bits

    def indices(self) -> Callable[[Expr], Expr]:
        words, mask = self.memory.after(self.start.value), (int64(1) << self.index_bits) - 1
        return lambda place: (words[place] & unsigned(mask)).astype("int64")

    def fill(self, index_at: Callable[[Expr], Expr], bits_of: Callable[[Expr], Expr]) -> None:
        words = self.memory.after(self.start.value)
        with self.team.each(self.count) as place:
            index = self.team.code.let("index", index_at(place))
            words[place] = bits_of(index) << unsigned(self.index_bits) | unsigned(index)

    def sort(self, bits: Expr) -> None:
        """Sorts by the low `bits` of the keys, in digits with fewer values than there are words."""
        code, bits = self.team.code, tirx.min(bits, self.room)
        longest = tirx.max(tirx.min(self.index_bits - 1, int64(_LONGEST_DIGIT)), int64(1))
        passes = code.let("passes", blocks(bits, longest))
        digit = code.let("digit", blocks(bits, passes))
        buckets = code.let("buckets", int64(1) << digit)
        with code.loop("pass", passes) as done:
            self._pass(code.let("shift", self.index_bits + done * digit), buckets)

    def _pass(self, shift: Expr, buckets: Expr) -> None:
        source = self.memory.after(self.start.value)
        self.start.value = self.count - self.start.value

        def digit(place: Expr) -> Expr:
            return (source[place] >> unsigned(shift) & unsigned(buckets - 1)).astype("int64")

        self.counters.count(self.count, buckets, digit)
        self.counters.accumulate(buckets)
        target = self.memory.after(self.start.value)
        self.counters.deal(self.count, lambda place: (digit(place), source[place]), target)
