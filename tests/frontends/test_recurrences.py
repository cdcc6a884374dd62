"""ONNX Scans that become folds, against ONNX Runtime."""

import pytest

import regraft
from tests.frontends.samples import check, onnx_model
from tests.support import floats

GATED = """(float[2, 19] h, float[2, 19] top,
    float[2, n, 19] x, float[n, 2, 19] gate, float[19] decay)
    => (float[2, 19] last, float[2, 19] highest, float[2, 19, n] all) {
        last, highest, all = Scan(h, top, x, gate) <
            num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [0, 1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = step (float[2, 19] old, float[2, 19] best, float[2, 19] item, float[2, 19] g)
                => (float[2, 19] new, float[2, 19] better, float[2, 19] change) {
                half = Constant<value = float {0.5}>()
                open = Sigmoid(g)
                kept = Mul(old, open)
                scaled = Mul(item, decay)
                total = Sum(kept, scaled, half)
                new = Tanh(total)
                rises = Greater(new, best)
                better = Where(rises, new, best)
                change = Sub(new, old)
            }>
    }"""
TOTALS = """(float[{state}] start, float[40] x)
    => (float[{state}] total, float[40, {state}] sums) {{
        total, sums = Scan(start, x) <num_scan_inputs = 1,
            body = step (float[{state}] old, float item)
                => (float[{state}] new, float[{state}] out) {{
                new = Add(old, item)
                out = Identity(new)
            }}>
    }}"""


def calls_in(graph):
    return regraft.from_onnx(onnx_model(graph))["main"].script().count("call_tir")


def test_an_elementwise_scan_may_have_any_length():
    states = floats(2, 19), floats(2, 19, seed=1)
    calls = [(*states, floats(2, n, 19), floats(n, 2, 19), floats(19)) for n in (1, 50)]
    check(GATED, *calls)
    assert calls_in(GATED) == 3


def test_a_scan_of_scalars():
    graph = TOTALS.format(state="").replace("[]", "").replace("40, ]", "40]")
    check(graph, (floats(1).reshape(()), floats(40)))
    assert calls_in(graph) == 2


@pytest.mark.slow
def test_items_of_another_shape_than_the_state_are_unrolled():
    check(graph := TOTALS.format(state=3), (floats(3), floats(40)))
    assert calls_in(graph) == 0
