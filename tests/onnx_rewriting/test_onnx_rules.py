"""Rules on ONNX's operators in whole models: names, graphs within graphs, files and commands."""

from pathlib import Path

import networkx as nx
import numpy as np
import onnx
import pytest

import regraft
from examples.onnx_rules import batch_norm_into_conv, bias_gelu
from regraft.matcher import build, capture, op, rule, wildcard
from tests.cli.conftest import cli  # noqa: F401  (a fixture)
from tests.onnx_rewriting.support import model, operators, rewritten, runner
from tests.support import floats

# ruff: noqa: F811

P, B, x = op.onnx, build.onnx, capture("x")


@rule(P.Neg(P.Neg(x)) | P.Identity(x))
def cancel(x):
    return x


@rule(P.Relu(x))
def by_max(x):
    return B.Max(x, 0)


@pytest.mark.parametrize(
    ("nodes", "left"),
    [
        ("a = Abs (x)  n = Neg (a)  y = Neg (n)  z = Exp (a)", {"Abs": 1, "Exp": 1}),
        ("n = Neg (x)  y = Neg (n)  z = Identity (x)", {"Identity": 2}),
        ("z = Abs (x)  n = Neg (z)  y = Neg (n)", {"Abs": 1, "Identity": 1}),
        ("a = Abs (x)  y = Identity (a)  z = Identity (a)", {"Abs": 1, "Identity": 1}),
        ("z = Neg (x)  y = Neg (z)  idle = Exp (x)", {"Neg": 1, "Identity": 1, "Exp": 1}),
    ],
)
def test_outputs_keep_their_names(nodes, left):
    before = model(f"(float[3] x) => (float[3] y, float[3] z) {{ {nodes} }}")
    assert operators(rewritten(before, [floats(3)], rules=cancel)) == left


def test_all_else_stays_and_new_nodes_take_names_and_metadata():
    @rule(P.Relu(x))
    def by_halves(x):
        return B.Mul(B.Add(x, B.Abs(x)), 0.5)

    before = model(
        "(float[3] x) => (float[3] z) { a = Mul (x, w)  y = Relu (a)  z = Exp (y) }",
        w=floats(3),
        spare=floats(2),
    )
    relu = before.graph.node[1]
    relu.name, relu.doc_string = "activation", "described"
    relu.metadata_props.add(key="namespace", value="block")
    after = rewritten(before, [floats(3)], rules=by_halves)
    first, *new, last = after.graph.node
    assert [first, last] == before.graph.node[::2]
    assert after.graph.initializer[:2] == list(before.graph.initializer)
    assert (new[-1].name, new[-1].doc_string, new[-1].output) == ("activation", "described", ["y"])
    assert all(node.metadata_props == relu.metadata_props for node in new)


def test_a_body_is_rewritten_and_follows_what_it_reads_from_outside():
    before = model(
        """(float[3] x, float[3] start, int64 trips) => (float[3] y) {
            n = Neg (x)
            same = Neg (n)
            y = Loop (trips, , start) <body = step (int64 at, bool go, float[3] x)
                => (bool again, float[3] sum) {
                again = Identity (go)
                r = Relu (same)
                sum = Add (x, r)
            }>
        }"""
    )
    after = rewritten(before, (floats(3), floats(3, seed=1), 3), rules=[cancel, by_max])
    assert operators(after) == {"Loop": 1, "Identity": 1, "Max": 1, "Add": 1}


def test_an_output_does_not_move_before_a_branch_that_uses_its_name():
    before = model(
        """(float[3] x, bool flag) => (float[3] y, float[3] out) {
            e = Exp (x)
            y = If (flag) <
                then_branch = yes () => (float[3] r) { out = Abs (e)  r = Sqrt (out) },
                else_branch = no () => (float[3] r) { r = Sin (e) }>
            n = Neg (e)
            out = Neg (n)
        }"""
    )
    after = regraft.rewrite_onnx(before, rules=cancel)
    onnx.checker.check_model(after, full_check=True)
    assert "Neg" not in operators(after)


NORMALISED = "c = Conv (x, w)  r = BatchNormalization (c, s, s, s, s)"
WEIGHTS = {"w": floats(32, 32, 1, 1), "s": 1 + abs(floats(32))}
IMAGE = floats(1, 32, 2, 2)


def test_a_branch_sees_outer_weights_and_those_that_it_frees_go():
    before = model(
        f"""(float[1, 32, 2, 2] x, bool flag) => (float[1, 32, 2, 2] y) {{
            y = If (flag) <
                then_branch = yes () => (float[1, 32, 2, 2] r) {{ {NORMALISED} }},
                else_branch = no () => (float[1, 32, 2, 2] r) {{ r = Neg (x) }}>
        }}""",
        **WEIGHTS,
    )
    after = rewritten(before, rules=batch_norm_into_conv)
    assert "BatchNormalization" not in operators(after) and not after.graph.initializer
    np.testing.assert_allclose(runner(after)(IMAGE, True), runner(before)(IMAGE, True), 1e-4, 1e-5)


def test_a_function_is_rewritten_with_the_types_of_its_calls():
    @rule(P.Softplus(x.has_rank(1)))
    def to_contrib(x):
        return B("com.microsoft").Gelu(B.Add(x, 1))

    @rule(P.LeakyRelu(x, alpha=0.0))
    def to_relu(x):
        return B.Relu(x)

    @rule(P.Elu(x).ignoring())
    def negated_twice(root, x):
        return None if x.op == "Neg" else B.Elu(B.Neg(B.Neg(x)), **root.attrs)

    before = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 18, "mine": 1]>
        main (float[3] x) => (float[3] y) { y = mine.Outer (x) }
        <domain: "mine", opset_import: ["": 18]> Inner <slope> (a) => (d) {
            b = LeakyRelu <alpha: float = @slope> (a)
            c = Elu <alpha: float = @slope> (b)
            d = Softplus (c)
        }
        <domain: "mine", opset_import: ["mine": 1]> Outer (a) => (b) {
            b = mine.Inner <slope = 0.5> (a)
        }"""
    )
    after = rewritten(before, [-abs(floats(3))], rules=[to_relu, negated_twice])
    assert operators(after)["Neg"] == 2 and "Relu" not in operators(after)
    after = rewritten(before, rules=to_contrib)
    assert "Gelu" in operators(after) and runner(after)(floats(3))[0].shape == (3,)
    assert all(
        each.opset_import[-1].domain == "com.microsoft" for each in (after, after.functions[0])
    )
    assert regraft.find(P("mine").Inner(x, slope=0.5), before)[0].function == "Outer"


def test_a_number_takes_a_type_that_only_the_run_knows():
    text = "(float[3] x) => (float[3] y) { u = com.microsoft.Gelu (x)  r = Relu (u)  y = Neg (r) }"
    assert "CastLike" in operators(rewritten(model(text), [floats(3)], rules=by_max))
    assert "no CastLike" in regraft.why_not(by_max, model(text, opset=13))


def test_the_weights_of_an_early_model_are_constants_although_they_are_inputs():
    ports = "float[1, 32, 2, 2] x, float[32, 32, 1, 1] w, float[32] s"
    before = model(f"({ports}) => (float[1, 32, 2, 2] r) {{ {NORMALISED} }}", 8, **WEIGHTS)
    before.ir_version = 3
    after = regraft.rewrite_onnx(before, rules=batch_norm_into_conv)
    onnx.checker.check_model(after, full_check=True)
    assert operators(after) == {"Conv": 1} and [each.name for each in after.graph.input] == ["x"]


def test_nodes_that_are_out_of_order_are_read():
    before = model("(float[3] x) => (float[3] y) { y = Relu (a)  a = Exp (x) }")
    after = regraft.rewrite_onnx(before, rules=by_max)
    np.testing.assert_array_equal(runner(after)(floats(3)), runner(before)(floats(3)))


RULES = "from examples.onnx_rules import batch_norm_into_conv, hard_swish"


@pytest.fixture
def files(cli):
    proto = model(f"(float[n, 32, 2, 2] x) => (float[n, 32, 2, 2] r) {{ {NORMALISED} }}", **WEIGHTS)
    onnx.save(proto, "m.onnx", save_as_external_data=True, location="m.data")
    Path("own.py").write_text(RULES)


def test_external_weights_are_read_when_a_rule_asks(cli, files):
    unloaded = onnx.load("m.onnx", load_external_data=False)
    assert "`w` is in another file" in regraft.why_not(batch_norm_into_conv, unloaded)
    after = regraft.rewrite_onnx(unloaded, rules=batch_norm_into_conv, base_dir=".")
    np.testing.assert_allclose(runner(after)(IMAGE), runner("m.onnx")(IMAGE), 1e-4, 1e-5)
    cli("rewrite m.onnx -o out.onnx --rules own.py")
    np.testing.assert_allclose(runner("out.onnx")(IMAGE), runner("m.onnx")(IMAGE), 1e-4, 1e-5)


def test_new_weights_too_large_for_the_model_get_a_file(cli, files, monkeypatch):
    monkeypatch.setattr("regraft.inspection.onnx_route.files._MOST_NEW_BYTES", 1000)
    cli("rewrite m.onnx -o out.onnx --rules own.py")
    assert Path("out.onnx").stat().st_size < 1000 < Path("out.onnx.1.data").stat().st_size
    np.testing.assert_allclose(runner("out.onnx")(IMAGE), runner("m.onnx")(IMAGE), 1e-4, 1e-5)


@pytest.mark.parametrize("target", ["onnx", "cpu"])
def test_explain_and_check_tell_what_each_rule_did(cli, files, target):
    text = cli(f"explain m.onnx --rules own.py -t {target}").stdout
    assert "batch_norm_into_conv" in text
    assert "Near miss: hard_swish: the graph has no Mul" in text
    text = cli(f"check m.onnx --rules own.py -t {target}").stdout
    assert "Skipped   rule hard_swish: it never fired: the graph has no Mul" in text
    assert "Different" not in text and "rule batch_norm_into_conv" not in text


@pytest.mark.parametrize("target", ["onnx", "cpu"])
def test_check_finds_a_wrong_rule(cli, files, target):
    Path("wrong.py").write_text(
        "from regraft.matcher import *\n"
        "@rule(op.onnx.BatchNormalization(capture('x'), ...))\n"
        "def dropped(x): return x\n"
    )
    assert "Different" in cli(f"check m.onnx --rules wrong.py -t {target}", code=1).stdout


def test_match_and_draw(cli, files):
    assert cli("match m.onnx", "op.onnx.Conv(x, w, pads=p)").stdout == (
        "main.c: Conv  x=x  w=w  p=[0, 0, 0, 0]\n"
    )
    assert (
        "main.r: BatchNormalization"
        in cli("match m.onnx batch_norm_into_conv --rules own.py").stdout
    )
    assert (
        "pads is (0, 0, 0, 0)" in cli("match m.onnx", "op.onnx.Conv(x, w, pads=1)", code=1).stdout
    )
    cli("draw m.onnx --rules own.py -t onnx -o graph.graphml")
    roles = {(x["title"], x["role"]) for x in nx.read_graphml("graph.graphml").nodes.values()}
    assert roles == {
        ("x", "input"),
        ("Conv", "new"),
        ("Conv", "matched"),
        ("BatchNormalization", "matched"),
    }


def test_match_takes_a_model_that_cannot_be_imported(cli):
    text = "(float[3] x) => (float[3] y) { e = Exp (x)  y = mine.Unheard (e) }"
    onnx.save(model(text), "m.onnx")
    assert "exp" in cli("match m.onnx op.exp(_)").stdout
    assert "main.y: mine.Unheard  v=e" in cli("match m.onnx", "op.onnx('mine').Unheard(v)").stdout


def test_a_rule_lets_a_model_import():
    @rule(P("mine").Twice(x, note=wildcard()))
    def spell_out(x):
        return B.Add(x, x)

    proto = model('(float[n] x) => (float[n] y) { y = mine.Twice <note = "a"> (x) }')
    compiled = regraft.Model(proto, rules=[spell_out, bias_gelu])
    np.testing.assert_array_equal(compiled(floats(3)), 2 * floats(3))
