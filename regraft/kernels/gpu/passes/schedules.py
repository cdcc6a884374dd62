"""TVM's own GPU schedules for the other operators, guarded against their known faults."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import DataType, tirx
from tvm.ir.transform import Pass
from tvm.s_tir import dlight
from tvm.target import Target

from regraft.kernels.gpu.passes.blocks import with_blocks_safe_to_inline
from regraft.kernels.gpu.passes.last_resort import with_a_thread_for_each_result
from regraft.kernels.gpu.passes.threads import binds_an_axis, found_in, with_blocks_lowered
from regraft.tvm_helpers.modules import kernel_pass

# What Vulkan and WebGPU guarantee.
_LEAST_SHARED_BYTES = 2**14


@dataclass(frozen=True)
class _Attempt:
    """A scheduling rule that leaves an operator to the next rule if it fails on it.

    The matrix-vector rule raises on the state update of Mamba, for one. For
    `(x[a, b, :] * w[b, :]).sum(-1)`, it has one thread compute a sum in its registers and another
    store it. The general rule keeps a sliced convolution's whole channel in shared memory, and the
    matrix rule gives its tiles a symbolic size if a length is a quotient.
    """

    rule: Any
    may_mix_up_registers: bool = True

    def apply(self, function: tirx.PrimFunc, target: Target, tunable: bool) -> Any:
        try:
            schedule = self.rule.apply(function, target, tunable)
            return schedule if schedule and self._is_sound(schedule.mod["main"], target) else None
        except Exception:  # The rules raise many kinds of error on shapes that surprise them.
            return None

    def _is_sound(self, function: tirx.PrimFunc, target: Target) -> bool:
        body = with_blocks_lowered(function).body
        if self.may_mix_up_registers and _mixes_up_registers(body):
            return False
        room = int(target.attrs.get("max_shared_memory_per_block", _LEAST_SHARED_BYTES))
        return _bytes_in("shared", body) <= room and _bytes_in("local", body) < math.inf


def _bytes_in(scope: str, body: tirx.Stmt) -> float:
    """Infinity if a size is symbolic."""
    return sum(
        math.prod(getattr(size, "value", math.inf) for size in each.buffer.shape)
        * DataType(str(each.buffer.dtype)).itemsize
        for each in found_in(body, tirx.AllocBuffer)
        if each.buffer.scope() == scope
    )


def _mixes_up_registers(body: tirx.Stmt) -> bool:
    """Whether a thread's number indexes its registers, which lowering removes in a sound kernel."""
    ranks: set[tirx.Var] = set()
    used: set[tirx.Var] = set()

    def visit(node: Any) -> None:
        if binds_an_axis(node):
            ranks.add(node.node.var)
        elif isinstance(node, tirx.BufferStore) and node.buffer.scope() == "local":
            tvm_ffi.structural_walk(node.indices, (tirx.Var, used.add))

    tvm_ffi.structural_walk(body, ((tirx.AttrStmt, tirx.BufferStore), visit))
    return not ranks.isdisjoint(used)


def with_forgiving_schedules(passes: Iterable[Pass], target: Target) -> list[Pass]:
    """TVM's legalising `passes`, in which its scheduling rules are guarded but keep their order."""
    guarded, has_own_rules = [], "adreno" in target.keys
    for each in passes:
        if each.info.name == "ApplyDefaultSchedule":
            guarded.append(kernel_pass("regraft.RespellBlocks", with_blocks_safe_to_inline))
            guarded.append(each if has_own_rules else _scheduling())
            guarded.append(kernel_pass("regraft.ScheduleTheRest", with_a_thread_for_each_result))
        else:
            guarded.append(each)
    return guarded


def _scheduling() -> Pass:
    gpu = dlight.gpu
    matmul, fallback = (
        _Attempt(x, may_mix_up_registers=False) for x in (gpu.Matmul(), gpu.Fallback())
    )
    reductions = map(_Attempt, (gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction()))
    return dlight.ApplyDefaultSchedule(matmul, *reductions, fallback)
