"""The signatures of ONNX's operators, but for the layers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from regraft.matcher.engine.attributes import Array, Equal
from regraft.testing.soundness.graphs import constants, signatures
from regraft.testing.soundness.graphs.choices import Invalid
from regraft.testing.soundness.graphs.draws import DTYPES, FLOATS, NUMBERS, resized
from regraft.testing.soundness.graphs.site import Site
from regraft.testing.soundness.graphs.terms import Shape, Term, constant
from regraft.testing.soundness.graphs.wants import Want
from regraft.testing.soundness.onnx.nodes import OPTIONS, count, dtypes, optional, signature

signature("MatMul com.microsoft.FusedMatMul")(signatures.multiplied)
signature("Transpose", "perm")(signatures.permuted)
signature("Unsqueeze", "axes")(signatures.expanded)
signature("Squeeze", "axes")(signatures.squeezed)
signature("Slice", "axes", "steps", "starts", "ends")(signatures.sliced)
signature("GatherElements")(signatures.elements)


@signature("Add Sub Mul Div Mod Pow PRelu Sum Mean BitShift And Or Xor", False)
@signature("BitwiseAnd BitwiseOr BitwiseXor", False)
@signature("Max Min Equal Less LessOrEqual Greater GreaterOrEqual Where", True)
def _broadcast(site: Site, is_bound: bool) -> list[Term]:
    among = [dtypes(site, at if site.op == "Where" else 0) for at in range(count(site))]
    if site.want.dtype == "bool" and is_bound and site.op != "Where":
        site.want = site.want.having(dtype=None)
    operands = signatures.broadcast(site, among, is_bound=is_bound)
    if site.op == "Mod":
        site.attr("fmod", (1,) if "float" in operands[0].dtype else (0, 1))
    is_commutative = site.pattern.operator.is_commutative
    return signatures.either_order(site, operands) if is_commutative else operands


@signature("Cast CastLike")
def _cast(site: Site) -> list[Term]:
    x = signatures.cast(site)
    return (
        [x]
        if site.op == "Cast"
        else [x, site.tensor(1, None, site.want.dtype or site.vary("like", DTYPES))]
    )


@signature("Clip")
def _clip(site: Site) -> list[Term]:
    x = site.data(dtypes(site), shape=site.want.shape)
    for name in ("min", "max"):
        number = partial(constants.number, site, name, Want(dtype=x.dtype, is_bound=True))
        site.attr(name, partial(site.within(name).or_none, number))
    return [x]


@signature("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin")
@signature("ReduceProd ReduceSum ReduceSumSquare ArgMax ArgMin")
def _reduction(site: Site) -> list[Term]:
    def axes(rank: int) -> Any:
        if site.op.startswith("Arg"):
            return site.axis_attr(rank)
        return site.attr("axes", lambda: site.or_none(lambda: site.axes(rank)) if rank else None)

    among = [each for each in dtypes(site) if "float" in each or "L" not in site.op]
    return signatures.reduced(site, among, site.attr("keepdims", (1, 0)), axes)


@signature("CumSum TopK")
def _along_an_axis(site: Site) -> list[Term]:
    x = site.data(dtypes(site), 1, shape=site.want.shape)
    axis = site.axis_attr(x.rank)
    if site.op == "TopK":
        site.attr("k", range(1, x.shape[axis] + 1))
        site.attr("sorted", [1])
    return [x]


@signature("Gemm com.microsoft.FusedGemm")
def _gemm(site: Site) -> list[Term]:
    first, second = (-1 if site.attr(name, (0, 1)) else 1 for name in ("transA", "transB"))
    rows, columns = site.want.shape if len(site.want.shape or ()) == 2 else site.sizes(2)  # type: ignore[misc]
    a = site.data(FLOATS, 2, 2, (rows, site.size("inner"))[::first])
    rows, inner = a.shape[::first]
    b = site.tensor(1, (inner, columns)[::second], a.dtype)
    shape = site.partner((rows, b.shape[::second][-1]), "bias", may_grow=False)
    return [a, b, optional(site, 2, shape, a.dtype)]


@signature("Einsum")
def _einsum(site: Site) -> list[Term]:
    shapes = signatures.einsum_shapes(site, site.attr("equation", signatures.FORMULAS))
    if site.count([len(shapes)]) != len(shapes):
        raise Invalid("the equation has another number of operands")
    return [site.tensor(at, shape, site.dtype(FLOATS)) for at, shape in enumerate(shapes)]


@signature("Reshape")
def _reshape(site: Site) -> list[Term]:
    stated = isinstance(dict(site.pattern.attrs).get("shape"), Array | Equal)
    shapes: list[Shape] = []

    def shape(draw: Callable[[], Shape]) -> Shape:
        shapes.append(shapes[0] if shapes else site.attr("shape", draw) if stated else draw())
        return tuple(site.size(f"open {at}") if n == -1 else n for at, n in enumerate(shapes[0]))

    x = signatures.reshaped(site, shape, stated)
    site.attr("shape", lambda: _abbreviated(site, x.shape, shapes[0]))
    site.attr("allowzero", [int(0 in shapes[0])] if 0 in site.attrs.get("shape", ()) else (0, 0, 1))
    return [x]


def _abbreviated(site: Site, old: Shape, new: Shape) -> Shape:
    """`new` as exporters write it: with 0 for a length that stays, and -1 for what is left."""
    if not new or 0 in new or site.is_computed(1):
        return new
    if site.sometimes("zeros", 3):
        new = tuple(0 if old[at : at + 1] == (size,) else size for at, size in enumerate(new))
    return resized(new, [site.axis(len(new), "open")], [-1]) if site.sometimes("-1", 2) else new


@signature("Flatten")
def _flatten(site: Site) -> list[Term]:
    x = site.data(least=1)
    site.attr("axis", [1, *range(-x.rank, x.rank + 1)])
    return [x]


@signature("Expand")
def _expand(site: Site) -> list[Term]:
    shape = site.target
    x = site.data(shape=None if shape is None else site.partner(shape, "x", may_grow=False))
    site.attr("shape", lambda: site.partner(x.shape, "to") if shape is None else shape)
    return [x]


@signature("Tile")
def _tile(site: Site) -> list[Term]:
    x = site.data(least=1, most=4)
    site.attr("repeats", lambda: signatures.per_axis(site, "repeats", x.rank, (1, 1, 2, 3)))
    return [x]


@signature("Trilu")
def _triangle(site: Site) -> list[Term]:
    site.attr("k", OPTIONS["k"])
    return [site.data(least=2, shape=site.want.shape)]


@signature("Concat")
def _concat(site: Site) -> list[Term]:
    site.want = signatures.joined(site, site.axis_attr)
    parts = list(site.fields().operands)
    site.axis_attr(parts[0].rank)
    return parts


@signature("Split")
def _split(site: Site) -> list[Term]:
    x = site.data(least=1)
    size = x.shape[site.axis_attr(x.rank)]
    total = site.attr("num_outputs", (2, 2, 3))

    def parts() -> Shape:
        cuts = sorted(
            site.pick(f"cut {at}", [size // 2, *range(size + 1)]) for at in range(total - 1)
        )
        return tuple(np.diff([0, *cuts, size]).tolist())

    if site.attr("split", lambda: site.or_none(parts)) is not None:
        site.attrs.pop("num_outputs")
    return [x]


@signature("Pad")
def _pad(site: Site) -> list[Term]:
    x = site.data(NUMBERS, 1, shape=site.want.shape)
    widths = np.array(signatures.pad_widths(site, x)).T.ravel()
    if site.sometimes("crops", 8):
        widths[site.pick("cropped", range(widths.size))] = -1
    site.attr("pads", lambda: tuple(widths.tolist()))
    site.attr("mode", ("constant", "constant", "constant", "reflect", "edge"))
    site.attr("constant_value", (0, 0, 0, 1, 2, *[-math.inf] * ("float" in x.dtype)))
    site.attr("axes", [None])
    return [x]


@signature("Shape Size")
def _shape(site: Site) -> list[Term]:
    wanted = site.want.elements
    x = site.tensor(0, None if wanted is None else tuple(np.abs(wanted).ravel().tolist()), None)
    if site.op == "Shape":
        site.attr("start", (0, 0, 0, 1, -1))
        site.attr("end", (None, None, None, 1, -1))
    return [x]


def sizes(site: Site, at: int, array: Any) -> Term:
    """An input that decides the shape of the result, and so is a constant."""
    array = np.asarray(array)
    want = Want(array.shape, str(array.dtype), elements=array, fixed=lambda _: constant(array))
    return site.operand(at, want)


@signature("ConstantOfShape")
def _fill(site: Site) -> list[Term]:
    want = Want(dtype=site.dtype(wanted=site.want.dtype), is_bound=True)
    value = site.attr("value", lambda: constants.number(site, "value", want))
    if value is not None:
        site.attrs["value"] = np.full(1, value, want.dtype)
    return [
        sizes(
            site, 0, np.array(site.shape() if site.want.shape is None else site.want.shape, "int64")
        )
    ]


@signature("Range")
def _range(site: Site) -> list[Term]:
    length = site.want.shape[0] if site.want.shape else site.size()
    start, step = site.pick("start", (0, 0, 1, -1)), site.pick("step", (1, 1, 2, -1))
    numbers = np.array([start, start + step * length, step], site.want.dtype or "int64")
    return [sizes(site, at, each) for at, each in enumerate(numbers)]


@signature("OneHot")
def _one_hot(site: Site) -> list[Term]:
    depth = site.size("depth", 1)
    indices = site.tensor(0, None, "int64", limit=depth, ranks=(1, 3))
    site.axis_attr(indices.rank + 1)
    return [
        indices,
        sizes(site, 1, depth),
        site.tensor(2, (2,), site.dtype(NUMBERS, site.want.dtype)),
    ]


@signature("Gather")
def _gather(site: Site) -> list[Term]:
    x = site.data(least=1, shape=site.target)
    return [x, signatures.picks(site, x, site.axis_attr(x.rank))]


@signature("GatherND ScatterND")
def _points(site: Site) -> list[Term]:
    x = site.data(least=1, shape=site.want.shape)
    if site.op == "GatherND":
        return [x, signatures.points(site, x, site.attr("batch_dims", [0, *range(x.rank)]))]
    indices = signatures.points(site, x)
    return [x, indices, site.tensor(2, indices.shape[:-1] + x.shape[indices.shape[-1] :], x.dtype)]


@signature("ScatterElements")
def _scatter_elements(site: Site) -> list[Term]:
    x, indices = signatures.elements(site)
    return [x, indices, site.tensor(2, indices.shape, x.dtype)]


@signature("QuantizeLinear DequantizeLinear")
def _quantise(site: Site) -> list[Term]:
    steps = site.vary("steps", ("int8", "uint8"))
    is_forward = site.op == "QuantizeLinear"
    x = site.tensor(0, site.want.shape or None, "float32" if is_forward else steps, ranks=(1, 4))
    steps = site.want.dtype or steps if is_forward else x.dtype
    axis = site.axis_attr(x.rank)
    shape = x.shape[axis:][:1] if site.sometimes("per axis", 3) else ()
    scale = site.tensor(1, shape, "float32", is_positive=True)
    return [x, scale, optional(site, 2, scale.shape, steps)]
