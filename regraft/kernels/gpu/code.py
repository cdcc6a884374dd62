"""A host function that launches kernels, and the mapping of a loop nest onto their threads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

from tvm import ir, s_tir, tirx

from regraft.indexing.access import Coordinate, Load, extents
from regraft.indexing.computed import Computed
from regraft.indexing.integers.algebra import Index, Loop, atoms, loops_in, product
from regraft.indexing.integers.nonlinear import divide
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.nests import estimate
from regraft.kernels.addressing import Scope
from regraft.kernels.bodies import Evaluator, computing_indices
from regraft.kernels.code import Buffer, Code, Expr
from regraft.kernels.gpu.bodies import DeviceArithmetic
from regraft.kernels.gpu.device import Device
from regraft.kernels.gpu.widths import NarrowScope, width

Strategy = Callable[[], str]
"""Emits launches, and says in a few words how they work."""

_MAX_DEPTH = 4
_OPAQUE_TO_FUSION = 8


def count_of(loops: Sequence[Loop]) -> Index:
    return product(extents(loops))


def divide_up(count: Index, divisor: int) -> Index:
    return divide(count + divisor - 1, divisor)[0]


@dataclass(frozen=True)
class Grid:
    """The iterations of `loops` in order, cut into pieces of `lanes`, and dealt out to threads.

    Neighbouring threads take neighbouring pieces, so their accesses coalesce. Each thread takes
    `depth` pieces, and so has several loads in flight.
    """

    loops: tuple[Loop, ...]
    lanes: int
    threads: int
    depth: int
    turns: int = 1
    """How many tiles each block works through."""

    @property
    def pieces(self) -> Index:
        return self.pieces_in(self.loops)

    @property
    def tile(self) -> int:
        """The pieces that a block takes at once."""
        return self.threads * self.depth

    @property
    def span(self) -> int:
        return self.tile * self.turns

    def pieces_in(self, inner_loops: Sequence[Loop]) -> Index:
        return divide(count_of(inner_loops), self.lanes)[0]


@dataclass(frozen=True)
class Piece:
    """The work of one thread. `scope` knows the counters of its first iteration.

    Past the end of the nest, a piece repeats the last one, so it may read but must not write.
    """

    number: Expr
    scope: Scope
    exists: Expr


@dataclass(frozen=True)
class Thread:
    block: Expr
    rank: Expr
    """The thread's number within its block."""
    blocks: Expr
    """How many the launch has."""


Wrapper = Callable[[Thread], AbstractContextManager[None]]
"""Emits code around the body of a launch."""


class GpuCode(Code):
    """Builds a kernel. Statements outside a `launch` run on the host."""

    def __init__(self, device: Device, scope: Scope, dtype: str) -> None:
        super().__init__()
        self.device, self.limits = device, device.limits
        self.element, self.arithmetic = device.element(dtype), DeviceArithmetic(self, device)
        narrow = NarrowScope(scope.buffers, scope.known, device.wrapping_sum)
        self.scope = computing_indices(narrow, self.arithmetic)
        self._wrapper: Wrapper = lambda thread: nullcontext()

    def evaluator(self, scope: Scope) -> Evaluator:
        return Evaluator(self.arithmetic, scope)

    def when(self, condition: Expr) -> AbstractContextManager[None]:
        # TVM spends seconds on solving inequalities, unless they are hidden behind a name.
        return super().when(self.let("holds", condition))

    def choose(self, condition: Expr, then: Strategy, otherwise: Strategy) -> str:
        """Emits the strategy that a condition on sizes picks, or both if only a call can tell."""
        emitted = [then() if holds else otherwise() for holds in self.either(condition)]
        return "; or ".join(dict.fromkeys(emitted))

    def at_most(self, small: Index, large: Index) -> Expr:
        """A condition on sizes, which is a constant if it can be proved or refuted."""
        if at_most(small, large) or at_most(large + 1, small):
            return tirx.const(at_most(small, large))
        return self.scope.value(small) <= self.scope.value(large)

    def unless_empty(self, count: Index) -> AbstractContextManager[None]:
        return self.when(self.at_most(1, count))

    def array(self, name: str, dtype: str, size: Index, scope: str = "global") -> Buffer:
        """Uninitialised memory: of the whole device, or if "shared" of one block."""
        return self.array_sized(name, dtype, self.scope.value(size), scope)

    def array_sized(self, name: str, dtype: str, size: Expr, scope: str = "global") -> Buffer:
        buffer = tirx.decl_buffer([size], dtype, name, scope=scope, layout=None)
        self.add(tirx.AllocBuffer(buffer))
        # Otherwise TVM shrinks the array to the part that it believes to be used.
        self.run(tirx.buffer_data(buffer))
        return buffer

    def variable(self, name: str, value: Expr) -> "Variable":
        variable = Variable(self, self.local(name, value.ty.dtype))
        variable.set(value)
        return variable

    def keep(self, name: str, value: Expr) -> Expr:
        """Like `let`, for an integer that TVM would copy into each use and analyse there anew."""
        if isinstance(value, tirx.Var | tirx.IntImm):
            return value
        return self.let(name, self.variable(f"{name}_register", value).get())

    def at(self, scope: Scope, loops: Sequence[Loop], number: Expr, lanes: int = 1) -> Scope:
        """`scope` at the start of piece `number` of the nest `loops`."""
        counters = {}
        for position, loop in reversed(list(enumerate(loops))):
            counter = number
            if position > 0:
                # TVM may move a division to the host, where it also runs for an empty nest.
                extent = tirx.max(scope.value(divide(loop.extent, lanes)[0]), 1)
                outer = self.keep("outer", tirx.truncdiv(number, extent))
                number, counter = outer, number - outer * extent
            counters[loop], lanes = self.keep(str(loop), counter * lanes), 1
        return scope.given(counters)

    def with_indices(self, scope: Scope, indices: Iterable[Index]) -> Scope:
        """`scope`, after reading once each tensor element that `indices` are computed from."""
        for atom in dict.fromkeys(reversed(list(atoms(*indices)))):
            if not loops_in(atom) <= scope.known.keys():  # It lies inside a reduction.
                continue
            if isinstance(atom, Load | Computed) and _is_integer(atom):
                scope = scope.given({atom: self.let("index", scope.value(atom))})
            elif isinstance(atom, Coordinate):
                scope = scope.given({atom: self.keep("position", scope.position(atom))})
        return scope

    @contextmanager
    def steps(self, name: str, count: Expr) -> Iterator[Expr]:
        """A serial loop whose counter is as narrow as `count`."""
        counter, zero = tirx.Var(name, count.ty), tirx.IntImm(count.ty, 0)
        with self.inside(lambda body: tirx.For(counter, zero, count, tirx.ForKind.SERIAL, body)):
            yield counter

    @contextmanager
    def together(self, name: str, count: Index, thread: Thread) -> Iterator[Expr]:
        """A loop shared among the threads of a block. Its last iteration may run many times."""
        threads = self.limits.threads
        with self.steps(name, self.scope.value(divide_up(count, threads))) as step:
            last = self.scope.value(count - 1)
            yield self.keep(name, tirx.min(step * threads + thread.rank, last))

    def barrier(self) -> None:
        self.run(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))

    def grid(self, loops: Sequence[Loop], lanes: int = 1, max_depth: int = _MAX_DEPTH) -> Grid:
        waves = estimate(count_of(loops)) // (lanes * self.limits.resident_threads)
        # With symbolic sizes, a depth of two suits a small nest and a large one alike.
        least = 1 if isinstance(count_of(loops), int) else 2
        depth = _MAX_DEPTH if waves >= _MAX_DEPTH else 2 if waves >= 2 else least
        return Grid(tuple(loops), lanes, self.limits.threads, min(depth, max_depth))

    @contextmanager
    def launch(self, grid: Grid) -> Iterator[Thread]:
        dtype = width(count_of(grid.loops) + grid.span)
        blocks = self.scope.value(divide_up(grid.pieces, grid.span)).astype(dtype)
        with self.unless_empty(count_of(grid.loops)), self.launch_blocks(blocks) as thread:
            yield thread

    @contextmanager
    def launch_blocks(self, blocks: Expr) -> Iterator[Thread]:
        """A launch of `blocks` blocks, of which there must be at least one."""
        with (
            self._axis("blockIdx.x", blocks) as block,
            self._axis("threadIdx.x", tirx.IntImm(blocks.ty, self.limits.threads)) as rank,
            self.inside(partial(self.device.finish, dtype=self.element.dtype)),
            self._wrapper(thread := Thread(block, rank, blocks)),
        ):
            yield thread

    @contextmanager
    def around_launches(self, wrapper: Wrapper) -> Iterator[None]:
        outer, self._wrapper = self._wrapper, wrapper
        yield
        self._wrapper = outer

    def pieces(self, grid: Grid, thread: Thread) -> list[Piece]:
        """The `depth` pieces that `thread` takes from its block's tile."""
        count = self.scope.value(grid.pieces)
        is_whole = divide(grid.pieces, grid.span)[1] == 0
        pieces = []
        for level in range(grid.depth):
            number = thread.block * grid.tile + level * grid.threads + thread.rank
            exists = tirx.const(True) if is_whole else number < count
            number = self.keep("piece", number if is_whole else tirx.min(number, count - 1))
            scope = self.at(self.scope, grid.loops, number, grid.lanes)
            pieces.append(Piece(number, scope, exists))
        return pieces

    @contextmanager
    def each(self, loops: Sequence[Loop], lanes: int = 1) -> Iterator[Piece]:
        """A launch with one thread for each piece."""
        grid = self.grid(loops, lanes, max_depth=1)
        with self.launch(grid) as thread:
            [piece] = self.pieces(grid, thread)
            with self.when(piece.exists):
                yield piece

    @contextmanager
    def _axis(self, tag: str, extent: Expr) -> Iterator[Expr]:
        counter = tirx.Var(tag.replace(".", "_"), extent.ty)
        span = ir.Range.from_min_extent(tirx.IntImm(extent.ty, 0), extent)
        axis = tirx.IterVar(span, counter, tirx.IterVar.ThreadIndex, tag)
        with self.inside(lambda body: tirx.AttrStmt(axis, "thread_extent", extent, body)):
            yield counter


@dataclass(frozen=True)
class Variable:
    """One thread's mutable scalar."""

    code: Code
    buffer: Buffer

    def get(self) -> Expr:
        return load(self.buffer, tirx.IntImm("int32", 0))

    def set(self, value: Expr) -> None:
        self.code.store(self.buffer, tirx.IntImm("int32", 0), value)


def host_function(parameters: Sequence[Buffer], body: tirx.Stmt) -> tirx.PrimFunc:
    """A private function that TVM will neither schedule nor fuse."""
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
    attributes = {"s_tir": True, "tirx.is_scheduled": True, "op_pattern": _OPAQUE_TO_FUSION}
    return tirx.PrimFunc(parameters, root).with_attr(attributes)


def _is_integer(atom: Load | Computed) -> bool:
    """False for the reads of floats, which a computed index lists among its loads too."""
    return isinstance(atom, Computed) or "int" in atom.tensor.dtype


def load(buffer: Buffer, offset: Expr) -> Expr:
    return tirx.BufferLoad(buffer, [offset])


def address(buffer: Buffer, offset: Expr) -> Expr:
    return tirx.address_of(load(buffer, offset))
