"""Writing a run of elements, a cache line at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from regraft.indexing.access import Access, Tensor
from regraft.indexing.integers.algebra import Loop, Symbol
from regraft.indexing.operations import Reduction, Scatter
from regraft.kernels.code import Expr, int64
from regraft.kernels.cpu.evaluation.vectors import Vectors
from regraft.kernels.cpu.loops import Span, choice
from regraft.kernels.cpu.machine import LINE
from regraft.kernels.cpu.support import bytes_to_next_line, clear, stream
from regraft.kernels.elements import Element, reinterpret, splat

Prefetcher = Callable[[Expr], None]
"""Is given each line's first element, and asks for the same line of later rows."""

NEVER = tirx.const(False)


@dataclass(frozen=True)
class Lines:
    """The stores of `write` along `row`, which is a window. `width` is a line's lanes, or one."""

    write: Scatter
    row: Loop
    width: int
    at: Vectors
    prefetch: Prefetcher = lambda _: None

    def emit(self, span: Span, streams: Expr = NEVER) -> None:
        """If it `streams`, the stores bypass the cache."""
        code, write = self.at.code, self.write
        if self.width == 1:
            self.prefetch(span.begin)
            with span.each(code, "element") as element:
                self.at.given({self.row: element}).store_results(write)
            return
        for clears in code.either(self._clears(span, streams)):
            if clears:
                size = code.let("bytes", span.length * Element(write.dtype).size)
                clear(code, self._address(span.begin), size)
            else:
                self._by_lines(span, streams)

    def _clears(self, span: Span, streams: Expr) -> Expr:
        """Whether it fills a long run with zeros in the cache, as the C library does fastest."""
        write, element = self.write, Element(self.write.dtype)
        is_fill = write.is_move and self.row not in write.source.free_loops
        if not is_fill or write.reduction != "update":
            return NEVER
        bits = reinterpret(element.bits, self.at.scope.read(write.source))
        is_long = span.length * element.size >= self.at.machine.batch
        return tirx.if_then_else(
            tirx.all(is_long, ~streams), tirx.EQ(bits, tirx.const(0, element.bits)), NEVER
        )

    def _by_lines(self, span: Span, streams: Expr) -> None:
        code, width = self.at.code, self.width
        unaligned = bytes_to_next_line(self._address(span.begin)) // (LINE // width)
        head = code.let("head", choice(streams, tirx.min(unaligned, span.length), 0))
        start = code.let("start", span.begin + head)
        count = code.let("lines", (span.length - head) // width)
        self._part_of_a_line(span.begin, head)
        for is_streaming in code.either(streams):
            with code.loop("line", count) as line:
                self.prefetch(first := start + line * width)
                vector = self.at.along(self.row, first, width)
                if is_streaming:
                    stream(code, self._address(first), splat(vector.stored(self.write.body), width))
                else:
                    vector.store_results(self.write)
        rest = code.let("tail", span.length - head - count * width)
        self._part_of_a_line(start + count * width, rest)

    def _part_of_a_line(self, start: Expr, count: Expr) -> None:
        """One vector for each bit that is set in `count`."""
        code = self.at.code
        for _ in code.provided(count > 0):
            self.prefetch(start + count - 1)
            for lanes in (self.width >> shift for shift in range(1, self.width.bit_length())):
                for _ in code.provided((count & int64(lanes)) != 0):
                    first = start + (count & int64(-2 * lanes))
                    self.at.along(self.row, first, lanes).store_results(self.write)

    def _address(self, element: Expr) -> Expr:
        scope, target = self.at.scope.given({self.row: element}), self.write.target
        return tirx.address_of(scope.load(target))


class Run(NamedTuple):
    """The elements of `tensor` from an offset that the kernel has worked out, or just that one."""

    tensor: Tensor
    start: Expr
    is_repeated: bool = False

    @staticmethod
    def of_base(write: Scatter, start: Expr) -> "Run":
        assert write.base is not None
        return Run(write.base, start if write.copies_base else int64(0), write.fills)


_TO, _FROM, _LENGTH = (Symbol(name, origin=Run) for name in ("to", "from", "length"))


def copying(at: Vectors, target: Run, source: Run, reduction: Reduction = "update") -> Lines:
    """The lines that combine `source` into `target`."""
    row, scope = Loop.named("element", _LENGTH), at.scope
    read = Access(source.tensor, _FROM if source.is_repeated else _FROM + row)
    write = Scatter((), (row,), read, Access(target.tensor, _TO + row), None, reduction)
    starts = {_TO: at.code.let("to", target.start), _FROM: at.code.let("from", source.start)}
    return Lines(write, row, LINE // Element(write.dtype).size, at.at(scope.given(starts)))
