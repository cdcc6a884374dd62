"""The subcommands on the ONNX route."""

from pathlib import Path

import networkx as nx
import numpy as np
import onnx
import pytest

from tests.cli.conftest import cli  # noqa: F401  (a fixture)
from tests.onnx_rewriting.support import model, operators, runner
from tests.support import floats

# ruff: noqa: F811

WEIGHTED = """(float[64, 600] x, float[300, 64] v) => (float[64, 4] y) {
    xt = Transpose (x)
    yt = ScatterND (xt, rows, v)
    written = Transpose (yt)
    y = MatMul (written, weights)
}"""


def save_weighted(path):
    proto = model(WEIGHTED, rows=np.arange(300)[:, None], weights=floats(600, 4))
    onnx.save(proto, path, save_as_external_data=True, location="weights.bin")


def test_rewrite_writes_onnx_and_says_what_changed(cli):
    facts = cli.json("rewrite step.onnx -o out.onnx --opset 24")
    assert facts["operators_after"]["TensorScatter"] == 1 and facts["opset_after"] == 24
    assert facts["replacements"][0]["notation"] == ["cache[:, pos] = k"]
    assert "Rewrote   nothing" in cli("rewrite out.onnx -o again.onnx").stdout
    assert Path("again.onnx").read_bytes() == Path("out.onnx").read_bytes()


def test_a_size_can_be_fixed(cli):
    cli("rewrite step.onnx -o out.onnx --size length=7")
    assert onnx.load("out.onnx").graph.output[0].type.tensor_type.shape.dim[1].dim_value == 7


def test_external_weights_go_along_and_tables_of_indices_are_read(cli):
    save_weighted("in.onnx")
    Path("elsewhere").mkdir()
    cli("rewrite in.onnx -o elsewhere/out.onnx --avoid ScatterND --avoid ScatterElements")
    after = onnx.load("elsewhere/out.onnx", load_external_data=False)
    assert operators(after) == {"Transpose": 1, "Slice": 1, "Concat": 1, "MatMul": 1}
    assert after.graph.initializer[0].external_data
    inputs = floats(64, 600), floats(300, 64)
    np.testing.assert_array_equal(runner("elsewhere/out.onnx")(*inputs), runner("in.onnx")(*inputs))
    assert cli.json("check in.onnx -t onnx")["passed"]

    Path("elsewhere/weights.bin").write_bytes(b"another model's")
    assert "holds other weights" in cli.error("rewrite in.onnx -o elsewhere/out.onnx")


def test_weights_past_two_gibibytes_are_not_read(cli):
    proto = onnx.load("step.onnx")
    huge = proto.graph.initializer.add(name="huge", data_type=1, dims=[2**20, 2**20])
    huge.data_location = onnx.TensorProto.EXTERNAL
    huge.external_data.add(key="location", value="huge.bin")
    proto.graph.node.append(onnx.helper.make_node("Gather", ["huge", "pos"], ["far"]))
    proto.graph.output.append(onnx.helper.make_tensor_value_info("far", 1, [1, 2**20]))
    Path("huge.onnx").write_bytes(proto.SerializeToString())
    Path("huge.bin").touch()
    cli("rewrite huge.onnx -o out.onnx --opset 24")
    after = onnx.load("out.onnx", load_external_data=False)
    assert after.graph.initializer[0] == huge and "Transpose" not in operators(after)


def test_check_runs_a_model_that_cannot_be_imported(cli):
    proto = onnx.load("step.onnx")
    proto.graph.node.append(onnx.helper.make_node("RandomNormalLike", ["out"], ["noise"]))
    proto.graph.output.append(onnx.helper.make_tensor_value_info("noise", 1, [2, "length", 4]))
    onnx.save(proto, "noisy.onnx")
    assert "Same      the model before" in cli("check noisy.onnx --avoid ScatterND").stdout


def test_check_finds_a_wrong_rule(cli):
    Path("wrong.py").write_text(
        "from regraft.matcher import *\n"
        "@rule(op.scatter_nd(capture('x'), capture('i'), capture('v')))\n"
        "def add_instead(x, i, v): return build.scatter_nd(x, i, v, reduction='add')\n"
    )
    (comparison,) = cli.json("check step.onnx -t onnx --rules wrong.py", code=1)["comparisons"]
    assert comparison["status"] == "different" and comparison["difference"]["count"] == 8


def test_explain_bench_and_draw_take_the_route(cli):
    assert "out:  cache[:, pos] = k" in cli("explain step.onnx -t onnx").stdout
    assert cli.json("bench step.onnx -t onnx --seconds 0")["speedup"] > 0
    cli("draw step.onnx --opset 24 -o graph.graphml")
    nodes = nx.read_graphml("graph.graphml").nodes.values()
    roles = {(each["side"], each["title"], each["role"]) for each in nodes}
    assert {("before", "ScatterND", "matched"), ("after", "TensorScatter", "new")} <= roles


def test_bench_lists_kernels_and_times_the_files_own_runtime(cli):
    facts = cli.json("bench step.onnx --seconds 0")
    assert facts["source"]["name"] == "ONNX Runtime" and facts["source"]["seconds"] > 0
    assert [each["calls"] for each in facts["kernels"] if "scatter" in each["name"]] == [1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rewrite step.onnx -o out.onnx -t cpu", "holds no kernels"),
        ("rewrite step.onnx -o out.onnx --donate cache", "--donate applies to kernels"),
        ("rewrite step.onnx -o out.json --opset 24", "ends in .onnx"),
        ("explain step.onnx -t cpu --avoid NonZero", "only to --target onnx"),
        ("rewrite step.onnx -o out.onnx --opset 12", "can only be raised"),
        ("rewrite step.onnx -o out.onnx --avoid Relu", "not one of"),
        ("rewrite model.json -o out.onnx", "only an ONNX file"),
        ("rewrite twice.onnx -o out.onnx --opset 24", "not valid: Output 'rows' is redeclared"),
        ("rewrite cut.onnx -o out.onnx", "truncated"),
    ],
)
def test_bad_input_is_refused(cli, line, message):
    Path("model.json").write_text("{}")
    Path("cut.onnx").write_bytes(Path("step.onnx").read_bytes()[:100])
    Path("twice.onnx").write_bytes(Path("step.onnx").read_bytes().replace(b"last", b"rows"))
    assert message in cli.error(line)
    assert not Path("out.onnx").exists()
