"""A call that a body would get wrong is left to TVM."""

import pytest
from tvm import relax, tirx
from tvm.relax import op as R

from regraft.describing.dense import computation_of
from regraft.matcher.search import graphs_of
from tests.dense.support import on_a_device
from tests.support import const, emit, module, stated

nn = R.nn
N, M = tirx.Var("n", "int64"), tirx.Var("m", "int64")
ROWS, IMAGE, ROW = (4, 6), (1, 4, 4, 4), (6,)
INTEGERS, BOOLS = (ROWS, "int32"), (ROWS, "bool")


def typed(dtype, shape=IMAGE):
    return shape, dtype


def promised(call, *shape):
    """`call`, in a graph that says more of its result than TVM can infer."""
    return stated(call, relax.TensorType(shape, "float32"))


def einsum(operands, equation):
    return R.einsum(emit(relax.Tuple(operands)), equation)


LEFT = {
    "no elements": (lambda x: R.zeros_like(x), (0, 3)),
    "an empty operand": (lambda x: R.sum(x, 0), (0, 3)),
    "a narrow result": (lambda x: R.astype(x, "float8_e4m3fn"), ROWS),
    "a narrow operand": (lambda x: R.astype(x, "float32"), typed("float8_e4m3fn")),
    "another device": (R.exp, on_a_device(ROWS)),
    "sizes that may broadcast": (lambda x, y: promised(x + y, N), (N,), (M,)),
    "a cast that would round twice": (lambda x: R.astype(x, "float16"), typed("float64")),
    "a clip of narrow integers": (lambda x: R.clip(x, -(2**40), 1), INTEGERS),
    "a clip of integers by fractions": (lambda x: R.clip(x, 0.5, 1.5), typed("int64")),
    "a clip by a computed bound": (lambda x: R.clip(x, 0.0, N.astype("float32")), (N,)),
    "a range from a fraction": (lambda x: R.arange(0.5, 4, 1, "float32"), ROWS),
    "a range in fractions": (lambda x: R.arange(0, 4, 0.5, "float32"), ROWS),
    "a range of bools": (lambda x: R.arange(0, 2, 1, "bool"), ROWS),
    "a join of a tuple that is computed": (lambda x: R.concat(emit(R.split(x, 2)), 1), ROWS),
    "a join of a tuple that is given": (R.concat, relax.TupleType([relax.TensorType(ROWS)] * 2)),
    "a join of many": (lambda x: R.concat([x] * 17), ROWS),
    "parts that may differ": (lambda x, y: promised(R.concat([x, y]), 4, N), (2, N), (2, M)),
    "a reflection beyond the axis": (lambda x: nn.pad(x, [99] * 4, "reflect"), ROWS),
    "another type than its operands give": (lambda x: promised(x + x, *ROWS), INTEGERS),
    "a softmax of integers": (lambda x: stated(nn.softmax(x), x.ty), INTEGERS),
    "a softmax of a scalar": (lambda x: stated(nn.softmax(x), x.ty), ()),
    "a product of bools": (lambda x: R.matmul(x, R.permute_dims(x)), BOOLS),
    "floats summed as integers": (lambda x: R.matmul(x, x, "int32"), (4, 4)),
    "depths that may differ": (R.matmul, (4, N), (M, 4)),
    "batches that may broadcast": (
        lambda x, y: promised(R.matmul(x, y), N, 4, 4),
        (N, 4, 4),
        (M, 4, 4),
    ),
    "channels last": (lambda x, w: nn.conv2d(x, w, data_layout="NHWC"), IMAGE, (4, 4, 1, 1)),
    "channels that may differ": (nn.conv2d, (1, N, 4, 4), (4, 4, 1, 1)),
    "maxima, channels last": (lambda x: nn.max_pool2d(x, 2, layout="NHWC"), IMAGE),
    "maxima of bools": (lambda x: nn.max_pool2d(x, 2), typed("bool")),
    "means, channels last": (lambda x: nn.avg_pool2d(x, 2, layout="NHWC"), IMAGE),
    "means of integers": (lambda x: nn.avg_pool2d(x, 2), typed("int32")),
    "dilated means": (lambda x: nn.avg_pool2d(x, 2, dilation=2), IMAGE),
    "adaptive, channels last": (lambda x: nn.adaptive_avg_pool2d(x, 2, "NHWC"), IMAGE),
    "adaptive means of integers": (lambda x: nn.adaptive_avg_pool2d(x, 2), typed("int32")),
    "windows of an image that may be empty": (lambda x: nn.adaptive_avg_pool2d(x, 3), (1, 1, N, 4)),
    "the mean of integers": (R.mean, INTEGERS),
    "the sum of bools": (R.sum, BOOLS),
    "a gain that may not fit": (lambda x, w: promised(nn.rms_norm(x, w, -1), *ROWS), ROWS, (N,)),
    "axes out of order": (lambda x: nn.rms_norm(x, x, [1, 0]), (4, 4)),
    "no centring": (lambda x, w: nn.layer_norm(x, w, w, [-1], center=False), ROWS, ROW),
    "no scaling": (lambda x, w: nn.layer_norm(x, w, w, [-1], scale=False), ROWS, ROW),
    "a clip of narrow integers by a size": (lambda x: R.clip(x, 0, N), ((N,), "int32")),
    "a shift of floats": (lambda x: promised(R.left_shift(x, x), *ROWS), ROWS),
    "an activation of integers": (lambda x: stated(nn.selu(x), x.ty), INTEGERS),
    "logarithms of two types": (
        lambda x, y: promised(R.log_add_exp(x, y), *ROWS),
        ROWS,
        typed("float64", ROWS),
    ),
    "a matrix of slopes": (lambda x: promised(nn.prelu(x, x, 1), 1, 1), (1, 1)),
    "slopes that may not fit": (lambda x, w: promised(nn.prelu(x, w, 1), *ROWS), ROWS, (N,)),
    "the variance of integers": (R.variance, INTEGERS),
    "a norm along its own channels": (
        lambda x, w: promised(nn.instance_norm(x, w, w, 1, [1, 2]), *IMAGE),
        IMAGE,
        (4,),
    ),
    "padding of an unknown mode": (lambda x: promised(nn.pad(x, [1] * 4, "edge"), 6, 8), ROWS),
    "a reflection that cuts": (lambda x: nn.pad(x, [0, 0, -1, 2], "reflect"), ROWS),
    "one-hot rows of floats": (lambda x: promised(R.one_hot(x, 1.0, 0.0, 3), 6, 3), ROW),
    "a symbolic number of windows": (
        lambda x, y: promised(nn.adaptive_avg_pool1d(x, 3), 1, 1, N),
        (1, 1, 7),
        (N,),
    ),
    "the position of a true": (R.argmax, BOOLS),
    "a running sum of bools": (lambda x: R.cumsum(x, 0, "bool"), BOOLS),
    "a running sum of a scalar": (R.cumsum, ()),
    "an einsum of bools": (lambda x: R.einsum([x, x], "ij,ij->i"), BOOLS),
    "an einsum of two types": (
        lambda x, y: promised(einsum([x, y], "ij,ij->i"), 4),
        ROWS,
        typed("float64", ROWS),
    ),
    "too few labels": (lambda x: promised(einsum([x], "i->i"), 4), ROWS),
    "too few terms": (lambda x: promised(einsum([x, x], "ij->i"), 4), ROWS),
    "labels of sizes that may differ": (
        lambda x, y: promised(einsum([x, y], "ij,ij->i"), 4),
        (4, N),
        (4, M),
    ),
    "an einsum of a tuple that is computed": (
        lambda x: promised(R.einsum(emit(R.split(x, 2, 1)), "ij->i"), 4),
        ROWS,
    ),
}


def description(body, *types):
    mod = module(body, **{f"x{at}": each for at, each in enumerate(types)})
    [(_, graph)] = graphs_of(mod)
    return computation_of(graph.result.operands[0])


@pytest.mark.parametrize("name", LEFT)
def test_it_has_no_description(name):
    assert description(*LEFT[name]) is None


def test_a_clip_by_a_size_has_one_in_int64():
    assert description(lambda x: R.clip(x, 0, N), ((N,), "int64")) is not None


def test_a_clip_by_numbers_has_one_in_a_type_that_holds_them():
    assert description(lambda x: R.clip(x, -9, 9), INTEGERS) is not None


def test_a_usual_call_has_one():
    assert str(description(lambda x: x * const(2, "float32"), ROWS)).startswith("multiply(x0.flat")
