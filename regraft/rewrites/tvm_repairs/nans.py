"""TVM's `relu`, `clip`, cast to bool and maximum pooling lose a NaN. The pooling loses -inf too."""

import math
from collections.abc import Callable

import tvm
from tvm import relax, tirx

from regraft.graph.build import apply, build
from regraft.graph.graph import Graph
from regraft.graph.value import Value
from regraft.graph.writing import edit_function, everywhere
from regraft.rewrites.driver import replacing
from regraft.tvm_helpers.expressions import put_together
from regraft.tvm_helpers.modules import map_functions, module_pass


def KeepNans() -> tvm.transform.Pass:
    def repair(name: str, function: relax.Function) -> relax.Function:
        return edit_function(function, everywhere(_repair))

    return module_pass("regraft.KeepNans", lambda mod: map_functions(mod, repair))


def _repair(graph: Graph) -> None:
    for value in graph.values:
        repair = _REPAIRS.get(value.op) if value.is_live else None
        is_affected = repair and (value.op == "clip" or "float" in value.operands[0].dtype)
        if repair and is_affected and (new := repair(value, value.operands[0])):
            replacing.apply(graph, {value: new}, replacing.fresh_values({value: new}))


def _on(call: Value, x: Value) -> Value:
    """A new call like this one, with `x` as its first operand."""
    return apply(
        lambda *leaves: put_together(call.op, call.expr, [], leaves), x, *call.operands[1:]
    )


def _is_nan(x: Value) -> Value:
    return build.isnan(build.astype(x, "float32") if x.dtype == "bfloat16" else x)


def _elementwise(call: Value, x: Value) -> Value:
    return build.where(_is_nan(x), x, _on(call, x))


def _clipped(clip: Value, x: Value) -> Value | None:
    """Where the bounds cross, NumPy gives the upper one, and TVM the lower."""
    low, high = (each.leaf for each in clip.operands[1:])
    if not tvm.sym.Analyzer().can_prove(low <= high):
        least = tirx.min(low, high.astype(low.ty))
        clipped = apply(lambda leaf: relax.op.clip(leaf, least, high), x)
        return build.where(_is_nan(x), x, clipped) if "float" in x.dtype else clipped
    return _elementwise(clip, x) if "float" in x.dtype else None


def _truth(cast: Value, x: Value) -> Value | None:
    return build.logical_or(_is_nan(x), _on(cast, x)) if cast.dtype == "bool" else None


def _pooled(pool: Value, x: Value) -> Value:
    """A second pooling finds whether a window holds a NaN, a number, or only minus infinity."""
    lowest, number, nan = (build.const(kind, x.dtype) for kind in range(3))
    infinity = build.const(-math.inf, x.dtype)
    kinds = build.where(_is_nan(x), nan, build.where(build.equal(x, infinity), lowest, number))
    kind = _on(pool, kinds)
    largest = build.where(build.less(kind, number), infinity, _on(pool, x))
    return build.where(build.equal(kind, nan), build.const(math.nan, x.dtype), largest)


_REPAIRS: dict[str, Callable[[Value, Value], Value | None]] = {
    "nn.relu": _elementwise,
    "clip": _clipped,
    "astype": _truth,
    **{f"nn.max_pool{rank}d": _pooled for rank in (1, 2, 3)},
}
