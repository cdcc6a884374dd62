"""Convolutions, in the forms that the CPU's products can run."""

from regraft.describing.dense import computation_of
from regraft.describing.dense.products import CONVOLUTIONS
from regraft.graph.attributes import normalised
from regraft.graph.value import Value
from regraft.indexing.access import Access, Result, loops_over
from regraft.indexing.integers.algebra import Shape, product
from regraft.indexing.integers.proofs import at_most
from regraft.indexing.operations import Scatter
from regraft.matcher import build, is_op, rule
from regraft.ops.shaping import reshaped
from regraft.rewrites.rules.common import call


@rule(is_op(*CONVOLUTIONS).ignoring())
def pad_apart(root: Value) -> Value | None:
    """conv(x, w, padding) -> conv(pad(x), w)

    A product then tests no bounds in its inner loop. Fusion puts the padding back where it is
    cheap, as in a depthwise convolution.
    """
    padding, (x, weights) = normalised(root, "padding"), root.operands
    if not any(padding) or computation_of(root) is None:
        return None
    pairs = zip(padding, padding[len(padding) // 2 :], strict=False)
    padded = build.nn.pad(x, [0, 0, 0, 0, *(side for pair in pairs for side in pair)])
    attrs = {name: value for name, value in root.attrs.items() if name != "padding"}
    convolution: Value = getattr(build.nn, root.op.removeprefix("nn."))(padded, weights, **attrs)
    return convolution


@rule(is_op(*(f"{name}_transpose" for name in CONVOLUTIONS)).ignoring())
def scatter_transposed(root: Value) -> Value | None:
    """conv_transpose(x, w) -> y[place * stride + tap * dilation] += (w.T @ x)[tap, place]

    TVM's convolves an input with zeros put between its pixels, and so mostly multiplies zeros.
    """
    (x, weights), attrs = root.operands, root.attrs
    is_usual = attrs["data_layout"][:2] == "NC" and attrs["kernel_layout"][:2] == "IO"
    is_wide = x.dtype == weights.dtype == root.dtype in ("float32", "float64")
    if not is_usual or not is_wide or attrs["out_layout"] != attrs["data_layout"]:
        return None
    if any(each.known_shape is None for each in (x, weights, root)):
        return None
    (batch, _, *places), (depth, count, *taps), groups = x.shape, weights.shape, attrs["groups"]
    if not isinstance(depth, int) or not at_most(1, depth * product(taps)):
        return None
    filters = reshaped(weights, [groups, depth // groups, count * product(taps)])
    pixels = reshaped(x, [batch, groups, depth // groups, product(places)])
    terms = build.matmul(build.permute_dims(filters, [0, 2, 1]), pixels)
    return _added_up(root, terms, (batch, groups * count, *taps, *places))


def _added_up(root: Value, terms: Value, shape: Shape) -> Value:
    """Adds each term to its pixel, in an image that still has the padding, and cuts that off."""
    loops, rank, padding = loops_over(shape), len(root.shape) - 2, normalised(root, "padding")
    strides, dilation = (normalised(root, name) for name in ("strides", "dilation"))
    axes = list(zip(loops[2:], loops[2 + rank :], strides, dilation, strict=False))
    cuts = list(zip(padding, root.shape[2:], padding[rank:], strict=False))
    whole = Result((*root.shape[:2], *map(sum, cuts)), root.dtype)
    target = Access.at(whole, [*loops[:2], *(at * step + tap * gap for tap, at, step, gap in axes)])
    zero = build.const(0, root.dtype)
    image = call(Scatter(whole.shape, loops, Access.at(terms, loops, shape), target, zero, "add"))
    ends = [before + length for before, length, _ in cuts]
    spatial = list(range(2, 2 + rank))
    return build.strided_slice(image, spatial, padding[:rank], ends, assume_inbound=True)
