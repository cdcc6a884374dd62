"""Gives the CUDA kernels of TVM's schedules the IEEE arithmetic that regraft's own have."""

import tvm
from tvm import tirx

from regraft.kernels.gpu.cuda.floats import with_ieee_floats
from regraft.kernels.gpu.passes.threads import map_launches, with_blocks_lowered
from regraft.kernels.recipe import Recipe


def without_fast_math(mod: tvm.IRModule) -> tvm.IRModule:
    changed = mod.clone()
    for name, function in mod.functions_items():
        is_stock = isinstance(function, tirx.PrimFunc) and not Recipe.of(function)
        if is_stock and not function.attrs.get("tirx.is_host_func"):
            # First, since TVM recognises a reduction across threads by its plain sum.
            lowered = with_blocks_lowered(function)
            changed[name] = lowered.with_body(map_launches(lowered.body, with_ieee_floats))
    return changed
