"""Rewrites the blocks of TVM's kernels that its schedules would inline wrongly."""

import tvm_ffi
from tvm import s_tir, tirx
from tvm.ir import TensorLoad

from regraft.kernels.addressing import opaque
from regraft.kernels.code import Expr
from regraft.tvm_helpers.choices import with_selects


def with_blocks_safe_to_inline(function: tirx.PrimFunc) -> tirx.PrimFunc:
    if function.attrs.get("tirx.is_scheduled"):
        return function
    return tvm_ffi.structural_map(with_selects(function), (s_tir.SBlock, _safe_to_inline))


def _safe_to_inline(block: s_tir.SBlock) -> s_tir.SBlock:
    body, init, axes = _with_reversals_hidden(block), block.init, list(block.iter_vars)
    if _reduces_one_element(block):
        # TVM takes such a block for elementwise, and inlines its consumer into `init` as well.
        body, init = _starting_from(init, body), None
        axes = [tirx.IterVar(axis.dom, axis.var, tirx.IterVar.DataPar) for axis in axes]
    if body.same_as(block.body):
        return block
    kept = block.alloc_buffers, block.match_buffers, block.annotations
    return s_tir.SBlock(axes, block.reads, block.writes, block.name_hint, body, init, *kept)


def _reduces_one_element(block: s_tir.SBlock) -> bool:
    lengths = (x.dom.extent for x in block.iter_vars if x.iter_type == tirx.IterVar.CommReduce)
    is_plain = all(isinstance(each, tirx.BufferStore) for each in (block.init, block.body))
    return is_plain and all(isinstance(x, tirx.IntImm) and x.value == 1 for x in lengths)


def _starting_from(init: tirx.BufferStore, update: tirx.BufferStore) -> tirx.BufferStore:
    def first(load: TensorLoad) -> Expr:
        return init.value if load.source.same_as(init.buffer) else load

    return tvm_ffi.structural_map(update, (TensorLoad, first))


def _with_reversals_hidden(block: s_tir.SBlock) -> tirx.Stmt:
    """The block's body, with each index that counts down made opaque.

    Inlining a `repeat` or a reshape into a `flip` would divide that index, which TVM gets wrong.
    """
    axes = {axis.var for axis in block.iter_vars}

    def hidden(load: TensorLoad) -> Expr:
        if not any(_counts_down(index, axes) for index in load.indices):
            return load
        indices = [opaque(x) if _counts_down(x, axes) else x for x in load.indices]
        return tirx.BufferLoad(load.source, indices)

    return tvm_ffi.structural_map(block.body, (TensorLoad, hidden))


def _counts_down(index: Expr, axes: set[tirx.Var], sign: int = 1) -> bool:
    if isinstance(index, tirx.Add | tirx.Sub):
        second = -sign if isinstance(index, tirx.Sub) else sign
        return _counts_down(index.a, axes, sign) or _counts_down(index.b, axes, second)
    if isinstance(index, tirx.Mul):
        factors = index.a, index.b
        is_negated = any(isinstance(x, tirx.IntImm) and x.value < 0 for x in factors)
        return any(_counts_down(x, axes, -sign if is_negated else sign) for x in factors)
    if isinstance(index, tirx.FloorDiv | tirx.FloorMod):
        return _counts_down(index.a, axes, sign)
    return sign < 0 and index in axes
