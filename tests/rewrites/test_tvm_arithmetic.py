"""What a rewrite lays bare, TVM's simplifier must not get wrong."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax import op

import regraft
from regraft.rewrites.tvm_repairs.operators import RepairOperators
from tests.rewrites.checks import operators
from tests.support import assert_same, call, compile_stock, const, emit, floats, ints, module, run

SPECIAL = np.array([0.0, -0.0, 1.0, -2.5, np.inf, -np.inf, np.nan], "float32")
LLVM = tvm.target.Target("llvm")


def fused(mod, *arrays):
    return call(compile_stock(mod, LLVM, relax_pipeline=relax.get_default_pipeline(LLVM)), *arrays)


@pytest.fixture(params=["Simplify", "Lower"])
def rewritten(request):
    """Runs a module after one pass and then TVM's own fusing pipeline."""
    stage = regraft.Simplify() if request.param == "Simplify" else regraft.Lower(LLVM)
    return lambda mod, *arrays: fused(stage(mod), *arrays)


def read_from_fill(number, dtype="float32"):
    return op.take(op.broadcast_to(const(number, dtype), (3,)), const(1), axis=0)


def assert_same_signs(got, expected):
    assert_same(got, expected)
    assert_same(np.signbit(got) & (got == 0), np.signbit(expected) & (expected == 0))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_arithmetic_with_a_zero_that_was_read(rewritten, zero):
    def results(space, x, z):
        names = ("add", "subtract", "multiply", "divide")
        return [getattr(space, name)(*pair) for name in names for pair in ((x, z), (z, x))]

    mod = module(lambda x: results(op, x, emit(read_from_fill(zero))), x=SPECIAL)
    expected = results(np, SPECIAL, np.float32(zero))
    assert_same_signs(np.stack(rewritten(mod, SPECIAL)), np.stack(expected))


def test_a_number_that_no_literal_holds(rewritten):
    def body():
        low, wide = read_from_fill(-np.inf), read_from_fill(2**40 + 3, "int64")
        return op.full((2,), low), op.astype(wide, "int32")

    assert_same(rewritten(module(body)), [np.full(2, -np.inf, "float32"), np.int32(3)])


def test_a_tensor_and_a_read_of_all_of_it(rewritten):
    def body(x):
        again = emit(op.take(x, const(range(len(SPECIAL))), axis=0))
        return [op.astype(each(x, again), "float64") for each in (op.subtract, op.equal)]

    is_finite, is_number = np.isfinite(SPECIAL), ~np.isnan(SPECIAL)
    expected = [np.where(is_finite, 0.0, np.nan), is_number.astype("float64")]
    assert_same(rewritten(module(body, x=SPECIAL), SPECIAL), expected)


def test_tensors_of_unknown_shape():
    def body(x, y, rows):
        return op.subtract(x, x), op.subtract(x, y), op.take(rows, const([0]), axis=0)

    vague = relax.TensorType(None, "float32", ndim=1)
    mod = regraft.Simplify()(module(body, x=vague, y=vague, rows=(1,)))
    assert operators(mod) == ["negative", "add", "subtract"]


def test_the_pipeline_shields_a_function_without_any_indexing():
    def body(x, i):
        positive = op.add(op.maximum(i, const(0)), const(2**40))
        return op.multiply(x, const(0, "float32")), op.multiply(positive, const(3**39))

    x, i = np.array([np.nan, 1], "float32"), ints(-3, 6)
    assert_same(run(module(body, x=x, i=i), x, i), [x * 0, (np.maximum(i, 0) + 2**40) * 3**39])


def test_a_fill_that_its_type_cannot_hold():
    mod = module(lambda x: x + op.full((2,), const(7e4, "float32"), "float16"), x=((2,), "float16"))
    assert_same(run(mod, np.zeros(2, "float16"), dense=False), np.full(2, np.inf, "float16"))


def test_harmless_arithmetic_stays_as_it_is():
    def rest(x, y, i):
        two = const(2, "float32")
        return [
            *(op.multiply(x, two), op.subtract(x, y), op.add(x, x), op.full((2,), two)),
            *(op.multiply(x, const([0], "float32")), op.maximum(i, const(0))),
            *(op.multiply(i, const(0)), op.add(i, const(2**40)), op.subtract(i, i)),
            op.subtract(op.reshape(y, (1, -1)), op.reshape(y, (-1, 1))),
            *(op.astype(i, "bool"), op.subtract(y, op.flip(y, 0))),
            op.astype(const(1e300, "float64"), "float64"),
        ]

    def read(x):
        return op.take(x, const(range(len(SPECIAL))), axis=0)

    types = {"x": SPECIAL, "y": SPECIAL, "i": ints(1)}
    mod = module(lambda x, y, i: rest(emit(read(x)), y, i), **types)
    assert tvm_ffi.structural_equal(regraft.Simplify()(mod), module(rest, **types))


@pytest.mark.parametrize("dense", [True, False])
def test_bools_are_compared(dense):
    names = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
    x, y = np.array([[False, False, True, True], [False, True, False, True]])
    mod = module(lambda x, y: [getattr(op, name)(x, y) for name in names], x=x, y=y)
    results = call(regraft.compile(mod, LLVM, dense=dense), x, y)
    assert_same(np.stack(results), np.stack([getattr(np, name)(x, y) for name in names]))


@pytest.mark.parametrize("dense", [True, False])
def test_nan_is_true(dense):
    mod = module(lambda x: op.astype(x, "bool"), x=SPECIAL)
    assert_same(call(regraft.compile(mod, LLVM, dense=dense), SPECIAL), SPECIAL.astype("bool"))


@pytest.mark.parametrize("axes", [(1, 2), (0, 1, 2), (1,)])
def test_a_layer_norm_of_doubles(axes):
    x = floats(2, 3, 4).astype("float64")
    gain = floats(*(x.shape[axis] for axis in axes), seed=1).astype("float64")
    mod = module(lambda x, w: relax.op.nn.layer_norm(x, w, w, axes, 0.25), x=x, w=gain)
    spread = np.expand_dims(gain, [axis for axis in range(3) if axis not in axes])
    normal = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.25)
    np.testing.assert_allclose(run(mod, x, gain, dense=False), (normal + 1) * spread, 1e-12)


@pytest.mark.parametrize(
    ("negate", "dtype", "is_hidden"),
    [
        (op.logical_not, "bool", True),
        (op.bitwise_not, "bool", True),
        (op.bitwise_not, "int32", False),
    ],
)
def test_only_the_negation_of_a_bool_is_hidden(negate, dtype, is_hidden):
    mod = RepairOperators()(module(negate, x=((4,), dtype)))
    assert ("logical_xor" in operators(mod)) == is_hidden
