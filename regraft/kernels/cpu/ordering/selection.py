"""Finding a few candidates among which the k least keys of a row are, a block at a time.

The keys are dealt in turn into about 2k classes. If k of the classes have a minimum of at most t,
then no key above t is among the k least. Keys in random, rising or falling order leave about
1.5k candidates in the first block, and random ones ever fewer after it. No order takes more than
linear time.
"""

from dataclasses import dataclass

from tvm import tirx

from regraft.kernels.code import Expr
from regraft.kernels.cpu.counting import Team
from regraft.kernels.cpu.loops import Span, blocks, quotient
from regraft.kernels.cpu.ordering.bits import WORD, each_bit, first_bits, mask_of
from regraft.kernels.cpu.ordering.keys import Row, extremes, key_array
from regraft.kernels.cpu.scratch import Array, Scratch, Variable, type_to_count
from regraft.kernels.elements import Element, splat


@dataclass(frozen=True)
class Selection:
    """Each member of `team` searches a range of the row, with memory of its own."""

    team: Team
    keys: Array
    positions: Array
    """Where the candidates lie in the row, in order. `keys` has their keys."""
    counts: Array
    """How many candidates each member has found."""
    memory: Array
    """For each member, the minima of the classes and then the keys of a block."""
    classes: Expr
    block: Expr

    @staticmethod
    def new(row: Row, team: Team, scratch: Scratch) -> "Selection":
        code, keys, lanes = row.code, key_array(scratch, row.sort, row.length), row.machine.lanes
        classes = code.let("classes", blocks(2 * row.kept, lanes) * lanes)
        wanted = tirx.max(32 * classes, row.machine.cache // 4 // Element(keys.dtype).size)
        block = code.let("block", blocks(tirx.min(wanted, row.length), WORD) * WORD)
        positions = scratch.array("positions", type_to_count(row.sort.axis.extent), row.length)
        counts = scratch.array("counts", "int64", team.size)
        memory = key_array(scratch, row.sort, team.size * (2 * classes + block))
        return Selection(team, keys, positions, counts, memory, classes, block)

    def find(self, row: Row) -> Expr:
        """Fills in the candidates, and gives their number."""
        code = row.code
        with self.team.phase() as worker:
            share = worker.share(row.length, WORD).named(code, "share")
            own = self.memory.after(worker.number * (2 * self.classes + self.block))
            self.counts[worker.number] = self._search(row, share, own) - share.begin
        total = Variable(code, "total", self.counts[0])
        with self.team.others() as worker:
            first = code.let("first", worker.share(row.length, WORD).begin)
            with code.loop("candidate", self.counts[worker.number]) as at:
                for array in (self.keys, self.positions):
                    array[total.value] = array[first + at]
                total.value += 1
        return code.let("candidates", total.value)

    def _search(self, row: Row, share: Span, minima: Array) -> Expr:
        """Lists the candidates of `share` from its beginning on, and gives where they end."""
        code, keys, at = row.code, minima.after(self.classes), row.evaluator()
        end = Variable(code, "end", share.begin)
        self._fill_with_highest(minima, Span.below(self.classes))
        with share.in_blocks(code, "block", self.block) as block:
            row.store_keys(at, block, keys)
            self._lower(minima, keys, block.length, row.machine.lanes)
            self._collect(keys, block, self._threshold(minima, row.kept), row.kept, end)
        return end.value

    def _collect(
        self, keys: Array, block: Span, threshold: Expr, wanted: Expr, end: Variable
    ) -> None:
        """Appends the keys up to `threshold`. Once there are enough, a tie comes too late."""
        code, enough = keys.code, keys.code.let("enough", end.value + wanted)
        below = code.let("below", tirx.max(threshold, tirx.min_value(keys.dtype) + 1) - 1)
        with code.loop("word", blocks(block.length, WORD)) as word:
            first, limit = word * WORD, tirx.Select(end.value < enough, threshold, below)
            passing = mask_of(tirx.LE(keys.vector(first, WORD), splat(limit, WORD)))
            with each_bit(code, passing & first_bits(block.length - first)) as bit:
                self.keys[end.value] = keys[first + bit]
                self.positions[end.value] = block.begin + first + bit
                end.value += 1

    def _lower(self, minima: Array, keys: Array, count: Expr, lanes: int) -> None:
        """Takes `count` more keys into the minimum of each class."""
        code = keys.code
        turns = code.let("turns", blocks(count, self.classes))
        self._fill_with_highest(keys, Span(count, turns * self.classes))
        with code.loop("vector", quotient(self.classes, lanes)) as vector:
            least = Variable(code, "least", minima.vector(vector * lanes, lanes))
            with code.loop("turn", turns) as turn:
                dealt = keys.vector(turn * self.classes + vector * lanes, lanes)
                least.value = tirx.Min(least.value, dealt)
            minima[vector * lanes] = least.value

    def _threshold(self, minima: Array, wanted: Expr) -> Expr:
        """A key that `wanted` minima or a few more do not exceed, found by bisection."""
        code, classes = minima.code, Span.below(self.classes)
        low, high = (Variable(code, "bound", each) for each in extremes(minima, classes))
        with code.repeat_while(low.value < high.value):
            # The mean, rounded down, without an overflow.
            middle = code.let("middle", (low.value & high.value) + ((low.value ^ high.value) >> 1))
            found = Variable(code, "found", tirx.const(0, self.positions.dtype))
            with classes.each(code, "class") as each:
                found.value += (minima[each] <= middle).astype(self.positions.dtype)
            is_enough, is_too_many = found.value >= wanted, found.value > wanted + wanted // 4
            high.value = tirx.Select(is_enough, middle, high.value)
            low.value = tirx.Select(is_too_many, low.value, middle + 1)
        return code.let("threshold", high.value)

    @staticmethod
    def _fill_with_highest(keys: Array, span: Span) -> None:
        with span.each(keys.code, "item") as item:
            keys[item] = tirx.max_value(keys.dtype)
