"""Functions that Relax has no operator for, found again in the importers' spellings."""

from dataclasses import replace

from regraft.describing.dense import computation_of
from regraft.describing.indexed import Indexed
from regraft.graph.value import Value
from regraft.indexing.analysis.composition import whole
from regraft.indexing.nests import canonical
from regraft.indexing.scalars import apply, cast
from regraft.matcher import Pattern, capture, op, rule

_NARROW = ("float16", "bfloat16", "float32")

_wide = op.astype(capture("x"), dtype="float64").named("wide")


def _near_zero(direct: Pattern, curvature: float) -> Pattern:
    series = op.add(_wide, op.multiply(op.square(_wide), curvature))
    either = op.where(op.less(op.abs(_wide), 1e-5), series, direct)
    narrowed: Pattern = op.astype(either).ignoring("dtype")
    return narrowed


def _is_described(root: Value) -> bool:
    """A cast from float64 to a half has no description, so then its operand is asked."""
    return computation_of(root.operands[0] if root.op == "astype" else root) is not None


def _in_float32(function: str, root: Value, x: Value) -> Value | None:
    if x.dtype not in _NARROW or root.dtype not in _NARROW or x.known_shape is None:
        return None
    if root.known_shape != x.shape or not _is_described(root):
        return None
    elements = whole(x)
    body = cast(apply(function, cast(elements.body, "float32")), root.dtype)
    return Indexed(canonical(replace(elements, body=body)))


@rule(_near_zero(op.log(op.add(_wide, 1)), -0.5))
def lift_log1p(root: Value, x: Value) -> Value | None:
    """log(1 + x) in float64, with a series near zero -> log1p(x) in float32"""
    return _in_float32("log1p", root, x)


@rule(_near_zero(op.subtract(op.exp(_wide), 1), 0.5))
def lift_expm1(root: Value, x: Value) -> Value | None:
    """exp(x) - 1 in float64, with a series near zero -> expm1(x) in float32"""
    return _in_float32("expm1", root, x)


@rule(op.astype(op.divide(op.log(_wide), op.log(capture("base")))).ignoring("dtype"))
def lift_logarithm(root: Value, x: Value, base: Value) -> Value | None:
    """log(x) / log(2 or 10) in float64 -> log2(x) or log10(x) in float32"""
    number = base.array.item() if base.array is not None and base.rank == 0 else None
    return _in_float32(f"log{number:.0f}", root, x) if number in (2, 10) else None


@rule(op.power(2, capture("x")))
def lift_exp2(root: Value, x: Value) -> Value | None:
    """2 ** x -> exp2(x) in float32"""
    return _in_float32("exp2", root, x)


RULES = (lift_log1p, lift_expm1, lift_logarithm, lift_exp2)
