"""Sums of halves by index, and the casts of 8-bit floats."""

import ml_dtypes
import numpy as np
import pytest
import torch
import tvm
from torch.nn import functional

import regraft
from regraft.graph.sizes import dimensions
from regraft.tvm_helpers.expressions import bindings_of
from tests.frontends.programs import check, exported
from tests.frontends.samples import assert_close, compiled, onnx_model, slow
from tests.support import floats, ints, machine, run

FLOAT8 = {"e4m3fn": 17, "e4m3fnuz": 18, "e5m2": 19, "e5m2fnuz": 20}
KINDS = ["e4m3fn", *map(slow, list(FLOAT8)[1:])]


@pytest.mark.parametrize(
    ("dtype", "count", "rows"),
    [slow(torch.bfloat16, 300, 3), slow(torch.float16, 2100, 3), (torch.bfloat16, 300, 9000)],
)
def test_sums_of_ones_do_not_stall(dtype, count, rows):
    def function(x, at):
        x, ones = x.to(dtype), torch.ones(count, 2, dtype=dtype)
        each, bags = at[:, None].expand(-1, 2), (torch.zeros_like(at), ones, at[:1] * 0)
        sums = (
            x.index_add(0, at, ones),
            torch.zeros_like(x).index_add(0, at, ones),
            x.scatter_add(0, each, ones),
            x.scatter_reduce(0, each + at[:, None] * 0, ones, "mean", include_self=False),
            *(functional.embedding_bag(*bags, mode=mode) for mode in ("sum", "mean")),
        )
        return [total[min(len(total) - 1, 1)].float() for total in sums]

    inputs = np.zeros((rows, 2), "float32"), np.ones(count, "int64")
    got = compiled(regraft.from_torch(exported(function, *inputs)))(*inputs)
    assert [total.tolist() for total in got] == [[n, n] for n in (count, count, count, 1, count, 1)]


@pytest.mark.slow
def test_halves_are_rounded_once_wherever_the_key_puts_its_points():
    def sums(x, i, j, values):
        return (
            x.index_add(1, j, values[:, :, None].expand(50, 6, 4).contiguous()),
            torch.ops.aten.index_put(x, [i[:, None], None, j % 4], values[0, 0], True),
            torch.ops.aten.index_put(x, [None, i, j % 4], values, True),
            x.index_reduce(1, j, values[:, :, None].expand(50, 6, 4), "mean"),
        )

    def function(x, i, j, values):
        return [y.float() for y in sums(x.half(), i, j, values.half())]

    x, values = (
        each.astype("float16").astype("float32") for each in (floats(50, 9, 4), floats(50, 6))
    )
    inputs = x, ints(-1, 8, 2, 2, -7, 0), ints(3, 3, 1, 1, 1, 8), values
    expected = [y.half().float().numpy() for y in sums(*map(torch.tensor, inputs))]
    assert_close(compiled(regraft.from_torch(exported(function, *inputs)))(*inputs), expected, 0, 0)


@pytest.mark.parametrize("dynamic", [False, slow(True)])
def test_an_update_of_halves_costs_only_its_rows(dynamic):
    table, at, rows = (
        np.zeros((50001, 4), "float16"),
        np.full(2100, 7),
        np.ones((2100, 4), "float16"),
    )
    program = exported(
        lambda x, at, rows: x.index_add(0, at, rows), table, at, rows, dynamic=dynamic
    )
    mod = regraft.from_torch(program)
    lowered = regraft.UseInPlace([0])(regraft.Lower("cpu")(mod))["main"]
    length = lowered.params[0].ty.shape[0]
    calls = [
        each.value for each in bindings_of(lowered.body) if isinstance(each.value, tvm.relax.Call)
    ]
    tall = [
        x
        for x in calls
        if any(n.same_as(length) or str(n) == str(length) for n in dimensions(x.ty) or ())
    ]
    assert [call.op.name for call in tall] == ["relax.call_tir_inplace"]
    mine = tvm.runtime.tensor(table)
    machine(regraft.compile(mod, donate=[0]))(mine, *map(tvm.runtime.tensor, (at, rows)))
    assert mine.numpy()[7].tolist() == [2100] * 4 and mine.numpy().astype("f8").sum() == 8400


def near_every_boundary(kind):
    """Each value of the type, the ties between them, their neighbours, and what lies beyond."""
    values = np.arange(256, dtype="uint8").view(f"float8_{kind}").astype("float32")
    finite = np.unique(values[np.isfinite(values)])
    finite = np.append(finite, 2 * finite[-1] - finite[-2])
    ties = (finite[1:] + finite[:-1]) / 2
    beyond = np.array([np.inf, 1e9, 1e-30, 0], "float32")
    around = (np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf))
    return np.concatenate([values, ties, *around, beyond, -beyond])


@pytest.mark.parametrize("kind", KINDS)
def test_float8_from_pytorch(kind):
    def function(x):
        narrow = x.to(getattr(torch, f"float8_{kind}"))
        return narrow.float(), torch.cat([narrow[1:], narrow[:1]]).half()

    check(function, (near_every_boundary(kind),))


@pytest.mark.parametrize("kind", KINDS)
def test_float8_from_onnx(kind):
    graph = f"""(float[n] x) => (float[n] y, float[n] z) {{
            clipped = Cast<to = {FLOAT8[kind]}>(x)
            narrow = Cast<to = {FLOAT8[kind]}, saturate = 0>(x)
            y = Cast<to = 1>(clipped)
            z = Cast<to = 1>(narrow)
        }}"""
    x, dtype = near_every_boundary(kind), f"float8_{kind}"
    largest = float(ml_dtypes.finfo(dtype).max)
    expected = [each.astype(dtype).astype("float32") for each in (x.clip(-largest, largest), x)]
    assert_close(compiled(regraft.from_onnx(onnx_model(graph, 24)))(x), expected, 0, 0)


def test_float8_keeps_its_bits_through_a_chain_of_moves():
    def function(codes):
        x = codes.view(torch.float8_e4m3fn)
        moved = torch.cat([x.view(16, 16).t(), x.view(16, 16)]).t()
        return moved.view(torch.uint8), x[:1].view(()).float()

    check(function, (np.arange(256, dtype="uint8"),))


def test_arithmetic_on_float8_is_refused():
    def function(x):
        narrow = x.to(torch.float8_e5m2)
        return torch.where(x > 0, narrow, narrow.flip(0))

    with pytest.raises(regraft.ModelError, match=r"float8_e5m2 can be cast.*not used in where"):
        regraft.from_torch(exported(function, floats(3)))


def test_a_float64_convolution_keeps_its_precision():
    x, w, bias = (np.random.default_rng(0).random(shape) for shape in [(2, 4, 9), (8, 4, 3), (8,)])
    mod = regraft.from_torch(exported(torch.nn.functional.conv1d, x, w, bias))
    expected = torch.nn.functional.conv1d(*map(torch.tensor, (x, w, bias)))
    np.testing.assert_allclose(run(mod, x, w, bias), expected, rtol=1e-13)


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_cast_to_bfloat16_keeps_every_nan_and_rounds_the_rest(dtype, dense):
    halves = np.arange(2**16, dtype="uint16")
    low_bits = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "uint32")
    x = (halves if dtype == "float16" else halves[:, None] * np.uint32(2**16) + low_bits).view(
        dtype
    )
    got = regraft.Model(exported(torch.Tensor.bfloat16, x), dense=dense)(torch.from_numpy(x))
    torch.testing.assert_close(got, torch.from_numpy(x).bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, slow(torch.bfloat16)])
def test_a_product_of_halves_is_rounded_only_after_its_bias_is_added(dtype):
    def function(x, weights, bias):
        return functional.linear(x.to(dtype), weights.to(dtype), bias.to(dtype)).float()

    inputs = [np.array(x, "float32") for x in ([[2048, 1]], [[1, 1]], [-2048])]
    assert function(*map(torch.tensor, inputs)).item() == 1
    assert compiled(regraft.from_torch(exported(function, *inputs)))(*inputs)[0].item() == 1


@pytest.mark.slow
def test_a_gemm_of_halves_is_scaled_before_it_can_overflow():
    model = onnx_model("""(float16[1, 2] x, float16[2, 1] w, float16[1] c) => (float16[1, 1] y) {
        y = Gemm<alpha = 0.5>(x, w, c)
    }""")
    inputs = [np.array(x, "float16") for x in ([[40000, 40000]], [[1], [1]], [-39968])]
    assert compiled(regraft.from_onnx(model))(*inputs)[0].item() == 32
