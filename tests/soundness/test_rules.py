"""Each wrong rule is refuted by code that can be pasted, and its corrected twin is not accused."""

import pytest

from regraft.testing import verify
from tests.soundness.rules import held_out, on_onnx, on_relax
from tests.soundness.rules.pairs import pairs_in

PAIRS = {
    f"{module.__name__.rpartition('.')[-1]}.{name}": pair
    for module in (on_relax, on_onnx, held_out)
    for name, pair in pairs_in(module).items()
}
# Two in three are left to the slow tests.
SOME = [
    pytest.param(name, marks=[pytest.mark.slow] * bool(at % 3)) for at, name in enumerate(PAIRS)
]


@pytest.mark.parametrize("name", SOME)
def test_a_wrong_rule_is_refuted(name):
    pair = PAIRS[name]
    verdict = verify(pair.wrong, name="rule", **pair.options)
    assert verdict.counterexample, str(verdict)
    with pytest.raises(AssertionError, match="is refuted"):
        exec(verdict.counterexample.code, {"rule": pair.wrong})
    exec(verdict.counterexample.code, {"rule": pair.right})


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIRS)
def test_a_right_rule_passes(name):
    verdict = verify(PAIRS[name].right, effort=0.5, **PAIRS[name].options)
    assert verdict.passed, str(verdict)
