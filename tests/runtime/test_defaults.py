"""An ONNX initialiser that is also an input: a default, which a call may override."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import tvm
from click.testing import CliRunner

import regraft
from regraft.cli import main
from tests import needs
from tests.support import assert_same, floats, ints, machine


def parsed(graph, ir_version=10, **weights):
    proto = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["" : 18]> {graph}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    return proto


def expected(proto, **inputs):
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, inputs)


BEST = parsed(
    """g (float[20] x, int64[1] k, float[20] "bias.0", int64[1] axes)
        => (float[1, n] top, int64[n] at) {
        y = Add(x, "bias.0")
        values, at = TopK(y, k)
        top = Unsqueeze(values, axes)
    }""",
    **{"k": ints(8), "bias.0": floats(20, seed=1), "axes": ints(0)},
)
FEEDS = [{}, {"k": ints(16)}, {"bias.0": floats(20, seed=2)}, {}]


def check_feeds(model):
    assert [each.name for each in model.inputs] == ["x"]
    assert [each.name for each in model.optional_inputs] == ["k", "bias_0"]
    for feed in FEEDS:
        assert_same(model(floats(20), **feed), expected(BEST, x=floats(20), **feed))
    assert len(model(floats(20), ints(3)).at) == 3
    with pytest.raises(TypeError, match="`axes` cannot be fed"):
        model(floats(20), axes=ints(1))
    with pytest.raises(ValueError, match=r"`bias_0` must be float32\[20\]"):
        model(floats(20), bias_0=floats(3))


def test_a_default_is_used_unless_the_call_overrides_it(tmp_path):
    regraft.save(regraft.from_onnx(BEST), tmp_path / "best.json")
    check_feeds(regraft.Model(tmp_path / "best.json"))


def test_main_takes_only_the_required_inputs():
    at = machine(regraft.compile(regraft.from_onnx(BEST)))(tvm.runtime.tensor(floats(20)))[1]
    assert_same(at.numpy(), expected(BEST, x=floats(20))[1])


@needs.CXX
def test_a_library_takes_overrides(tmp_path):
    regraft.save(regraft.from_onnx(BEST), tmp_path / "best.so")
    check_feeds(regraft.Model(tmp_path / "best.so"))


LAYER = (
    "g (float[2, 160] x, float[160, 160] w, float[160] b) => (float[2, 160] y) {y = Gemm(x, w, b)}"
)


def test_a_call_that_feeds_no_weights_runs_the_same_code_as_if_none_could_be_fed():
    weights = {"w": floats(160, 160), "b": floats(160)}
    listed = regraft.from_onnx(parsed(LAYER, **weights))
    plain = regraft.from_onnx(
        parsed(LAYER.replace(", float[160, 160] w, float[160] b", ""), **weights)
    )
    tvm.ir.assert_structural_equal(listed["main"], plain["main"])
    old = regraft.from_onnx(parsed(LAYER, ir_version=3, **weights))
    tvm.ir.assert_structural_equal(old, plain)


@needs.CXX
def test_a_large_default_in_a_library(tmp_path):
    proto = parsed(LAYER, w=floats(160, 160), b=np.zeros(160, "float32"))
    regraft.Model(proto).save(tmp_path / "layer.so")
    model, x = regraft.Model(tmp_path / "layer.so"), floats(2, 160)
    for feed in ({"b": floats(160)}, {"w": floats(160, 160, seed=3)}, {}):
        np.testing.assert_allclose(model(x, **feed), expected(proto, x=x, **feed)[0], atol=1e-4)


def test_a_donated_default_is_not_overwritten_and_results_are_like_the_given_tensor():
    graph = """g (float[4] total, int64[1] at, float[1] gain) => (float[4] new) {
        new = ScatterElements <reduction = "add"> (total, at, gain)
    }"""
    proto = parsed(graph, total=np.ones(4, "float32"), at=ints(0), gain=np.ones(1, "float32"))
    model = regraft.Model(proto, donate=["total"])
    for _ in range(2):
        assert torch.equal(model(at=torch.tensor([2])), torch.tensor([1.0, 1, 2, 1]))
    assert model().tolist() == [2, 1, 1, 1]


def test_an_empty_default_of_a_symbolic_size():
    graph = "g (float[1] x, float[n] past) => (float[m] y) {y = Concat <axis = 0> (past, x)}"
    model, x = regraft.Model(parsed(graph, past=floats(0))), floats(1)
    assert_same([model(x), model(x, past=floats(3))], [x, np.concatenate([floats(3), x])])


def test_an_input_of_a_loop_body_wins_over_its_initialiser():
    proto = parsed(
        """g (float[1] x) => (float[1] y) {
            n = Constant <value = int64 {2}> ()
            y = Loop(n, "", x) <body = b (int64 i, bool go, float[1] s) => (bool on, float[1] t) {
                on = Identity(go)
                t = Add(s, s)
            }>
        }"""
    )
    body = proto.graph.node[1].attribute[0].g
    body.initializer.append(onnx.numpy_helper.from_array(np.zeros(1, "float32"), "s"))
    assert regraft.Model(proto)(np.ones(1, "float32")).tolist() == [4]


@pytest.mark.parametrize("target", ["cpu", "onnx"])
def test_check_feeds_the_defaults_that_the_file_overrides(tmp_path, target):
    def check(**arrays):
        np.savez(tmp_path / "in.npz", **arrays)
        words = [tmp_path / "best.onnx", "-t", target, "--inputs", tmp_path / "in.npz", "--json"]
        return CliRunner().invoke(main, ["check", *map(str, words)])

    onnx.save(BEST, tmp_path / "best.onnx")
    done = check(x=floats(20), k=ints(16))
    assert done.exit_code == 0 and "skipped" not in done.stdout, done.output
    assert list(json.loads(done.stdout)["input_shapes"]) == ["x", "k"]
    assert "bias" in check(x=floats(20), bias0=floats(20)).stderr
