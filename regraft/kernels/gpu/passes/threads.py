"""Finds the launches in a function that TVM has scheduled, which takes lowering its blocks."""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

# TVM's own pipeline starts with these, and they do nothing the second time.
_BLOCK_LOWERING = (
    *("CanonicalizeLoop", "LowerCrossThreadReduction", "LowerInitBlock"),
    *("PlanAndUpdateBufferAllocationLocation", "ConvertBlocksToOpaque", "LiftThreadBinding"),
    *("ManifestSharedMemoryLocalStage", "CompactBufferAllocation", "LowerAutoCopy"),
    *("UnifyThreadBinding", "LowerMatchBuffer", "StmtSimplify", "InjectPermutedLayout"),
    *("AnnotateIrregularLoop", "InjectSoftwarePipeline", "TransformMmaBufferLayout"),
    "LowerOpaqueBlock",
)


def with_blocks_lowered(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """`function` with each array cut down to what is used, and each axis bound by an attribute."""
    lower = tvm.transform.Sequential([getattr(s_tir.transform, name)() for name in _BLOCK_LOWERING])
    return lower(tvm.IRModule({"main": function}))["main"]


def map_launches(body: tirx.Stmt, change: Callable[[tirx.AttrStmt], tirx.Stmt]) -> tirx.Stmt:
    """`body` with `change` applied to the outermost axis of each launch."""
    launches = {}

    def find(statement: tirx.AttrStmt) -> tvm_ffi.WalkResult:
        if not binds_an_axis(statement):
            return tvm_ffi.WalkResult.ADVANCE
        launches[statement] = change(statement)
        return tvm_ffi.WalkResult.SKIP

    tvm_ffi.structural_walk(body, (tirx.AttrStmt, find), order="pre")
    return tvm_ffi.structural_map(body, (tirx.AttrStmt, lambda each: launches.get(each, each)))


def found_in(code: Any, kind: type) -> list[Any]:
    """The nodes of this kind in a statement or an expression."""
    found: list[Any] = []
    tvm_ffi.structural_walk(code, (kind, found.append))
    return found


def binds_an_axis(statement: tirx.Stmt) -> bool:
    """Whether `statement` runs its body on an axis of blocks or threads."""
    return isinstance(statement, tirx.AttrStmt) and statement.attr_key == "thread_extent"
