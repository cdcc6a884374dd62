"""Decides which writes are made in place.

A write may take over its base if the function owns that memory, and if everything else that
reads the old contents can run first. It is then bound outside any dataflow block, where TVM's
passes neither fuse reads past it nor turn its base into a view of something else.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import ml_dtypes  # noqa: F401  (teaches NumPy the sizes of bfloat16 and its kin)
import networkx as nx
import numpy as np
from tvm import relax

from regraft.graph.graph import Graph
from regraft.graph.value import INPUT, RETURN, Value, is_bound
from regraft.graph.writing import OUTSIDE_DATAFLOW, edit_nested
from regraft.indexing.integers.algebra import product
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.nests import estimate
from regraft.indexing.operations import Scatter
from regraft.kernels.recipe import Recipe
from regraft.rewrites.aliasing import ONLY_READING, Aliases, Buffer, constants, is_allocated
from regraft.rewrites.driver.replacing import can_stand_for
from regraft.rewrites.in_place.grouping import element_count, group_around, may_fuse
from regraft.rewrites.journal import Placement, journal
from regraft.rewrites.kernel_registry import KernelRegistry
from regraft.tvm_helpers.expressions import IN_PLACE_CALLS, NESTED

# Storing so few elements costs less than a call does.
_SMALL = 4096


class MustCopy(Exception):
    """A write cannot be made in place. The message says why."""


@dataclass(frozen=True)
class Context:
    """What a graph is told by the function, or the branch, around it."""

    function: str
    kernels: KernelRegistry
    donated: frozenset[relax.Var]
    weights: frozenset[relax.Var]
    """Inputs that are the same in every call, so that TVM may keep what it computes from them."""
    withheld: Mapping[relax.Var, str] = field(default_factory=dict)
    """Why a branch may not overwrite what it captures."""


class Planner:
    def __init__(self, graph: Graph, context: Context) -> None:
        self._graph = graph
        self._context = context
        self._aliases = Aliases(graph)
        self._constants = constants(graph, context.weights)
        self._order = nx.DiGraph()
        self._order.add_nodes_from(graph.values)
        self._order.add_edges_from(
            (source, value) for value in graph.values for source in (*value.inputs, *value.needs)
        )
        self._positions = {value: at for at, value in enumerate(graph.values)}
        self._furthest_moved = -1
        self._taken_from: dict[Value, int | None] = {}
        self.overwritten: set[relax.Var] = set()
        """The inputs that are written in place."""

    def plan(self) -> None:
        for value in self._graph.values:
            if value.op == NESTED:
                self._plan_nested(value)
            elif value.op in IN_PLACE_CALLS:
                self._note_overwritten(self._aliases.buffers[value])
            elif (recipe := self._context.kernels.recipe_of(value)) and _copies_base(recipe):
                self._plan_write(value, recipe)
        if self._taken_from:
            group_around(self._graph, self._taken_from)

    def _plan_write(self, write: Value, recipe: Recipe) -> None:
        base, *others = write.operands[1].inputs
        operation = recipe.operation
        assert isinstance(operation, Scatter)
        obstacle, lacking = None, self._undonated(base)
        try:
            if operation.base in operation.read_tensors:
                raise MustCopy("the write also reads its base")
            if not can_stand_for(base, write):
                raise MustCopy("TVM has given the result other sizes than the base, after a cast")
            readers = self._claim(base, write, others)
            for reader in readers:
                self._check_worth_storing(reader, write)
        except MustCopy as reason:
            obstacle, lacking = str(reason), ()
        if lacking:
            obstacle = _not_donated(lacking)
        elif obstacle is None:
            recipe = recipe.in_place()
            self._take(base, write, readers)
            self._call_in_place(write, recipe)
        size = product(write.shape) * np.dtype(write.dtype).itemsize
        strategy = self._context.kernels.strategy(recipe)
        placement = Placement(self._context.function, write.var, size, strategy, obstacle, lacking)
        journal().placements.append(placement)

    def _call_in_place(self, write: Value, recipe: Recipe) -> None:
        """Changes the call but keeps its node, which later writes still take for a new buffer."""
        name, arguments = self._context.kernels.name(recipe), write.operands[1].expr
        write.inputs[0].expr = name
        write.expr = write.scope.typed(relax.call_tir_inplace(name, arguments, [0], write.ty))
        self._taken_from[write] = write.block
        write.block, self._graph.is_changed = OUTSIDE_DATAFLOW, True

    def _plan_nested(self, nested: Value) -> None:
        """A branch may overwrite what it captures on the same terms as a write here could."""
        claims: dict[relax.Var, tuple[Value, list[Value]]] = {}
        withheld: dict[relax.Var, str] = {}
        for each in nested.inputs:
            try:
                if not isinstance(nested.expr, relax.If):
                    raise MustCopy("a local function may be called again with what it captures")
                others = [other for other in nested.inputs if other is not each]
                readers = self._claim(each, nested, others)
                if not (lacking := self._undonated(each)):
                    claims[each.leaf] = each, readers
                elif lacking != (each.name,):
                    raise MustCopy(_not_donated(lacking))
            except MustCopy as reason:
                withheld[each.leaf] = str(reason)
        weights = frozenset(each.leaf for each in nested.inputs if each in self._constants)
        inner = replace(
            self._context, donated=frozenset(claims), weights=weights, withheld=withheld
        )
        overwritten: set[relax.Var] = set()
        edit_nested(self._graph, nested, lambda graph: overwritten.update(plan(graph, inner)))
        for variable in overwritten & claims.keys():
            self._take(claims[variable][0], nested, claims[variable][1])

    def _undonated(self, base: Value) -> tuple[str, ...]:
        makers = {buffer.maker for buffer in self._aliases.buffers[base]}
        inputs = [maker for maker in makers if maker.op == INPUT]
        return tuple(sorted(each.name for each in inputs if each.var not in self._context.donated))

    def _claim(self, base: Value, writer: Value, also_read: Iterable[Value]) -> list[Value]:
        """The readers that have to run before `writer` overwrites `base`. Raises if it may not."""
        buffers = self._aliases.buffers[base]
        for buffer in buffers:
            self._check_owned(buffer)
        for other in also_read:
            if buffers & self._aliases.buffers[other]:
                raise MustCopy(f"the write also reads `{other.name}`, which may share its memory")
        holders = [each for buffer in buffers for each in self._aliases.holders(buffer, writer)]
        readers = {reader: None for holder in holders for reader in holder.readers}
        if self._graph.result in readers:
            raise MustCopy(f"the old value of `{base.name}` is returned too")
        others = [reader for reader in readers if reader is not writer]
        for reader in others:
            self._check_can_precede(reader, writer)
        return [reader for reader in others if reader.epoch == writer.epoch and is_bound(reader)]

    def _check_owned(self, buffer: Buffer) -> None:
        maker = buffer.maker
        if maker in self._constants:
            raise MustCopy("its base is computed from constants alone, so TVM may keep it")
        if maker.op == INPUT and maker.var in self._context.withheld:
            raise MustCopy(self._context.withheld[maker.var])
        if maker.op != INPUT and not is_allocated(maker):
            raise MustCopy(f"nothing is known of the memory that {maker} returns")

    def _check_can_precede(self, reader: Value, writer: Value) -> None:
        if _may_keep_operands(reader):
            raise MustCopy(f"{reader} has side effects, and may keep the old value")
        is_later = reader.has_effects or reader.epoch > writer.epoch
        if reader.epoch >= writer.epoch and is_later:
            raise MustCopy("the old value is read after, or by, a later call with side effects")
        if reader.epoch == writer.epoch and self._depends(reader, writer):
            raise MustCopy(f"{_named(reader)} needs both the old value and the new one")
        if reader.epoch == writer.epoch and self._needs_later_write(reader, writer):
            raise MustCopy(f"{_named(reader)} needs a later write, which an error has to prevent")

    def _needs_later_write(self, reader: Value, writer: Value) -> bool:
        """Whether running `reader` first would bring forward a write that the caller can see."""
        start, reached = self._positions[writer], {reader}
        pending = [reader] if self._positions[reader] > start else []
        while pending:
            if self._writes_donated(value := pending.pop()):
                return True
            later = {x for x in self._order.pred[value] if self._positions[x] > start} - reached
            reached |= later
            pending += later
        return False

    def _writes_donated(self, write: Value) -> bool:
        base = write
        while (recipe := self._context.kernels.recipe_of(base)) and _copies_base(recipe):
            base = base.operands[1].inputs[0]
        if base is write:
            return False
        makers = (buffer.maker.var for buffer in self._aliases.buffers[base])
        return not self._context.donated.isdisjoint(makers)

    def _check_worth_storing(self, reader: Value, write: Value) -> None:
        """Raises if running `reader` first would store a large tensor that TVM would fuse away."""
        least, value = 2 * element_count(write), reader
        while at_most(least, count := element_count(value)) and estimate(count) >= _SMALL:
            if len(users := value.users) != 1 or not may_fuse(value, users[0]):
                return
            if self._depends(value := users[0], write):
                raise MustCopy(
                    f"a copy is cheaper than storing {reader}, which TVM would fuse away"
                )

    def _depends(self, reader: Value, writer: Value) -> bool:
        position = self._positions[writer]
        if self._furthest_moved < position and self._positions[reader] < position:
            return False
        return bool(nx.has_path(self._order, writer, reader))

    def _take(self, base: Value, writer: Value, readers: list[Value]) -> None:
        for reader in readers:
            self._graph.order_before(reader, writer)
            self._order.add_edge(reader, writer)
            if self._positions[reader] > self._positions[writer]:
                self._furthest_moved = max(self._furthest_moved, self._positions[reader])
        self._note_overwritten(self._aliases.buffers[base])

    def _note_overwritten(self, buffers: Iterable[Buffer]) -> None:
        self.overwritten |= {each.maker.var for each in buffers if each.maker.op == INPUT}


def plan(graph: Graph, context: Context) -> set[relax.Var]:
    """Make the writes of `graph` in place where that is safe. Returns the inputs overwritten."""
    planner = Planner(graph, context)
    planner.plan()
    return planner.overwritten


def _not_donated(names: tuple[str, ...]) -> str:
    return f"`{names[0]}` is a parameter that is not donated"


def _copies_base(recipe: Recipe) -> bool:
    operation = recipe.operation
    return isinstance(operation, Scatter) and operation.copies_base


def _named(reader: Value) -> Value:
    """The value to name in a message: for a tuple of arguments, the call that takes it."""
    user = next(iter(reader.readers), reader) if reader.var is None else reader
    return reader if user.op == RETURN else user


def _may_keep_operands(reader: Value) -> bool:
    if reader.expr is None or reader.op in ONLY_READING:
        return False
    return bool(relax.analysis.contains_impure_call(reader.expr))
