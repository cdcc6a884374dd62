"""Sorting booleans, as `nonzero` does: a bit for each key, and then the positions of the bits."""

from dataclasses import dataclass

from tvm import tirx

from regraft.kernels.code import Expr
from regraft.kernels.cpu.counting import Team
from regraft.kernels.cpu.loops import Span, Worker, blocks
from regraft.kernels.cpu.ordering.bits import WORD, count_bits, each_bit, first_bits, mask_of
from regraft.kernels.cpu.ordering.keys import Row
from regraft.kernels.cpu.scratch import Array, Scratch, Variable
from regraft.kernels.elements import splat


@dataclass(frozen=True)
class Partition:
    """The memory for partitioning a row, of which each member of `team` takes a range."""

    team: Team
    masks: Array
    """Which keys have the value that comes first."""
    counts: Array
    """How many of those lie before each member's range, and how many there are."""

    @staticmethod
    def new(row: Row, team: Team, scratch: Scratch) -> "Partition":
        masks = scratch.array("masks", "uint64", blocks(row.length, WORD))
        return Partition(team, masks, scratch.array("counts", "int64", team.size + 1))

    def emit(self, row: Row) -> None:
        code, counts = row.code, self.counts
        with self.team.phase() as worker:
            counts[worker.number + 1] = self._store_masks(row, self._share(row, worker))
        counts[0] = 0
        with code.loop("member", self.team.size) as member:
            counts[member + 1] += counts[member]
        with self.team.phase() as worker:
            share, before = self._share(row, worker), counts[worker.number]
            self._list(row, share, before, is_first=True)
            self._list(row, share, counts[self.team.size] + share.begin - before, is_first=False)

    def _share(self, row: Row, worker: Worker) -> Span:
        return worker.share(row.length, WORD).named(row.code, "share")

    def _store_masks(self, row: Row, share: Span) -> Expr:
        """Stores a bit for each key of `share`, and returns how many of them are set."""
        code, sort, total = row.code, row.sort, Variable(row.code, "total", 0)
        for vector in row.evaluator().each_vector(sort.axis, share, WORD):
            flags, first = splat(vector.value(sort.body), WORD), vector.scope.value(sort.axis)
            mask = mask_of(flags if sort.descending else tirx.Not(flags))
            mask = code.let("mask", mask & first_bits(share.end - first))
            self.masks[first // WORD] = mask
            total.value += count_bits(mask)
        return total.value

    def _list(self, row: Row, share: Span, start: Expr, is_first: bool) -> None:
        """Writes the kept positions of one of the two values, from `start` on."""
        code, place = row.code, Variable(row.code, "place", start)
        with code.when(place.value < row.kept), share.in_blocks(code, "word", WORD) as word:
            mask = self.masks[word.begin // WORD]
            mask = mask if is_first else tirx.bitwise_not(mask) & first_bits(word.length)
            with code.when(tirx.all(count_bits(mask) >= WORD, place.value + WORD <= row.kept)):
                with code.loop("bit", WORD) as bit:  # This one becomes vector code.
                    row.result[place.value + bit] = word.begin + bit
                place.value += WORD
            with code.otherwise(), each_bit(code, mask) as bit, code.when(place.value < row.kept):
                row.result[place.value] = word.begin + bit
                place.value += 1
