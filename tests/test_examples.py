"""The examples that need no download, and regraft's passes in a user's own pipeline."""

import runpy
from pathlib import Path

import pytest
import tvm
import tvm_ffi
from tvm.relax import op

import regraft
from regraft.kernels.recipe import Recipe
from tests.support import module

EXAMPLES = Path(__file__).parents[1] / "examples"
WRITE = module(op.scatter_nd, x=(9, 4), i=((2, 1), "int64"), v=(2, 4))


def printed_by(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def test_the_demo(capfd):
    runpy.run_path(str(EXAMPLES / "demo.py"), run_name="__main__")
    printed, warned = capfd.readouterr()
    assert not warned
    assert "cache[:, :, pos] = k" in printed
    assert "equal to NumPy; returns a copy of the cache" in printed
    assert "equal to NumPy; returns the caller's own cache" in printed


def test_own_pipeline(capsys):
    printed = printed_by("own_pipeline.py", capsys)
    assert printed.startswith("Running regraft.Lower\nRunning regraft.UseInPlace\n")
    assert printed.endswith("Positions written in the caller's cache: [7]\n")


def stages():
    return tvm.transform.Sequential([regraft.Simplify(), regraft.Lower(), regraft.UseInPlace("x")])


def recipes(mod):
    return list(filter(None, map(Recipe.of, mod.functions.values())))


def test_a_disabled_pass_does_not_run():
    with tvm.transform.PassContext(disabled_pass=["regraft.UseInPlace"]):
        assert [each.settings.in_place for each in recipes(stages()(WRITE))] == [False]
    with tvm.transform.PassContext(disabled_pass=["regraft.Lower"]):
        assert tvm_ffi.structural_equal(regraft.Lower()(WRITE), WRITE)


def test_the_current_target_is_used():
    with tvm.target.Target({"kind": "llvm", "opt-level": 1}):
        [recipe] = recipes(stages()(WRITE))
    assert '"opt-level":1' in recipe.target.replace(" ", "")


@pytest.mark.filterwarnings("ignore:.*writes nothing in place")
def test_running_twice_or_for_nothing_is_harmless():
    once, idle = stages()(WRITE), module(op.exp, x=(4,))
    tvm.ir.assert_structural_equal(stages()(once), once)
    tvm.ir.assert_structural_equal(stages()(idle), idle)
