"""Going through the functions of a module, as a TVM pass."""

from collections.abc import Callable

import tvm
from tvm import relax

from regraft.graph.expressions import within
from regraft.graph.graph import collector_paused
from regraft.graph.writing import is_spoken_for
from regraft.rewrites.calls import Recipe


def module_pass(name: str, change: Callable[[tvm.IRModule], tvm.IRModule]) -> tvm.transform.Pass:
    def run(mod: tvm.IRModule, context: tvm.transform.PassContext) -> tvm.IRModule:
        # TVM consults this list only for the members of a `Sequential`.
        if name in map(str, context.disabled_pass):
            return mod
        with collector_paused():
            return change(mod)

    return tvm.transform.module_pass(run, opt_level=0, name=name)


def map_functions(
    mod: tvm.IRModule, change: Callable[[str, relax.Function], relax.Function]
) -> tvm.IRModule:
    """A new module with each Relax function changed, except those meant for other compilers."""
    with within(mod):
        changed = {
            name: new
            for name, function in mod.functions_items()
            if isinstance(function, relax.Function) and not is_spoken_for(function)
            if not (new := change(str(name.name_hint), function)).same_as(function)
        }
    if changed:
        mod = mod.clone()
    for name, function in changed.items():
        mod[name] = function
    return mod


def without_unused_kernels(mod: tvm.IRModule) -> tvm.IRModule:
    functions = dict(mod.functions_items())
    used = {
        name
        for function in functions.values()
        if isinstance(function, relax.Function)
        for name in relax.analysis.all_global_vars(function)
    }
    kept = {name: each for name, each in functions.items() if name in used or not Recipe.of(each)}
    return mod if len(kept) == len(functions) else tvm.IRModule(kept, mod.attrs, mod.global_infos)
