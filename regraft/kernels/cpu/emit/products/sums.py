"""The inner loops of a product: they take the sums for one tile of its results."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from tvm import tirx

from regraft.indexing.access import extents, flatten
from regraft.indexing.fusion.products import Product
from regraft.indexing.integers.algebra import Loop, stride_of
from regraft.indexing.nests import likely_length
from regraft.indexing.scalars import accesses_in
from regraft.kernels.bodies import Accumulator
from regraft.kernels.code import Buffer, Code, Expr, int64
from regraft.kernels.cpu.elementary.registers import Register
from regraft.kernels.cpu.evaluation.look_ahead import may_miss, prefetch_run
from regraft.kernels.cpu.evaluation.vectors import Vectors
from regraft.kernels.cpu.loops import Span
from regraft.kernels.cpu.schedules.tiling import DOTS, Tile
from regraft.kernels.cpu.stack import workspace
from regraft.kernels.elements import cast, lanes_of, splat

_LONGEST_CHAIN, _BLOCK = 4096, 512
_FEW_ROWS = 16
_COLUMNS_AHEAD, _STEPS_AHEAD = 8, 16

Spans: TypeAlias = dict[Loop, Span]
"""A part of each loop of the sum."""


@dataclass
class Sums(ABC):
    """`columns` is an evaluator whose lanes are a panel's, and each of `rows` is at one row."""

    product: Product
    tile: Tile
    start: Vectors

    @property
    def code(self) -> Code:
        return self.start.code

    @contextmanager
    def on_a_thread(self) -> Iterator[None]:
        yield

    def start_panel(self, columns: Vectors) -> None:  # noqa: B027  (most have nothing to do)
        """Runs before the tiles that share `columns`."""

    def emit(self, columns: Vectors, rows: Sequence[Vectors]) -> Buffer:
        """A long sum is taken in blocks, so that it stays accurate."""
        size, dtype = self.tile.rows * self.tile.columns, self.product.total.dtype
        tile = self.code.local("tile", dtype, size)
        if not self._is_long:
            self.add_up(columns, rows, self.whole, tile)
            return tile
        with self.code.loop("place", size) as place:
            self.code.store(tile, place, tirx.const(0, dtype))
        longest = max(self.whole, key=lambda loop: likely_length(loop.extent))
        with self.whole[longest].in_blocks(self.code, "block", _BLOCK) as block:
            self.add_up(columns, rows, self.whole | {longest: block}, tile)
        return tile

    @abstractmethod
    def add_up(self, columns: Vectors, rows: Sequence[Vectors], spans: Spans, tile: Buffer) -> None:
        """Take the sums over `spans`, and `put` them into `tile`."""

    @cached_property
    def whole(self) -> Spans:
        return {x: Span.below(self.start.scope.value(x.extent)) for x in self.product.total.loops}

    @cached_property
    def _is_long(self) -> bool:
        depth, is_float = self.product.depth, "float" in self.product.total.dtype
        return is_float and not (isinstance(depth, int) and depth <= _LONGEST_CHAIN)

    def put(self, tile: Buffer, first: Expr, sums: Expr) -> None:
        place = tirx.Ramp(first, int64(1), lanes_of(sums))
        self.code.store(tile, place, tirx.Add(tile[place], sums) if self._is_long else sums)

    @contextmanager
    def each_step(self, spans: Spans) -> Iterator[dict[Loop, Expr]]:
        with ExitStack() as nest:
            yield {x: nest.enter_context(span.each(self.code, "step")) for x, span in spans.items()}

    def prefetch_right(self, at: Vectors, loop: Loop, distance: int, lanes: int) -> None:
        """Ask for the `lanes` elements that lie `distance` iterations of `loop` further on."""
        for access in accesses_in(self.product.right):
            stride = stride_of(access.offset, loop)
            if may_miss(access.tensor, at.machine) and stride != 0 and not access.guards:
                later = access.offset + distance * stride
                prefetch_run(at.code, at.scope, access.tensor, later, lanes)


class OuterProducts(Sums):
    """Each step multiplies one element of each row with one vector of the columns."""

    def add_up(self, columns: Vectors, rows: Sequence[Vectors], spans: Spans, tile: Buffer) -> None:
        for at, total in enumerate(self._totals(columns, rows, spans)):
            self.put(tile, int64(at * self.tile.columns), total.get())

    def _totals(self, columns: Vectors, rows: Sequence[Vectors], spans: Spans) -> list[Accumulator]:
        """A single row has too few totals to hide their latency, so inner loops get their own."""
        each, width, (*outer, last) = self.product, self.tile.columns, spans
        totals = [Accumulator(self.start.arithmetic, each.total, width) for _ in rows]
        if outer and len(rows) == 1:
            with self.each_step({loop: spans[loop] for loop in outer}) as counters:
                inside = columns.given(counters), [rows[0].given(counters)], {last: spans[last]}
                totals[0].add(self._totals(*inside)[0].get())
            return totals
        with self.each_step(spans) as counters:
            right = self.right(columns.given(counters))
            for row, total in zip(rows, totals, strict=True):
                left = splat(row.given(counters).value(each.left), width)
                total.set(self.multiply_add(left, right, total.get()))
        return totals

    def right(self, at: Vectors) -> Expr:
        self.prefetch_right(at, self.product.total.loops[-1], _STEPS_AHEAD, self.tile.columns)
        return splat(at.value(self.product.right), self.tile.columns)

    def multiply_add(self, left: Expr, right: Expr, total: Expr) -> Expr:
        return self.start.arithmetic.multiply_add(left, right, total)


class DirectProducts(OuterProducts):
    """From the right operand where it lies. One row scales sums of quantised weights, not each."""

    def _totals(self, columns: Vectors, rows: Sequence[Vectors], spans: Spans) -> list[Accumulator]:
        levels, scale = self.product.quantised or (None, None)
        if len(rows) > 1 or levels is None or scale is None or scale.free_loops >= spans.keys():
            return super()._totals(columns, rows, spans)
        total = Accumulator(self.start.arithmetic, self.product.total, self.tile.columns)
        block = {loop: span for loop, span in spans.items() if loop not in scale.free_loops}
        unscaled = OuterProducts(replace(self.product, right=levels), self.tile, self.start)
        with self.each_step({x: span for x, span in spans.items() if x not in block}) as counters:
            at = columns.given(counters)
            [part] = unscaled._totals(at, [rows[0].given(counters)], block)
            factor = splat(at.value(scale), self.tile.columns)
            total.set(self.multiply_add(part.get(), factor, total.get()))
        # An infinite scale, or levels that overflow without theirs, need the plain order.
        with self.code.when((~(abs(Register(at.arithmetic, total.get())) < math.inf)).any()):
            total.set(super()._totals(columns, rows, spans)[0].get())
        return [total]


class PackedProducts(OuterProducts):
    """The same, from a copy of the panel in which the right operand has been computed."""

    _panel: Buffer

    @contextmanager
    def on_a_thread(self) -> Iterator[None]:
        size = self.start.scope.value(self.product.depth * self.tile.columns + 1)
        with workspace(self.code, "panel", size, self.product.total.dtype) as self._panel:
            yield

    def start_panel(self, columns: Vectors) -> None:
        columns.hoist(self.product.right, self.product.total.loops)
        with self.each_step(self.whole) as counters:
            at = columns.given(counters)
            values = super().right(at)
            self.code.store(self._panel, self._place(at), values)

    def right(self, at: Vectors) -> Expr:
        return at.arithmetic.keep(tirx.BufferLoad(self._panel, [self._place(at)]))

    def _place(self, at: Vectors) -> Expr:
        loops, width = self.product.total.loops, self.tile.columns
        first = self.code.let("place", at.scope.value(flatten(loops, extents(loops)) * width))
        return tirx.Ramp(first, int64(1), width)


class PairedProducts(PackedProducts):
    """Each operand is an int32 that holds two neighbouring terms: see `schedules/pairs.py`."""

    def multiply_add(self, left: Expr, right: Expr, total: Expr) -> Expr:
        arithmetic, count = self.start.arithmetic, 2 * lanes_of(total)
        halves = (cast("int32", tirx.reinterpret(f"int16x{count}", x)) for x in (left, right))
        terms = arithmetic.keep(tirx.Mul(*halves))
        sides = ([tirx.const(at, "int32") for at in range(side, count, 2)] for side in (0, 1))
        pairs = arithmetic.wrapping("add", *(tirx.Shuffle([terms], side) for side in sides))
        return arithmetic.wrapping("add", pairs, total)


class DotProducts(Sums):
    """A few columns at a time, each step multiplies vectors that lie along the sum."""

    def add_up(self, columns: Vectors, rows: Sequence[Vectors], spans: Spans, tile: Buffer) -> None:
        each, code, width = self.product, self.code, self.tile.columns
        assert columns.lanes is not None
        first, count = columns.scope.value(each.column), columns.lanes.count
        groups = width // DOTS if count is None else (count + DOTS - 1) // DOTS
        with code.loop("group", groups) as group:
            places = [group * DOTS + at for at in range(DOTS)]
            kept = places if count is None else [tirx.min(place, count - 1) for place in places]
            rights = [columns.along(each.column, code.let("column", first + x), 1) for x in kept]
            for at, totals in enumerate(self._dots(rows, rights, spans)):
                sums = self.start.folded(each.total, [total.get() for total in totals])
                self.put(tile, at * width + places[0], sums)

    def _dots(
        self, lefts: Sequence[Vectors], rights: Sequence[Vectors], spans: Spans
    ) -> list[list[Accumulator]]:
        each, arithmetic, lanes = self.product, self.start.arithmetic, self.start.machine.lanes
        *outer, last = each.total.loops
        totals = [[Accumulator(arithmetic, each.total, lanes) for _ in rights] for _ in lefts]
        with self.each_step({loop: spans[loop] for loop in outer}) as counters:
            for step in self.start.given(counters).each_vector(last, spans[last], lanes):
                rows = [self._operand(left, step, is_left=True) for left in lefts]
                for right, *column_totals in zip(rights, *totals, strict=True):
                    column = self._operand(right, step, is_left=False)
                    for row, total in zip(rows, column_totals, strict=True):
                        total.set(arithmetic.multiply_add(row, column, total.get()))
        return totals

    def _operand(self, at: Vectors, step: Vectors, is_left: bool) -> Expr:
        each, lanes = self.product, self.start.machine.lanes
        counters = {loop: step.scope.value(loop) for loop in each.total.loops}
        at = replace(at.given(counters), lanes=step.lanes)
        # With many rows, only the first tile of a panel would gain.
        if not is_left and likely_length(each.rows_per_matrix) <= _FEW_ROWS:
            self.prefetch_right(at, each.column, _COLUMNS_AHEAD, lanes)
        value = at.value(each.left if is_left else each.right)
        zero = at.arithmetic.number(0, each.total.dtype)
        return splat(at.existing(value, zero, each.total.dtype), lanes)
