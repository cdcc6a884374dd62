"""Evaluating a body for several iterations of one loop at once."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from tvm import tirx

from regraft.indexing.access import Access, Coordinate, Number, Offsets, is_stored
from regraft.indexing.fusion.cost import lanes_of_reduction
from regraft.indexing.fusion.lanes import is_regular, lane_stride
from regraft.indexing.fusion.unpacking import can_be_unpacked, made_up
from regraft.indexing.integers.algebra import Index, Loop, atoms, loops_in, product
from regraft.indexing.integers.nonlinear import divide
from regraft.indexing.integers.proofs import is_within
from regraft.indexing.operations import Operation, Scatter, stores_of
from regraft.indexing.reference import identity
from regraft.indexing.scalars import Fold, Reduce, Scalar
from regraft.kernels.addressing import all_of
from regraft.kernels.arithmetic import working_type
from regraft.kernels.bodies import Accumulator, Evaluator, State, combined
from regraft.kernels.code import Expr, first_lanes, int64
from regraft.kernels.cpu.checks import Watch
from regraft.kernels.cpu.evaluation.instructions import Instructions
from regraft.kernels.cpu.evaluation.look_ahead import prefetch_later_row
from regraft.kernels.cpu.evaluation.windows import may_fit_a_window, read_window
from regraft.kernels.cpu.loops import Span
from regraft.kernels.cpu.machine import Machine
from regraft.kernels.cpu.schedules.widths import INDEPENDENT, fitted
from regraft.kernels.elements import Element, lanes_of, splat, with_lanes


@dataclass(frozen=True)
class Lanes:
    """`width` iterations of `loop`, from a multiple of `width`. Only the first `count` exist."""

    loop: Loop
    width: int
    count: Expr | None = None


@dataclass(frozen=True)
class Vectors(Evaluator):
    """Its scope holds the counter of the first lane. What all lanes share stays a scalar."""

    arithmetic: Instructions
    machine: Machine = field(kw_only=True)
    lanes: Lanes | None = None
    looks_ahead: int = 0
    """How many reads ask for the rows that later indices name."""
    watch: Watch | None = None
    """The guards that are checked along the way: in each step, or for each item of a segment."""

    def at_item(self, node: Fold, counter: Expr) -> Self:
        at = super().at_item(node, counter)
        if self.watch is None or loops_in(*self.watch.guards) != {node.loop}:
            return at
        return replace(at, scope=self.watch.with_faults_at_zero(self.code, at.scope))

    def along(self, loop: Loop, first: Expr, width: int, count: Expr | None = None) -> Self:
        lanes = Lanes(loop, width, count) if width > 1 else None
        return replace(self.given({loop: first}), lanes=lanes)

    def width_of(self, node: Scalar) -> int:
        return lanes.width if (lanes := self._lanes_for(node)) else 1

    def each_vector(self, loop: Loop, span: Span, width: int) -> Iterator[Self]:
        """The whole vectors of `span` in a loop, then what is left at the end of `loop`."""
        code, (whole, rest) = self.code, divide(loop.extent, width)
        count = code.let("vectors", span.length // width)
        if whole != 0:
            with code.loop("vector", count) as vector:
                yield self.along(loop, span.begin + vector * width, width)
        if rest != 0:
            first = code.let("first", span.begin + count * width)
            for _ in code.provided(first < span.end):
                yield self.along(loop, first, width, self.scope.value(rest))

    def read(self, access: Access) -> Expr:
        lanes = self._lanes_for(access)
        if lanes is None:
            return super().read(access)
        if not is_regular(access, lanes.loop, lanes.width):
            return self._irregular(access, lanes)
        if not is_stored(access.tensor):
            return self._computed(access, lanes)
        return self.arithmetic.loaded(self._fetch(access), access.dtype)

    def stored(self, node: Scalar) -> Expr:
        """An element that is only moved keeps its bits, whatever its type."""
        if not isinstance(node, Access) or not is_stored(node.tensor) or node in self.known:
            return super().stored(node)
        lanes = self._lanes_for(node)
        is_direct = lanes is None or is_regular(node, lanes.loop, lanes.width)
        return self._fetch(node) if is_direct else super().stored(node)

    def store_results(self, nest: Operation) -> None:
        """The guards of a scatter's target must be the same in all lanes."""
        for target, body in stores_of(nest):
            for _ in self.code.provided(self.scope.is_valid(target)):
                value = self.stored(body)
                if isinstance(nest, Scatter) and nest.reduction != "update":
                    old = self.stored(replace(target, guards=()))
                    value = splat(value, lanes_of(old))
                    value = Element(nest.dtype).combine(nest.reduction, old, value)
                self.write(target, value)

    def write(self, target: Access, value: Expr) -> None:
        """Store `value`, which is in the form that memory holds."""
        buffer, lanes = self.scope.buffers[target.tensor], self.lanes
        if lanes is None:
            self.code.store(buffer, self.scope.value(target.offset), value)
        # LLVM 22 turns a masked store of one narrowed lane into a store of the wide type.
        elif self._stride(target.offset) != 1 or getattr(lanes.count, "value", None) == 1:
            values = self.code.array_of("values", splat(value, lanes.width))
            for lane, at in self._each_lane():
                self.code.store(buffer, at.scope.value(target.offset), values[lane])
        elif lanes.count is None:
            self.code.store(buffer, self._ramp(target.offset), splat(value, lanes.width))
        else:
            value, exists = splat(value, lanes.width), self._first(lanes.count)
            self.code.run(tirx.op.masked_store(buffer, value, self._ramp(target.offset), exists))

    def reduce(self, node: Reduce) -> Expr:
        lanes = self._lanes_for(node)
        loop = lanes_of_reduction(node, lanes.loop if lanes else None)
        assert loop is not None
        if lanes is None:
            others = [each for each in node.loops if each != loop]
            width = fitted(self.machine, loop, INDEPENDENT)
            totals = replace(self, lanes=None)._across(node, [*others, loop], width)
            return self.folded(node, [totals])
        if loop == lanes.loop:
            return self.reduce_over(node, node.loops, lanes.width)
        return self._lane_by_lane(working_type(node.dtype), lambda at: at.value(node))

    def fold(self, node: Fold, lanes: int = 1) -> Expr:
        around = self._lanes_for(node)
        loop = lanes_of_reduction(node, around.loop if around else None)
        if around is not None and loop == around.loop:
            return super().fold(node, around.width)
        if around is not None:
            return self._lane_by_lane(working_type(node.dtype), lambda at: at.value(node))
        alone = replace(self, lanes=None)
        return Evaluator.fold(alone, node) if loop is None else alone._fold_in_lanes(node)

    def _fold_in_lanes(self, node: Fold) -> Expr:
        """Each lane folds some of the items, and then the lanes are combined."""
        loop, width = (
            node.loop,
            fitted(self.machine, node.loop, INDEPENDENT // len(node.initial) or 1),
        )
        state, (whole, rest) = State.of(self, node, width), divide(loop.extent, width)
        if whole != 0:
            with self.steps(state, self.scope.value(whole)) as (part, step):
                part.add(list(map(self.along(loop, step * width, width).value, node.items)))
        for _ in self.code.provided(self.scope.value(rest) > 0):
            last = self.along(loop, self.scope.value(whole * width), width, self.scope.value(rest))
            pairs = zip(node.items, node.initial, strict=True)
            state.add([last.existing(last.value(x), self.value(y), x.dtype) for x, y in pairs])
        values = state.get()
        while (width := width // 2) > 0:
            low, high = (
                [shuffled([x], range(at, at + width)) for x in values] for at in (0, width)
            )
            values = self.combined(node, low, high)
        return self.ended(node, values)

    def folded(self, node: Reduce, vectors: Sequence[Expr]) -> Expr:
        """A lane for each of `vectors`, which combines all of that vector's lanes."""
        width, parts = lanes_of(vectors[0]), list(vectors)
        while width > 1:
            pairs = [parts[at : at + 2] for at in range(0, len(parts), 2)]
            width, parts = width // 2, [self._halved(node, pair, width) for pair in pairs]
        [result] = parts
        return result

    def _halved(self, node: Reduce, vectors: Sequence[Expr], width: int) -> Expr:
        """`vectors` side by side, with the two halves of each run of `width` lanes combined."""
        lanes, half = range(sum(map(lanes_of, vectors))), width // 2
        halves = ([at for at in lanes if at // half % 2 == side] for side in (0, 1))
        return combined(self.arithmetic, node, *(shuffled(vectors, each) for each in halves))

    def existing(self, value: Expr, otherwise: Expr, dtype: str) -> Expr:
        """`value`, with `otherwise` in the lanes that do not exist."""
        if self.lanes is None or self.lanes.count is None:
            return value
        operands = [self._first(self.lanes.count), value, otherwise]
        return self.arithmetic.apply("where", operands, dtype, dtype)

    def _across(self, node: Reduce, loops: Sequence[Loop], width: int) -> Expr:
        """A vector of partial results, with lanes along the last of `loops`."""
        loop, *inner = loops
        total, extent = Accumulator(self.arithmetic, node, width), self.scope.value(loop.extent)
        if inner:
            with self.steps(total, extent) as (part, step):
                part.add(self.given({loop: step})._across(node, inner, width))
            return total.get()
        whole, rest = divide(loop.extent, width)
        if whole != 0:
            with self.steps(total, self.scope.value(whole)) as (part, step):
                part.add(self.along(loop, step * width, width).value(node.body))
        for _ in self.code.provided(self.scope.value(rest) > 0):
            last = self.along(loop, self.scope.value(whole * width), width, self.scope.value(rest))
            nothing = self.arithmetic.number(identity(node.reduction, node.dtype), node.dtype)
            total.add(last.existing(last.value(node.body), nothing, node.dtype))
        return total.get()

    def _lanes_for(self, node: Scalar) -> Lanes | None:
        return self.lanes if self.lanes and self.lanes.loop in node.free_loops else None

    def _each_lane(self) -> Iterator[tuple[Expr, Self]]:
        assert self.lanes is not None
        loop, count = self.lanes.loop, self.lanes.count
        with self.code.loop("lane", self.lanes.width if count is None else count) as lane:
            yield lane, self.along(loop, self.scope.value(loop) + lane, 1)

    def _lane_by_lane(self, dtype: str, element: Callable[[Self], Expr]) -> Expr:
        assert self.lanes is not None
        values = self.code.local("lanes", dtype, self.lanes.width)
        if self.lanes.count is not None:
            zeros = splat(tirx.const(0, dtype), self.lanes.width)
            self.code.store(values, first_lanes(self.lanes.width), zeros)
        for lane, at in self._each_lane():
            self.code.store(values, lane, element(at))
        return self.arithmetic.keep(tirx.BufferLoad(values, [first_lanes(self.lanes.width)]))

    def _irregular(self, access: Access, lanes: Lanes) -> Expr:
        def element(at: Self) -> Expr:
            return at.scope.read(access) if is_stored(access.tensor) else at.stored(access)

        if not is_stored(access.tensor) and can_be_unpacked(access):
            return self.value(made_up(access, lanes.loop))
        if may_fit_a_window(access, lanes.loop, lanes.width, self.machine):
            return read_window(self, access)
        stored = self._lane_by_lane(Element(access.dtype).storage, element)
        return self.arithmetic.loaded(stored, access.dtype)

    def _computed(self, access: Access, lanes: Lanes) -> Expr:
        if isinstance(access.tensor, Offsets):
            first = self.arithmetic.keep(self.scope.value(access.offset))
            step = self.scope.value(self._stride(access.offset) or 0)
            steps = self.arithmetic.keep(tirx.Ramp(int64(0), step, lanes.width))
            value = self.arithmetic.apply("add", [first, steps], "int64", "int64")
        else:
            assert isinstance(access.tensor, Number)
            value = self.arithmetic.number(access.tensor.value, access.dtype)
        if not access.guards:
            return value
        mask, is_valid = self._mask(access, None), self._shared_guards_hold(access)
        return self.masked(
            value if mask is None else self.masked(value, mask, access), is_valid, access
        )

    def _fetch(self, access: Access) -> Expr:
        """A regular read, in the form that memory holds."""
        lanes = self._lanes_for(access)
        if lanes is None or self._stride(access.offset) == 0:
            return self.arithmetic.keep(self.scope.read(access))
        buffer, element = self.scope.buffers[access.tensor], Element(access.dtype)
        if streams := self.looks_ahead:
            prefetch_later_row(self.code, self.scope, access, lanes.width, self.machine, streams)
        mask = self._mask(access, None if _can_overshoot(access, lanes) else lanes.count)
        if mask is None:
            value = tirx.BufferLoad(buffer, [self._ramp(access.offset)])
        else:
            # LLVM leaves the lanes that it does not read undefined.
            dtype, zeros = with_lanes(element.storage, lanes.width), element.zero(lanes.width)
            read = tirx.op.masked_load(dtype, buffer, self._ramp(access.offset), mask)
            value = tirx.Select(mask, read, zeros)
        is_valid = self._shared_guards_hold(access)
        return self.arithmetic.keep(tirx.if_then_else(is_valid, value, element.zero(lanes.width)))

    def _shared_guards_hold(self, access: Access) -> Expr:
        return all_of(self.scope.is_inside(x) for x in access.guards if self._stride(x.index) == 0)

    def _mask(self, access: Access, count: Expr | None) -> Expr | None:
        """Those of the first `count` lanes in which the guards that step with the lanes hold."""
        masks = [] if count is None else [self._first(count)]
        for guard in (each for each in access.guards if self._stride(each.index) != 0):
            position = self.code.let("position", self.scope.value(guard.index))
            below = self._first(-position)
            masks += [tirx.Not(below), self._first(self.scope.value(guard.size) - position)]
        return self.arithmetic.keep(functools.reduce(tirx.And, masks)) if masks else None

    def _first(self, count: Expr) -> Expr:
        """A mask of the lanes below `count`."""
        assert self.lanes is not None
        width, keep = self.lanes.width, self.arithmetic.keep
        limit = keep(tirx.max(tirx.min(count, int64(width)), int64(0)).astype("int32"))
        numbers = tirx.Ramp(tirx.const(0, "int32"), tirx.const(1, "int32"), width)
        return keep(tirx.LT(keep(numbers), splat(limit, width)))

    def _stride(self, index: Index) -> Index | None:
        assert self.lanes is not None
        return lane_stride(index, self.lanes.loop, self.lanes.width)

    def _ramp(self, offset: Index) -> Expr:
        assert self.lanes is not None
        first = self.code.let("offset", self.scope.value(offset))
        return tirx.Ramp(first, int64(1), self.lanes.width)


def shuffled(vectors: Sequence[Expr], lanes: Iterable[int]) -> Expr:
    """These `lanes` of `vectors`, which are numbered as if they stood side by side."""
    if len(vectors) == 1 and lanes_of(vectors[0]) == 1:
        return vectors[0]
    return tirx.Shuffle(list(vectors), [tirx.const(at, "int32") for at in lanes])


def _can_overshoot(access: Access, lanes: Lanes) -> bool:
    """Whether even the lanes that do not exist lie inside the tensor, as in a padded panel."""
    if lanes.count is None or any(isinstance(x, Coordinate) for x in atoms(*access.indices)):
        return False
    count = divide(lanes.loop.extent + lanes.width - 1, lanes.width)[0]
    padded = lanes.width * Loop.named("vector", count) + Loop.named("lane", lanes.width)
    return is_within(access.at_iteration({lanes.loop: padded}).offset, product(access.tensor.shape))
