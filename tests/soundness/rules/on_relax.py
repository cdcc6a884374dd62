"""Mistakes of the kinds that compilers have made, on Relax's operators and on gathers and scatters.

Each docstring says what the wrong rule overlooks. The labels are model-labelled.
"""

import math

import numpy as np
from tvm.relax import op as R

from regraft import patterns
from regraft.graph.attributes import normalised
from regraft.matcher import build, by_example, capture, is_const, op, require, rest, together
from tests.soundness.rules.pairs import Pair, guard, pair

x, y, z, w, i, j, v = map(capture, "xyzwijv")
a, b, c = (is_const().named(name) for name in "abc")
axis = capture("axis")


def is_static(*values):
    return all(isinstance(size, int) for value in values for size in value.shape)


def is_integer(value):
    return "int" in value.dtype


@pair(x * 1)
def times_one(right, root, x):
    """The constant may broadcast."""
    guard(right, root.shape == x.shape)
    return x


@pair(x * 0)
def times_zero(right, root, x):
    """Infinity times zero is NaN."""
    guard(right, is_integer(x))
    return build.zeros(root.shape, root.dtype)


@pair(x + 0, exact=True)
def plus_zero(right, root, x):
    """-0.0 + 0.0 is 0.0."""
    require(root.shape == x.shape, "it broadcasts")
    guard(right, is_integer(x))
    return x


@pair(x + is_const(0, atol=1e-8).named("c"))
def plus_nearly_zero(right, root, x, c):
    """An epsilon is not zero."""
    require(root.shape == x.shape, "it broadcasts")
    guard(right, not c.array.any())
    return x


@pair(op.equal(x, x))
def equals_itself(right, root, x):
    """NaN does not."""
    guard(right, "float" not in x.dtype)
    return build.ones(root.shape, "bool")


@pair(op.logical_not(op.less(x, y)))
def not_less(right, x, y):
    """NaN is neither less nor greater."""
    guard(right, is_integer(x))
    return build.greater_equal(x, y)


@pair(op.where(op.greater(x, y), x, y))
def select_to_maximum(right, x, y):
    """A maximum keeps a NaN on either side."""
    guard(right, is_integer(x))
    return build.maximum(x, y)


@pair(op.less(x + a, b))
def move_constant_across_comparison(right, x, a, b):
    """The sum may wrap round."""
    require(is_integer(x), "floats round")
    guard(right, not a.array.any())
    return build.less(x, build.subtract(b, a))


@pair(x / 4)
def divide_by_shifting(right, root, x):
    """A shift rounds down, and a division towards zero."""
    require(is_integer(x) and root.shape == x.shape, "it is no shift")
    guard(right, x.dtype.startswith("u"))
    return build.right_shift(x, 2)


@pair(op.abs(x) * op.sign(x))
def magnitude_times_sign(right, x):
    """This one only negates the wrong half."""
    return x if right else build.abs(x)


@pair(op.astype(op.astype(x, dtype=capture("via")), dtype=capture("to")))
def merge_casts(right, x, via, to):
    """The first cast may lose something."""
    require("float" in x.dtype and "float" in via and "float" in to, "only floats")
    guard(right, np.can_cast(x.dtype, via))
    return build.astype(x, to)


@pair(op.astype(op.astype(x, dtype="float32"), dtype=capture("to")))
def integer_through_float(right, x, to):
    """A float32 holds only 24 bits."""
    require(is_integer(x) and to == x.dtype, "it is no round trip")
    guard(right, np.dtype(to).itemsize < 4)
    return x


@pair(op.round(x.has_dtype("float32")))
def round_by_floor(right, x):
    """Halves round to even."""
    nearest = build.floor(build.add(x, 0.5))
    is_odd = build.equal(build.floor_mod(nearest, 2), 1)
    is_half = build.equal(build.subtract(nearest, x), 0.5)
    to_even = build.where(build.logical_and(is_odd, is_half), build.subtract(nearest, 1), nearest)
    return to_even if right else nearest


@pair(op.sqrt(x * x))
def root_of_square(right, x):
    """The root is never negative."""
    return build.abs(x) if right else x


@pair(op.power(op.power(x, a), b))
def merge_powers(right, x, a, b):
    """(x ** 2) ** 0.5 is not x."""
    guard(right, all(np.isin(each.array, (1, 2, 3)).all() for each in (a, b)))
    return build.power(x, build.multiply(a, b))


@pair(op.maximum(op.minimum(x, b), a))
def bounds_to_clip(right, x, a, b):
    """Where the bounds cross, a clip gives the upper one."""
    require(a.shape == b.shape == () and "float" in x.dtype, "they are no scalars")
    guard(right, a.array <= b.array)
    return build.clip(x, a.array.item(), b.array.item())


@pair(op.nn.relu(op.clip(x, capture("low"), capture("high"))))
def relu_into_clip(right, x, low, high):
    """The upper bound may be negative."""
    low, high = low.leaf.value, high.leaf.value
    return build.clip(x, max(low, 0), max(high, 0) if right else high)


@pair(op.max(x * c, axis=axis))
def scale_after_maximum(right, x, c, axis):
    """A negative factor makes it a minimum."""
    require(c.shape == () and "float" in x.dtype and c.array != 0, "it is no scale")
    guard(right, c.array > 0)
    return build.multiply(build.max(x, axis), c)


@pair(op.permute_dims(op.permute_dims(x, axes=capture("inner")), axes=capture("outer")))
def merge_transposes(right, x, inner, outer):
    """The permutations compose in the other order."""
    first, second = (inner, outer) if right else (outer, inner)
    return build.permute_dims(x, [first[at] for at in second])


@pair(op.permute_dims(x, axes=capture("p")) + op.permute_dims(y, axes=capture("q")))
def transpose_after_sum(right, x, y, p, q):
    """The permutations may differ where the shapes do not."""
    require(x.shape == y.shape, "they broadcast")
    guard(right, p == q)
    return build.permute_dims(build.add(x, y), p)


@pair(op.permute_dims(x, axes=(1, 0)) @ op.permute_dims(y, axes=(1, 0)))
def transpose_after_product(right, x, y):
    """The factors change places."""
    require(x.shape == y.shape and x.shape[0] == x.shape[1], "they are not square")
    return build.permute_dims(build.matmul(y, x) if right else build.matmul(x, y))


@pair(op.permute_dims(x, axes=capture("axes")))
def transpose_to_reshape(right, root, x, axes):
    """Equal shapes do not make it a reshape."""
    moved = [at for at in axes if x.shape[at] != 1]
    require(moved == sorted(moved) if right else root.shape == x.shape, "it moves elements")
    require(0 not in x.shape, "it is empty")
    return build.reshape(x, root.shape)


@pair(op.sum(op.sum(x, axis=capture("inner")), axis=capture("outer")))
def merge_sums(right, x, inner, outer):
    """The first sum renumbers the axes."""
    left = [at for at in range(x.rank) if at not in inner]
    require(right or set(inner).isdisjoint(outer), "an axis is repeated")
    return build.sum(x, sorted([*inner, *(left[at] if right else at for at in outer)]))


@pair(op.mean(x, axis=(axis,)))
def mean_by_sum(right, x, axis):
    """It divides by the length of the wrong axis, if both are symbolic."""
    require("float" in x.dtype and not any(isinstance(n, int) for n in x.shape), "it is static")
    return build.divide(build.sum(x, axis), x.shape[axis if right else -1])


@pair(op.mean(op.broadcast_to(x.has_shape(1), ("n",))))
def mean_of_copies(right, x, n):
    """There may be no copies."""
    require("float" in x.dtype, "a sum of integers may wrap round")
    guard(right, isinstance(n, int) and n > 0)
    return build.reshape(x, ())


@pair(op.strided_slice(x, axes=(axis,), strides=capture("step")).ignoring("begin", "end"))
def drop_whole_slice(right, root, x, axis, step):
    """A slice of the whole axis may run backwards."""
    require(root.shape == x.shape, "it takes a part")
    guard(right, step == (1,))
    return x


def sliced(of, name):
    bounds = {"begin": (capture(f"{name}_begin"),), "end": (capture(f"{name}_end"),)}
    return op.strided_slice(of, axes=(axis,), **bounds)


@pair(sliced(sliced(x, "inner"), "outer"))
def merge_slices(right, x, axis, inner_begin, inner_end, outer_begin, outer_end):
    """The second slice starts where the first did."""
    require(is_static(x) and outer_begin < outer_end, "it is symbolic or empty")
    offset = inner_begin if right else 0
    return build.strided_slice(x, [axis], [offset + outer_begin], [offset + outer_end])


@pair(op.concat([sliced(x, "first"), sliced(x, "second")], axis=axis))
def join_slices(right, root, x, first_begin, first_end, second_begin):
    """The slices may be out of order, or overlap."""
    require(is_static(x) and root.shape == x.shape, "it is not all of x")
    guard(right, first_begin == 0 and first_end == second_begin)
    return x


@pair(op.concat([op.concat([rest("inner")], axis=capture("other")), rest("more")], axis=axis))
def flatten_concats(right, inner, more, axis, other):
    """The inner one may join along another axis."""
    guard(right, axis == other)
    return build.concat([*inner, *more], axis)


@pair(op.nn.softmax(op.permute_dims(x, axes=capture("axes")), axis=axis))
def softmax_before_transpose(right, x, axes, axis):
    """The axis maps through the permutation, not through its inverse."""
    return build.permute_dims(build.nn.softmax(x, axes[axis] if right else axes.index(axis)), axes)


@pair(op.nn.softmax(x, axis=axis))
def spell_out_softmax(right, x, axis):
    """Without the maximum taken off, it overflows."""
    require(is_static(x) and x.shape[axis] > 0, "the axis may be empty")
    powers = build.exp(build.subtract(x, build.max(x, axis, True)) if right else x)
    return build.divide(powers, build.sum(powers, axis, True))


padded = op.nn.pad(x, pad_width=capture("widths"), pad_value=capture("value"))


@pair(op.nn.conv2d(padded, w, padding=capture("padding"), strides=capture("strides")))
def pad_into_convolution(right, x, w, widths, value, padding, strides):
    """A convolution pads with zeros only."""
    require(not any(widths[:4]), "it pads the batch or the channels")
    guard(right, value == 0)
    more = widths[4], widths[6], widths[5], widths[7]
    return build.nn.conv2d(x, w, strides, tuple(map(sum, zip(padding, more, strict=True))))


@pair(op.nn.max_pool2d(padded, pool_size=capture("size")))
def pad_into_pool(right, x, widths, value, size):
    """A pool pads with minus infinity."""
    require(not any(widths[:4]) and max(widths) < min(size), "a window may be all padding")
    require(value == (-math.inf if right else 0), "it pads with something else")
    return build.nn.max_pool2d(x, size, padding=(widths[4], widths[6], widths[5], widths[7]))


@pair(op.nn.conv2d(x, a, groups=capture("groups")) * c, assume="finite")
def scale_into_convolution(right, root, x, a, c, groups):
    """A vector scales the last axis, not the channels."""
    require(c.array.size == a.shape[0] and c.rank <= 4, "it is not one number for each channel")
    guard(right, c.shape[-3:] == (a.shape[0], 1, 1))
    return build.nn.conv2d(
        x, build.const(a.array * c.array.reshape(-1, 1, 1, 1), x.dtype), groups=groups
    )


@pair(together(x @ w.has_rank(2), x @ v.has_rank(2)))
def merge_products(right, x, w, v):
    """The halves change places, which shows only if they are of one size."""
    require(is_static(w, v) and w.shape == v.shape and w.shape[1] > 0, "they differ")
    both = build.split(build.matmul(x, build.concat([w, v], 1)), 2, -1)
    return [build.tuple_item(both, at) for at in ((0, 1) if right else (1, 0))]


@pair(op.nn.relu(op.add(x, y).named("total")))
def rectify_in_place(right, root, total):
    """Others may read the sum."""
    guard(right, len(total.users) == 1)
    require(total.op == "add", "it is done")
    rectified = build.maximum(total, 0)
    return {root: rectified, total: rectified}


@pair(op.take(op.take(x, i.has_rank(1), axis=0), j, axis=0))
def compose_reads(right, x, i, j):
    """The indices compose in the other order."""
    require(i.shape == j.shape and i.dtype == j.dtype, "they differ")
    return build.take(x, build.take(i, j) if right else build.take(j, i), 0)


@pair(op.take(op.concat([x, y]), i, axis=0))
def read_from_either(right, x, y, i):
    """An index may count from the end."""
    require(is_static(x, y) and x.rank == 1 and 0 not in x.shape + y.shape, "it is not simple")
    size = x.shape[0]
    if right:
        i = build.where(build.less(i, 0), build.add(i, size + y.shape[0]), i)
    is_first = build.less(i, size)
    first = build.take(x, build.where(is_first, i, 0), 0)
    second = build.take(y, build.where(is_first, 0, build.subtract(i, size)), 0)
    if right:  # The wrap above must not be followed by a second one.
        first = build.take(x, build.where(build.less(i, 0), size, build.where(is_first, i, 0)), 0)
    return build.where(is_first, first, second)


@pair(op.take(x, i.has_rank(1), axis=0))
def read_without_check(right, x, i):
    """An index that is out of range has to raise."""
    if right:
        return build.index_tensor(x, [i])
    return build.take(x, i, 0, mode="wrap")


@pair(op.gather_nd(op.scatter_nd(x, i, v), i), assume="in_range")
def read_what_was_written(right, i, v):
    """An index may occur twice."""
    guard(right, is_static(i) and math.prod(i.shape[:-1]) == 1)
    return v


@pair(op.scatter_nd(x, i, op.gather_nd(x, i) + v))
def add_in_place(right, root, x, i, v):
    """`x[i] += v` counts a repeated index once."""
    require(v.shape == root.operands[2].shape, "it broadcasts")
    guard(right, is_static(i) and math.prod(i.shape[:-1]) == 1)
    return build.scatter_nd(x, i, v, "add")


@pair(op.scatter_nd(x.has_rank(2), is_const().named("i"), v, reduction=capture("how")))
def overwrite_all(right, x, i, v, how):
    """The write may be a reduction."""
    require(i.array.tolist() == [[at] for at in range(len(i.array))] if i.rank == 2 else False, "")
    require(v.shape == x.shape, "it writes a part")
    guard(right, how == "update")
    return v


@pair(op.scatter_elements(x, i, v, axis=0))
def elements_to_rows(right, x, i, v):
    """The rows of the indices need not be uniform."""
    require(is_static(i) and x.rank == 2 and i.shape[1] == x.shape[1] != 0, "they are no rows")
    guard(right, i.shape[1] == 1)
    return build.scatter_nd(x, build.strided_slice(i, [1], [0], [1]), v)


@pair(op.gather(x))
def read_by_take(right, root):
    """The other axes may be sliced."""
    read = patterns.indexing(root)
    require(read.indexed_axes == [0] and 0 not in root.shape, "it is no read of rows")
    guard(right, all(map(read.is_whole, range(1, len(read.key)))))
    return build.reshape(build.take(read.data, read.key[0], 0), root.shape)


@pair(op.scatter(x))
def write_by_adding(right, root):
    """Only a scatter that adds can start from zeros."""
    write = patterns.indexing(root)
    require(write.indexed_axes == [0] and len(write.key) == 1, "it is no write into a vector")
    guard(right, write.reduction == "add")
    rows = build.expand_dims(write.key[0], 1)
    sums = build.scatter_nd(build.zeros_like(write.data), rows, write.values, "add")
    return build.reshape(build.add(write.data, sums), root.shape)


@pair(patterns.cache_write(positions=capture("position").has_shape(1)))
def write_by_mask(right, root, cache, position, values, axis):
    """The mask lies along the wrong axis, which shows only if the cache is square."""
    require(cache.rank == 2 and cache.shape[0] == cache.shape[1], "it is not square")
    mask = build.equal(build.arange(0, cache.shape[axis], 1, "int64"), position)
    mask = build.expand_dims(mask, 1 - axis if right else 1)
    return build.reshape(build.where(mask, values, cache), root.shape)


@pair(patterns.rms_norm())
def fuse_rms_norm(right, root, x, weight, epsilon):
    """The epsilon is dropped."""
    require(root.op != "nn.rms_norm" and "float" in x.dtype, "it is fused, or not of floats")
    return build.nn.rms_norm(x, weight, -1, epsilon if right else 1e-5)


@pair(patterns.gelu())
def fuse_gelu(right, root, x):
    """The approximation is another function."""
    require(root.op != "nn.gelu", "it is fused")
    return build.nn.gelu(x) if right else build.nn.gelu_tanh(x)


@pair(op.flip(op.strided_slice(x).ignoring("axes", "begin", "end").named("part"), axis=axis))
def flip_before_slice(right, x, part, axis):
    """The slice may be on the axis that is flipped."""
    guard(right, axis not in normalised(part, "axes"))
    bounds = (list(part.attrs[name]) for name in ("axes", "begin", "end"))
    return build.strided_slice(build.flip(x, axis), *bounds)


def examples(before, wrong, right, options=(), **params):
    rules = (by_example(before, after, **params) for after in (wrong, right))
    return Pair(*rules, dict(options))


sum_of_rows = examples(
    lambda x: R.sum(R.permute_dims(x), 0),
    lambda x: R.sum(x, 0),
    lambda x: R.sum(x, 1),
    x=("n", "n"),
)
"""The axis moves with the transpose."""

common_factor = examples(
    lambda x, y, z: x * z - y * z,
    lambda x, y, z: (y - x) * z,
    lambda x, y, z: (x - y) * z,
    {"assume": "finite"},
    **dict.fromkeys("xyz", ("n", 4)),
)
"""The difference changes its sign."""

exp_of_log = examples(
    lambda x: R.exp(R.log(x)),
    R.abs,
    lambda x: R.square(R.sqrt(x)),
    x=("rows", "columns"),
)
"""A negative number has no logarithm."""
