"""Everyday rules on ONNX's own operators. They hold in any opset that has what they build.

    regraft rewrite model.onnx -o faster.onnx --rules examples/onnx_rules.py

The fusions round differently in the last bits, as they do in any optimiser.
"""

import math

import numpy as np

from regraft.matcher import (
    any_association,
    build,
    capture,
    is_const,
    op,
    require,
    rule,
    together,
    wildcard,
)

onnx, make = op.onnx, build.onnx
x, w = capture("x"), capture("w")


def constant(name):
    return is_const().named(name)


def number(name):
    """A constant of one element that broadcasts to no higher rank than one."""
    return constant(name).where(lambda value: value.shape in ((), (1,)), "being one number")


def scalar(value):
    """A bare number would also match a larger constant, which broadcasts."""
    return is_const(value, rtol=1e-6).has_rank(0)


# Convolutions

convolution = onnx.Conv(x, constant("w"), constant("b") | None).ignoring().used_once()
statistics = map(constant, ("scale", "shift", "mean", "variance"))
batch_norm = onnx.BatchNormalization(convolution.named("conv"), *statistics, epsilon=capture("eps"))


@rule(batch_norm.ignoring("momentum"))
def batch_norm_into_conv(conv, x, w, b, scale, shift, mean, variance, eps):
    """BatchNormalization(Conv(x, w, b)) -> Conv(x, w', b')"""
    factor = scale.array / np.sqrt(variance.array.astype("float64") + eps)
    weights = w.array * factor.reshape(-1, *[1] * (w.rank - 1))
    bias = ((b.array if b else 0) - mean.array) * factor + shift.array
    return make.Conv(x, weights, bias, **conv.attrs)


padded = onnx.Pad(x, pads=capture("added")).used_once()
window = {"pads": capture("pads"), "strides": wildcard(), "dilations": wildcard()}


@rule(onnx.Conv(padded, w, capture("b") | None, group=wildcard(), **window))
def pad_into_conv(root, x, w, b, added, pads):
    """Conv(Pad(x)) -> Conv(x), with more padding

    The pattern leaves out Pad's mode and value, so it matches only padding with zeros.
    """
    before, after = added[: len(added) // 2], added[len(added) // 2 :]
    require(not any(before[:2] + after[:2]), "it pads the batch or the channels")
    require(min(added) >= 0, "it crops")
    return make.Conv(x, w, b, **{**root.attrs, "pads": np.add(pads, before[2:] + after[2:])})


# Activations

low, high = number("low"), number("high")


@rule(onnx.Min(onnx.Max(x, low), high) | onnx.Max(onnx.Min(x, high), low))
def min_and_max_to_clip(root, x, low, high):
    """Min(Max(x, low), high) -> Clip(x, low, high)"""
    require(x.rank or not (low.rank or high.rank), "a bound would add an axis")
    require(low.array.item() <= high.array.item(), "the bounds cross")
    return make.Clip(x, min=low.array, max=high.array)


@rule(onnx.Clip(onnx.Relu(x), min=capture("low"), max=capture("high")))
def relu_into_clip(x, low, high):
    """Clip(Relu(x), low, high) -> Clip(x, max(low, 0), high)"""
    return make.Clip(x, min=max(low or 0, 0), max=high)


@rule(any_association(x * onnx.Clip(x + scalar(3), min=0, max=6) * scalar(1 / 6)))
def hard_swish(x):
    """x * Clip(x + 3, 0, 6) * (1 / 6) -> HardSwish(x)"""
    return make.HardSwish(x)


# Products


@rule(
    onnx.MatMul(x.has_rank(2), w.has_shape(..., "n").has_rank(2)).used_once()
    + capture("b").has_shape("n")
)
def matmul_and_add_to_gemm(x, w, b):
    """MatMul(x, w) + b -> Gemm(x, w, b)"""
    require("float" in x.dtype, "runtimes have no Gemm of integers")
    return make.Gemm(x, w, b)


@rule(onnx.Gemm(x, onnx.Transpose(w), capture("b") | None, transB=capture("flips")).ignoring())
def transpose_into_gemm(root, x, w, b, flips):
    """Gemm(x, Transpose(w)) -> Gemm(x, w, transB=1)"""
    return make.Gemm(x, w, b, **{**root.attrs, "transB": 1 - flips})


# Shapes


@rule(onnx.Transpose(onnx.Transpose(x, perm=capture("first")), perm=capture("second")))
def merge_transposes(x, first, second):
    """Transpose(Transpose(x)) -> one Transpose, or none"""
    require(first and second, "the rank is not known")
    order = [first[axis] for axis in second]
    return x if order == sorted(order) else make.Transpose(x, perm=order)


@rule(onnx.Cast(x, to=wildcard()).ignoring("saturate"))
def drop_cast(root, x):
    """Cast(x) to its own type -> x"""
    return x if x.dtype and x.dtype == root.dtype else None


axis = (capture("axis"),)
front = onnx.Slice(x, starts=0, ends=(capture("cut"),), axes=axis)
back = onnx.Slice(x, starts=(capture("cut"),), ends=(capture("end"),), axes=axis)


@rule(together(front, back))
def slices_to_split(x, axis, cut, end):
    """x[:cut], x[cut:] -> Split(x)"""
    require(isinstance(end, int) and end == x.shape[axis], "the slices do not cover the axis")
    return make.Split(x, split=[cut, end - cut], axis=axis)


@rule(onnx.ReduceMean(x.has_rank(4), axes=(2, 3)))
def mean_to_pool(x):
    """ReduceMean(x, axes=(2, 3)) -> GlobalAveragePool(x)"""
    require("float" in x.dtype, "pooling is for floats")
    return make.GlobalAveragePool(x)


# Layers

centred = x.has_shape(..., "n") - onnx.ReduceMean(x, axes=-1)
squares = centred ** scalar(2) | centred * centred
spread = onnx.Sqrt(onnx.ReduceMean(squares, axes=-1) + number("eps"))


@rule(centred / spread * capture("scale").has_shape("n") + capture("shift").has_shape("n"))
def layer_norm(x, scale, shift, eps):
    """(x - mean) / sqrt(variance + eps) * scale + shift -> LayerNormalization(x, scale, shift)"""
    require(x.dtype != "float64", "it would compute in float32")
    return make.LayerNormalization(x, scale, shift, epsilon=eps.array.item())


biased = x.has_shape(..., "n") + capture("b").has_shape("n")
twice_the_share = onnx.Erf(biased / scalar(math.sqrt(2))) + scalar(1)


@rule(any_association(biased * twice_the_share * scalar(0.5)))
def bias_gelu(x, b):
    """gelu(x + b), as it is exported -> ONNX Runtime's BiasGelu(x, b)"""
    return build.onnx("com.microsoft").BiasGelu(x, b)
