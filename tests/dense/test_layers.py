"""The rarer dense operators against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tvm import relax, tirx
from tvm.relax import op as R

import regraft
from regraft.indexing.scalars import folds_in
from tests.dense.support import agrees, kernels_of
from tests.rewrites.checks import operators
from tests.support import assert_same, floats, module, run

nn = R.nn
IMAGE, GAIN, BIAS = floats(2, 6, 9, 11) * 9, floats(6, seed=1), floats(6, seed=2)

LAYERS = {
    "prelu": (lambda x, g, b: nn.prelu(x, g), lambda x, g, b: F.prelu(x, g)),
    "selu": (lambda x, g, b: nn.selu(x), lambda x, g, b: F.selu(x)),
    "softplus": (lambda x, g, b: nn.softplus(x, 2.0, 5.0), lambda x, g, b: F.softplus(x, 2, 5)),
    "log_add_exp": (
        lambda x, g, b: R.log_add_exp(x * x, R.flip(x, 3)),
        lambda x, g, b: (x * x).logaddexp(x.flip(3)),
    ),
    "variance": (lambda x, g, b: R.variance(x, [0, 2]), lambda x, g, b: x.var((0, 2), False)),
    "std": (lambda x, g, b: R.std(x, -1, True), lambda x, g, b: x.std(-1, False, True)),
    "group_norm": (
        lambda x, g, b: nn.group_norm(x, g, b, 2, 1, [2, 3]),
        lambda x, g, b: F.group_norm(x, 2, g, b),
    ),
    "instance_norm": (
        lambda x, g, b: nn.instance_norm(x, g, b, 1, [2, 3], center=False),
        lambda x, g, b: F.instance_norm(x, weight=g),
    ),
    "unequal windows": (
        lambda x, g, b: nn.adaptive_avg_pool2d(x, (4, 7)),
        lambda x, g, b: F.adaptive_avg_pool2d(x, (4, 7)),
    ),
    "more windows than pixels": (
        lambda x, g, b: nn.adaptive_avg_pool2d(x, (10, 25)),
        lambda x, g, b: F.adaptive_avg_pool2d(x, (10, 25)),
    ),
    "outer": (lambda x, g, b: R.outer(g, b), lambda x, g, b: g.outer(b)),
    "eye": (
        lambda x, g, b: R.eye(4, 6, 1) * g,
        lambda x, g, b: torch.tensor(np.eye(4, 6, 1)) * g,
    ),
}
EQUATIONS = {
    "bij,bjk->bik": [(2, 5, 19), (2, 19, 7)],
    "...ij, ...j -> ...i": [(3, 1, 4, 5), (3, 2, 5)],
    "ii->i": [(5, 5)],
    "ba,Ab": [(3, 4), (5, 3)],
    "i,ij,j": [(4,), (4, 6), (6,)],
}


def assert_is_described(mod):
    assert set(operators(regraft.Lower("cpu", dense=True)(mod))) <= {"call_tir", "reshape"}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name):
    assert_is_described(agrees(*LAYERS[name], x=IMAGE, g=GAIN, b=BIAS))


@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum(equation):
    inputs = {f"x{at}": floats(*shape, seed=at) for at, shape in enumerate(EQUATIONS[equation])}
    mod = agrees(lambda *x: R.einsum(x, equation), lambda *x: torch.einsum(equation, x), **inputs)
    assert_is_described(mod)


def test_one_hot_gives_nothing_for_an_index_out_of_range():
    i, (on, off) = (
        np.array([[0, 4, -1], [5, 2, 2]]),
        map(relax.prim_value, (tirx.const(n, "float32") for n in (2, -1))),
    )
    mod = module(lambda i: R.one_hot(i, on, off, 5, 1), i=i)
    assert_is_described(mod)
    assert_same(run(mod, i), np.where(i[:, None] == np.arange(5)[:, None], 2, -1).astype("f"))


def test_log_add_exp_of_infinities():
    x, y = (each.astype("f") for each in np.meshgrid(*[[-np.inf, 0, np.inf, np.nan]] * 2))
    with np.errstate(invalid="ignore"):
        assert_same(run(module(R.log_add_exp, x=x, y=y), x, y), np.logaddexp(x, y))


def test_a_norm_after_a_convolution_takes_each_mean_once():
    """The channels come to be last, so every pixel of a row would share the same sums."""
    layers = torch.nn.Sequential(
        torch.nn.Conv1d(1, 32, 10, 5), torch.nn.GroupNorm(32, 32), torch.nn.Conv1d(32, 32, 3)
    )
    program = torch.export.export(layers.requires_grad_(False), (x := torch.randn(2, 1, 8000),))
    for operation, _ in kernels_of(regraft.from_torch(program)):
        assert all(fold.free_loops >= {*operation.loops[:-1]} for fold in folds_in(operation.body))
    torch.testing.assert_close(regraft.Model(program)(x), layers(x), atol=1e-4, rtol=0)


def test_a_window_that_lies_wholly_in_the_padding():
    agrees(
        lambda x, w: nn.conv2d(x, w, strides=(1, 3), padding=1),
        lambda x, w: F.conv2d(x, w, None, (1, 3), 1),
        x=floats(2, 16, 4, 1),
        w=floats(5, 16, 5, 1, seed=1),
    )
