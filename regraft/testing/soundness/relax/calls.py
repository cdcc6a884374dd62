"""How to draw a call of each of Relax's operators, but for the layers."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from regraft.graph.operators import COMMUTATIVE
from regraft.testing.soundness.graphs import constants, signatures
from regraft.testing.soundness.graphs.choices import Invalid
from regraft.testing.soundness.graphs.draws import (
    DTYPES,
    FLOATS,
    INDICES,
    INTEGERS,
    NUMBERS,
    removed,
    resized,
)
from regraft.testing.soundness.graphs.site import Site
from regraft.testing.soundness.graphs.terms import Shape, Term
from regraft.testing.soundness.graphs.wants import Want
from regraft.tvm_helpers.expressions import LITERAL

BOOLEANS, BITS = ("bool",), (*INTEGERS, "bool")

SIGNATURES = signatures.Signatures()
signature = SIGNATURES.define

signature("permute_dims", "axes")(signatures.permuted)
signature("expand_dims", "axis")(signatures.expanded)
signature("squeeze", "axis")(signatures.squeezed)
signature("strided_slice", "axes", "strides", "begin", "end")(signatures.sliced)
signature("gather_elements")(signatures.elements)


def literal(site: Site, at: int, draw: Callable[[], Any]) -> Term:
    """An operand that is a number."""
    return site.operand(at, Want(fixed=lambda _: Term(LITERAL, value=draw())))


def shape_operand(site: Site, at: int, draw: Callable[[], Shape]) -> Term:
    return site.operand(at, Want(draw(), fixed=lambda want: Term(LITERAL, value=want.shape)))


def _dtype(site: Site, name: str = "dtype", among: Sequence[str] = DTYPES) -> Any:
    return site.attr(name, lambda: site.want.dtype or site.vary(name, [*among, *site.hints.dtypes]))


@signature("acos acosh asin asinh atan atanh cos cosh erf exp log rsqrt sigmoid sin sinh", FLOATS)
@signature("sqrt tan tanh isfinite isinf isnan nn.gelu nn.gelu_tanh nn.selu nn.silu", FLOATS)
@signature("abs ceil floor negative round sign square trunc nn.relu", NUMBERS)
@signature("bitwise_not", BITS)
@signature("logical_not", BOOLEANS)
@signature("nonzero shape_of size", DTYPES)
def _unary(site: Site, among: Sequence[str]) -> list[Term]:
    return [site.data(among, shape=site.want.shape)]


@signature("add subtract multiply divide floor_divide floor_mod mod", NUMBERS, False)
@signature("maximum minimum less less_equal greater greater_equal", NUMBERS, True)
@signature("equal not_equal", DTYPES, True)
@signature("atan2 log_add_exp power", FLOATS, False)
@signature("bitwise_and bitwise_or bitwise_xor", BITS, False)
@signature("left_shift right_shift", INTEGERS, False)
@signature("logical_and logical_or logical_xor", BOOLEANS, False)
def _binary(site: Site, among: Sequence[str], is_bound: bool) -> list[Term]:
    if site.want.dtype == "bool" and is_bound:
        site.want = site.want.having(dtype=None)
    operands = signatures.broadcast(site, [among] * 2, is_bound=is_bound)
    return signatures.either_order(site, operands) if site.op in COMMUTATIVE else operands


@signature("where")
def _where(site: Site) -> list[Term]:
    return signatures.broadcast(site, [BOOLEANS, DTYPES, DTYPES], is_bound=True)


@signature("ewise_fma")
def _fma(site: Site) -> list[Term]:
    x = site.data(NUMBERS, shape=site.want.shape)
    return [x, *(site.tensor(at, x.shape, x.dtype) for at in (1, 2))]


@signature("clip")
def _clip(site: Site) -> list[Term]:
    x = site.data(NUMBERS, shape=site.want.shape)
    bound = partial(constants.number, site, want=Want(dtype=x.dtype, is_bound=True))
    return [x, *(literal(site, at, partial(bound, f"bound {at}")) for at in (1, 2))]


@signature("astype wrap_param")
def _cast(site: Site) -> list[Term]:
    _dtype(site)
    return [signatures.cast(site)]


@signature("sum prod max min mean", NUMBERS)
@signature("std variance", FLOATS)
def _reduction(site: Site, among: Sequence[str]) -> list[Term]:
    def axes(rank: int) -> Any:
        return site.attr("axis", lambda: site.or_none(lambda: site.axes(rank)) if rank else None)

    return signatures.reduced(site, among, site.attr("keepdims", (False, True)), axes)


def _axis_or_none(site: Site, rank: int) -> Any:
    return site.attr("axis", lambda: site.or_none(lambda: site.axis(rank)))


@signature("argmax argmin median")
def _position(site: Site) -> list[Term]:
    keeps = site.attr("keepdims", (False, True))
    return signatures.reduced(site, NUMBERS, keeps, partial(_axis_or_none, site))


@signature("cumsum cumprod")
def _scan(site: Site) -> list[Term]:
    x = site.data(NUMBERS, 1, shape=site.want.shape)
    _axis_or_none(site, x.rank)
    site.attr("dtype", (None, None, "float32" if "float" in x.dtype else "int64"))
    site.flags("exclusive")
    return [x]


@signature("nn.softmax nn.log_softmax", FLOATS)
@signature("flip", DTYPES)
@signature("sort", NUMBERS, "descending")
@signature("argsort", NUMBERS, "descending")
def _along_an_axis(site: Site, among: Sequence[str], *flags: str) -> list[Term]:
    x = site.data(among, 1, shape=site.want.shape)
    site.axis_attr(x.rank)
    site.flags(*flags)
    if site.op == "argsort":
        site.attr("dtype", INDICES)
    return [x]


@signature("topk")
def _topk(site: Site) -> list[Term]:
    x = site.data(NUMBERS, 1)
    site.attr("k", range(1, x.shape[site.axis_attr(x.rank)] + 1))
    site.attr("ret_type", ("both", "values", "indices"))
    site.attr("dtype", INDICES)
    site.flags("largest")
    return [x]


@signature("matmul")
def _matmul(site: Site) -> list[Term]:
    x, y = signatures.multiplied(site)
    site.attr("out_dtype", (None, None, "float32" if "float" in x.dtype else "int32"))
    return [x, y]


@signature("outer")
def _outer(site: Site) -> list[Term]:
    x = site.data(NUMBERS, 1, 1)
    return [x, site.tensor(1, None, x.dtype, ranks=(1, 1))]


@signature("einsum")
def _einsum(site: Site) -> list[Term]:
    formula = site.attr("subscripts", signatures.FORMULAS)
    shapes, dtype = signatures.einsum_shapes(site, formula), site.dtype(NUMBERS, site.want.dtype)
    want = Want(field=lambda at, _: Want(shapes[at], dtype), counts=[len(shapes)])
    return [site.operand(0, want)]


@signature("reshape")
def _reshape(site: Site) -> list[Term]:
    made: list[Term] = []

    def stated(draw: Callable[[], Shape]) -> Shape:
        made.append(made[0] if made else shape_operand(site, 1, draw))
        return tuple(made[0].value)

    return [signatures.reshaped(site, stated, site.in_turn((0, 1))[0] == 1), made[0]]


@signature("flatten", 0)
@signature("nn.batch_flatten", 2)
def _flatten(site: Site, least: int) -> list[Term]:
    return [site.data(least=least, shape=site.target and site.regrouped(site.target))]


@signature("broadcast_to")
def _broadcast(site: Site) -> list[Term]:
    if site.is_made(0) or (site.is_computed(0) and site.want.shape is None):
        x = site.data()
        return [x, shape_operand(site, 1, lambda: signatures.grown(site, x.shape))]
    shape = shape_operand(site, 1, lambda: site.want.shape or site.shape(*site.want.ranks))
    return [site.data(shape=site.partner(shape.value, "x", may_grow=False)), shape]


@signature("collapse_sum_to collapse_sum_like")
def _collapse(site: Site) -> list[Term]:
    x = site.data(NUMBERS)
    shape = site.partner(x.shape, "to", may_grow=False)
    is_like = site.op.endswith("like")
    return [x, site.tensor(1, shape, x.dtype) if is_like else shape_operand(site, 1, lambda: shape)]


@signature("concat")
def _concat(site: Site) -> list[Term]:
    parts = site.operand(0, signatures.joined(site, site.axis_attr))
    site.axis_attr(len(parts.fields[0][0]))
    return [parts]


@signature("stack")
def _stack(site: Site) -> list[Term]:
    if shape := site.want.shape:
        axis = site.axis_attr(len(shape))
        site.want = site.want.having(shape=removed(shape, [axis]), counts=[shape[axis] or 1])
    want = signatures.joined(site, lambda rank: None).having(counts=site.want.counts)
    parts = site.operand(0, want)
    site.axis_attr(len(parts.fields[0][0]) + 1)
    return [parts]


@signature("meshgrid")
def _meshgrid(site: Site) -> list[Term]:
    site.attr("indexing", ("ij", "xy"))
    want = Want(field=lambda at, _: Want(dtype=site.dtype(), ranks=(1, 1)), counts=(2, 3))
    return [site.operand(0, want)]


@signature("split")
def _split(site: Site) -> list[Term]:
    x = site.data(least=1)
    size = x.shape[site.axis_attr(x.rank)]

    def cuts() -> Any:
        if site.pick("in sections", (False, True)):
            return site.pick("sections", [n for n in (2, 3, 4) if (n - 1) * -(-size // n) < size])
        places = [size // 2] * size + list(range(size + 1))
        return tuple(
            sorted(site.pick(f"cut {at}", places) for at in range(site.pick("cuts", (1, 1, 2))))
        )

    site.attr("indices_or_sections", cuts)
    return [x]


@signature("tile")
def _tile(site: Site) -> list[Term]:
    x = site.data(least=1, most=4)
    count = site.pick("count", [*range(1, x.rank + 2), *[x.rank] * 4])
    site.attr(
        "repeats", lambda: tuple(site.pick(f"repeats {at}", (1, 1, 2, 3)) for at in range(count))
    )
    return [x]


@signature("repeat")
def _repeat(site: Site) -> list[Term]:
    x = site.data(least=1)
    site.attr("repeats", (1, 2, 2, 3))
    _axis_or_none(site, x.rank)
    return [x]


@signature("tril triu")
def _triangle(site: Site) -> list[Term]:
    site.attr("k", (0, 0, 1, -1, 2, -2))
    return [site.data(least=2, shape=site.want.shape)]


@signature("nn.pad")
def _pad(site: Site) -> list[Term]:
    x = site.data(NUMBERS, 1, shape=site.want.shape)
    site.attr("pad_width", lambda: sum(signatures.pad_widths(site, x), ()))
    site.attr("pad_mode", ("constant", "constant", "constant", "reflect", "replicate", "circular"))
    site.attr("pad_value", (0.0, 0.0, 1.0, 2.0, *[-math.inf] * ("float" in x.dtype)))
    return [x]


@signature("zeros ones full")
def _fill(site: Site) -> list[Term]:
    shape = site.want.shape
    operands = [
        shape_operand(site, 0, lambda: site.shape(*site.want.ranks) if shape is None else shape)
    ]
    dtype = site.attr("dtype", lambda: site.dtype(wanted=site.want.dtype))
    if site.op == "full":
        dtype = dtype or site.dtype(wanted=site.want.dtype)
        operands.append(site.tensor(1, (), dtype, limit=site.want.limit, is_bound=True))
    return operands


@signature("zeros_like ones_like full_like")
def _fill_like(site: Site) -> list[Term]:
    x = site.data(shape=site.want.shape)
    dtype = site.attr("dtype", (None, None, *DTYPES)) or x.dtype
    return [x, site.tensor(1, (), dtype)] if site.op == "full_like" else [x]


@signature("arange")
def _arange(site: Site) -> list[Term]:
    site.attr("dtype", lambda: site.want.dtype or site.pick("dtype", (*INDICES, "float32")))
    length = site.want.shape[0] if site.want.shape else site.size()
    start = literal(site, 0, lambda: site.pick("start", (0, 0, 0, 1, 2, -1)))
    step = literal(site, 2, lambda: site.pick("step", (1, 1, 1, 2, -1)))
    return [start, literal(site, 1, lambda: start.value + step.value * length), step]


@signature("eye")
def _eye(site: Site) -> list[Term]:
    site.attr("dtype", lambda: site.dtype(NUMBERS, site.want.dtype))
    shape = site.want.shape if len(site.want.shape or ()) == 2 else None
    numbers = [*(shape or site.sizes(2)), site.pick("k", (0, 0, 1, -1))]
    return [literal(site, at, partial(int, each)) for at, each in enumerate(numbers)]


@signature("one_hot")
def _one_hot(site: Site) -> list[Term]:
    target, dtype = site.target, site.dtype(NUMBERS, site.want.dtype)
    axis = site.attr("axis", lambda: site.pick("axis", [-1, *range(len(target or "."))]))
    depth = site.attr("depth", lambda: target[axis] if target else site.size("depth", 1))
    indices = site.tensor(0, target and removed(target, [axis]), "int64", limit=depth, ranks=(0, 3))
    on, off = (
        literal(site, at, partial(site.pick, f"value {at}", options)).value
        for at, options in ((1, (1, 1, 1, 2)), (2, (0, 0, 0, 3)))
    )
    return [indices, *(Term(LITERAL, value=each, dtype=dtype) for each in (on, off))]


@signature("take")
def _take(site: Site) -> list[Term]:
    x = site.data(least=1, shape=site.target)
    axis = site.attr(
        "axis",
        lambda: site.or_none(lambda: site.axis(x.rank)) if x.rank == 1 else site.axis(x.rank),
    )
    site.attr("mode", ["fast"] * 3 + ["clip", "wrap"] + ["nan"] * ("float" in x.dtype))
    return [x, signatures.picks(site, x, axis or 0)]


@signature("gather_nd")
def _gather_nd(site: Site) -> list[Term]:
    x = site.data(least=1)
    return [x, signatures.points(site, x, site.attr("batch_dims", [0, *range(x.rank)]))]


def _reduction_of(site: Site, x: Term, *more: str) -> None:
    combining = ["add", "add", "mul", "min", "max", *more] if x.dtype != "bool" else []
    site.attr("reduction", ["update"] * 4 + combining)


@signature("scatter_nd")
def _scatter_nd(site: Site) -> list[Term]:
    x = site.data(least=1, shape=site.want.shape)
    indices = signatures.points(site, x, dtype=site.vary("indices", INDICES))
    _reduction_of(site, x)
    return [x, indices, site.tensor(2, indices.shape[:-1] + x.shape[indices.shape[-1] :], x.dtype)]


@signature("scatter_elements")
def _scatter_elements(site: Site) -> list[Term]:
    x, indices = signatures.elements(site)
    _reduction_of(site, x, "mean")
    return [x, indices, site.tensor(2, indices.shape, x.dtype)]


@signature("index_tensor index_put")
def _by_tensors(site: Site) -> list[Term]:
    is_write = site.op == "index_put"
    x = site.data(least=1, shape=site.want.shape)

    def field(at: int, earlier: Sequence[Term]) -> Want:
        shape = earlier[0].shape if earlier else None
        if shape is not None and not is_write:
            shape = site.partner(shape, str(at), 0)
        return Want(shape, "int64", (1, 1 if is_write else 2), x.shape[at])

    indices = site.operand(
        1, Want(field=field, counts=[x.rank] if is_write else range(1, x.rank + 1))
    )
    if not is_write:
        return [x, indices]
    if any(len(shape) != 1 for shape, _ in indices.fields):
        raise Invalid("TVM warns of indices that are no vectors")
    site.attr("accumulate", (False, x.dtype != "bool"))
    return [x, indices, site.tensor(2, indices.fields[0][0], x.dtype)]


@signature("slice_scatter")
def _slice_scatter(site: Site) -> list[Term]:
    x = site.data(least=1, shape=site.want.shape)
    axis = site.axis_attr(x.rank)
    size, step = x.shape[axis], site.attr("step", (1, 1, 1, 2))
    start = site.attr("start", range(size + 1))
    end = site.attr("end", range(size, start - 1, -1))
    shape = resized(x.shape, [axis], [len(range(size)[start:end:step])])
    return [x, site.tensor(1, shape, x.dtype)]


@signature("reverse_sequence")
def _reverse_sequence(site: Site) -> list[Term]:
    x = site.data(least=2, shape=site.want.shape)
    axes = [axis % x.rank for axis in site.axes(x.rank, count=2)]
    site.attr("seq_axis", axes[:1])
    return [x, site.tensor(1, (x.shape[site.attr("batch_axis", axes[1:])],), "int64")]


@signature("bucketize")
def _bucketize(site: Site) -> list[Term]:
    x = site.data(NUMBERS, shape=site.want.shape)
    site.flags("out_int32", "right")
    return [x, site.tensor(1, None, x.dtype, ranks=(1, 1))]


@signature("quantize dequantize")
def _quantize(site: Site) -> list[Term]:
    types = ["float32", site.vary("steps", ("int8", "uint8"))]
    source, result = types if site.op == "quantize" else types[::-1]
    x = site.tensor(0, site.want.shape or None, source, ranks=(1, 4))
    axis = site.axis_attr(x.rank)
    site.attr("out_dtype", [site.want.dtype or result])
    shape = site.pick("per axis", [(), (x.shape[axis],)])
    return [x, site.tensor(1, shape, "float32", is_positive=True), site.tensor(2, shape, "int8")]
