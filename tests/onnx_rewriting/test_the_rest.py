"""All that a rewrite does not replace comes out as it went in."""

import numpy as np
import onnx
import onnxruntime
import pytest

from regraft.frontends.errors import ModelError
from regraft.onnx_rewriting import rewrite_onnx
from tests.onnx_rewriting.support import model, operators, rewritten
from tests.support import floats, ints

WRITE = """xt = Transpose <perm = [1, 0, 2]> (x)
    vt = Transpose <perm = [1, 0, 2]> (v)
    yt = ScatterND (xt, i, vt)
    y = Transpose <perm = [1, 0, 2]> (yt)"""
INPUTS = "float[2, n, 8] x, int64[1, 1] i, float[2, 1, 8] v"
CALL = floats(2, 5, 8), [[-2]], floats(2, 1, 8)


def test_a_model_with_nothing_to_gain_is_unchanged():
    before = model(
        """(int64[b, n] ids) => (float[b, n, 4] y) {
            two = Constant <value = float {2}> ()
            rows = Gather (table, ids)
            idle = Relu (rows)
            y = Mul (rows, two)
        }""",
        table=floats(9, 4),
    )
    assert rewrite_onnx(before).SerializeToString() == before.SerializeToString()


def test_foreign_nodes_and_metadata_stay_byte_for_byte():
    before = model(
        f"""(float[2, n, 8] given, int64[1, 1] i, float[2, 1, 8] k, string[3] words)
            => (float[2, n, 8] out, string[3] same) <float[2, n, 8] x, float[n, 2, 8] xt> {{
            x = mine.Unheard <level = 3> (given)
            v = RandomNormalLike (k)
            {WRITE}
            q = QuantizeLinear (y, scale)
            back = DequantizeLinear (q, scale)
            out = mine.Twice (back)
            same = Identity (words)
        }}
        <domain: "mine", opset_import: ["": 18]> Twice (a) => (b) {{ b = Add (a, a) }}""",
        scale=np.float32(0.1),
        spare=floats(3),
    )
    onnx.helper.set_model_props(before, {"z": "1", "a": "2"})
    before.doc_string, before.graph.node[0].doc_string = "the model", "the node"
    before.graph.node[1].metadata_props.add(key="stack", value="here")
    values, indices = map(onnx.numpy_helper.from_array, (floats(1), ints(2)))
    values.name = "sparse"
    before.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [4]))

    after = rewritten(before)
    assert "Transpose" not in operators(after)
    assert after.graph.node[:2] == before.graph.node[:2]
    assert after.graph.node[-4:] == before.graph.node[-4:]
    assert after.graph.initializer[:2] == list(before.graph.initializer)
    assert [each.name for each in after.graph.value_info] == ["x"]
    for proto in (before, after):
        for field in ("node", "initializer", "value_info"):
            proto.graph.ClearField(field)
    assert after == before


def test_a_branch_is_rewritten_and_keeps_what_it_captures():
    before = model(
        f"""({INPUTS}, bool flag) => (float[2, n, 8] out) {{
            outer = Transpose <perm = [1, 0, 2]> (x)
            written = ScatterND (outer, first, row)
            kept = Transpose <perm = [1, 0, 2]> (written)
            out = If (flag) <
                then_branch = yes () => (float[2, n, 8] y) {{ {WRITE} }},
                else_branch = no () => (float[2, n, 8] z) {{ z = Neg (kept) }}>
        }}""",
        first=[[0]],
        row=floats(1, 2, 8),
    )
    after = rewritten(before, (*CALL, True), (*CALL, False), avoid=["ScatterND"])
    assert after.graph.node[-1].attribute[1] == before.graph.node[-1].attribute[1]


def test_an_initialiser_that_the_caller_can_override_is_no_constant():
    before = model(f"({INPUTS}) => (float[2, n, 8] y) {{ {WRITE} }}", i=[[1]])
    after = rewritten(before)
    assert after != before and any("i" in node.input for node in after.graph.node)


def test_an_operator_to_avoid_in_a_function_is_an_error():
    before = model(
        f"""({INPUTS}) => (float[2, n, 8] out) {{ out = mine.Write (x, i, v) }}
        <domain: "mine", opset_import: ["": 18]> Write (x, i, v) => (y) {{ {WRITE} }}"""
    )
    with pytest.raises(ModelError, match=r"ScatterND node 'yt' .* in the function 'Write'"):
        rewrite_onnx(before, avoid=["ScatterND"])


def test_raising_the_opset_converts_only_the_nodes_that_need_it():
    before = model(
        """(float[2, 3, 4] x) => (float[1, 2, 1, 4] y, float[1, 3, 4] a) {
            soft = Softmax <axis = 1> (x)
            mean = ReduceMean <axes = [1]> (soft)
            positive = mine.Positive (mean)
            y = Unsqueeze <axes = [0]> (positive)
            a, b = Split (x)
        }
        <domain: "mine", opset_import: ["": 12]> Positive (a) => (b) {
            most = ReduceMax <axes = [0]> (a)
            b = Add (a, most)
        }""",
        opset=12,
    )
    before.graph.node[1].name, before.graph.node[1].doc_string = "named", "described"
    after = rewritten(before, [floats(2, 3, 4)], opset=24)
    assert after.opset_import[0].version == after.functions[0].opset_import[0].version == 24
    assert [each.doc_string for each in after.graph.node if each.name == "named"] == ["described"]
    with pytest.raises(ModelError, match="can only be raised"):
        rewrite_onnx(before, opset=11)


def test_a_git_lfs_pointer_is_not_read_as_indices(tmp_path):
    before = model("(float[4, 2] x) => (float[2, 2] y) { y = Gather (x, i) }", i=ints(3, 1))
    onnx.external_data_helper.set_external_data(before.graph.initializer[0], "i.bin", 0, 16)
    before.graph.initializer[0].ClearField("raw_data")
    (tmp_path / "i.bin").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ModelError, match="Git LFS pointer"):
        rewrite_onnx(before, base_dir=tmp_path)


@pytest.mark.parametrize("is_stated", [False, True])
def test_no_size_is_taken_from_the_default_of_an_input(is_stated):
    before = model(
        """(float[40] scores, float[40, 256] x, int64[1] k) => (float[m, 256] y) {
            best, i = TopK (scores, k)
            column = Unsqueeze (i, one)
            all = Expand (column, width)
            y = GatherElements (x, all)
        }""",
        k=[8],
        one=[1],
        width=[1, 256],
    )
    if is_stated:
        before.graph.value_info.extend(onnx.shape_inference.infer_shapes(before).graph.value_info)
    feed = {"scores": floats(40), "x": floats(40, 256), "k": ints(16)}
    after = rewrite_onnx(before, avoid=["GatherElements"])
    (got,) = onnxruntime.InferenceSession(after.SerializeToString()).run(None, feed)
    np.testing.assert_array_equal(got, feed["x"][np.argsort(-feed["scores"])[:16]])


def test_a_loop_body_does_not_get_a_name_that_its_own_input_hides():
    before = model(
        """(float[4, 3] x, float[4, 3] start, int64 trips) => (float[4, 3] y) {
            same = GatherND (x, rows)
            y = Loop (trips, , start) <body = step (int64 at, bool go, float[4, 3] x)
                => (bool again, float[4, 3] sum) { again = Identity (go)  sum = Add (x, same) }>
        }""",
        rows=np.arange(4)[:, None],
    )
    rewritten(before, (floats(4, 3), floats(4, 3, seed=1), 3), avoid=["GatherND"])


def test_a_replacement_keeps_the_name_and_the_metadata_of_its_node():
    before = model(f"({INPUTS}) => (float[2, n, 8] y) {{ {WRITE} }}")
    last = before.graph.node[-1]
    last.name, last.doc_string = "/attention/write", "the cache"
    last.metadata_props.add(key="namespace", value="attention")
    nodes = rewritten(before, CALL).graph.node
    assert (nodes[-1].name, nodes[-1].doc_string) == (last.name, last.doc_string)
    assert all(node.metadata_props == last.metadata_props for node in nodes)
