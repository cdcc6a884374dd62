"""Which loops of a nest are shared among threads, run in vectors, or are cut into tiles."""

import enum
from dataclasses import dataclass, replace

from regraft.indexing.folds import Scan
from regraft.indexing.fusion.blocks import Blocking
from regraft.indexing.fusion.pieces import Piece
from regraft.indexing.fusion.products import Product
from regraft.indexing.integers.algebra import Index, Loop
from regraft.indexing.integers.arithmetic import divide
from regraft.indexing.scalars import Fold
from regraft.kernels.cpu.schedules.tiling import Tile


class Operands(enum.Enum):
    """How the tiles of a product read its right operand."""

    DIRECT = "read where it lies"
    PACKED = "packed panel by panel"
    PAIRED = "packed in pairs of int16"
    DOT = "as dot products"


@dataclass(frozen=True)
class Tiling:
    """Tiles go down a block of rows, which stays in the cache, beside one panel of columns."""

    product: Product
    operands: Operands
    tile: Tile
    tiles_per_block: int


@dataclass(frozen=True)
class Block:
    """Each vector of columns is computed for `height` rows before the next."""

    blocking: Blocking
    height: int


@dataclass(frozen=True)
class Segments:
    """The main fold over segments. If `is_balanced`, threads get equal shares of its items."""

    fold: Fold
    is_balanced: bool


@dataclass(frozen=True)
class Schedule:
    """Threads take ranges of the iterations of `parallel`, and `vector` runs in `width` lanes.

    A loop of `parallel` is one of the nest's, or counts the vectors, blocks or tiles of one.
    """

    parallel: tuple[Loop, ...]
    is_threaded: bool
    vector: Loop
    width: int
    inner: Tiling | Block | Scan | Segments | tuple[Piece, ...] | None = None
    """What a thread does in each iteration, if that is not just a row in vectors."""

    def __str__(self) -> str:
        sharing = "threads take ranges" if self.is_threaded else "on one thread"
        rows = f"rows of {self.vector.extent} in vectors of {self.width}, {sharing}"
        match self.inner:
            case Tiling(product, operands, tile):
                grouping = "rows grouped by their matrix, then a " if product.selector else ""
                tiles = f"product in tiles of {tile.rows} x {tile.columns}"
                return f"{grouping}{tiles}, {operands.value}, {sharing}"
            case Block(blocking, height):
                how = (
                    "transposed in registers" if blocking.transposed else "that share their indices"
                )
                return f"blocks of {height} x {self.width} {how}, {sharing}"
            case Scan(loop):
                return f"scan {'along' if loop == self.vector else 'down the columns of'} {rows}"
            case Segments(_, is_balanced):
                return f"segments into {rows}{' of equal work' * is_balanced}"
            case tuple(pieces):
                return f"{len(pieces)} pieces of {rows}"
        return rows


def counting(loop: Loop, size: Index) -> Loop:
    """A loop over the parts of `loop` that have `size` iterations. The last may have fewer."""
    return replace(loop, extent=parts(loop.extent, size))


def parts(count: Index, size: Index) -> Index:
    return divide(count + size - 1, size)[0]
