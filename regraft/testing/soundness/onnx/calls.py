"""How to draw a node of any of ONNX's operators: from its schema, and for some by their meaning.

A signature gives the tensors, and draws the attributes that depend on them. `drawn` does the rest.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import helper
from onnx.defs import OpSchema

from regraft.graph.onnx.schemas import Formal, OnnxOperator, Version
from regraft.graph.value import ABSENT
from regraft.matcher.engine.attributes import Array, Equal
from regraft.matcher.engine.omissions import Omissible
from regraft.testing.soundness.graphs import constants, signatures
from regraft.testing.soundness.graphs.choices import Invalid
from regraft.testing.soundness.graphs.draws import DTYPES, FLOATS, INDICES, NUMBERS, resized
from regraft.testing.soundness.graphs.generator import Site
from regraft.testing.soundness.graphs.signatures import EPSILONS, Signatures
from regraft.testing.soundness.graphs.terms import Shape, Term, constant
from regraft.testing.soundness.graphs.wants import Want

LEFT_OUT = Term(ABSENT)

SIGNATURES: Signatures[Sequence[Term]] = Signatures()
signature = SIGNATURES.define

_OPTIONS: dict[str, Sequence[Any]] = {
    "epsilon": EPSILONS,
    "approximate": ("none", "tanh"),
    "direction": ("LEFT", "RIGHT"),
    "reduction": ("none", "none", "add", "mul", "min", "max"),
    **dict.fromkeys(("upper", "largest", "detect_negative", "detect_positive"), (1, 0)),
    "p": (2, 1),
    "k": (0, 1, -1),
    "ratio": (0.5, 0.0),
    "size": (1, 3),
    "activation": ("Relu", "Tanh", "Sigmoid"),
}
# These choose a precision, ask for training, or say again what other attributes say.
_LEFT_ALONE = (
    *("stash_type", "saturate", "round_mode", "seed", "training_mode", "storage_order"),
    *("block_size", "output_dtype", "precision", "spatial", "broadcast", "is_test"),
    *(
        "consumed_inputs",
        "num_outputs",
        "antialias",
        "exclude_outside",
        "softmax_precision",
        "transBatchA",
        "transBatchB",
    ),
)


def version_at(site: Site) -> Version:
    operator = site.pattern.operator
    assert isinstance(operator, OnnxOperator)
    if not (version := operator.version(site.version)):
        raise Invalid(f"no schema of {operator.name} is known")
    return version


def drawn(site: Site) -> Term:
    version, operator = version_at(site), site.pattern.operator
    if not operator.parameters and version.schema.max_input == len(version.formals):
        count(site)
    operands = list(SIGNATURES.get(site.op, _by_schema)(site))
    for name, attribute in version.attributes.items():
        if name not in operator.parameters:
            site.attr(name, partial(_any_attribute, site, name, attribute, operands))
    for name, _ in site.pattern.attrs:
        site.attr(name, _OPTIONS.get(name, [None]))
    for at, name in enumerate(operator.parameters, 1):
        if len(operands) == at and site.node(at) is not None:
            operands.append(_parameter(site, at, name, operands[0]))
    if site.want.field and 1 < version.schema.max_output < 8:
        site.attrs.setdefault("outputs", version.schema.max_output)
    return site.call(*operands)


def _parameter(site: Site, at: int, name: str, x: Term) -> Term:
    """An input that was drawn as an attribute, and for which the pattern has an operand."""
    item = site.attr(name, _OPTIONS.get(name, [None]))
    node = site.node(at)
    if isinstance(node, Omissible) and (node.inner is None or item is None):
        site.attrs.pop(name, None)
        return LEFT_OUT
    is_element = name in ("min", "max", "constant_value")
    item = 0 if item is None and is_element else item
    if item is None:
        raise Invalid(f"{site.op} has no {name}")
    array = np.asarray(item, x.dtype if is_element else None)
    array = array.astype("float32") if array.dtype == float and not is_element else array
    array = np.atleast_1d(array) if site.op == "TopK" or name == "axes" else array
    want = Want(array.shape, str(array.dtype), elements=array, is_bound=True)
    is_free = is_element and site.sometimes(f"{name} is free", 4)
    site.attrs.pop(name, None)
    return site.operand(at, want if is_free else want.having(fixed=lambda _: constant(array)))


def _any_attribute(
    site: Site, name: str, attribute: OpSchema.Attribute, operands: Sequence[Term]
) -> Any:
    usual = [] if attribute.required else [site.pattern.operator.defaults.get(name)]
    rank = operands[0].rank if operands else 0
    if name in _LEFT_ALONE:
        return None
    if name in _OPTIONS:
        return site.pick(name, _OPTIONS[name])
    if name in ("axis", "axes") and rank:
        return site.axis(rank) if name == "axis" else site.axes(rank)
    if name in ("to", "dtype"):
        return _element_type(site.want.dtype or site.vary(name, [*DTYPES, *site.hints.dtypes]))
    if attribute.type == OpSchema.AttrType.FLOAT:
        return site.pick(name, [*usual * 2, 1.0, 0.5, 2.0, -1.0])
    if attribute.type == OpSchema.AttrType.INT:
        return site.pick(name, (0, 1) if usual == [0] else usual or (1, 2))
    return site.pick(name, usual)


def _element_type(dtype: str) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _formal(site: Site, at: int) -> Formal:
    formals = version_at(site).formals
    return formals[min(at, len(formals) - 1)]


def dtypes(site: Site, at: int = 0) -> tuple[str, ...]:
    return tuple(each for each in DTYPES if each in _formal(site, at).dtypes) or FLOATS


def count(site: Site, least: int | None = None) -> int:
    """How many inputs the node has, with those that are left out before the last."""
    schema = version_at(site).schema
    least = schema.min_input if least is None else least
    is_variadic = schema.max_input > len(schema.inputs)
    return site.count((2, 2, 2, 1, 3) if is_variadic else range(least, schema.max_input + 1))


def optional(site: Site, at: int, shape: Shape, dtype: str, **more: Any) -> Term:
    return site.operand(at, Want(shape, dtype, **more)) if at < count(site) else LEFT_OUT


def _by_schema(site: Site) -> Sequence[Term]:
    """Further inputs are like the first, a row of it, or scalars. What does not fit is dropped."""
    if not version_at(site).formals:
        return []
    total = 1 if site.pattern.operator.parameters else count(site)
    operands = [x := site.data(dtypes(site), shape=site.want.shape)]
    for at in range(1, total):
        shape = site.pick(f"shape {at}", [x.shape[-1:], x.shape, (), x.shape[-1:] + site.sizes(1)])
        is_tied = _formal(site, at).group == _formal(site, 0).group
        operands.append(
            optional(site, at, shape, x.dtype if is_tied else site.dtype(dtypes(site, at), x.dtype))
        )
    return operands


@signature("Add Sub Mul Div Mod Pow PRelu Sum Mean BitShift And Or Xor", False)
@signature("BitwiseAnd BitwiseOr BitwiseXor", False)
@signature("Max Min Equal Less LessOrEqual Greater GreaterOrEqual Where", True)
def _broadcast(site: Site, is_bound: bool) -> Sequence[Term]:
    among = [dtypes(site, at if site.op == "Where" else 0) for at in range(count(site))]
    if site.want.dtype == "bool" and is_bound and site.op != "Where":
        site.want = site.want.having(dtype=None)
    operands = signatures.broadcast(site, among, is_bound=is_bound)
    if site.op == "Mod":
        site.attr("fmod", (1,) if "float" in operands[0].dtype else (0, 1))
    is_commutative = site.pattern.operator.is_commutative
    return signatures.either_order(site, operands) if is_commutative else operands


@signature("Cast CastLike")
def _cast(site: Site) -> Sequence[Term]:
    x = signatures.cast(site)
    return (
        [x]
        if site.op == "Cast"
        else [x, site.tensor(1, None, site.want.dtype or site.vary("like", DTYPES))]
    )


@signature("Clip")
def _clip(site: Site) -> Sequence[Term]:
    x = site.data(dtypes(site), shape=site.want.shape)
    for name in ("min", "max"):
        number = partial(constants.number, site, name, Want(dtype=x.dtype, is_bound=True))
        site.attr(name, partial(site.within(name).or_none, number))
    return [x]


@signature("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin")
@signature("ReduceProd ReduceSum ReduceSumSquare ArgMax ArgMin")
def _reduction(site: Site) -> Sequence[Term]:
    def axes(rank: int) -> Any:
        if site.op.startswith("Arg"):
            return site.attr("axis", lambda: site.axis(rank))
        return site.attr("axes", lambda: site.or_none(lambda: site.axes(rank)) if rank else None)

    among = [each for each in dtypes(site) if "float" in each or "L" not in site.op]
    return [signatures.reduced(site, among, site.attr("keepdims", (1, 0)), axes)]


@signature("CumSum TopK")
def _along_an_axis(site: Site) -> Sequence[Term]:
    x = site.data(dtypes(site), 1, shape=site.want.shape)
    axis = site.attr("axis", lambda: site.axis(x.rank))
    if site.op == "TopK":
        site.attr("k", range(1, x.shape[axis] + 1))
        site.attr("sorted", [1])
    return [x]


@signature("MatMul com.microsoft.FusedMatMul")
def _matmul(site: Site) -> Sequence[Term]:
    return signatures.multiplied(site)


@signature("Gemm com.microsoft.FusedGemm")
def _gemm(site: Site) -> Sequence[Term]:
    first, second = (-1 if site.attr(name, (0, 1)) else 1 for name in ("transA", "transB"))
    rows, columns = site.want.shape if len(site.want.shape or ()) == 2 else site.sizes(2)  # type: ignore[misc]
    a = site.data(FLOATS, 2, 2, (rows, site.size("inner"))[::first])
    rows, inner = a.shape[::first]
    b = site.tensor(1, (inner, columns)[::second], a.dtype)
    shape = site.partner((rows, b.shape[::second][-1]), "bias", may_grow=False)
    return [a, b, optional(site, 2, shape, a.dtype)]


@signature("Einsum")
def _einsum(site: Site) -> Sequence[Term]:
    shapes = signatures.einsum_shapes(site, site.attr("equation", signatures.FORMULAS))
    if site.count([len(shapes)]) != len(shapes):
        raise Invalid("the equation has another number of operands")
    return [site.tensor(at, shape, site.dtype(FLOATS)) for at, shape in enumerate(shapes)]


@signature("Transpose")
def _transpose(site: Site) -> Sequence[Term]:
    return [signatures.permuted(site, "perm")]


@signature("Reshape")
def _reshape(site: Site) -> Sequence[Term]:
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
def _flatten(site: Site) -> Sequence[Term]:
    x = site.data(least=1)
    site.attr("axis", [1, *range(-x.rank, x.rank + 1)])
    return [x]


@signature("Unsqueeze")
def _unsqueeze(site: Site) -> Sequence[Term]:
    return [signatures.expanded(site, "axes")]


@signature("Squeeze")
def _squeeze(site: Site) -> Sequence[Term]:
    return [signatures.squeezed(site, "axes")]


@signature("Expand")
def _expand(site: Site) -> Sequence[Term]:
    shape = site.target
    x = site.data(shape=None if shape is None else site.partner(shape, "x", may_grow=False))
    site.attr("shape", lambda: site.partner(x.shape, "to") if shape is None else shape)
    return [x]


@signature("Tile")
def _tile(site: Site) -> Sequence[Term]:
    x = site.data(least=1, most=4)
    site.attr("repeats", lambda: signatures.per_axis(site, "repeats", x.rank, (1, 1, 2, 3)))
    return [x]


@signature("Trilu")
def _triangle(site: Site) -> Sequence[Term]:
    site.attr("k", _OPTIONS["k"])
    return [site.data(least=2, shape=site.want.shape)]


@signature("Concat")
def _concat(site: Site) -> Sequence[Term]:
    def axis(rank: int) -> Any:
        return site.attr("axis", lambda: site.axis(rank))

    site.want = signatures.joined(site, axis)
    parts = site.fields().operands
    axis(parts[0].rank)
    return parts


@signature("Split")
def _split(site: Site) -> Sequence[Term]:
    x = site.data(least=1)
    size = x.shape[site.attr("axis", lambda: site.axis(x.rank))]
    total = site.attr("num_outputs", (2, 2, 3))

    def parts() -> Shape:
        cuts = sorted(
            site.pick(f"cut {at}", [size // 2, *range(size + 1)]) for at in range(total - 1)
        )
        return tuple(np.diff([0, *cuts, size]).tolist())

    if site.attr("split", lambda: site.or_none(parts)) is not None:
        site.attrs.pop("num_outputs")
    return [x]


@signature("Slice")
def _slice(site: Site) -> Sequence[Term]:
    x = site.data(least=1, shape=site.want.shape)
    signatures.slice_bounds(site, x, ("axes", "steps", "starts", "ends"))
    return [x]


@signature("Pad")
def _pad(site: Site) -> Sequence[Term]:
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
def _shape(site: Site) -> Sequence[Term]:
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
def _fill(site: Site) -> Sequence[Term]:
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
def _range(site: Site) -> Sequence[Term]:
    length = site.want.shape[0] if site.want.shape else site.size()
    start, step = site.pick("start", (0, 0, 1, -1)), site.pick("step", (1, 1, 2, -1))
    numbers = np.array([start, start + step * length, step], site.want.dtype or "int64")
    return [sizes(site, at, each) for at, each in enumerate(numbers)]


@signature("OneHot")
def _one_hot(site: Site) -> Sequence[Term]:
    depth = site.size("depth", 1)
    indices = site.tensor(0, None, "int64", limit=depth, ranks=(1, 3))
    site.attr("axis", lambda: site.axis(indices.rank + 1))
    return [
        indices,
        sizes(site, 1, depth),
        site.tensor(2, (2,), site.dtype(NUMBERS, site.want.dtype)),
    ]


@signature("Gather")
def _gather(site: Site) -> Sequence[Term]:
    x = site.data(least=1, shape=site.target)
    return [x, signatures.picks(site, x, site.attr("axis", lambda: site.axis(x.rank)))]


@signature("GatherND ScatterND")
def _points(site: Site) -> Sequence[Term]:
    x = site.data(least=1, shape=site.want.shape)
    if site.op == "GatherND":
        return [x, signatures.points(site, x, 1, site.attr("batch_dims", [0, *range(x.rank)]))]
    indices = signatures.points(site, x, 1)
    return [x, indices, site.tensor(2, indices.shape[:-1] + x.shape[indices.shape[-1] :], x.dtype)]


@signature("GatherElements ScatterElements")
def _elements(site: Site) -> Sequence[Term]:
    x = site.data(least=1, shape=site.want.shape)
    axis = site.attr("axis", lambda: site.axis(x.rank))
    indices = signatures.elements(site, x, 1, axis, site.vary("indices", INDICES))
    if site.op == "GatherElements":
        return [x, indices]
    return [x, indices, site.tensor(2, indices.shape, x.dtype)]


@signature("QuantizeLinear DequantizeLinear")
def _quantise(site: Site) -> Sequence[Term]:
    steps = site.vary("steps", ("int8", "uint8"))
    is_forward = site.op == "QuantizeLinear"
    x = site.tensor(0, site.want.shape or None, "float32" if is_forward else steps, ranks=(1, 4))
    steps = site.want.dtype or steps if is_forward else x.dtype
    axis = site.attr("axis", lambda: site.axis(x.rank))
    shape = x.shape[axis:][:1] if site.sometimes("per axis", 3) else ()
    scale = site.tensor(1, shape, "float32", is_positive=True)
    return [x, scale, optional(site, 2, scale.shape, steps)]
