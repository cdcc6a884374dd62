"""A schedule for the operators on which every rule of TVM's fails.

Left without one, an operator would run on the host, and read the device's memory from there.
"""

import math

import tvm_ffi
from tvm import ir, s_tir, tirx

from regraft.kernels.addressing import opaque
from regraft.kernels.code import Expr, int64
from regraft.kernels.gpu.passes.threads import binds_an_axis, found_in

_SCHEDULED = "tirx.is_scheduled"
_THREADS = 64


def with_a_thread_for_each_result(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Makes a launch of each loop nest in `function`, unless that has a schedule."""
    attributes, root = function.attrs, function.body
    if attributes.get(_SCHEDULED) or attributes.get("tirx.is_host_func"):
        return function
    if not isinstance(root, s_tir.SBlockRealize):
        return function
    block = root.block
    nests = block.body.seq if isinstance(block.body, tirx.SeqStmt) else [block.body]
    launches = [_launch(each) if _needs_threads(each) else each for each in nests]
    body = tirx.SeqStmt(launches) if len(launches) > 1 else launches[0]
    kept = block.alloc_buffers, block.match_buffers, block.annotations
    block = s_tir.SBlock([], block.reads, block.writes, block.name_hint, body, None, *kept)
    return function.with_body(s_tir.SBlockRealize([], True, block)).with_attr(_SCHEDULED, True)


def _needs_threads(nest: tirx.Stmt) -> bool:
    """False for a call of a library, and for code that has launches of its own."""
    is_bound = any(map(binds_an_axis, found_in(nest, tirx.AttrStmt))) or any(
        each.kind == tirx.ForKind.THREAD_BINDING for each in found_in(nest, tirx.For)
    )
    calls = (getattr(each.op, "name", "") for each in found_in(nest, ir.Call))
    is_external = any("packed" in name for name in calls)
    return bool(found_in(nest, tirx.BufferStore)) and not is_bound and not is_external


def _launch(nest: tirx.Stmt) -> tirx.Stmt:
    loops, body = _parallel_loops(nest)
    block, rank = tirx.Var("block", "int64"), tirx.Var("rank", "int64")
    count = math.prod((each.extent.astype("int64") for each in loops), start=int64(1))
    rest = number = block * _THREADS + rank
    counters = {}
    for loop in reversed(loops):
        # It is TVM's analysis of such quotients that fails, so they are hidden from it.
        extent = tirx.max(loop.extent.astype("int64"), 1)
        counters[loop.loop_var] = loop.min + opaque(rest % extent).astype(loop.loop_var.ty)
        rest = opaque(rest // extent)
    body = tvm_ffi.structural_map(body, (tirx.Var, lambda each: counters.get(each, each)))
    threads = _axis(
        "threadIdx.x", rank, int64(_THREADS), tirx.IfThenElse(number < count, body, None)
    )
    return _axis("blockIdx.x", block, (count + _THREADS - 1) // _THREADS, threads)


def _parallel_loops(nest: tirx.Stmt) -> tuple[list[tirx.For], tirx.Stmt]:
    """The outer loops of `nest` whose iterations are independent, and what lies inside them."""
    loops: list[tirx.For] = []
    while isinstance(nest, tirx.For) and _is_parallel(nest, loops):
        loops.append(nest)
        nest = nest.body
    return loops, nest


def _is_parallel(loop: tirx.For, outer: list[tirx.For]) -> bool:
    if any(x.loop_var in set(found_in(loop.extent, tirx.Var)) for x in outer):
        return False
    inner = loop.body
    while isinstance(inner, tirx.For):
        inner = inner.body
    if not isinstance(inner, s_tir.SBlockRealize):
        return False
    pairs = zip(inner.block.iter_vars, inner.iter_values, strict=True)
    return any(x.iter_type == tirx.IterVar.DataPar and at.same_as(loop.loop_var) for x, at in pairs)


def _axis(tag: str, counter: tirx.Var, extent: Expr, body: tirx.Stmt) -> tirx.For:
    axis = tirx.IterVar(None, tirx.Var("axis", "int64"), tirx.IterVar.ThreadIndex, tag)
    return tirx.For(counter, int64(0), extent, tirx.ForKind.THREAD_BINDING, body, axis)
