"""Each gather and scatter of a graph as a call of its kernel."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from tvm import relax
from tvm.target import Target

from regraft.describing.indexed import Indexed, arrays_of, is_indexed
from regraft.graph.build import Builder
from regraft.graph.graph import Graph
from regraft.graph.value import Value
from regraft.indexing.access import Tensor, extents
from regraft.indexing.analysis.composition import is_in_order
from regraft.indexing.fusion.processor import costing_for
from regraft.indexing.fusion.products import products_in
from regraft.indexing.integers.algebra import product
from regraft.indexing.nests import estimate
from regraft.indexing.operations import Gather, Operation, Scatter
from regraft.indexing.ordering import Group
from regraft.indexing.reference import Array, Bounds, evaluate
from regraft.indexing.scalars import accesses_in
from regraft.kernels import Settings, backend_for, runs_orderings
from regraft.rewrites import rules
from regraft.rewrites.checks.shape_checks import with_checks_first
from regraft.rewrites.driver.built_in import Absorber, descriptions_in, finish, in_plain_relax
from regraft.rewrites.driver.worklist import Driver, RuleSet, rewrite_function
from regraft.rewrites.embedded import lift_embedded
from regraft.rewrites.kernel_registry import KernelRegistry
from regraft.rewrites.masked_keys import skip_masked_keys
from regraft.rewrites.options import Options
from regraft.rewrites.rules.empties import allocate_empty
from regraft.rewrites.rules.ordering import SORTS
from regraft.rewrites.tvm_repairs.casts import with_cast_operands_exposed, with_opaque_casts
from regraft.rewrites.tvm_repairs.empty_slices import with_empty_slices_repaired
from regraft.rewrites.tvm_repairs.operators import with_arithmetic_repaired
from regraft.rewrites.tvm_repairs.size_aliases import without_size_aliases

_MOST_FOLDED = 2**14


@dataclass(frozen=True)
class Lowering:
    absorber: Absorber
    kernels: KernelRegistry
    target: Target
    options: Options
    embedded: Mapping[relax.GlobalVar, str]

    @property
    def _is_dense(self) -> bool:
        return self.options.dense and backend_for(self.target).has_dense_kernels

    def lower(self, name: str, function: relax.Function) -> relax.Function:
        direct = with_checks_first(without_size_aliases(function))
        repaired = with_empty_slices_repaired(direct)
        may_skip = self.options.assume_finite and rules.SKIP_MASKED_KEYS not in self.options.skip
        if self._is_dense and may_skip:
            repaired = rewrite_function(repaired, skip_masked_keys)
        with costing_for(backend_for(self.target).processor), ExitStack() as afterwards:
            lowered = rewrite_function(repaired, partial(self._lower_graph, name, afterwards))
        if lowered.same_as(direct):
            return with_arithmetic_repaired(function)
        return with_opaque_casts(with_cast_operands_exposed(with_arithmetic_repaired(lowered)))

    def _lower_graph(self, function: str, afterwards: ExitStack, graph: Graph) -> None:
        afterwards.callback(graph.dissolve)
        backend, is_dense = backend_for(self.target), self._is_dense
        self.absorber.absorb(function, graph)
        self._lift_sorts(function, graph)
        lift_embedded(graph, self.embedded)
        if not backend.runs_bodies:
            self._finish(function, graph)
        elif not is_dense and any(map(is_indexed, graph.values)):
            self.absorber.fuse(function, graph, rules.WITH_INDEXED_WORK)
            if self.options.deterministic and not backend.kernels_run_on_host:
                self.absorber.fuse(function, graph, rules.WITHOUT_ATOMICS)
        if is_dense:
            self.absorber.fuse(function, graph, rules.WITH_DENSE_WORK)
        if not backend.kernels_run_on_host:
            self.absorber.fuse(function, graph, [rules.SCANS])
        self._finish(function, graph, is_dense)
        Driver(graph).run(RuleSet([allocate_empty]))

    def _lift_sorts(self, function: str, graph: Graph) -> None:
        if not any(value.op in SORTS for value in graph.values):  # Only saves time.
            return
        if not backend_for(self.target).kernels_run_on_host:
            self.absorber.fuse(function, graph, [rules.PARTITIONS])
        if runs_orderings(self.target):
            self.absorber.fuse(function, graph, rules.WITH_SORTS)

    def _finish(self, function: str, graph: Graph, is_dense: bool = False) -> None:
        for value in descriptions_in(graph):
            finish(function, graph, value, *self._lowered(value, is_dense))

    def _lowered(self, value: Indexed, is_dense: bool) -> tuple[Value, str | None]:
        operation, options = value.operation, self.options
        if 0 in operation.shape or _is_left_to_tvm(operation, is_dense):
            return in_plain_relax(value), None
        if isinstance(operation, Scatter) and operation.reduction == "update" and options.distinct:
            operation = replace(operation, distinct=True)
        backend = backend_for(self._target_of(value))
        settings = Settings(options.bounds or "error", options.deterministic)
        may_fold = isinstance(operation, Group) or not backend.kernels_run_on_host
        if may_fold and (folded := _folded(operation, settings.bounds)):
            return folded, None
        operation = backend.with_weights_packed(operation, _own_weights(value), Builder.const)
        return self.kernels.call(operation, value.ty, backend.target, settings)

    def _target_of(self, value: Value) -> Target:
        """In a module for several devices, a tensor's type says which one it is on."""
        placed = getattr(getattr(value.ty, "vdevice", None), "target", None)
        is_elsewhere = placed is not None and placed.kind.name != self.target.kind.name
        return placed if is_elsewhere else self.target


def _is_left_to_tvm(operation: Operation, is_dense: bool) -> bool:
    """A reshape costs TVM nothing, and it fuses a slice with the dense work that it is given."""
    is_view = isinstance(operation, Gather) and operation.is_view
    return is_view and (not is_dense or is_in_order(operation))


def _own_weights(value: Indexed) -> dict[Tensor, Array]:
    """The constants that can be packed without being stored twice.

    Either only `value` reads one, or products each read a part, as of a joint gate and up matrix.
    """
    constants = {x: array for x in value.operands if (array := x.array) is not None}
    return {
        x: array
        for x, array in constants.items()
        if x.only_user is value or sum(_multiplied(x, user) for user in set(x.users)) <= array.size
    }


def _multiplied(weights: Value, user: Value) -> float:
    """How many of the `weights` are a right operand of `user`. Infinity if it is no product."""
    for each in products_in(user.operation) if isinstance(user, Indexed) else ():
        if reads := [x for x in accesses_in(each.right) if x.tensor is weights]:
            return sum(estimate(product(extents(x.free_loops))) for x in reads)
    return math.inf


def _folded(operation: Operation, bounds: Bounds) -> Value | None:
    """The result of an operation on constants: a grouping, or a small one that computes shapes."""
    work = estimate(operation.steps + product(operation.shape))
    if operation.symbols or (work > _MOST_FOLDED and not isinstance(operation, Group)):
        return None
    if (arrays := arrays_of(operation.tensors)) is None:
        return None
    try:
        return Builder.const(evaluate(operation, arrays, bounds=bounds), operation.dtype)
    except IndexError:  # The kernel raises it, if it is ever run.
        return None
