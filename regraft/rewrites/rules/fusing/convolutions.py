"""Convolutions, in the forms that the CPU's products can run."""

import itertools
from collections.abc import Sequence

import numpy as np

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

    A product then tests no bounds in its inner loop. Fusion puts the padding back where that
    costs less than storing it.
    """
    padding, (x, weights) = normalised(root, "padding"), root.operands
    if not any(padding) or computation_of(root) is None:
        return None
    pairs = zip(padding, padding[len(padding) // 2 :], strict=False)
    padded = build.nn.pad(x, [0, 0, 0, 0, *(side for pair in pairs for side in pair)])
    attrs = {name: value for name, value in root.attrs.items() if name != "padding"}
    convolution: Value = getattr(build.nn, root.op.removeprefix("nn."))(padded, weights, **attrs)
    return convolution


_TRANSPOSED = is_op(*(f"{name}_transpose" for name in CONVOLUTIONS)).ignoring()


def _is_usual(root: Value) -> bool:
    """Whether a transposed convolution has PyTorch's layout, wide floats, and some weights."""
    (x, weights), attrs = root.operands, root.attrs
    is_usual = attrs["data_layout"][:2] == "NC" and attrs["kernel_layout"][:2] == "IO"
    is_wide = x.dtype == weights.dtype == root.dtype in ("float32", "float64")
    if not is_usual or not is_wide or attrs["out_layout"] != attrs["data_layout"]:
        return False
    if any(each.known_shape is None for each in (x, weights, root)):
        return False
    depth, _, *taps = weights.shape
    return isinstance(depth, int) and at_most(1, depth * product(taps))


@rule(_TRANSPOSED)
def convolve_by_phase(root: Value) -> Value | None:
    """conv_transpose(x, w, stride) -> a convolution for each place within a stride, interleaved

    The taps have to fill whole strides. The weights have to be finite, as they meet the padding.
    """
    (x, weights), strides = root.operands, normalised(root, "strides")
    if not _is_usual(root) or root.attrs["groups"] != 1 or max(normalised(root, "dilation")) > 1:
        return None
    if weights.array is None or not np.isfinite(weights.array).all():
        return None
    depth, count, *kernel = weights.array.shape
    if any(length % step for length, step in zip(kernel, strides, strict=True)):
        return None
    rank, taps = len(kernel), [length // step for length, step in zip(kernel, strides, strict=True)]
    cut = weights.array.reshape(depth, count, *itertools.chain(*zip(taps, strides, strict=True)))
    by_tap, by_phase = range(2, 2 + 2 * rank, 2), range(3, 2 + 2 * rank, 2)
    filters = np.flip(cut, tuple(by_tap)).transpose(*by_phase, 1, 0, *by_tap)
    filters = np.ascontiguousarray(filters.reshape(-1, depth, *taps))
    before, extra = normalised(root, "padding"), normalised(root, "output_padding")
    beyond = zip(taps, strides, extra, before[rank:], strict=True)
    after = [n - 1 + max(-((cut - more) // step), 0) for n, step, more, cut in beyond]
    convolve = getattr(build.nn, f"conv{rank}d")
    padding = [*(n - 1 for n in taps), *after]
    phases = convolve(x, build.const(filters, x.dtype), padding=padding)
    return _cropped(root, _interleaved(phases, strides, count))


def _interleaved(phases: Value, strides: Sequence[int], count: int) -> Value:
    """Moves the phases from the channels to between the pixels."""
    (batch, _, *places), rank = phases.shape, len(strides)
    pairs = (axis for at in range(rank) for axis in (rank + 2 + at, 1 + at))
    split = reshaped(phases, [batch, *strides, count, *places])
    lengths = (length * step for length, step in zip(places, strides, strict=True))
    return reshaped(build.permute_dims(split, [0, rank + 1, *pairs]), [batch, count, *lengths])


def _cropped(root: Value, image: Value) -> Value:
    """`image` without the padding of `root`."""
    if image.shape == root.shape and not any(normalised(root, "padding")):
        return image
    rank = len(root.shape) - 2
    starts = normalised(root, "padding")[:rank]
    ends = [start + length for start, length in zip(starts, root.shape[2:], strict=True)]
    return build.strided_slice(image, list(range(2, 2 + rank)), starts, ends, assume_inbound=True)


@rule(_TRANSPOSED)
def scatter_transposed(root: Value) -> Value | None:
    """conv_transpose(x, w) -> y[place * stride + tap * dilation] += (w.T @ x)[tap, place]

    TVM's convolves an input with zeros put between its pixels, and so mostly multiplies zeros.
    """
    if not _is_usual(root):
        return None
    (x, weights), groups = root.operands, root.attrs["groups"]
    (batch, _, *places), (depth, count, *taps) = x.shape, weights.shape
    assert isinstance(depth, int)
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
    return _cropped(root, image)
