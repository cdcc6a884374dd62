import json

import onnx
import pytest
from click.testing import CliRunner

from regraft.cli import main
from regraft.matcher import build
from regraft.testing import onnx_model

RULES = """
from regraft.matcher import build, capture, op, rule

x = capture("x")

@rule(op.negative(op.negative(x)))
def cancel_signs(x):
    return x

@rule(x - x)
def cancel(x):
    return build.zeros_like(x)

@rule(op.onnx.Identity(x.where(lambda value: value.name == "logits")))
def drop_identity(x):
    return build.onnx.Neg(build.onnx.Neg(x))
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rules.py").write_text(RULES)

    def invoke(line, code):
        result = CliRunner().invoke(main, ["verify", *line.split(), "--effort", "0.01"])
        assert result.exit_code == code, result.output
        return result.output

    return invoke


def test_each_rule_gets_a_verdict(run):
    lines = [line.split()[:2] for line in run("rules.py", 1).splitlines() if line[:1].strip()]
    assert lines == [
        ["Passed", "cancel_signs"],
        ["Refuted", "cancel"],
        ["Untested", "drop_identity"],
    ]


def test_an_assumption_lets_a_rule_pass(run):
    assert "Passed    cancel fired on" in run("rules.py cancel --assume finite", 0)


@pytest.mark.parametrize("name", ["model.onnx", "model.bin"])
def test_an_example_lets_a_rule_fire(run, name):
    onnx.save(onnx_model(build.onnx.Identity, logits=(2, 3)), name)
    assert "Passed    drop_identity" in run(f"rules.py drop_identity --example {name}", 0)


def test_json_holds_the_counterexample(run):
    (verdict,) = json.loads(run("rules.py cancel --json", 1))["rules"]
    assert not verdict["passed"]
    with pytest.raises(AssertionError, match="cancel is refuted"):
        exec(RULES + verdict["counterexample"]["code"], {})


@pytest.mark.parametrize(
    ("line", "message"),
    [("rules.py cancle", "did you mean 'cancel'"), ("rules.py --assume finit", "'finite'")],
)
def test_bad_input(run, line, message):
    assert message in run(line, 2)
