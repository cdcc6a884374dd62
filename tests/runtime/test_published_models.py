"""Models that others wrote, by every way in and out, against PyTorch eager."""

import functools
import io

import onnx
import onnxruntime
import onnxscript.optimizer
import pytest
import torch

import regraft
from benchmarks import contenders, workloads
from benchmarks.published import PUBLISHED
from regraft.runtime.dynamo import backend

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", PUBLISHED, scope="module")]

SCALE = 0.25


@functools.lru_cache(1)
def workload(name):
    return workloads.make(name, SCALE)


@functools.lru_cache(1)
def onnx_model(name):
    if not workload(name).has_onnx:
        pytest.skip("PyTorch cannot export a product by group to ONNX")
    program = contenders.exported_program(workload(name))
    return torch.onnx.export(program, verbose=False).model_proto


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


@torch.no_grad()
def assert_agrees(call, name, inputs=None):
    inputs = inputs or workload(name).inputs
    assert_close(call(*inputs), workload(name).function(*inputs))


def test_an_exported_program_and_its_library(name, tmp_path):
    model = regraft.Model(contenders.exported_program(workload(name)))
    assert_agrees(model, name)
    model.save(tmp_path / "model.so")
    assert_agrees(regraft.Model(tmp_path / "model.so"), name)


def test_a_program_whose_sizes_vary(name):
    model = regraft.Model(contenders.exported_program(workload(name), contenders.varying_sizes))
    assert_agrees(model, name)
    assert_agrees(model, name, workloads.make(name, 1.5 * SCALE).inputs)


def test_the_back_end(name):
    torch.compiler.reset()
    assert_agrees(torch.compile(workload(name).function, backend=backend), name)
    graphs = regraft.backend_report().graphs
    assert sum(each.compiled for each in graphs) > 0.9 * sum(each.operators for each in graphs)


def test_an_onnx_file(name):
    assert_agrees(regraft.Model(onnx_model(name)), name)


def on_onnx_runtime(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # On more, its ScatterND loses updates.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def run(*inputs):
        feeds = zip(session.get_inputs(), inputs, strict=True)
        return torch.tensor(session.run(None, {port.name: x.numpy() for port, x in feeds})[0])

    return run


def test_an_onnx_file_rewritten_for_onnx_runtime(name):
    assert_agrees(on_onnx_runtime(regraft.rewrite_onnx(onnx_model(name))), name)


def test_a_file_from_the_torchscript_exporter(name):
    """That exporter drops `include_self=False`, so its files are held to ONNX Runtime.

    In two, a branch that is never taken has another rank, which ONNX Runtime refuses. For a third
    it has no kernel.
    """
    if not workload(name).has_onnx or name == "Whisper":
        pytest.skip("the exporter lacks an operator")
    file, inputs = io.BytesIO(), workload(name).inputs
    torch.onnx.export(workload(name).model, inputs, file, dynamo=False, opset_version=18)
    model = onnx.load_from_string(file.getvalue())
    if name in ("TransformerConv", "DeformableDETR"):
        assert_agrees(regraft.Model(model), name)
    else:
        reference = onnxscript.optimizer.optimize(model) if name == "PNAConv" else model
        assert_close(regraft.Model(model)(*inputs), on_onnx_runtime(reference)(*inputs))
