"""Which loops of a nest are shared among threads, run in vectors, or are cut into tiles."""

import enum
from dataclasses import dataclass, replace

from regraft.indexing.access import Access, extents
from regraft.indexing.analysis.folds import Scan
from regraft.indexing.fusion.blocks import Blocking
from regraft.indexing.fusion.pieces import Piece
from regraft.indexing.fusion.products import Product
from regraft.indexing.integers.algebra import Index, Loop, product
from regraft.indexing.integers.nonlinear import divide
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
    paired: Product | None = None
    """`product` with its terms in pairs. Tiles sum this, and the body reads `product.total`."""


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


class Sharing(enum.Enum):
    NONE = "on one thread"
    RANGES = "threads take ranges of steps"
    OWNERS = "threads own destinations"
    COPIES = "threads count into copies"


@dataclass(frozen=True)
class Steps:
    """Each iteration finds one row, or its `bands`, and writes that a cache line at a time."""

    bands: tuple[Loop, ...]
    sharing: Sharing = Sharing.NONE
    prefetched: tuple[Access, ...] = ()
    is_blocked: bool = False
    may_stream: bool = False


@dataclass(frozen=True)
class Sweep:
    """A step's row starts at `origin + pitch * slot`, and is no longer than `pitch`."""

    origin: Index
    pitch: Index
    slot: Index


@dataclass(frozen=True)
class Columns:
    """The result is `[groups, plane.extent, width]`, written at `[group, plane, column]`."""

    plane: Loop
    groups: Index
    width: Index
    group: Index
    column: Index


@dataclass(frozen=True)
class Schedule:
    """Threads take ranges of the iterations of `parallel`, and `vector` runs in `width` lanes.

    A loop of `parallel` is one of the nest's, or counts the vectors, blocks or tiles of one.
    """

    parallel: tuple[Loop, ...]
    is_threaded: bool
    vector: Loop
    width: int
    inner: Tiling | Block | Scan | Segments | Steps | Sweep | Columns | tuple[Piece, ...] | None = (
        None
    )
    """What a thread does in each iteration, if that is not just a row in vectors."""
    colliding: tuple[Loop, ...] = ()
    """The loops along which an element may be written twice, which keep their order."""

    def __str__(self) -> str:
        sharing = "threads take ranges" if self.is_threaded else "on one thread"
        rows = f"rows of {self.vector.extent} in vectors of {self.width}, {sharing}"
        match self.inner:
            case Tiling(each, operands, tile):
                grouping = "rows grouped by their matrix, then a " if each.selector else ""
                tiles = f"product in tiles of {tile.rows} x {tile.columns}"
                return f"{grouping}{tiles}, {operands.value}, {sharing}"
            case Block(blocking, height):
                blocks = f"blocks of {height} x {self.width}"
                if blocking.transposed:
                    return f"{blocks} transposed in registers, {sharing}"
                return f"{blocks} that share their indices, {sharing}"
            case Scan(loop):
                return f"scan {'along' if loop == self.vector else 'down the columns of'} {rows}"
            case Segments(_, is_balanced):
                return f"segments into {rows}{' of equal work' * is_balanced}"
            case Steps(bands, how, prefetched, is_blocked):
                length = product(extents([*bands, self.vector]))
                unit = "elements" if self.vector.extent == 1 else f"rows of {length}"
                extras = ", in blocks" * is_blocked + ", prefetched" * bool(prefetched)
                return f"{unit}, {how.value}{extras}"
            case Sweep():
                return f"rows of {self.vector.extent} in one sweep, {sharing}"
            case Columns(plane):
                return f"columns of {plane.extent} tile by tile, {sharing}"
            case tuple(pieces):
                return f"{len(pieces)} pieces of {rows}"
        return rows


def counting(loop: Loop, size: Index) -> Loop:
    """A loop over the parts of `loop` that have `size` iterations. The last may have fewer."""
    return replace(loop, extent=parts(loop.extent, size))


def parts(count: Index, size: Index) -> Index:
    return divide(count + size - 1, size)[0]
