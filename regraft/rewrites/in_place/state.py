"""Stores the new value of each tensor that a program mutates into that tensor, as PyTorch does."""

from collections.abc import Mapping
from dataclasses import dataclass

import tvm
from tvm import relax
from tvm.target import Target

from regraft.describing.views import is_reshape
from regraft.graph.build import build
from regraft.graph.graph import Graph
from regraft.graph.value import INPUT, Value
from regraft.graph.writing import edit_function, edit_nested
from regraft.indexing.operations import Scatter
from regraft.indexing.tensors import keys
from regraft.kernels import Settings
from regraft.rewrites.aliasing import RENAMING
from regraft.rewrites.driver.replacing import can_stand_for
from regraft.rewrites.in_place.results import fields_of, is_if, replace_result
from regraft.rewrites.kernel_registry import KernelRegistry
from regraft.tvm_helpers import donation
from regraft.tvm_helpers.expressions import TUPLE_ITEM
from regraft.tvm_helpers.modules import map_functions, module_pass


def StoreState(target: Target) -> tvm.transform.Pass:
    """Ends each function with a write of each new value into the parameter that it replaces.

    It runs between `Lower` and `UseInPlace`, which then makes these writes in place too.
    """

    def store(mod: tvm.IRModule) -> tvm.IRModule:
        kernels = KernelRegistry(mod)

        def store_in(name: str, function: relax.Function) -> relax.Function:
            updates = donation.updates(function)
            state = {updates[each.name]: each for each in function.params if each.name in updates}
            storer = _Storer(kernels, target)
            return edit_function(function, lambda g: storer.store(g, state)) if state else function

        return kernels.added_to(map_functions(mod, store_in))

    return module_pass("regraft.StoreState", store)


@dataclass(frozen=True)
class _Storer:
    kernels: KernelRegistry
    target: Target

    def store(self, graph: Graph, state: Mapping[int, relax.Var]) -> None:
        """Stores the results of `graph` at the positions in `state` into their parameters."""
        result = graph.result.inputs[0]
        old = fields_of(result) or [result]
        new = [self._stored(graph, x, state[at]) if at in state else x for at, x in enumerate(old)]
        if new != old:
            replace_result(graph, build.tuple(new) if fields_of(result) else new[0])

    def _stored(self, graph: Graph, value: Value, parameter: relax.Var) -> Value:
        start = self._first_base(value)
        if start.leaf.same_as(parameter):
            return value
        branch = start.operands[0] if start.op == TUPLE_ITEM else None
        if branch is not None and is_if(branch) and start is value.resolved:
            position = start.attrs["index"]
            edit_nested(graph, branch, lambda arm: self.store(arm, {position: parameter}))
            return value
        inputs = (each for each in graph.values if each.op == INPUT and each.var == parameter)
        base = next(inputs, None) or Value(INPUT, [], None, parameter, graph.scope)
        if base.known_shape is None or 0 in base.shape or not can_stand_for(value, base):
            return value
        operation = keys.select(base, [...]).write(value)
        return self.kernels.call(operation, base.ty, self.target, Settings())[0]

    def _first_base(self, value: Value) -> Value:
        """The tensor at the start of the chain of writes that ends in `value`."""
        while True:
            recipe = self.kernels.recipe_of(value)
            if recipe and isinstance(write := recipe.operation, Scatter) and write.copies_base:
                value = value.operands[1].inputs[0]
            elif value.op in RENAMING or is_reshape(value):
                value = value.inputs[0]
            else:
                return value
