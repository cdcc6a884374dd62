"""For a module without kernels TVM generates a C file, and then needs a compiler to run it."""

import tvm
from tvm import tirx

from regraft.tvm_helpers.modules import module_pass

_NAME = "regraft_placeholder"


def with_placeholder_kernel(mod: tvm.IRModule) -> tvm.IRModule:
    """`mod` with a host function that does nothing, and that no pass removes."""
    attrs = {"global_symbol": _NAME, "tirx.is_host_func": True, "tirx.is_scheduled": True}
    mod = mod.clone()
    mod[_NAME] = tirx.PrimFunc([], tirx.Evaluate(0)).with_attr(attrs)
    return mod


def AddPlaceholderKernel() -> tvm.transform.Pass:
    def add(mod: tvm.IRModule) -> tvm.IRModule:
        has_any = any(isinstance(each, tirx.PrimFunc) for each in mod.functions.values())
        return mod if has_any else with_placeholder_kernel(mod)

    return module_pass("regraft.AddPlaceholderKernel", add)
