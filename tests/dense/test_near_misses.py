"""Where the rules on dense operators, and the search for attention, have to stop."""

import math

import numpy as np
import pytest
from tvm import relax, tirx
from tvm.relax import op as R
from tvm.target import Target

import regraft
from regraft.matcher.search import graphs_of
from regraft.rewrites.journal import recording
from regraft.rewrites.masked_keys import attentions_in
from tests.dense.support import kernels_of, on_a_device
from tests.support import const, emit, floats, module, stated

N = tirx.Var("n", "int64")
KEYS = 128
VAGUE = relax.TensorType(ndim=2, dtype="float32")


def number(value, dtype="float32"):
    return const(value, dtype)


def fired(body, target="cpu", **types):
    with recording() as journal:
        regraft.Lower(target, dense=True)(module(body, **types))
    return journal.fired


TABLE = number(floats(4))


@pytest.mark.parametrize(
    ("body", "count"),
    [
        (lambda x, y: R.exp(TABLE), 1),
        (lambda x, y: R.concat([TABLE, y]), 0),
        (lambda x, y: R.sum(R.broadcast_to(number([1]), (N,))), 0),
        (lambda x, y: R.take(TABLE, const([3, 0, 4]), 0), 0),
    ],
    ids=["constants", "an input among them", "a symbolic size", "a bad index"],
)
def test_what_is_folded(body, count):
    assert fired(body, x=(N,), y=(1,))["fold_constants"] == count


@pytest.mark.parametrize(("rows", "count"), [(5, 1), (N, 0)])
def test_a_read_is_not_moved_out_of_a_loop_that_may_be_empty(rows, count):
    def body(x, y, i):
        return R.exp(R.broadcast_to(R.take(x, i, 0), y.ty.shape))

    assert fired(body, x=(9,), y=(rows, 64), i=((64,), "int64"))["compute_once"] == count


def test_a_reshape_needs_no_kernel():
    assert not fired(lambda x: R.reshape(x, (24,)), x=(4, 6))["lift_dense"]


def hidden(scores, seen, fill=-math.inf):
    return R.where(seen, scores, number(fill))


def attentions(weights, mask=(KEYS, KEYS), values=(KEYS, 8)):
    def body(q, k, v, seen, bias):
        return R.matmul(weights(emit(R.matmul(q, k)), seen, bias), v)

    seen = ((KEYS, KEYS), "bool")
    mod = module(body, q=(KEYS, 8), k=(8, KEYS), v=values, seen=seen, bias=mask)
    [(_, graph)] = graphs_of(mod)
    return list(attentions_in(graph))


softmax = R.nn.softmax
ZERO = number(0)

NOT_SKIPPED = {
    "another axis": lambda s, seen, _: softmax(hidden(s, seen), 0),
    "weights that are not zero there": lambda s, seen, _: R.exp(softmax(hidden(s, seen))),
    "a fill that shows": lambda s, seen, _: softmax(hidden(s, seen, -5)),
    "a mask that is scaled away": lambda s, seen, bias: softmax(hidden(s, seen) * bias),
    "a mask that is not scaled alone": lambda s, seen, _: softmax(R.abs(hidden(s, seen))),
    "scores that are added to scores": lambda s, seen, _: softmax(hidden(s, seen) + s),
    "scores that are doubled": lambda s, seen, _: softmax((x := emit(hidden(s, seen))) + x),
    "scores that pass through float16": lambda s, seen, _: softmax(
        R.astype(R.astype(hidden(s, seen), "float16"), "float32")
    ),
    "keys that are regrouped": lambda s, seen, _: R.reshape(
        softmax(R.reshape(hidden(s, seen), (KEYS // 2, 2 * KEYS))), (KEYS, KEYS)
    ),
}


def test_masked_attention_is_found():
    assert attentions(lambda s, seen, _: softmax(hidden(s, seen)))
    assert attentions(lambda s, seen, bias: R.where(seen, ZERO, softmax(s + bias)))


@pytest.mark.parametrize("name", NOT_SKIPPED)
def test_its_keys_are_not_skipped(name):
    assert not attentions(NOT_SKIPPED[name])


def test_weights_that_are_regrouped_or_repeated_are_not_narrowed():
    def regrouped(s, seen, _):
        return R.reshape(softmax(hidden(s, seen)), (2 * KEYS, KEYS // 2))

    def repeated(s, seen, _):
        return R.where(R.stack([seen, seen]), ZERO, softmax(hidden(s, seen)))

    assert not attentions(regrouped, values=(KEYS // 2, 8))
    assert not attentions(repeated)


def test_sizes_that_are_not_known_stop_the_search():
    def stated_sum(s, seen, bias):
        return softmax(stated(hidden(s, seen) + bias, s.ty))

    def stated_view(s, seen, bias):
        return stated(R.astype(softmax(s + bias), "float32"), s.ty)

    for weights in (stated_sum, stated_view, lambda s, _, bias: softmax(s + bias)):
        assert not attentions(weights, mask=VAGUE)


def test_a_long_join_is_cut_into_groups_only_if_its_parts_are_known():
    assert fired(lambda x: R.concat([x] * 17), x=(2, 3))["join_in_groups"]
    assert not fired(lambda x: R.concat([x] * 17), x=VAGUE)["join_in_groups"]

    def of_a_call(x):
        parts = relax.call_pure_packed("parts", *[x] * 17, ty_args=relax.TupleType([x.ty] * 17))
        return R.concat(emit(parts))

    assert not fired(of_a_call, x=(2, 3))["join_in_groups"]


def transposed(weights=None, **options):
    def body(lengths, x, w):
        w = w if weights is None else number(weights)
        return R.nn.conv1d_transpose(x, w, strides=2, **options)

    return body


FILTERS = floats(4, 4, 4)


@pytest.mark.parametrize(
    ("body", "w", "rule"),
    [
        (transposed(FILTERS), (1,), "convolve_by_phase"),
        (transposed(FILTERS, dilation=2), (1,), "scatter_transposed"),
        (transposed(FILTERS, groups=2), (1,), "scatter_transposed"),
        (transposed(FILTERS, data_layout="NWC"), (1,), None),
        (transposed(FILTERS, kernel_layout="OIW"), (1,), None),
        (transposed(), (N + 1, 4, 4), None),
        (transposed(), (4, 4, N), None),
    ],
    ids=[
        "usual",
        "dilated",
        "grouped",
        "channels last",
        "outputs first",
        "symbolic depth",
        "perhaps no taps",
    ],
)
def test_which_rule_takes_a_transposed_convolution(body, w, rule):
    counts = fired(body, lengths=(N,), x=(1, w[0] if len(w) > 1 else 4, 4), w=w)
    assert counts.keys() & {"convolve_by_phase", "scatter_transposed"} == {rule} - {None}


def logarithm(base, dtype="float32"):
    return lambda x: R.astype(R.log(R.astype(x, "float64")) / R.log(number(base, "float64")), dtype)


@pytest.mark.parametrize(
    ("body", "dtype", "count"),
    [
        (logarithm(2), "float32", 1),
        (logarithm(10, "float16"), "float16", 1),
        (logarithm(2), "int64", 0),
        (logarithm(2, "int32"), "float32", 0),
        (logarithm(2.25), "float32", 0),
        (logarithm([2, 10]), "float32", 0),
    ],
    ids=["float32", "float16", "of integers", "to integers", "another base", "several bases"],
)
def test_which_logarithms_are_computed_in_float32(body, dtype, count):
    assert fired(body, x=((3, 2), dtype))["lift_logarithm"] == count


@pytest.mark.parametrize(
    ("base", "x", "count"),
    [(2, (3,), 1), ([[2], [2]], (3,), 0), (2, on_a_device((3,)), 0)],
    ids=["plain", "broadcast", "on another device"],
)
def test_which_powers_of_two_are_lifted(base, x, count):
    assert fired(lambda x: R.power(number(base), x), x=x)["lift_exp2"] == count


@pytest.mark.parametrize(
    ("body", "shape", "count"),
    [
        (lambda x: R.cumsum(x, 1), (4, 6), 0),
        (lambda x: R.cumsum(x, 0), (4, 6), 1),
        (lambda x: R.cumsum(x, 1, exclusive=True), (4, 6), 1),
        (lambda x: R.cumprod(x, 1), (4, 6), 1),
        (lambda x: R.cumsum(x, 1), relax.TensorType(dtype="float32"), 0),
    ],
    ids=["along the rows", "down the columns", "exclusive", "a product", "unknown rank"],
)
def test_which_scans_are_lifted_on_a_gpu(body, shape, count):
    assert fired(body, Target("opencl", host="llvm"), x=shape)["lift_scan"] == count


SIDE = 640  # Smaller weights are computed when the model is built.
WIDE = number(floats(SIDE, SIDE))
NARROW = number(np.arange(SIDE * SIDE).reshape(SIDE, SIDE) % 15, "int8")


def dequantised(function=lambda w: w, weights=NARROW):
    w = emit(R.astype(weights, "float32") * number(floats(SIDE, 1)))
    return emit(function(w / number(floats(SIDE, 1, seed=1))))


def has_a_kernel_on_weights_alone(body):
    kernels = kernels_of(module(body, x=(N, SIDE), y=(N, SIDE, SIDE)))
    return any(operation.shape == (SIDE, SIDE) for operation, _ in kernels)


def test_only_cheap_weights_of_products_are_kept_narrow():
    def products(w, x):
        return relax.Tuple([emit(R.matmul(f(x), w)) for f in (R.abs, R.negative, R.floor, R.ceil)])

    def dear(w):
        return w / (w + w * w)

    assert not has_a_kernel_on_weights_alone(lambda x, y: products(dequantised(dear), x))
    assert has_a_kernel_on_weights_alone(lambda x, y: products(dequantised(R.exp), x))
    assert has_a_kernel_on_weights_alone(lambda x, y: products(dequantised(weights=WIDE), x))
    assert has_a_kernel_on_weights_alone(lambda x, y: y * dequantised(dear))


@pytest.mark.parametrize(("is_indexed", "count"), [(False, 1), (True, 0)])
def test_a_fold_is_not_shared_with_a_kernel_that_checks_an_index(is_indexed, count):
    def body(x, y, i):
        top = R.max(x, 1) + (R.take(y, i, 0) if is_indexed else y)
        return relax.Tuple([emit(top), emit(R.argmax(x, 1))])

    assert fired(body, x=(999, 99), y=(999,), i=((999,), "int64"))["store_together"] == count
