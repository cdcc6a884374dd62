"""Keeps the grid of every launch within what a GPU accepts, whoever scheduled it.

TVM launches a grid of no blocks as one block, which then runs without a guard. And its schedules
put a batch on `blockIdx.y` or `blockIdx.z`, where CUDA allows only 65,535 blocks.
"""

from contextlib import ExitStack
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import ir, tirx

from regraft.kernels.code import Code, Expr
from regraft.kernels.gpu.passes.threads import binds_an_axis, map_launches, with_blocks_lowered
from regraft.kernels.recipe import Recipe

_MOST_BLOCKS = {"blockIdx.x": 2**31 - 1, "blockIdx.y": 65_535, "blockIdx.z": 65_535}


@dataclass(frozen=True)
class _Window:
    """The part of a grid's axis that one launch covers."""

    start: Expr
    extent: Expr


def with_valid_grids(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """`function` without empty launches, and with each grid that is too large cut into several."""
    if Recipe.of(function) or not _may_exceed_limits(function):  # regraft's own grids are valid.
        return function
    # First, since with a shifted counter TVM turns a reduction across threads into a race.
    lowered = with_blocks_lowered(function)
    body = map_launches(lowered.body, _within_limits)
    return lowered.with_body(tvm_ffi.structural_map(body, (tirx.AllocBuffer, _keeping_its_size)))


def _may_exceed_limits(function: tirx.PrimFunc) -> bool:
    return not all(
        isinstance(extent, tirx.IntImm) and 0 < extent.value <= _MOST_BLOCKS.get(tag, extent.value)
        for tag, extent in _axes_in(function.body)
    )


def _axes_in(body: tirx.Stmt) -> list[tuple[str, Expr]]:
    """The tag and the extent of each axis of blocks or threads."""
    axes = []

    def visit(statement: tirx.Stmt) -> None:
        if binds_an_axis(statement):
            axes.append((str(statement.node.thread_tag), statement.value))
        elif isinstance(statement, tirx.For) and statement.thread_binding is not None:
            axes.append((str(statement.thread_binding.thread_tag), statement.extent))

    tvm_ffi.structural_walk(body, ((tirx.For, tirx.AttrStmt), visit))
    return axes


def _keeping_its_size(allocation: tirx.AllocBuffer) -> tirx.Stmt:
    """Keeps TVM from shrinking an array to what the new loops touch, which may be nothing."""
    if allocation.buffer.scope() != "global":
        return allocation
    return tirx.SeqStmt([allocation, tirx.Evaluate(tirx.buffer_data(allocation.buffer))])


def _within_limits(launch: tirx.AttrStmt) -> tirx.Stmt:
    code, proves = Code(), tvm.sym.Analyzer().can_prove
    windows = {}
    with ExitStack() as around:
        for tag, extent in dict(_axes_in(launch)).items():
            most = _MOST_BLOCKS.get(tag)
            if most and not proves(extent <= most):
                total = extent.astype("int64")
                start = around.enter_context(code.loop("part", (total - 1) // most + 1)) * most
                windows[tag] = _Window(start, tirx.min(total - start, most))
            elif not proves(extent > 0):
                # Under an `if`, even on the host, TVM refuses to insert a kernel's barriers.
                around.enter_context(code.loop("once", tirx.min(extent.astype("int64"), 1)))
        code.add(tvm_ffi.structural_map(launch, (tirx.AttrStmt, lambda at: _shifted(at, windows))))
    return code.finish()


def _shifted(statement: tirx.AttrStmt, windows: dict[str, _Window]) -> tirx.Stmt:
    """`statement`, running through only the window of its axis if there is one."""
    if not binds_an_axis(statement) or (tag := str(statement.node.thread_tag)) not in windows:
        return statement
    old = statement.node.var
    new, zero = tirx.Var(old.name, old.ty), tirx.IntImm(old.ty, 0)
    position, extent = windows[tag].start.astype(old.ty) + new, windows[tag].extent.astype(old.ty)
    body = tvm_ffi.structural_map(
        statement.body, (tirx.Var, lambda each: position if each.same_as(old) else each)
    )
    axis = tirx.IterVar(ir.Range.from_min_extent(zero, extent), new, tirx.IterVar.ThreadIndex, tag)
    return tirx.AttrStmt(axis, "thread_extent", extent, body)
