"""Reads that are not contiguous along a row: transposes, seams and windows, between guard pages."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
from tvm import tirx
from tvm.relax import op as R

import regraft
from regraft.kernels.cpu.machine import Machine
from regraft.kernels.targets import resolve_target
from tests.dense.support import agrees, kernels_of
from tests.kernels.cpu.harness import fenced_machine
from tests.rewrites.checks import operators
from tests.support import assert_same, floats, module

N, M = tirx.Var("n", "int64"), tirx.Var("m", "int64")
AVX2 = {"kind": "llvm", "mcpu": "haswell"}


def strategies(mod):
    return "; ".join(strategy for _, strategy in kernels_of(mod))


def run_fenced(mod, *arrays, target="cpu"):
    main = fenced_machine(regraft.compile(mod, target))
    return main(*map(tvm.runtime.tensor, arrays)).numpy()


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "bool"])
def test_a_transpose_is_done_in_registers(dtype):
    x = (floats(9, 301, 75) * 2).astype("int8").astype(dtype)
    mod = module(lambda x: R.permute_dims(x, [0, 2, 1]), x=x)
    assert "transposed in registers" in strategies(mod)
    assert_same(run_fenced(mod, x), x.transpose(0, 2, 1))


def test_only_the_transposed_part_of_a_body_goes_down_the_columns():
    mod = module(lambda x, y: R.abs(R.permute_dims(x)) - y, x=(N, M), y=(M, N))
    assert "transposed in registers" in strategies(mod)
    main = fenced_machine(regraft.compile(mod))
    for n, m in [(0, 3), (1, 1), (16, 32), (37, 5), (3, 50)]:
        x, y = floats(n, m), floats(m, n, seed=2)
        assert_same(main(*map(tvm.runtime.tensor, (x, y))).numpy(), abs(x.T) - y)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_a_padded_row_is_cut_at_its_seams(mode):
    mod = agrees(
        lambda x: R.nn.pad(x, [0, 0, 2, 1, 3, 19], mode),
        lambda x: F.pad(x, (3, 19, 2, 1), mode),
        x=floats(40, 30, 45),
    )
    assert "3 pieces" in strategies(mod)


def test_pieces_of_symbolic_lengths_may_be_empty():
    mod = module(lambda x, y: -R.concat([x, R.flip(y, 1), x], 1), x=(3, N), y=(3, M))
    assert "3 pieces" in strategies(mod)
    main = fenced_machine(regraft.compile(mod))
    for n, m in [(0, 0), (0, 5), (17, 0), (1, 1), (100, 33)]:
        x, y = floats(3, n), floats(3, m, seed=2)
        got = main(*map(tvm.runtime.tensor, (x, y))).numpy()
        assert_same(got, -np.concatenate([x, y[:, ::-1], x], 1))


COLUMNS = {
    "close": np.arange(150) // 2,
    "backwards": -1 - np.arange(150) // 2,
    "scattered": np.arange(150) * 37 % 75,
    "one too far apart": np.tile([0, 31, 0, 32], 38)[:150] + 42,
}


@pytest.mark.skipif(not Machine.of(resolve_target("cpu")).permutes, reason="needs AVX2")
@pytest.mark.parametrize("target", ["cpu", AVX2])
def test_rows_share_the_work_on_their_columns(target):
    x = floats(901, 75)
    mod = module(lambda x, i: regraft.ops.take(x, i, 1), x=x, i=COLUMNS["close"])
    assert "share their indices" in strategies(mod)
    main = fenced_machine(regraft.compile(mod, target))
    for i in COLUMNS.values():
        assert_same(main(*map(tvm.runtime.tensor, (x, i))).numpy(), x[:, i])
    with pytest.raises(IndexError, match="index 75 is out of bounds"):
        main(*map(tvm.runtime.tensor, (x, COLUMNS["close"] + 1)))
    dropping = fenced_machine(regraft.compile(mod, target, bounds="drop"))
    got = dropping(*map(tvm.runtime.tensor, (x, COLUMNS["close"] + 30))).numpy()
    assert_same(got, np.pad(x, [(0, 0), (0, 30)])[:, COLUMNS["close"] + 30])


@pytest.mark.parametrize("width", [17, 64, 131])
def test_a_strided_window_with_padding(width):
    agrees(
        lambda x: R.nn.max_pool2d(x, 3, 2, 1),
        lambda x: F.max_pool2d(x, 3, 2, 1),
        x=floats(1, 2, 5, width),
    )


def test_resizing_agrees_with_eager():
    class Resize(torch.nn.Module):
        def forward(self, x):
            return F.interpolate(x, (50, 77), mode="bilinear")

    x = torch.randn(2, 3, 21, 45)
    got = run_fenced(regraft.from_torch(torch.export.export(Resize(), (x,))), x.numpy())
    np.testing.assert_allclose(got, Resize()(x), atol=2e-5)


@pytest.mark.parametrize("join", ["concat", "stack"])
def test_many_parts_are_joined_in_groups(join):
    parts = {f"x{at}": floats(3, 5, seed=at) for at in range(33)}
    mod = agrees(lambda *x: getattr(R, join)(x, 1), lambda *x: getattr(torch, join)(x, 1), **parts)
    assert set(operators(regraft.Lower("cpu", dense=True)(mod))) <= {"call_tir", "reshape"}
