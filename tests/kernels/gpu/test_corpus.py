"""Exported models: compiled by nvcc, run as OpenCL, and run on the stand-in for the driver."""

import contextlib
import itertools
import os
from unittest import mock

import numpy as np
import pytest
import tvm
from tvm import tirx

import regraft
from regraft.testing.running import Runner
from tests import needs, support
from tests.kernels.gpu import pocl, tools
from tests.kernels.gpu.harness import cuda_target, on_cuda
from tests.kernels.gpu.standin import on_stand_in

MODELS = sorted(path for path in support.CORPUS.glob("*") if path.suffix in (".onnx", ".pt2"))
SYMBOLIC = [path for path in MODELS if "_dyn." in path.name and "legacy" not in path.name]
MASKED = [path for path in MODELS if "mask" in path.name and path.suffix == ".pt2"]
PAST_THE_GRID = 70_000


def for_each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


def numbered(record, prefix: str) -> list[np.ndarray]:
    return [record[f"{prefix}{at}"] for at in range(sum(k.startswith(prefix) for k in record))]


def recorded_calls(path, mod) -> list[tuple[list[np.ndarray], list[np.ndarray]]]:
    """Inputs, with zeros for the model's buffers, and outputs."""
    calls = []
    for record in map(np.load, path.parent.glob(f"{path.name.split('.')[0]}.*npz")):
        inputs = numbered(record, "in")
        buffers = [each.ty for each in mod["main"].params][len(inputs) :]
        inputs += [np.zeros([*map(int, ty.shape)], str(ty.dtype)) for ty in buffers]
        calls.append((inputs, numbered(record, "out")))
    assert calls
    return calls


def assert_close(results, outputs) -> None:
    for at, output in enumerate(outputs):
        np.testing.assert_allclose(results[at], output, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.corpus
@for_each(MODELS)
@needs.NVCC
def test_nvcc_compiles_them(path):
    source = tools.device_source(regraft.compile(regraft.load(path), cuda_target(90)).mod)
    assert b"_kernel" in tools.nvcc(source, 90)


@pytest.mark.corpus
@for_each(MODELS)
@needs.OPENCL
def test_recorded_outputs_as_opencl(path):
    mod = regraft.load(path)
    runner = Runner(pocl.compile(mod), "main", tvm.cpu())
    for inputs, outputs in recorded_calls(path, mod):
        assert_close(runner.run(inputs), outputs)


@pytest.mark.slow
@for_each(MODELS)
@on_cuda
def test_recorded_outputs_as_cuda(path):
    mod = regraft.load(path)
    runner = Runner(regraft.compile(mod, "gpu"), "main", tvm.cuda())
    for inputs, outputs in recorded_calls(path, mod):
        assert_close(runner.run(inputs), outputs)


def resized(mod, inputs, symbol, size) -> list[np.ndarray]:
    """`inputs`, cut or repeated so that `symbol` is `size`."""
    shapes = (
        [
            size if symbol.same_as(length) else old
            for length, old in zip(each.ty.shape, x.shape, strict=True)
        ]
        for each, x in zip(mod["main"].params, inputs, strict=True)
    )
    return list(map(np.resize, inputs, shapes))


def symbols_of(mod) -> list[tirx.Var]:
    lengths = [length for each in mod["main"].params for length in each.ty.shape]
    return list(dict.fromkeys(each for each in lengths if isinstance(each, tirx.Var)))


def runners(mod) -> tuple[Runner, Runner]:
    """On the CPU, which other tests hold to PyTorch, and on the stand-in."""
    on_cpu = Runner(regraft.compile(mod), "main", tvm.cpu())
    return on_cpu, Runner(regraft.compile(mod, "gpu"), "main", tvm.cuda())


def unless_both_refuse(on_cpu: Runner, on_gpu: Runner, inputs):
    """The CPU's results. If the model rules these inputs out, the GPU has to raise the same."""
    try:
        return on_cpu.run(inputs)
    except (AssertionError, IndexError, RuntimeError) as refusal:
        with pytest.raises(type(refusal)):
            on_gpu.run(inputs)
        return None


@pytest.mark.corpus
@for_each(SYMBOLIC)
@on_stand_in
def test_edge_sizes(path):
    mod = regraft.load(path)
    (inputs, _), *_ = recorded_calls(path, mod)
    on_cpu, on_gpu = runners(mod)
    unchecked = Runner(regraft.compile(mod, "gpu", bounds="drop"), "main", tvm.cuda())
    assert symbols_of(mod)
    for symbol, size in itertools.product(symbols_of(mod), (0, 1, PAST_THE_GRID)):
        edge = resized(mod, inputs, symbol, size)
        if (expected := unless_both_refuse(on_cpu, on_gpu, edge)) is None:
            continue
        if size < PAST_THE_GRID:
            assert_close(on_gpu.run(edge), expected)
            continue
        with mock.patch.dict(os.environ, STANDIN_DRY="1"):
            # No kernel runs, so none clears the record of an earlier call's fault.
            with contextlib.suppress(IndexError):
                on_gpu.run(edge)
            assert [x.shape for x in unchecked.run(edge)] == [x.shape for x in expected]


@pytest.mark.corpus
@for_each(MASKED)
@on_cuda
def test_masks_of_nothing_and_of_everything(path):
    mod = regraft.load(path)
    (inputs, _), *_ = recorded_calls(path, mod)
    on_cpu, on_gpu = runners(mod)
    for value in (0, 1):
        edge = [np.full_like(x, value) if x.dtype.kind in "bi" else x for x in inputs]
        if (expected := unless_both_refuse(on_cpu, on_gpu, edge)) is not None:
            assert_close(on_gpu.run(edge), expected)
