"""More pairs. They were written after the search was, and so measured it on rules new to it.

Each docstring says what the wrong rule overlooks. The labels are model-labelled.
"""

import numpy as np
from tvm.relax import op as R

from regraft import patterns
from regraft.matcher import build, capture, is_const, is_op, op, repeated, require, rest, wildcard
from tests.soundness.rules.on_relax import examples, is_integer, is_static
from tests.soundness.rules.pairs import guard, pair

onnx, make = op.onnx, build.onnx
x, y, z, w, i, j, v = map(capture, "xyzwijv")
a, b, c = (is_const().named(name) for name in "abc")
axis = capture("axis")


@pair(op.floor_divide(op.floor_divide(x, a), b))
def merge_floor_divisions(right, x, a, b):
    """The second divisor has to be positive."""
    require(is_integer(x) and all((abs(n.array.astype(float)) < 9).all() for n in (a, b)), "large")
    require(x.dtype != "uint8" and (a.array > 0).all(), "it is not simple")
    guard(right, (b.array > 0).all())
    return build.floor_divide(x, build.multiply(a, b))


@pair(op.mod(x, is_const(8).has_rank(0)))
def remainder_by_mask(right, x):
    """A truncating remainder has the sign of the dividend."""
    require(is_integer(x), "it is a float")
    guard(right, x.dtype.startswith("u"))
    return build.bitwise_and(x, 7)


@pair(op.greater_equal(op.abs(x), is_const(0).has_rank(0)))
def magnitude_is_not_negative(right, root, x):
    """The least integer is its own magnitude."""
    require(is_integer(x), "NaN is not")
    guard(right, x.dtype.startswith("u"))
    return build.ones(root.shape, "bool")


@pair(op.argmax(op.flip(x, axis=axis), axis=axis))
def position_from_the_end(right, x, axis):
    """The first of equal elements becomes the last."""
    require(is_static(x) and x.shape[axis] > 0, "it may be empty")
    guard(right, x.shape[axis] == 1)
    return build.subtract(x.shape[axis] - 1, build.argmax(x, axis))


@pair(op.argmax(op.nn.relu(x), axis=axis) | op.argmax(op.negative(x).named("y"), axis=axis))
def position_through_monotone(right, x, y, axis):
    """Relu is not strictly monotone."""
    require("float" in x.dtype, "the least integer has no negative")
    guard(right, y is not None)
    return build.argmin(x, axis) if y else build.argmax(x, axis)


@pair(op.sum(op.astype(x, dtype="int64"), axis=axis))
def widen_after_sum(right, x, axis):
    """The narrow sum may wrap round."""
    require(x.dtype in ("int32", "int64"), "it is no widening")
    guard(right, x.dtype == "int64")
    return build.astype(build.sum(x, axis), "int64")


@pair(op.sum(op.broadcast_to(x, wildcard()).named("wide")))
def sum_of_broadcast(right, x, wide):
    """Axes of length one are repeated too, not only new ones."""
    require(is_static(x, wide) and 0 not in wide.shape and x.dtype == "int64", "it is not simple")
    copies = (
        np.prod(wide.shape) // np.prod(x.shape) if right else np.prod(wide.shape[: -x.rank or None])
    )
    return build.multiply(build.sum(x), int(copies))


@pair(op.cumsum(op.flip(x, axis=axis), axis=axis, exclusive=capture("exclusive")))
def scan_from_the_end(right, x, axis, exclusive):
    """`exclusive` is dropped."""
    require(is_integer(x), "floats round")
    others = build.cumsum(x, axis, exclusive=not (exclusive and right))
    return build.flip(build.subtract(build.sum(x, axis, True), others), axis)


@pair(op.tril(op.tril(x, k=capture("inner")), k=capture("outer")))
def merge_triangles(right, x, inner, outer):
    """The smaller triangle wins, not the outer."""
    return build.tril(x, min(inner, outer) if right else outer)


@pair(op.tile(x, repeats=capture("repeats")))
def tile_to_repeat(right, x, repeats):
    """They agree only on an axis of length one."""
    require(len(repeats) == x.rank and sum(n > 1 for n in repeats) == 1, "it is not on one axis")
    at = int(np.argmax(repeats))
    guard(right, x.shape[at] == 1)
    return build.repeat(x, repeats[at], at)


@pair(
    op.nn.pad(
        op.nn.pad(x, pad_width=capture("p"), pad_mode=capture("mode")),
        pad_width=capture("q"),
        pad_mode=capture("mode"),
    )
)
def merge_pads(right, x, p, q, mode):
    """A reflection of a reflection is not one wider reflection."""
    widths = np.add(p, q).tolist()
    require(is_static(x) and max(widths) < min(x.shape), "it is too wide")
    guard(right, mode in ("constant", "replicate"))
    return build.nn.pad(x, widths, mode)


@pair(
    op.nn.avg_pool2d(op.nn.relu(x), pool_size=capture("k"))
    | op.nn.max_pool2d(op.nn.relu(x), pool_size=capture("k"))
)
def pool_before_relu(right, root, x, k):
    """Only a maximum commutes with relu."""
    guard(right, root.op == "nn.max_pool2d")
    return build.nn.relu(getattr(build.nn, root.op[3:])(x, k))


@pair(op.nn.conv2d(x, w.has_shape("o", "c", 1, 1), strides=capture("strides")))
def pointwise_convolution(right, x, w, o, c, strides):
    """A stride is lost where the image is one row high."""
    require(is_static(x, w) and 0 not in x.shape + w.shape, "it is not simple")
    last = build.permute_dims(x, [0, 2, 3, 1])
    steps = list(strides) if right else [strides[1], strides[1]]
    last = build.strided_slice(last, [1, 2], [0, 0], list(x.shape[2:]), steps)
    product = build.matmul(last, build.permute_dims(build.reshape(w, (o, c))))
    return build.permute_dims(product, [0, 3, 1, 2])


@pair(op.where(op.logical_not(z), x, y))
def select_the_other(right, root, x, y, z):
    """This one forgets to swap where both sides are constants."""
    is_fixed = x.array is not None and y.array is not None and not right
    return build.where(z, x, y) if is_fixed else build.where(z, y, x)


@pair(op.where(z, x, op.zeros_like(x)))
def select_by_product(right, x, z):
    """Zero times infinity is NaN."""
    guard(right, is_integer(x))
    require(x.dtype != "bool", "it is a boolean")
    return build.multiply(x, build.astype(z, x.dtype))


@pair(op.exp(repeated(op.negative, x, at_least=2).named("chain")))
def drop_negations(right, x, chain):
    """The chain may be odd."""
    count = 0
    while chain is not x:
        chain, count = chain.operands[0], count + 1
    return build.exp(build.negative(x) if right and count % 2 else x)


@pair(op.stack([rest("parts")], axis=axis))
def stack_to_concat(right, root, parts, axis):
    """Joining and reshaping interleaves, unless the new axis comes before the joined one."""
    require(is_static(root) and 0 not in root.shape and parts[0].rank > 0, "it is not simple")
    guard(right, axis < parts[0].rank)
    return build.reshape(build.concat(list(parts), min(axis, parts[0].rank - 1)), root.shape)


@pair(op.nn.softmax(x + c, axis=axis))
def drop_shift(right, root, x, c, axis):
    """The constant may vary along the axis."""
    require(root.shape == x.shape and x.dtype != "float16" and (abs(c.array) < 10).all(), "large")
    guard(right, ((1,) * x.rank + c.shape)[c.rank + axis] == 1)
    return build.nn.softmax(x, axis)


@pair(
    op.scatter_nd(
        op.scatter_nd(x, i, v, reduction=capture("first")), i, w, reduction=capture("last")
    )
)
def drop_first_write(right, x, i, w, first, last):
    """A reduction reads what the first write left."""
    guard(right, last == "update")
    return build.scatter_nd(x, i, w, last)


@pair(op.scatter_nd(op.scatter_nd(x, i.has_rank(2), v), j.has_rank(2), w))
def join_writes(right, x, i, j, v, w):
    """The later write has to come last."""
    require(i.shape[1] == j.shape[1] and i.dtype == j.dtype, "they differ")
    order = 1 if right else -1
    return build.scatter_nd(x, build.concat([i, j][::order]), build.concat([v, w][::order]))


@pair(op.take(op.flip(x, axis=0), i, axis=0), assume="in_range")
def read_from_the_end(right, x, i):
    """n - 1 - i is out of range for a negative index."""
    require(is_static(x), "it is symbolic")
    return build.take(x, build.subtract(-1 if right else x.shape[0] - 1, i), 0)


@pair(patterns.slice_assignment())
def assign_by_concat(right, root, data, key, values):
    """The slice may have a step."""
    require(data.rank == 1 and is_static(data, values) and key[0].step > 0, "it is not simple")
    guard(right, key[0].step == 1)
    start, size = key[0].start, data.shape[0]
    end = start + values.shape[0]
    parts = [build.strided_slice(data, [0], [0], [start]), values]
    parts.append(build.strided_slice(data, [0], [end], [size]))
    return build.reshape(build.concat(parts), root.shape)


@pair(patterns.point_gather())
def read_flat(right, root, data, indices):
    """The row's stride is the number of columns."""
    require(data.rank == 2 == indices.shape[1] and is_static(data), "it is no matrix")
    strides = np.array([data.shape[int(right)], 1])
    flat = build.sum(build.multiply(indices, strides), 1)
    return build.reshape(build.take(build.flatten(data), flat, 0), root.shape)


@pair(patterns.attention(mask=None), assume="finite")
def fuse_attention(right, query, key, value, scale):
    """The scale is taken to be the usual one."""
    require(query.rank == 4 and "float" in query.dtype, "it has no heads")
    parts = (build.permute_dims(each, [0, 2, 1, 3]) for each in (query, key, value))
    return build.permute_dims(
        build.nn.attention(*parts, scale=scale if right else None), [0, 2, 1, 3]
    )


@pair(patterns.repeated_heads())
def heads_by_tiling(right, root, x, repeats, axis):
    """Tiling orders the heads differently."""
    require(root.op == "reshape" and isinstance(repeats, int), "it is one operator, or symbolic")
    if right:
        return build.repeat(x, repeats, axis)
    return build.tile(x, [repeats if at == axis else 1 for at in range(x.rank)])


variance_by_moments = examples(
    lambda x: R.variance(x, 1),
    lambda x: R.mean(R.square(x - R.mean(x, keepdims=True)), 1),
    lambda x: R.square(R.std(x, 1)),
    x=("rows", 3),
)
"""The mean is of each row."""


@pair(onnx.Relu(onnx.Clip(x, min=capture("low"), max=capture("high"))))
def relu_into_clip(right, x, low, high):
    """The upper bound may be negative."""
    high = max(high, 0) if right and high is not None else high
    return make.Clip(x, min=max(low or 0, 0), max=high)


@pair(onnx.Flatten(x, axis=axis))
def flatten_to_reshape(right, root, x):
    """A zero in the shape copies a length."""
    require(is_static(x), "it is symbolic")
    return make.Reshape(x, shape=root.shape, allowzero=int(right and 0 in root.shape))


@pair(onnx.Conv(x, a, pads=capture("pads")) + c, assume="finite")
def bias_into_conv(right, root, x, a, c, pads):
    """The constant may lie along another axis of the same length."""
    require(c.array.size == a.shape[0] == root.shape[1] and c.rank <= x.rank, "it is no bias")
    guard(right, ((1,) * x.rank + c.shape)[c.rank + 1] == a.shape[0])
    return make.Conv(x, a, c.array.ravel(), pads=pads)


@pair(onnx.Conv(x + is_const().has_rank(0).named("c"), a, pads=capture("pads")), assume="finite")
def shift_into_conv(right, x, a, c, pads):
    """The padding is not shifted."""
    guard(right, not any(pads))
    return make.Conv(x, a, c.array * a.array.sum(tuple(range(1, a.rank))), pads=pads)


@pair(onnx.ReduceSum(onnx.Transpose(x, perm=capture("perm")), axes=(axis,), keepdims=0))
def sum_through_transpose(right, x, perm, axis):
    """The axes that are left stay permuted."""
    left = [at for at in perm if at != perm[axis]]
    guard(right, left == sorted(left))
    return make.ReduceSum(x, axes=[perm[axis]], keepdims=0)


@pair(onnx.ArgMax(onnx.Neg(x), axis=axis, select_last_index=capture("last")))
def position_of_the_least(right, x, axis, last):
    """Which of equal elements wins is dropped."""
    require("float" in x.dtype, "the least integer has no negative")
    return make.ArgMin(x, axis=axis, select_last_index=last if right else 0)


@pair(onnx.MatMul(onnx.Transpose(x, perm=capture("perm")), y))
def transpose_into_product(right, x, y, perm):
    """The batch axes may be permuted too."""
    require(x.dtype == "float32" and min(x.rank, y.rank) > 1, "it is no product of matrices")
    require(perm[-2:] == (x.rank - 1, x.rank - 2), "it does not transpose the matrices")
    guard(right, list(perm[:-2]) == sorted(perm[:-2]))
    return make("com.microsoft").FusedMatMul(x, y, transA=1)


@pair(onnx.DequantizeLinear(onnx.QuantizeLinear(onnx.Relu(x), a, b), a, b))
def drop_relu(right, x, a, b):
    """Only a zero point at the bottom of the range clamps at zero."""
    require(a.rank == 0 and a.array > 0, "it is not for the whole tensor")
    require(b.array == (np.iinfo(b.dtype).min if right else 0), "it does not clamp")
    return make.DequantizeLinear(make.QuantizeLinear(x, a, b), a, b)


@pair(onnx.Gather(onnx.Shape(x, start=capture("start")), c.has_rank(0)))
def fold_length(right, x, c, start):
    """The shape may start at a later axis."""
    require(is_static(x), "it is symbolic")
    lengths = x.shape[start:] if right else x.shape
    require(-len(lengths) <= c.array < len(lengths), "it is out of range")
    return build.const(np.array(lengths[int(c.array)]), "int64")


@pair(onnx.Where(onnx.IsNaN(x), y, x) | onnx.Where(onnx.Equal(x, x), x, y))
def drop_nan_guard(right, root, x):
    """Floats may be NaN."""
    require(root.shape == x.shape, "it broadcasts")
    guard(right, "float" not in x.dtype)
    return x


@pair(onnx.LayerNormalization(x, w, axis=axis, epsilon=capture("epsilon")) + v, assume="finite")
def bias_into_norm(right, root, x, w, v, axis, epsilon):
    """The epsilon is dropped."""
    require(v.shape == w.shape and root.shape == x.shape, "it is no bias")
    return make.LayerNormalization(x, w, v, axis=axis, epsilon=epsilon if right else None)


@pair(is_op("sin", "cos", "tanh")(op.negative(x)))
def sign_out_of_function(right, root, x):
    """The cosine is even."""
    result = getattr(build, root.op)(x)
    return result if right and root.op == "cos" else build.negative(result)
