"""Making TVM passes out of functions that change a module, or each function in it."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import tvm
from tvm import relax, tirx

from regraft.tvm_helpers.expressions import within

BUILDING = threading.RLock()
"""Held while a module is imported or compiled. TVM's builders and PyTorch's tracer are global."""


def module_pass(name: str, change: Callable[[tvm.IRModule], tvm.IRModule]) -> tvm.transform.Pass:
    def run(mod: tvm.IRModule, context: tvm.transform.PassContext) -> tvm.IRModule:
        # TVM consults this list only for the members of a `Sequential`.
        if name in map(str, context.disabled_pass):
            return mod
        with collector_paused():
            return change(mod)

    return tvm.transform.module_pass(run, opt_level=0, name=name)


def kernel_pass(name: str, change: Callable[[tirx.PrimFunc], tirx.PrimFunc]) -> tvm.transform.Pass:
    """A pass that applies `change` to each TIR function."""

    def change_all(mod: tvm.IRModule) -> tvm.IRModule:
        changed = mod.clone()
        for variable, function in mod.functions_items():
            if isinstance(function, tirx.PrimFunc):
                changed[variable] = change(function)
        return changed

    return module_pass(name, change_all)


def map_functions(
    mod: tvm.IRModule, change: Callable[[str, relax.Function], relax.Function]
) -> tvm.IRModule:
    """A new module with each Relax function changed, except those meant for other compilers."""
    with within(mod):
        changed = {
            name: new
            for name, function in mod.functions_items()
            if isinstance(function, relax.Function) and not is_external(function)
            if not (new := change(str(name.name_hint), function)).same_as(function)
        }
    if changed:
        mod = mod.clone()
    for name, function in changed.items():
        mod[name] = function
    return mod


def is_external(function: relax.Function) -> bool:
    """Whether a function is meant for another compiler or for fusion, and so has to stay."""
    return any(key in (function.attrs or {}) for key in ("Codegen", "Composite", "Primitive"))


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses Python's cycle collector, which would walk a growing graph again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
