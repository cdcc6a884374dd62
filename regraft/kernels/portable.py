"""A description as plain loops, which stock TVM can schedule for any target.

Like TVM's own operators, these check no index: one that is out of range reads zero.
"""

from dataclasses import dataclass

from tvm import ir, s_tir, tirx

from regraft.indexing.analysis.folds import independent_loops
from regraft.indexing.operations import Gather
from regraft.kernels.addressing import Signature
from regraft.kernels.arithmetic import OPERATORS, Arithmetic
from regraft.kernels.bodies import Evaluator, computing_indices
from regraft.kernels.code import Code, Expr, int64
from regraft.kernels.settings import Settings


@dataclass(frozen=True)
class _PlainArithmetic(Arithmetic):
    def exactly(self, function: str, left: Expr, right: Expr) -> Expr:
        return OPERATORS[function](left, right)

    def wrapping(self, function: str, left: Expr, right: Expr) -> Expr:
        return OPERATORS[function](left, right)

    def elementary(self, function: str, *operands: Expr) -> Expr:
        return getattr(tirx, function)(*operands)


def portable_function(gather: Gather) -> tirx.PrimFunc:
    """The function for an abstract `gather`, with the parameters that its kernel would have."""
    signature, code = Signature(gather, Settings("drop")), Code()
    arithmetic, loops = _PlainArithmetic(code), independent_loops(gather)
    extents = [signature.scope.value(loop.extent) for loop in loops] or [int64(1)]
    axes = [_spatial_axis(extent) for extent in extents]
    scope = signature.scope.given(zip(loops, (axis.var for axis in axes), strict=False))
    Evaluator(arithmetic, computing_indices(scope, arithmetic)).compute(gather)
    counters = [tirx.Var("counter", "int64") for _ in axes]
    block = s_tir.SBlock(axes, [], [], "loops", signature.with_views(code.finish()))
    nest: tirx.Stmt = s_tir.SBlockRealize(counters, True, block)
    for counter, extent in reversed(list(zip(counters, extents, strict=True))):
        nest = tirx.For(counter, int64(0), extent, tirx.ForKind.SERIAL, nest)
    return signature.unscheduled(nest)


def _spatial_axis(extent: Expr) -> tirx.IterVar:
    span = ir.Range.from_min_extent(int64(0), extent)
    return tirx.IterVar(span, tirx.Var("axis", "int64"), tirx.IterVar.DataPar)
