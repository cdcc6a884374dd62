"""Collects the TIR functions that rules create, and adds them to the module being rewritten."""

from collections.abc import Callable
from contextvars import ContextVar

import tvm
from tvm import relax, tirx

Change = Callable[[tvm.IRModule], tvm.IRModule]

_builder: ContextVar[relax.BlockBuilder | None] = ContextVar("kernels", default=None)


def declare_kernel(function: tirx.PrimFunc, name: str | None = None) -> relax.GlobalVar:
    """A name for `function` in the module that is being rewritten. Equal functions share one."""
    name = name or str((function.attrs or {}).get("global_symbol", "kernel"))
    builder = _builder.get() or relax.BlockBuilder()  # A why-not runs rules outside any pass.
    return builder.add_func(function.without_attr("global_symbol"), name)


def declared_kernel(name: relax.GlobalVar) -> tirx.PrimFunc:
    """The function that `name` stands for in the module that is being rewritten."""
    builder = _builder.get()
    assert builder is not None, "no module is being rewritten"
    return builder.get()[name]


def adding_kernels(change: Change) -> Change:
    """Wraps `change`, so that its result has the kernels that it declared and still calls."""

    def run(mod: tvm.IRModule) -> tvm.IRModule:
        token = _builder.set(builder := relax.BlockBuilder(mod))
        try:
            changed = change(mod)
        finally:
            _builder.reset(token)
        known = set(mod.get_global_vars())
        new = {name: each for name, each in builder.get().functions_items() if name not in known}
        return _with_those_called(changed, new) if new else changed

    return run


def _with_those_called(
    mod: tvm.IRModule, kernels: dict[relax.GlobalVar, tirx.PrimFunc]
) -> tvm.IRModule:
    callers = [each for each in mod.functions.values() if isinstance(each, relax.Function)]
    called = {name for each in callers for name in relax.analysis.all_global_vars(each)}
    mod = mod.clone()
    for name, kernel in kernels.items():
        if name in called:
            mod[name] = kernel
    return mod
