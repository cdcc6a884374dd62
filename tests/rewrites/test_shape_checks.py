"""Which casts become views, with their checks at the start of the function."""

import numpy as np
import pytest
import torch
import tvm
from tvm import relax, tirx
from tvm.relax import op as R

import regraft
from regraft.rewrites.checks.shape_checks import holds_once_checked, with_checks_first
from regraft.tvm_helpers.expressions import casts_in
from tests.support import call, emit, floats, module, tensor_type

N, M, FRESH = (tirx.Var(name, "int64") for name in ("n", "m", "fresh"))


def cast(x, ty):
    return relax.BlockBuilder.current().match_cast(x, tensor_type(ty))


def checked(body, x=(N,)):
    function = module(body, x=x, y=(M,))["main"]
    return function, with_checks_first(function)


def test_a_cast_between_the_parameters_sizes_becomes_a_view():
    _, after = checked(lambda x, y: cast(cast(x, relax.TensorType(ndim=1)), (M,)) + y)
    assert relax.analysis.check_well_formed(tvm.IRModule({"main": after}))
    assert [type(each.ty) for each in casts_in(after)] == [relax.ShapeType]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((N,), (FRESH,)),
        ((N,), (N + 1,)),
        (relax.TensorType((N,), None), (N,)),
        ((N,), relax.TensorType(ndim=1)),
        ((N,), relax.AnyType()),
        (relax.AnyType(), (M,)),
    ],
    ids=["defines", "must fail", "type", "forgets", "to anything", "from anything"],
)
def test_another_cast_stays(old, new):
    before, after = checked(lambda x, y: cast(x, new), old)
    assert after is before


def requiring(verdict, wanted=1):
    """Returns as many zeros as the smaller of n and 4, after a check."""

    def body(x, y):
        cast(R.unique(x), (FRESH,))
        cast(emit(relax.ShapeExpr([verdict])), relax.ShapeType([wanted]))
        return R.zeros((tirx.min(N, 4),), "float32")

    before, after = checked(body)
    return after is not before


def choice(condition, yes=1, no=0):
    return tirx.Select(condition, tirx.IntImm("int64", yes), tirx.IntImm("int64", no))


def test_a_required_condition_settles_a_size():
    assert requiring(choice(N >= 9))


@pytest.mark.parametrize(
    ("verdict", "wanted"),
    [
        (choice(N >= 2), 1),
        (choice(N >= 9, 0, 1), 1),
        (choice(N >= 9, 0, 0), 0),
        (choice(tirx.And(N >= 9, FRESH > 0)), 1),
        (N, 1),
    ],
    ids=["too weak", "negated", "always passes", "not of the parameters", "no condition"],
)
def test_another_check_settles_nothing(verdict, wanted):
    assert not requiring(verdict, wanted)


def test_a_rule_rebuilds_an_operator_whose_size_a_check_has_settled():
    weights = floats(2, 3, 5, 5)

    def body(x):
        cast(emit(relax.ShapeExpr([choice(tirx.all(N >= 9, N <= 12))])), relax.ShapeType([1]))
        return R.nn.conv2d(x, relax.const(weights), strides=[4, 1], padding=[0, 2])

    x, mod = floats(1, 3, 11, 7), module(body, dataflow=False, x=(1, 3, N, 7))
    expected = torch.conv2d(torch.tensor(x), torch.tensor(weights), None, [4, 1], [0, 2])
    assert np.allclose(call(regraft.compile(mod), x), expected, atol=1e-5)


@pytest.mark.parametrize(("is_first", "holds"), [(True, True), (False, False)])
def test_only_a_check_at_the_start_proves_a_size(is_first, holds):
    def body(x):
        x = x if is_first else emit(R.exp(x))
        cast(emit(relax.ShapeExpr([choice(N >= 9)])), relax.ShapeType([1]))
        return x

    body = module(body, x=(N,))["main"].body
    assert holds_once_checked(body, N > 3) == holds and not holds_once_checked(body, N > 9)
