"""Respells the choice that TVM puts into the length of a pool that rounds up."""

from typing import TypeVar

import tvm
import tvm_ffi
from tvm import relax, tirx

Node = TypeVar("Node")


def with_selects(node: Node) -> Node:
    """`node` with a `Select` for each choice between two sizes.

    TVM writes a call of `if_then_else`. It then cannot copy a type that has one, takes it for no
    argument, and finds no bounds for it.
    """

    def selected(call: relax.Call) -> tirx.Expr:
        is_choice = str(getattr(call.op, "name", "")).endswith(".if_then_else")
        return tirx.Select(*call.args) if is_choice and not _reads_memory(call) else call

    result: Node = tvm_ffi.structural_map(node, (relax.Call, selected))
    return result


def _reads_memory(expr: tirx.Expr) -> bool:
    loads: list[tirx.Expr] = []
    tvm_ffi.structural_walk(expr, (tvm.ir.TensorLoad, loads.append))
    return bool(loads)
