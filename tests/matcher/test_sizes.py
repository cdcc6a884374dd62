"""Symbolic sizes in users' rules: a condition holds only if it is proved."""

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op as R

import regraft
from regraft.matcher import RuleError, build, by_example, capture, is_const, op, require, rule
from regraft.testing import assert_keeps_values, assert_matches, assert_no_match, module, onnx_model
from tests.support import floats

x = capture("x")
MODULE = module(R.exp, x=("n", "m", 4))
PROGRAMS = {
    op.exp: MODULE,
    op.onnx.Exp: onnx_model(lambda x: build.onnx.Exp(x), x=("n", "m", 4)),
}


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ("n != 0", False),
        ("n", False),
        ("not n == 0", False),
        ("0 not in x.shape", False),
        ("n > 1", False),
        ("1 < n", False),
        ("n <= 128", False),
        ("not n > 128", False),
        ("n != m", False),
        ("x.shape[:1] != x.shape[1:2]", False),
        ("not (n == 0 and m == 0)", False),
        ("n % 2 == 0", False),
        ("n == x.shape[0]", True),
        ("n >= 0", True),
        ("n + 1 != 0", True),
        ("n * m + 4 > 3", True),
        ("2 * n % 2 == 0", True),
        ("4 * n // 2 == n + n", True),
        ("n == 1 or x.shape[2] == 4", True),
        ("x.shape.index(4) is not None", True),
    ],
)
@pytest.mark.parametrize("operator", PROGRAMS, ids=str)
def test_a_condition_holds_only_if_it_is_proved(operator, condition, holds):
    def test(x):
        return eval(condition, {"x": x, "n": x.shape[0], "m": x.shape[1]})

    @rule(operator(x.has_shape("n", "m", 4)))
    def guarded(x, n, m):
        require(eval(condition), "unproved")
        return x

    assert (regraft.why_not(guarded, PROGRAMS[operator]) is None) == holds
    assert bool(regraft.find(operator(x.where(test)), PROGRAMS[operator])) == holds


def test_a_guard_that_returns_is_a_condition_too():
    @rule(op.exp(x))
    def guarded(x):
        return None if x.shape[0] == 0 else x

    assert_no_match(guarded, MODULE, because="it is not known whether n == 0")
    assert not regraft.find(op.exp(x.has_shape(lambda n: n != 0, ...)), MODULE)
    assert_matches(op.exp(x.has_shape(lambda n: n >= 0, ...)), MODULE)


@rule(op.flip(x, axis=1))
def flip_by_slicing(x):
    return build.strided_slice(x, [1], [-1], [-(2**62)], [-1])


@rule(op.strided_slice(op.negative(x), axes=capture("axes"), begin=capture("b"), end=capture("e")))
def slice_first(x, axes, b, e):
    return build.negative(build.strided_slice(x, axes, b, e))


@pytest.mark.parametrize(
    ("own", "body", "reference"),
    [
        (flip_by_slicing, lambda a: R.flip(a, 1) + a, lambda a: a[:, ::-1] + a),
        (
            slice_first,
            lambda a: R.exp(R.strided_slice(R.negative(a), [1], [-1], [2**63 - 1])),
            lambda a: np.exp(-a[:, -1:]),
        ),
    ],
)
def test_a_size_may_be_spelt_in_another_way(own, body, reference):
    mod = module(body, a=(2, "n"))
    assert_keeps_values(own, mod)
    compiled = regraft.Model(mod, rules=own)
    for length in (0, 1, 6):
        np.testing.assert_allclose(compiled(floats(2, length)), reference(floats(2, length)), 1e-6)


@pytest.mark.parametrize("end", [-1, 1000])
def test_another_size_is_still_an_error(end):
    wrong = rule(op.exp(x))(lambda x: build.strided_slice(x, [0], [0], [end]))
    with pytest.raises(RuleError, match="replaced exp"):
        regraft.Rewrite(wrong)(MODULE)


def test_a_fill_of_a_symbolic_shape_is_a_computed_constant():
    def added(fill):
        return module(lambda a: a + fill(a), a=("n", 4))

    zero = op.add(x, is_const(0, computed=True))
    assert_matches(zero, added(lambda a: R.zeros(a.ty.shape, "float32")))
    assert_matches(zero, added(lambda a: R.broadcast_to(relax.const(0.0), a.ty.shape)))
    assert_no_match(zero, added(R.ones_like), because="value is 1.0")


def test_each_size_gets_a_length_of_its_own():
    @rule(op.mean(x, axis=1))
    def by_the_wrong_length(x):
        return build.divide(build.sum(x, 1), x.shape[0])

    with pytest.raises(AssertionError, match="output 0 differs"):
        assert_keeps_values(
            by_the_wrong_length, module(lambda a: R.mean(a, 1), a=("n", "m")), rtol=1e-4
        )


def test_zero_is_a_size_in_the_reshape_of_an_empty_tensor():
    reshape = rule(op.permute_dims(x))(lambda root, x: build.reshape(x, root.shape))
    assert regraft.why_not(reshape, module(R.permute_dims, a=(3, 0))) is None


@pytest.mark.parametrize("rows", ["k*k", "k + 1", "k"])
def test_an_example_takes_a_size_that_is_an_expression(rows):
    as_square = by_example(lambda x: x * x, R.square, x=("rows", 3))
    assert_keeps_values(as_square, module(lambda a, b: (a * a, b), a=(rows, 3), b=("k",)))
