"""The shape of the tile of a product's results that stays in registers."""

from dataclasses import dataclass

from regraft.indexing.integers.algebra import Index
from regraft.indexing.nests import likely_length
from regraft.kernels.cpu.machine import Machine
from regraft.kernels.elements import Element

# Each row needs a pointer in a register.
_MOST_ROWS = 8
DOTS = 4
"""How many columns of dot products are taken together."""


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int

    @staticmethod
    def of(machine: Machine, dtype: str, rows: Index, columns: Index) -> "Tile":
        """The tile that covers `rows` x `columns` results in the fewest steps."""
        lanes = machine.vector_bytes // Element(dtype).size
        widths = [count for count in (4, 2, 1) if 8 * count <= machine.registers]
        vectors = min(widths, key=lambda count: _covered(columns, count * lanes) * (3 + 1 / count))
        # Besides the totals, registers hold one row of the right operand and one left element.
        most = min((machine.registers - vectors - 2) // vectors, _MOST_ROWS)
        return Tile(evenly(rows, most), vectors * lanes)

    @staticmethod
    def of_dots(machine: Machine, rows: Index) -> "Tile":
        """The tile for dot products, each of which has a vector of totals."""
        # Besides the totals, registers hold a vector of each row and one of a column.
        most = min((machine.registers - 1) // (DOTS + 1), DOTS)
        return Tile(evenly(rows, most), max(machine.lanes, DOTS))


def evenly(count: Index, most: int) -> int:
    """The size of the fewest equal parts, of at most `most` each, that cover `count`."""
    if not isinstance(count, int):
        return most
    return -(-count // -(-count // most))


def _covered(count: Index, step: int) -> int:
    return -(-likely_length(count) // step) * step
