"""TVM's CPU kernels take every address for a multiple of 64, and crash on one that is not.

Few NumPy arrays and few slices lie at such an address. A vector instruction that accepts any
address costs nothing more on an aligned one.
"""

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from regraft.kernels import backend_for
from regraft.tvm_helpers.modules import kernel_pass


def AllowAnyAlignment(target: Target) -> tvm.transform.Pass:
    def allow(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
        if not backend_for(target).kernels_run_on_host or not (demanding := _demanding(kernel)):
            return kernel
        return _replaced(kernel, {x: _element_aligned(x) for x in demanding})

    return kernel_pass("regraft.AllowAnyAlignment", allow)


def alignment_of(mod: tvm.IRModule) -> int:
    """What the kernels of `mod` assume of an address, beyond that it suits the elements."""
    kernels = (each for each in mod.functions.values() if isinstance(each, tirx.PrimFunc))
    return max((int(x.ty.data_alignment) for each in kernels for x in _demanding(each)), default=1)


def _demanding(function: tirx.PrimFunc) -> list[tirx.Var]:
    buffers = (each for each in function.params if isinstance(each.ty, tirx.BufferType))
    return [each for each in buffers if each.ty.data_alignment > _element_size(each)]


def _element_size(buffer: tirx.Var) -> int:
    return int(tvm.DataType(str(buffer.ty.dtype.dtype)).itemsize)


def _element_aligned(buffer: tirx.Var) -> tirx.Var:
    ty = buffer.ty
    return tirx.decl_buffer(
        ty.shape,
        ty.dtype,
        buffer.name,
        strides=ty.strides,
        elem_offset=ty.elem_offset,
        scope=ty.storage_scope,
        data_alignment=_element_size(buffer),
        offset_factor=ty.offset_factor,
        layout=ty.layout,
    )


def _replaced(function: tirx.PrimFunc, new: dict[tirx.Var, tirx.Var]) -> tirx.PrimFunc:
    return tvm_ffi.structural_map(function, (tvm.ir.Var, lambda var: new.get(var, var)))
