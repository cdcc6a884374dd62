"""Importers give the operator that a model means, and it is right whoever's kernel runs it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
import tvm_ffi
from tvm import relax

import regraft
from regraft.matcher import op, wildcard
from tests import needs
from tests.frontends.programs import Function, exported, tensors
from tests.frontends.samples import assert_close, in_onnxruntime, onnx_model
from tests.kernels.gpu import pocl
from tests.rewrites.checks import operators
from tests.support import assert_same, call, compile_stock, floats, machine, module, run, to_numpy

LLVM = tvm.target.Target("llvm")
ODD = np.array([np.nan, np.inf, -np.inf, 0, -1.5, 7], "float32")
X = np.stack([ODD, np.full(6, -np.inf), np.full(6, np.inf), np.arange(6)]).astype("float32")
Y = np.stack([np.roll(ODD, shift) for shift in range(4)])


def built_after(stage):
    return lambda mod: compile_stock(stage(mod), relax_pipeline=relax.get_default_pipeline(LLVM))


BUILDS = {
    "dense": regraft.compile,
    "not dense": lambda mod: regraft.compile(mod, dense=False),
    "Simplify": built_after(regraft.Simplify()),
    "Lower": built_after(regraft.Lower(LLVM)),
}
ROUTES = {
    name: lambda mod, *arrays, build=build: call(build(mod), *arrays)
    for name, build in BUILDS.items()
}

PROGRAMS = {
    "maximum": lambda x, y: [torch.maximum(x, y), x.clamp(min=0), torch.maximum(x, x)],
    "minimum": lambda x, y: [torch.minimum(x, y), x.clamp(max=float("nan"))],
    "clip": lambda x, y: [x.clamp(0, 6), x.clamp(2, 1), F.hardtanh(y), y.clamp(0, float("inf"))],
    "max": lambda x, y: [x.amax(1), x.amax(0, keepdim=True), x[1].max()],
    "min": lambda x, y: [x.amin(1)],
    "not_equal": lambda x, y: [x != y, x != x],
    "equal": lambda x, y: [x == x, (x > 0) == (y > 0)],
    "astype": lambda x, y: [x.bool()],
    "multiply": lambda x, y: [x * 0],
    "divide": lambda x, y: [x / 0, torch.div(0, x)],
    "full": lambda x, y: [torch.full((2,), -np.inf), torch.full((2,), 1e300, dtype=torch.float64)],
    "nn.pad": lambda x, y: [
        *(F.pad(x, (1, 2, 0, 1), value=value) for value in (0, -np.inf, np.nan)),
        *(F.pad(x[None], (2, 5), mode) for mode in ("reflect", "replicate")),
        *(F.pad(each, (1, 0), value=1) for each in (x > 0, (x > 0).long(), x.half(), x.double())),
    ],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_pytorch_operator_arrives_as_itself(name):
    found = operators(regraft.from_torch(exported(PROGRAMS[name], X, Y)))
    assert name in found and not {"where", "isnan", "concat", "logical_not"} & set(found)


@pytest.fixture(scope="module")
def everything():
    def function(x, y):
        return [result for program in PROGRAMS.values() for result in program(x, y)]

    expected = [each.numpy() for each in function(*tensors([X, Y]))]
    return regraft.from_torch(exported(function, X, Y)), expected


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_nans_and_infinities_come_through(everything, route):
    mod, expected = everything
    assert_same(route(mod, X, Y), expected)


@pytest.mark.parametrize(
    "stage", [regraft.Simplify(), regraft.Lower(LLVM)], ids=lambda x: x.info.name
)
def test_nothing_is_repaired_twice(everything, stage):
    once = stage(everything[0])
    assert tvm_ffi.structural_equal(stage(once), once)


@needs.OPENCL
def test_they_come_through_on_a_gpu():
    def function(x, y):
        negations = [~(x < y), ~((x < y) | (x > 2)), torch.where(~(x >= y), x, y)]
        return negations + [result for name in PROGRAMS for result in PROGRAMS[name](x, y)[:2]]

    expected = [each.numpy() for each in function(*tensors([X, Y]))]
    assert_same(pocl.run(regraft.from_torch(exported(function, X, Y)), X, Y), expected)


ALONG_ROWS = {
    "sum": lambda x, y: [x.sum(0), torch.cat([x, y[:, :40]]).sum(1)],
    "argsort": lambda x, y: [x[x > 0].sum()],
    "mean": lambda x, y: [x.mean(0), x.half().mean()],
    "prod": lambda x, y: [x.prod(0), (x > 0).all(0)],
    "max": lambda x, y: [x.logsumexp(0), x[:, :1].expand(-1, 3).logsumexp(0)],
    "matmul": lambda x, y: [x.T @ y, x.T @ y[:, :1], x[:, :1].T @ y + 1, x.long().T @ y.long()],
    "cumsum": lambda x, y: [x.cumsum(0), (x > 0).cumsum(0) + x.shape[0]],
    "cumprod": lambda x, y: [x.cumprod(0)],
}


def of_any_height(function):
    rows = {0: torch.export.Dim.DYNAMIC}
    inputs = tensors([floats(5, 40), floats(5, 70)])
    program = torch.export.export(Function(function), inputs, dynamic_shapes=((rows, rows),))
    return regraft.from_torch(program)


@pytest.mark.parametrize("name", ["sum", "mean", "matmul", "cumprod"])
def test_an_axis_that_may_be_empty_adds_no_operator(name):
    found = operators(of_any_height(lambda x, y: ALONG_ROWS[name](x, y)[0]))
    assert name in found and set(found) <= {name, "permute_dims", "astype"}


@pytest.fixture(scope="module")
def along_rows():
    def function(x, y):
        return [result for program in ALONG_ROWS.values() for result in program(x, y)]

    def expected(x, y):
        return [each.numpy() for each in function(*tensors([x, y]))]

    return of_any_height(function), expected


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_an_axis_turns_out_to_be_empty(along_rows, build):
    mod, expected = along_rows
    main = machine(build(mod))
    for rows in (5, 0, 1):  # The first call leaves its results in the memory that the second gets.
        inputs = floats(rows, 40), floats(rows, 70)
        got = to_numpy(main(*map(tvm.runtime.tensor, inputs)))
        assert_close(got, expected(*inputs), atol=1e-4)


@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_a_convolution_of_relax_over_no_channels_is_zero(build):
    n = tvm.tirx.Var("n", "int64")
    main = machine(build(module(relax.op.nn.conv1d, x=(1, n, 40), w=(2, n, 3))))
    for channels in (5, 0):
        x, w = (np.ones(shape, "float32") for shape in [(1, channels, 40), (2, channels, 3)])
        got = main(*map(tvm.runtime.tensor, (x, w))).numpy()
        assert_same(got, np.full((1, 2, 38), 3 * channels, "float32"))


@needs.OPENCL
def test_an_axis_turns_out_to_be_empty_on_a_gpu():
    def function(x, y):
        return [x.sum(0), x.T @ y, x.cumsum(0), x[:, 0].cumsum(0), x.cumprod(0)]

    inputs = floats(0, 40), floats(0, 70)
    expected = [each.numpy() for each in function(*tensors(inputs))]
    assert_same(pocl.run(of_any_height(function), *inputs), expected)


@pytest.mark.parametrize(
    "stage", [regraft.Simplify(), regraft.Lower(LLVM)], ids=lambda x: x.info.name
)
def test_an_empty_axis_is_not_repaired_twice(stage):
    def function(x, y):
        return x.sum(0), x.amax(0), x.argmin(0), x.T @ y, x.cumsum(0)

    once = stage(of_any_height(function))
    assert operators(once).count("arange") == 4
    assert tvm_ffi.structural_equal(stage(once), once)


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_the_sign_of_an_unsigned_type(route):
    x = np.array([0, 1, 200], "uint8")
    mod = regraft.from_torch(exported(torch.sign, x))
    assert operators(mod) == ["sign"]
    assert_same(route(mod, x), np.sign(x))


def test_a_repair_that_only_looks_like_one_is_completed():
    def body(x, y):
        return relax.op.where(relax.op.isnan(y), y, relax.op.clip(x, 0.0, 6.0))

    expected = np.where(np.isnan(Y), Y, X.clip(0, 6))
    assert_same(ROUTES["Simplify"](module(body, x=X, y=Y), X, Y), expected)


def test_what_is_repaired_can_be_differentiated():
    def body(x):
        return relax.op.sum(relax.op.maximum(x, relax.op.negative(x)))

    x = floats(4, 6)
    mod = relax.transform.Gradient("main")(regraft.Simplify()(module(body, x=x)))
    machine = relax.VirtualMachine(compile_stock(mod), tvm.cpu())
    _, [gradient] = machine["main_adjoint"](tvm.runtime.tensor(x))
    assert_same(gradient.numpy(), np.sign(x))


def pad_node(mode):
    return f'Pad<mode = "{mode}">(x, widths)'


@pytest.mark.parametrize(
    ("node", "dtype", "pattern"),
    [
        ("Clip(x, low, high)", "float", op.clip(wildcard(), 0, 6)),
        ("Clip(x, low, high)", "int32", op.clip(wildcard(), 0, 6)),
        ("Clip(x, low)", "float", op.maximum(wildcard(), 0)),
        ("Max(x, high)", "float", op.maximum(wildcard(), 6)),
        ("Min(x, high)", "float", op.minimum(wildcard(), 6)),
        ("Relu(x)", "float", op.nn.relu(wildcard())),
        ("ReduceMax(x)", "float", op.max(wildcard(), keepdims=True)),
        ("Pad(x, widths, high)", "int32", op.nn.pad(wildcard(), pad_value=6).ignoring()),
        (pad_node("constant"), "float", op.nn.pad(wildcard(), pad_width=(1, 2, 3, 0))),
        (pad_node("reflect"), "float", op.nn.pad(wildcard(), pad_mode="reflect").ignoring()),
        (pad_node("edge"), "float", op.nn.pad(wildcard(), pad_mode="replicate").ignoring()),
        (pad_node("wrap"), "float", op.nn.pad(wildcard(), pad_mode="circular").ignoring()),
    ],
)
def test_an_onnx_operator_arrives_as_itself(node, dtype, pattern):
    graph = f"""({dtype}[4, 6] x) => ({dtype}[?, ?] y)
        <{dtype} low = {{0}}, {dtype} high = {{6}}, int64[4] widths = {{1, 3, 2, 0}}> {{
            y = {node}
        }}"""
    model, x = onnx_model(graph, 19), (9 * floats(4, 6)).astype(dtype.replace("float", "float32"))
    mod = regraft.from_onnx(model)
    assert len(regraft.find(pattern, mod)) == len(operators(mod)) == 1
    for dense in (True, False):
        assert_same([run(mod, x, dense=dense)], in_onnxruntime(model, x))


@pytest.mark.parametrize("part", [slice(None, -1), slice(1, None)])
def test_the_padding_of_a_slice_is_a_write(part):
    def function(x):
        return F.pad(x[part], (0, 0, 0, 1), value=2)

    x = floats(64, 8)
    mod = regraft.from_torch(exported(function, x))
    fired = regraft.explain(mod).rules_fired
    assert ("copy_shifted_parts" if part.start else "splice_concat") in fired
    assert_same(run(mod, x), function(torch.tensor(x)).numpy())
