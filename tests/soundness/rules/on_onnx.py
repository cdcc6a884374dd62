"""Mistakes of the kinds that ONNX's optimisers have made.

Each docstring says what the wrong rule overlooks. The labels are model-labelled.
"""

import numpy as np

from regraft.matcher import build, capture, is_const, op, require, together, wildcard
from tests.soundness.rules.pairs import guard, pair

onnx, make = op.onnx, build.onnx
x, y, w, i, v = map(capture, "xywiv")
a, b, c = (is_const().named(name) for name in "abc")
axis = capture("axis")


def is_static(value):
    return all(isinstance(size, int) for size in value.shape)


@pair(onnx.Max(onnx.Min(x, b), a))
def bounds_to_clip(right, x, a, b):
    """Where the bounds cross, Clip gives the upper one."""
    require(a.shape == b.shape == (), "they are no scalars")
    guard(right, a.array <= b.array)
    return make.Clip(x, a, b)


def clipped(of, name):
    return onnx.Clip(of, min=capture(f"{name}_low"), max=capture(f"{name}_high"))


@pair(clipped(clipped(x, "inner"), "outer"))
def merge_clips(right, x, inner_low, inner_high, outer_low, outer_high):
    """The ranges may be disjoint."""
    require(None not in (inner_low, inner_high, outer_low, outer_high), "a bound is missing")
    low, high = max(inner_low, outer_low), min(inner_high, outer_high)
    guard(right, low <= high)
    return make.Clip(x, min=low, max=high)


@pair(onnx.MatMul(x.has_rank(2), w.has_rank(2)) + y)
def product_to_gemm(right, root, x, w, y):
    """The addend may be larger than the product."""
    require("float" in x.dtype, "there is no Gemm of integers")
    guard(right, root.shape == (x.shape[0], w.shape[1]))
    return make.Gemm(x, w, y)


@pair(onnx.Gemm(x, w, alpha=capture("alpha"), beta=capture("beta")) + y)
def bias_into_gemm(right, root, x, w, y, alpha, beta):
    """A `beta` that had no effect now scales the bias."""
    require(root.shape == (x.shape[0], w.shape[1]), "it broadcasts")
    return make.Gemm(x, w, y, alpha=alpha, beta=1.0 if right else beta)


@pair(onnx.Gemm(onnx.Transpose(x, perm=capture("perm")), w))
def transpose_into_gemm(right, x, w, perm):
    """The Transpose may move nothing."""
    require(x.shape[0] == x.shape[1], "it is not square")
    return make.Gemm(x, w, transA=int(perm == (1, 0) or not right))


statistics = [is_const().named(name) for name in ("scale", "shift", "mean", "variance")]


@pair(
    onnx.BatchNormalization(onnx.Conv(x, a, b | None), *statistics, epsilon=capture("epsilon")),
    assume="finite",
)
def batch_norm_into_conv(right, x, a, b, scale, shift, mean, variance, epsilon):
    """The bias is scaled too."""
    factor = scale.array / np.sqrt(variance.array.astype(float) + epsilon)
    bias = (b.array if b else 0) * (factor if right else 1) - mean.array * factor + shift.array
    return make.Conv(x, a.array * factor.reshape(-1, *[1] * (a.rank - 1)), bias)


padded = onnx.Pad(x, pads=capture("added"), mode=capture("mode"))


def spatial(added):
    before, after = added[: len(added) // 2], added[len(added) // 2 :]
    require(not any(before[:2] + after[:2]) and min(added) >= 0, "it is no padding of an image")
    return before[2:] + after[2:]


@pair(onnx.Conv(padded, w, strides=capture("strides")))
def pad_into_conv(right, x, w, added, mode, strides):
    """The padding may reflect."""
    guard(right, mode == "constant")
    return make.Conv(x, w, pads=spatial(added), strides=strides)


@pair(onnx.AveragePool(padded, kernel_shape=capture("window")))
def pad_into_pool(right, x, added, mode, window):
    """The zeros counted in the average."""
    require(mode == "constant" and max(added) < min(window), "a pool cannot pad so")
    return make.AveragePool(
        x, kernel_shape=window, pads=spatial(added), count_include_pad=int(right)
    )


@pair(onnx.Reshape(onnx.Reshape(x).ignoring(), c))
def merge_reshapes(right, x, c):
    """A zero in the shape copies a length of the operand."""
    guard(right, c.array.all())
    return make.Reshape(x, c)


@pair(onnx.Expand(x, shape=wildcard()) + y)
def drop_expand(right, root, x, y):
    """The other operand need not broadcast as far."""
    guard(right, y.shape == root.shape)
    return make.Add(x, y)


@pair(onnx.Unsqueeze(onnx.Unsqueeze(x, axes=(capture("inner"),)), axes=(capture("outer"),)))
def merge_unsqueezes(right, x, inner, outer):
    """The second one moves the first one's axis."""
    require(right or inner != outer, "an axis is repeated")
    return make.Unsqueeze(x, axes=[inner + (right and outer <= inner), outer])


@pair(onnx.Cast(onnx.Cast(x, to=wildcard()).named("y"), to=capture("to")))
def merge_casts(right, x, y, to):
    """A cast to bool keeps only whether it is zero."""
    require(np.can_cast(x.dtype, y.dtype) or (y.dtype == "bool" and not right), "it narrows")
    require("float" in x.dtype or x.dtype == "bool", "an integer may be rounded twice")
    return make.Cast(x, to=to)


@pair(
    together(
        onnx.Slice(x, starts=(0,), ends=(capture("cut"),), axes=(axis,)),
        onnx.Slice(x, starts=(capture("cut"),), ends=(capture("end"),), axes=(axis,)),
    )
)
def slices_to_split(right, x, axis, cut, end):
    """The first part of an odd length is the longer one."""
    require(is_static(x) and end == x.shape[axis] and 0 < cut == end // 2, "they are no halves")
    return make.Split(x, axis=axis, **{"split": [cut, end - cut]} if right else {"num_outputs": 2})


@pair(onnx.ScatterND(x, c, v, reduction=capture("how")))
def overwrite_all(right, x, c, v, how):
    """The write may be a reduction."""
    require(c.shape == (x.shape[0], 1) and v.shape == x.shape, "it writes a part")
    require(c.array.ravel().tolist() == list(range(len(c.array))), "it reorders")
    guard(right, how == "none")
    return v


@pair(onnx.Gather(x, c.has_rank(1), axis=axis))
def gather_to_slice(right, x, c, axis):
    """The slice that ends at -1 + 1 is empty."""
    require(c.array.size and (np.diff(c.array) == 1).all(), "the indices are no range")
    first, last = int(c.array[0]), int(c.array[-1])
    require(is_static(x) and (first < 0) == (last < 0), "they run over the end")
    end = last + 1 or (x.shape[axis] if right else 0)
    return make.Slice(x, starts=[first], ends=[end], axes=[axis])


@pair(onnx.Log(onnx.Softmax(x, axis=axis)), assume="finite")
def log_of_softmax(right, x, axis):
    """The axis is dropped."""
    return make.LogSoftmax(x, axis=axis) if right else make.LogSoftmax(x)


@pair(onnx.Not(onnx.Greater(x, y)))
def not_greater(right, x, y):
    """NaN is neither greater nor less."""
    guard(right, "int" in x.dtype)
    return make.LessOrEqual(x, y)


@pair(onnx.Max(x, x * c))
def maximum_to_leaky_relu(right, x, c):
    """A slope above one picks the other side."""
    require(c.shape == () and x.dtype == "float32" and c.array > 0, "it is no slope")
    guard(right, c.array <= 1)
    return make.LeakyRelu(x, alpha=float(c.array))


@pair(x * onnx.Sigmoid(x * c))
def quick_gelu(right, x, c):
    """The factor is dropped."""
    require(c.shape == () and x.dtype == "float32", "it is no factor")
    return make("com.microsoft").QuickGelu(x, alpha=float(c.array) if right else None)


@pair(onnx("com.microsoft").Gelu(x + y))
def bias_into_gelu(right, x, y):
    """FastGelu is the approximation."""
    require(x.dtype == "float32" and x.rank and y.shape == x.shape[-1:], "it is no bias")
    fused = make("com.microsoft")
    return fused.BiasGelu(x, y) if right else fused.FastGelu(x, y)
