import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import networkx as nx
import onnx
import pygraphviz
import pytest
import tvm
from tvm.relax import op

import regraft
from regraft.inspection.text import printable
from regraft.rewrites.rules import NAMES, RULES
from tests.support import emit, module

ODD_NAMES = ['<b>&amp;"]; x [', "\\N\\l'''\\", "\x1b[31m\n\u202e缓存"]

UNFUSED = "--skip fuse_into_users --skip fuse_operand"


def roles(path):
    graph = nx.read_graphml(path)
    return Counter((node["side"], node["role"]) for node in graph.nodes.values())


def texts(path):
    return [each.text for each in ElementTree.parse(path).iter() if each.tag.endswith("}text")]


def test_a_picture_has_both_sides(cli):
    cli("draw step.onnx -o graph.svg --donate cache")
    assert {"Before", "After", "scatter_nd", "cache[:, pos] = k", "in place"} <= {
        *texts("graph.svg")
    }


def test_roles(cli):
    cli("draw step.onnx -o copied.graphml")
    cli("draw step.onnx -o donated.graphml -d cache")
    assert roles("copied.graphml")["after", "copy"] == 1
    found = roles("donated.graphml")
    assert (found["after", "in_place"], found["after", "copy"], found["before", "kept"]) == (
        1,
        0,
        0,
    )
    assert found["before", "matched"] >= 4


def test_a_large_graph_is_drawn_around_its_matches(cli):
    def body(x, i):
        for at in range(100):
            x = emit(op.take(x, i, 0) if at == 50 else op.sin(x))
        return x

    regraft.save(module(body, x=(4, 4), i=((4,), "int64")), "long.json")
    assert cli.json(f"draw long.json -o part.dot {UNFUSED}")["nodes"] == 12
    assert len(pygraphviz.AGraph("part.dot")) == 12
    assert "Before (4 of 103 nodes)" in Path("part.dot").read_text()
    assert cli.json(f"draw long.json -o whole.dot --whole {UNFUSED}")["nodes"] == 206


def test_what_is_left_out_is_marked_and_keeps_the_picture_connected(cli):
    def body(x, i):
        for at in range(90):
            x = emit(
                op.take(x, i, 0) if at % 30 == 10 else op.sin(x) + x if at == 25 else op.sin(x)
            )
        return x

    regraft.save(module(body, x=(4, 4), i=((4,), "int64")), "long.json")
    cli(f"draw long.json -o part.graphml {UNFUSED}")
    graph = nx.read_graphml("part.graphml")
    after = graph.subgraph(name for name, side in graph.nodes(data="side") if side == "after")
    assert nx.is_directed_acyclic_graph(after)
    path = [after.nodes[name] for name in nx.dag_longest_path(after)]
    markers = [(node["title"], node["detail"]) for node in path if node["role"] == "hidden"]
    assert markers == [
        ("10 more", "sin"),
        ("28 more", "sin, add"),
        ("27 more", "sin"),
        ("19 more", "sin, return"),
    ]


def test_new_nodes_have_their_own_names_their_rule_and_their_callee(cli):
    Path("own.py").write_text(
        "from regraft.matcher import *\n"
        "@rule(op.exp(capture('x')))\n"
        "def to_library(x):\n"
        "    return build.abs(build.call_dps_packed('lib.exp', [build.abs(x)], x.ty))"
    )
    regraft.save(module(lambda x: op.exp(op.exp(op.abs(x))), x=(4,)), "exp.json")
    cli("draw exp.json -o exp.graphml --rules own.py")
    nodes = nx.read_graphml("exp.graphml").nodes.values()
    new = [node for node in nodes if node["role"] == "new"]
    assert Counter(node["title"] for node in new) == {"abs": 4, "call_dps_packed lib.exp": 2}
    assert all(node["detail"].endswith("\nby to_library") for node in new)
    after = [node for node in nodes if node["side"] == "after" and node["role"] != "input"]
    assert len({node["detail"].partition(":")[0] for node in after}) == len(after)


def test_names_stay_text(cli):
    types = [(9, 4), ((2, 1), "int64"), (2, 4)]
    mod = module(op.scatter_nd, **dict(zip(ODD_NAMES, types, strict=True)))
    regraft.save(mod, "odd.json")
    shown = set(map(printable, ODD_NAMES))

    cli("draw odd.json -o odd.svg")
    assert shown <= set(texts("odd.svg"))
    cli("draw odd.json -o odd.graphml")
    assert shown <= {title for _, title in nx.read_graphml("odd.graphml").nodes(data="title")}

    for printed in (
        cli("explain odd.json").stdout,
        cli("match odd.json op.scatter_nd(x,i,v)").stdout,
    ):
        assert all(name in printed for name in shown)
        assert printed.replace("\n", "").isprintable()
    assert cli.error("explain odd.json -d absent").rstrip("\n").isprintable()
    assert cli.json("explain odd.json")["suggested_donations"] == ODD_NAMES[:1]

    cli("rewrite odd.json -o odd.py -t relax")
    tvm.ir.assert_structural_equal(regraft.load("odd.py", allow_code=True), regraft.Simplify()(mod))


def test_match_lists_captures(cli):
    facts = cli.json("match step.onnx", "op.scatter_nd(op.permute_dims(x, axes=order), _, _)")
    [found] = facts["matches"]
    assert (found["op"], found["captures"]) == ("scatter_nd", {"x": "cache", "order": [1, 0, 2]})


def test_match_says_why_not(cli):
    printed = cli("match step.onnx", "op.scatter_nd(x, i, v, reduction='add')", code=1).stdout
    assert printed.startswith("No match: scatter_nd") and "is update, wanted add" in printed


def test_match_prints_every_root(cli):
    regraft.save(module(lambda a: op.sin(a) + op.cos(a), a=(2,)), "two.json")
    printed = cli("match two.json", "together(op.sin(x), op.cos(x))").stdout
    assert printed == "main.lv: sin, main.lv1: cos  x=a\n"
    [found] = cli.json("match two.json", "together(op.sin(x), op.cos(x))")["matches"]
    assert [root["op"] for root in found["roots"]] == ["sin", "cos"]


def test_match_is_aimed_at_one_node(cli):
    regraft.save(module(lambda a: op.exp(op.exp(a)), a=(2,)), "exp.json")
    assert cli("match exp.json op.exp(x) --at lv").stdout == "main.lv: exp  x=a\n"
    assert "is input, wanted exp" in cli("match exp.json op.exp(op.exp) --at lv", code=1).stdout
    assert "no variable is named 'lv7'" in cli.error("match exp.json op.exp --at lv7")


def test_match_knows_the_named_patterns(cli):
    [found] = cli.json("match step.onnx patterns.cache_write()")["matches"]
    assert found["captures"].items() >= {"cache": "cache", "values": "k", "axis": 1}.items()


def test_a_file_of_rules_imports_its_sibling(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine").mkdir()
    Path("mine/sibling_of_own.py").write_text(
        "from regraft.matcher import op\nturn = op.permute_dims"
    )
    Path("mine/own.py").write_text("from sibling_of_own import turn")
    assert len(cli.json("match step.onnx turn --rules mine/own.py")["matches"]) == 3


def test_match_takes_a_name_from_a_file(cli):
    Path("own.py").write_text("from regraft.matcher import *\nturn = op.permute_dims(wildcard())")
    assert len(cli.json("match step.onnx turn --rules own.py")["matches"]) == 3


def test_a_rule_matches_only_where_it_would_fire(cli):
    Path("own.py").write_text(
        "from regraft.matcher import *\n"
        "@rule(op.permute_dims(capture('x')).ignoring())\n"
        "def only_k(x):\n"
        "    return x if x.name == 'k' else None"
    )
    [found] = cli.json("match step.onnx only_k --rules own.py")["matches"]
    assert found["captures"] == {"x": "k"}


def test_a_rule_shows_the_captures_with_which_it_would_fire(cli):
    Path("own.py").write_text(
        "from regraft.matcher import *\n"
        "@rule(op.add(capture('x'), wildcard()))\n"
        "def only_b(x):\n"
        "    return x if x.name == 'b' else None"
    )
    regraft.save(module(op.add, a=(2,), b=(2,)), "add.json")
    [found] = cli.json("match add.json only_b --rules own.py")["matches"]
    assert (found["function"], found["captures"]) == ("main", {"x": "b"})


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("op.scater_nd(x)", "did you mean 'scatter_nd'"),
        ("op.add(x", "SyntaxError"),
        ("scatter_nd", "a pattern looks like"),
        ("scatter_nd(x)", "scatter_nd is not an operator"),
        ("1 + 1", "of type int"),
    ],
)
def test_a_bad_pattern(cli, pattern, message):
    assert message in cli.error("match step.onnx", pattern)


def test_rules_lists_each_with_its_line(cli):
    listed = cli.json("rules")["rules"]
    assert [each["name"] for each in listed] == list(NAMES)
    assert all("->" in each["summary"] for each in listed[: len(RULES)])
    assert "take(x, i, axis) -> gather" in cli("rules").stdout


def test_a_drawing_that_cannot_be_written_leaves_the_old_file(cli, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    Path("old.svg").write_text("precious")
    monkeypatch.setattr("os.replace", refuse)
    assert "No space left" in cli.error("draw step.onnx -o old.svg")
    assert [each.name for each in Path().glob("*old*")] == ["old.svg"]
    assert Path("old.svg").read_text() == "precious"


def test_what_is_left_out_of_an_onnx_picture_is_marked(cli):
    model = onnx.load("step.onnx")
    for at in range(50):
        model.graph.node.append(
            onnx.helper.make_node("Sin", [f"s{at}" if at else "out"], [f"s{at + 1}"])
        )
    model.graph.output[0].name = "s50"
    onnx.save(model, "long.onnx")
    cli("draw long.onnx --opset 24 -o part.graphml")
    nodes = nx.read_graphml("part.graphml").nodes.values()
    markers = [(each["title"], each["detail"]) for each in nodes if each["role"] == "hidden"]
    assert markers == [("49 more", "Sin")] * 2
