"""Inputs that have a default value.

`main` has the defaults as constants, which are folded and packed like any weights. A second
function takes them as parameters, after those of `main`, for the calls that override one.
"""

from collections.abc import Collection, Mapping

import tvm
import tvm_ffi
from tvm import relax

from regraft.tvm_helpers.manifest import NESTING

OVERRIDING = "main_overriding"
"""The name of that function."""

DEFAULTS = "regraft.defaults"
"""Its attribute: the default of each further parameter, by name."""

FIXED = "regraft.fixed_inputs"
"""An attribute of `main`: the inputs that cannot be overridden, since compiling needs the value."""

FIXED_INPUT = "`{name}` cannot be fed: compiling needs its value, so it keeps its default"


def defaults_of(function: relax.Function) -> Mapping[str, relax.Expr]:
    defaults: Mapping[str, relax.Expr] = (function.attrs or {}).get(DEFAULTS, {})
    return defaults


def fixed_inputs(function: relax.Function) -> tuple[str, ...]:
    return tuple(map(str, (function.attrs or {}).get(FIXED, ())))


def overridable_in(mod: tvm.IRModule) -> list[str]:
    """The names of the parameters that have defaults."""
    return list(map(str, defaults_of(mod[OVERRIDING]))) if OVERRIDING in mod else []


def with_overriding(mod: tvm.IRModule, general: tvm.IRModule) -> tvm.IRModule:
    """`mod` with the `main` of `general` as its overriding function, and the kernels of that."""
    builder = relax.BlockBuilder(mod)
    kernels = {
        name: builder.add_func(kernel, name.name_hint)
        for name, kernel in general.functions_items()
        if name.name_hint != "main"
    }
    function = tvm_ffi.structural_map(general["main"], (tvm.ir.GlobalVar, kernels.__getitem__))
    builder.add_func(function.with_attr("global_symbol", OVERRIDING), OVERRIDING)
    return builder.get()


def feeding(mod: tvm.IRModule, names: Collection[str]) -> tvm.IRModule:
    """`mod` with only a `main`, which requires the inputs `names` and has the other defaults."""
    if OVERRIDING not in mod:
        return mod
    general, mod = mod[OVERRIDING], mod.clone()
    del mod[OVERRIDING]
    if names:
        kept = {str(name): x for name, x in defaults_of(general).items() if name not in names}
        main = general.bind_params(kept).without_attr(DEFAULTS).without_attr(NESTING)
        mod["main"] = main.with_attr("global_symbol", "main")
    return mod
