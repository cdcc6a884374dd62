"""Evaluating the body of a description at one point of a kernel."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

from tvm import tirx

from regraft.indexing.access import Access, Number, Offsets
from regraft.indexing.analysis.folds import Scan, scan_in
from regraft.indexing.combiners import STEP_OF
from regraft.indexing.integers.algebra import Loop
from regraft.indexing.operations import Operation, as_scatter
from regraft.indexing.reference import identity
from regraft.indexing.scalars import Apply, Fold, Looping, Reduce, Scalar
from regraft.kernels.addressing import Scope
from regraft.kernels.arithmetic import Arithmetic, working_type
from regraft.kernels.code import Buffer, Code, Expr, first_lanes, int64
from regraft.kernels.elements import splat

# A sum of floats is taken in blocks of this many steps, so that a long one stays accurate.
_BLOCK = 256

AnyScope = TypeVar("AnyScope", bound=Scope)


class Accumulator:
    """The running value of a reduction, in registers."""

    def __init__(self, arithmetic: Arithmetic, node: Reduce, lanes: int = 1) -> None:
        self._arithmetic, self._node, self._lanes = arithmetic, node, lanes
        self._memory = arithmetic.code.local("total", working_type(node.dtype), lanes)
        self.set(arithmetic.number(identity(node.reduction, node.dtype), node.dtype, lanes))

    @property
    def drifts(self) -> bool:
        """Whether rounding errors pile up in a long run of steps."""
        return self._node.reduction == "add" and "float" in self._node.dtype

    def another(self) -> "Accumulator":
        return Accumulator(self._arithmetic, self._node, self._lanes)

    def get(self) -> Expr:
        return self._arithmetic.keep(tirx.BufferLoad(self._memory, [first_lanes(self._lanes)]))

    def set(self, value: Expr) -> None:
        self._arithmetic.code.store(
            self._memory, first_lanes(self._lanes), splat(value, self._lanes)
        )

    def add(self, value: Expr) -> None:
        self.set(combined(self._arithmetic, self._node, self.get(), value))


def combined(arithmetic: Arithmetic, node: Reduce, left: Expr, right: Expr) -> Expr:
    return arithmetic.apply(STEP_OF[node.reduction], [left, right], node.dtype, node.dtype)


@dataclass(frozen=True)
class State:
    """The running tuple of a fold, in registers."""

    at: "Evaluator"
    node: Fold
    lanes: int
    memory: Sequence[Buffer]

    @staticmethod
    def of(at: "Evaluator", node: Fold, lanes: int = 1) -> "State":
        memory = [at.code.local("state", working_type(x.dtype), lanes) for x in node.initial]
        state = State(at, node, lanes, memory)
        state.set([at.value(each) for each in node.initial])
        return state

    @property
    def drifts(self) -> bool:
        return self.node.combiner.may_reorder and all("float" in x.dtype for x in self.node.initial)

    def another(self) -> "State":
        return State.of(self.at, self.node, self.lanes)

    def get(self) -> list[Expr]:
        loads = (tirx.BufferLoad(each, [first_lanes(self.lanes)]) for each in self.memory)
        return list(map(self.at.arithmetic.keep, loads))

    def set(self, values: Sequence[Expr]) -> None:
        for memory, value in zip(self.memory, values, strict=True):
            self.at.code.store(memory, first_lanes(self.lanes), splat(value, self.lanes))

    def add(self, items: Sequence[Expr]) -> None:
        self.set(self.at.combined(self.node, self.get(), items))


Total = TypeVar("Total", Accumulator, State)


@dataclass(frozen=True)
class Evaluator:
    """Emits each step once, where it is first needed. This one works on scalars."""

    arithmetic: Arithmetic
    scope: Scope
    known: dict[Scalar, Expr] = field(default_factory=dict)

    @property
    def code(self) -> Code:
        return self.arithmetic.code

    def at(self, scope: Scope) -> Self:
        """An evaluator for another place in the kernel, where nothing has been computed yet."""
        return replace(self, scope=scope, known={})

    def given(self, counters: Mapping[Loop, Expr]) -> Self:
        """An evaluator for an inner block of code, where some loops have these counters."""
        known = {node: x for node, x in self.known.items() if node.free_loops.isdisjoint(counters)}
        return replace(self, scope=self.scope.given(counters), known=known)

    def stored(self, node: Scalar) -> Expr:
        """The value of `node`, in the form that memory holds."""
        return self.arithmetic.stored(self.value(node), node.dtype)

    def value(self, node: Scalar) -> Expr:
        if node in self.known:
            return self.known[node]
        if isinstance(node, Access):
            value = self.read(node)
        elif isinstance(node, Reduce):
            self.hoist(node.body, node.loops)
            value = self.reduce(node)
        elif isinstance(node, Fold):
            for item in node.items:
                self.hoist(item, node.loops)
            value = self.fold(node)
        elif self._can_skip(node):
            value = self._branch(node)
        else:
            operands, given = list(map(self.value, node.operands)), node.operands[-1].dtype
            value = self.arithmetic.apply(node.function, operands, given, node.dtype)
        return self.known.setdefault(node, value)

    def width_of(self, node: Scalar) -> int:
        """How many lanes the value of `node` has."""
        return 1

    def _can_skip(self, node: Apply) -> bool:
        """Whether `node` chooses a reduction by a condition that all lanes share."""
        if node.function != "where" or not isinstance(node.operands[1], Reduce):
            return False
        return node.operands[1] not in self.known and self.width_of(node.operands[0]) == 1

    def _branch(self, node: Apply) -> Expr:
        (condition, then, otherwise), width = node.operands, self.width_of(node)
        chosen = self.code.array_of("chosen", splat(self.value(otherwise), width))
        with self.code.when(self.value(condition)):
            self.code.store(chosen, first_lanes(width), splat(self.given({}).value(then), width))
        return self.arithmetic.keep(tirx.BufferLoad(chosen, [first_lanes(width)]))

    def hoist(self, node: Scalar, loops: Collection[Loop]) -> None:
        """Evaluate now the parts of `node` that will not change along `loops`."""
        if node.free_loops.isdisjoint(loops) and getattr(node, "function", "") != "tuple":
            self.value(node)
            return
        for operand in node.operands:
            self.hoist(operand, [*loops, *node.loops] if isinstance(node, Looping) else loops)

    def read(self, access: Access) -> Expr:
        tensor, arithmetic = access.tensor, self.arithmetic
        if isinstance(tensor, Number):
            value = arithmetic.number(tensor.value, tensor.dtype)
        elif isinstance(tensor, Offsets):
            value = arithmetic.keep(self.scope.value(access.offset).astype("int64"))
        else:
            return arithmetic.loaded(arithmetic.keep(self.scope.read(access)), tensor.dtype)
        return self.masked(value, self.scope.is_valid(access), access) if access.guards else value

    def masked(self, value: Expr, is_valid: Expr, access: Access) -> Expr:
        zero = self.arithmetic.number(0, access.dtype)
        operands = [self.arithmetic.keep(is_valid), value, zero]
        return self.arithmetic.apply("where", operands, access.dtype, access.dtype)

    def reduce(self, node: Reduce) -> Expr:
        return self.reduce_over(node, node.loops, 1)

    def reduce_over(self, node: Reduce, loops: Sequence[Loop], lanes: int) -> Expr:
        """The reduction along `loops`, each of which has a total of its own."""
        if not loops:
            return self.value(node.body)
        total = Accumulator(self.arithmetic, node, lanes)
        with self.steps(total, self.scope.value(loops[0].extent)) as (part, step):
            part.add(self.given({loops[0]: step}).reduce_over(node, loops[1:], lanes))
        return total.get()

    def fold(self, node: Fold, lanes: int = 1) -> Expr:
        """The fold, an iteration at a time."""
        state, (begin, count) = State.of(self, node, lanes), self.range_of(node)
        with self.steps(state, count) as (part, step):
            at = self.at_item(node, begin + step)
            part.add([at.value(item) for item in node.items])
        return self.ended(node, state.get())

    def at_item(self, node: Fold, counter: Expr) -> Self:
        return self.given({node.loop: counter})

    def range_of(self, node: Fold) -> tuple[Expr, Expr]:
        """The first iteration of a fold, and how many it takes."""
        extent = self.scope.value(node.loop.extent).astype("int64")
        if not node.bounds:
            return int64(0), extent
        begin, end = (tirx.max(tirx.min(self.value(x), extent), int64(0)) for x in node.bounds)
        begin = self.code.let("begin", self.arithmetic.keep(begin))
        return begin, self.code.let("count", self.arithmetic.keep(tirx.max(end - begin, int64(0))))

    def ended(self, node: Fold, state: Sequence[Expr]) -> Expr:
        """The value of `node` in its final `state`. The other fields become known too."""
        self.known.update(zip(node.fields, state, strict=True))
        return state[node.field]

    def compute(self, gather: Operation) -> None:
        """Store the results for the known counters of the `independent_loops` of `gather`."""
        scan, target = scan_in(gather), as_scatter(gather).target

        def store(at: Evaluator) -> None:
            value = at.stored(gather.body)
            at.code.store(at.scope.buffers[target.tensor], at.scope.value(target.offset), value)

        if scan is None:
            store(self)
            return
        states = [State.of(self, fold) for fold in scan.folds]
        with self.code.loop("step", self.scope.value(scan.loop.extent).astype("int64")) as counter:
            at = self.given({scan.loop: counter})
            at.advance(scan, states)
            store(at)

    def advance(self, scan: Scan, states: Sequence[State]) -> None:
        """Take in the items of the iteration that this evaluator is at."""
        for node, state in zip(scan.folds, states, strict=True):
            state.add([self.value(item) for item in scan.items_of(node)])
            self.ended(node, state.get())

    def combined(self, node: Fold, state: Sequence[Expr], items: Sequence[Expr]) -> list[Expr]:
        arguments = zip(node.combiner.arguments, [*state, *items], strict=True)
        inside = Evaluator(self.arithmetic, self.scope, dict(arguments))
        return [inside.value(step) for step in node.combiner.steps]

    @contextmanager
    def steps(self, total: Total, count: Expr) -> Iterator[tuple[Total, Expr]]:
        """A loop of `count` steps, and the running value through which they reach `total`."""
        code, count = self.code, count.astype("int64")
        if not total.drifts or (isinstance(count, tirx.IntImm) and count.value <= 2 * _BLOCK):
            with code.loop("step", count) as step:
                yield total, step
            return
        with code.loop("block", (count + _BLOCK - 1) // _BLOCK) as block:
            part, first = total.another(), block * _BLOCK
            with code.loop("step", code.let("steps", tirx.min(count - first, _BLOCK))) as step:
                yield part, first + step
            total.add(part.get())


def computing_indices(scope: AnyScope, arithmetic: Arithmetic) -> AnyScope:
    """`scope`, able to evaluate an index that has a body."""
    return replace(scope, evaluate=lambda at, body: Evaluator(arithmetic, at).value(body))
