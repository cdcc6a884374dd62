"""Hands a kernel's scratch memory to Relax, which plans it like any other tensor.

Left inside the kernel it comes from a pool, which frees a block once a larger one is asked for.
A CUDA graph that had captured the old block would then write into freed memory.
"""

from functools import partial

import tvm
import tvm_ffi
from tvm import relax, tirx

from regraft.kernels.code import Buffer
from regraft.kernels.gpu.passes.calls import Extended, with_extended_kernels
from regraft.kernels.recipe import recipes_in


def with_planned_scratch(mod: tvm.IRModule) -> tvm.IRModule:
    """`mod`, which has been through `CallTIRRewrite`, with scratch of static size as arguments."""
    lifted = {name: _lifted(mod[name]) for name in recipes_in(mod)}
    changed = {name: kernel for name, kernel in lifted.items() if kernel.extra_arguments}
    return with_extended_kernels(mod, changed, "_planned")


def _lifted(kernel: tirx.PrimFunc) -> Extended:
    buffers = []

    def lift(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        buffer = allocation.buffer
        if buffer.scope() != "global" or not isinstance(buffer.shape[0], tirx.IntImm):
            return allocation
        buffers.append(buffer)
        return tirx.Evaluate(0)

    body = tvm_ffi.structural_map(kernel.body, (tirx.AllocBuffer, lift))
    function = tirx.PrimFunc([*kernel.params, *buffers], body, attrs=kernel.attrs)
    return Extended(function, [partial(_allocation, each) for each in buffers])


def _allocation(buffer: Buffer) -> relax.Expr:
    shape = relax.ShapeExpr([int(buffer.shape[0])])
    return relax.op.builtin.alloc_tensor(shape, str(buffer.dtype), 0)
