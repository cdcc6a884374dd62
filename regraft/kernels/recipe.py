"""What a kernel is built from. It travels in the kernel's attributes, as part of format 1."""

import json
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import relax, tirx

from regraft.indexing.operations import Operation
from regraft.indexing.storage.serial import from_json
from regraft.kernels.settings import Kernel, Settings

_OPERATION, _SETTINGS = "regraft.operation", "regraft.settings"
_TARGET, STRATEGY = "regraft.target", "regraft.strategy"


@dataclass(frozen=True)
class Recipe:
    description: str
    target: str
    settings: Settings

    @property
    def operation(self) -> Operation:
        return from_json(self.description)

    @staticmethod
    def of(function: Any) -> "Recipe | None":
        """The recipe of a function that is one of our kernels."""
        attrs = function.attrs if isinstance(function, tirx.PrimFunc) else None
        if not attrs or _OPERATION not in attrs:
            return None
        try:
            settings = Settings(**json.loads(str(attrs[_SETTINGS])))
            description, target = str(attrs[_OPERATION]), str(attrs[_TARGET])
            from_json(description), json.loads(target), attrs[STRATEGY]
        except (ValueError, TypeError, KeyError, AssertionError) as error:
            raise ValueError(f"cannot read a regraft kernel's attributes: {error}") from None
        return Recipe(description, target, settings)

    def attached_to(self, kernel: Kernel) -> tirx.PrimFunc:
        attrs = {_OPERATION: self.description, _SETTINGS: json.dumps(vars(self.settings))}
        return kernel.function.with_attr(attrs | {_TARGET: self.target, STRATEGY: kernel.strategy})

    def in_place(self) -> "Recipe":
        return replace(self, settings=replace(self.settings, in_place=True))


def recipes_in(mod: tvm.IRModule) -> dict[relax.GlobalVar, Recipe]:
    return {name: recipe for name, each in mod.functions_items() if (recipe := Recipe.of(each))}


def without_unused_kernels(
    mod: tvm.IRModule, others: Container[relax.GlobalVar] = ()
) -> tvm.IRModule:
    """`mod` without those of our kernels, and of the `others`, that nothing calls."""
    functions = dict(mod.functions_items())
    callers = (each for each in functions.values() if isinstance(each, relax.Function))
    used = {name for each in callers for name in relax.analysis.all_global_vars(each)}
    kept = {
        name: each
        for name, each in functions.items()
        if name in used or not (name in others or Recipe.of(each))
    }
    return mod if len(kept) == len(functions) else tvm.IRModule(kept, mod.attrs, mod.global_infos)
