"""TVM's LLVM back end takes `tirx.noalias` from the last function by name, for the whole module.

With symbolic sizes that is often TVM's own `shape_func`, which lacks it. Every kernel then reloads
its indices after each store.
"""

import tvm
from tvm import tirx

from regraft.tvm_helpers.modules import kernel_pass


def DeclareNoAlias() -> tvm.transform.Pass:
    """Gives the attribute to each function that has no two tensors that could overlap."""

    def declare(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
        return kernel.with_attr("tirx.noalias", True) if _count_tensors(kernel) < 2 else kernel

    return kernel_pass("regraft.DeclareNoAlias", declare)


def _count_tensors(function: tirx.PrimFunc) -> int:
    return sum(isinstance(x.ty, tirx.BufferType | tvm.ir.PointerType) for x in function.params)
