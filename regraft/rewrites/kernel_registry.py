"""The kernels of a module: builds each once, and makes calls of it."""

import json
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from regraft.graph.build import apply
from regraft.graph.sizes import to_expr
from regraft.graph.value import Value
from regraft.indexing.access import Operand, Tensor
from regraft.indexing.integers.algebra import Symbol
from regraft.indexing.operations import Operation, Scatter
from regraft.indexing.ordering import Ordering
from regraft.indexing.storage.serial import to_json
from regraft.kernels import Settings, build_kernel
from regraft.kernels.recipe import STRATEGY, Recipe, recipes_in
from regraft.tvm_helpers.choices import with_selects
from regraft.tvm_helpers.expressions import TUPLE


class KernelRegistry:
    def __init__(self, mod: tvm.IRModule) -> None:
        self._builder = relax.BlockBuilder(mod)
        self._functions = dict(mod.functions_items())
        self._recipes = recipes_in(mod)
        self._names = {recipe: name for name, recipe in self._recipes.items()}
        self._built: list[relax.GlobalVar] = []

    @property
    def has_any(self) -> bool:
        return bool(self._recipes)

    def recipe_of(self, call: Value) -> Recipe | None:
        """The recipe of the kernel that `call` runs, if it runs one of ours."""
        is_call = call.op in ("call_tir", "call_tir_inplace") and call.operands[1].op == TUPLE
        return self._recipes.get(call.operands[0].leaf) if is_call else None

    def strategy(self, recipe: Recipe) -> str:
        return str(self._functions[self.name(recipe)].attrs[STRATEGY])

    def name(self, recipe: Recipe) -> relax.GlobalVar:
        if recipe not in self._names:
            operation = recipe.operation
            kernel = build_kernel(operation, Target(json.loads(recipe.target)), recipe.settings)
            function = recipe.attached_to(kernel)
            kind = "scatter" if isinstance(operation, Scatter) else "gather"
            kind = kind if operation.is_indexed else "dense"
            kind = type(operation).__name__.lower() if isinstance(operation, Ordering) else kind
            suffix = "_in_place" if recipe.settings.in_place else ""
            name = self._builder.add_func(function, f"regraft_{kind}{suffix}")
            self._names[recipe], self._recipes[name], self._functions[name] = name, recipe, function
            self._built.append(name)
        return self._names[recipe]

    def call(
        self, operation: Operation, ty: relax.Type, target: Target, settings: Settings
    ) -> tuple[Value, str]:
        """A call of the kernel for `operation`, whose tensors are values, and its strategy."""
        abstract = operation.abstract
        recipe = Recipe(to_json(abstract), str(target), settings)
        arguments = arguments_for(operation.tensors, abstract.symbols, recipe.operation)
        types = list(ty.fields) if isinstance(ty, relax.TupleType) else ty
        return apply(relax.call_tir, self.name(recipe), arguments, types), self.strategy(recipe)

    def added_to(self, mod: tvm.IRModule) -> tvm.IRModule:
        """`mod` with the kernels that were built here."""
        if self._built:
            mod = mod.clone()
        for name in self._built:
            mod[name] = self._functions[name]
        return mod


def arguments_for(
    tensors: Sequence[Tensor], symbols: Sequence[Symbol], stored: Operation
) -> Sequence[Any]:
    """A stored description may list its tensors and symbols in another order."""
    places = [each.position for each in stored.tensors if isinstance(each, Operand)]
    sizes = {f"s{at}": with_selects(to_expr(symbol)) for at, symbol in enumerate(symbols)}
    return [*(tensors[at] for at in places), *(sizes[symbol.name] for symbol in stored.symbols)]
