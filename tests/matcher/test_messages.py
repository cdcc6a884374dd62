"""Why a pattern did not match, and what is said of one that is built wrongly."""

import re

import pytest
from tvm.relax import dpl
from tvm.relax import op as R

from regraft.matcher import (
    capture,
    find,
    is_const,
    is_op,
    one_of,
    op,
    repeated,
    require,
    rest,
    rule,
    subset_of,
    together,
    why_not,
    wildcard,
)
from regraft.testing import module

x, y = capture("x"), capture("y")
X = (2, 3, 4, 5)


def test_alternatives_are_listed_together():
    m = op.mean(x)
    pattern = m.has_attr(axis=3) | m.has_attr(axis=(1, 3)) | m.has_attr(axis=(2, -1))
    mod = module(lambda x: R.mean(x, (2, 1)), x=X)
    assert why_not(pattern, mod) == "mean `gv`: axis is (1, 2), wanted one of (3), (1, 3), (2, 3)"


def test_the_closest_of_several_near_misses_is_reported():
    mod = module(lambda x: R.exp(R.exp(R.sum(R.abs(R.exp(x)), 1))), x=X)
    assert why_not(op.exp(op.sum(op.abs(x), axis=0)), mod) == (
        "sum `lv2`: axis is (1), wanted (0) (after matching exp `lv3`, abs `lv1`)"
    )


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        (op.subtract, None),
        (op.sin | op.cos, "the graph has no cos or sin"),
        (op.subtract(op.sin, y), "exp `lv`: operator is exp, wanted sin"),
        (op.subtract(x, x), "input `b`: is another value, wanted exp `lv` again"),
        (op.subtract(x, capture("x")), "wanted x, which is exp `lv`"),
        (op.subtract(x, is_const()), "input `b`: operator is input, wanted a constant"),
        (op.subtract(x, y, x, ...), "operand count is 2, wanted at least 3"),
        (op.subtract(op.exp(rest("all")), rest("all")), "wanted all, which is (input `a`)"),
        (op.subtract(op.exp(rest("all")), y, rest("all")), "subtract `gv`: does not match"),
        (repeated(op.exp, x, at_least=2), "input `a`: operator is input, wanted exp"),
        (together(op.exp(x), op.sin(x)), "input `a`: another user is missing, wanted sin(x)"),
        (op.exp.where(lambda _: False, "being rare"), "exp `lv`: fails the test of being rare"),
    ],
)
def test_each_kind_of_miss_is_explained(pattern, reason):
    found = why_not(pattern, module(lambda a, b: R.exp(a) - b, a=X, b=X))
    assert found is None if reason is None else reason in found, found


def test_a_rule_gives_its_reason():
    @rule(op.exp(x))
    def picky(x):
        require(x.rank == 1, f"its rank is {x.rank}")

    assert why_not(picky, module(R.exp, x=X)) == "exp `gv`: the rule declined: its rank is 4"


@pytest.mark.parametrize(
    ("mistake", "error", "advice"),
    [
        (lambda: is_op("maen"), ValueError, "did you mean 'mean'"),
        (lambda: is_op("relax.relu"), ValueError, "did you mean 'nn.relu'"),
        (lambda: op.nn.sofmax, AttributeError, "did you mean 'nn.softmax'"),
        (lambda: op.mean(x, axes=1), ValueError, "did you mean 'axis'"),
        (lambda: op.exp(x, axis=1), ValueError, "it has none"),
        (lambda: wildcard().has_attr({"axsi": 1}), ValueError, "did you mean 'axis'"),
        (lambda: op.mean.ignoring("keepdim"), ValueError, "did you mean 'keepdims'"),
        (lambda: x.has_dtype("flaot32"), ValueError, "did you mean 'float32'"),
        (lambda: op.astype(x, dtype="flaot32"), ValueError, "did you mean 'float32'"),
        (lambda: x.has_dtype(one_of("int8", "flaot32")), ValueError, "did you mean 'float32'"),
        (lambda: x.has_attrs, AttributeError, "did you mean 'has_attr'"),
        (lambda: (op.mean(x, axis=1) | op.mean(x, axis=2))(x), TypeError, "drop the second call"),
        (lambda: op.exp(x).has_dtype("float32")(x), TypeError, "drop the second call"),
        (lambda: x(y), TypeError, "takes no operands"),
        (lambda: op.exp("x"), TypeError, "an operand must be a pattern"),
        (lambda: op.add(x, capture("c", 0)), TypeError, ".named('c')"),
        (lambda: is_const("c"), TypeError, ".named('c')"),
        (lambda: op.mean(x, axis=x | y), TypeError, "one_of"),
        (lambda: op.mean(x, axis=capture("a", op.exp)), TypeError, "matches values"),
        (lambda: op.add(x, one_of(1, 2)), TypeError, "a | b"),
        (lambda: subset_of(1, wildcard()), TypeError, "rest(each=...)"),
        (lambda: op.exp(dpl.wildcard()), TypeError, "from regraft.matcher"),
        (lambda: find(dpl.wildcard(), None), TypeError, "from regraft.matcher"),
        (lambda: find(x, R.exp), TypeError, "expected an IRModule"),
        (lambda: op.exp(x).match(None), AttributeError, "regraft.find"),
        (lambda: op.exp >> op.sin, TypeError, "used_once()"),
        (lambda: op.exp.used_by(op.sin), AttributeError, "together"),
        (lambda: together(op.exp(x), op.sin(y)), ValueError, "shares no value"),
        (lambda: repeated(op.exp, x, 3, 2), ValueError, "at least 3 and at most 2"),
        (lambda: rule(lambda x: x), TypeError, "@rule(pattern)"),
        (lambda: rule(op.exp(capture("data")))(lambda date: 0), ValueError, "mean 'data'"),
    ],
)
def test_a_mistake_is_refused_with_advice(mistake, error, advice):
    with pytest.raises(error, match=re.escape(advice)):
        mistake()
