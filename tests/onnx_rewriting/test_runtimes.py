"""What is written runs where the original did."""

import itertools
import warnings

import numpy as np
import onnx
import pytest
from onnxruntime.capi import _pybind_state

from regraft.onnx_rewriting import rewrite_onnx
from regraft.onnx_rewriting.emit import runtimes
from regraft.onnx_rewriting.leftovers import LostUpdatesWarning
from tests.onnx_rewriting.support import SCATTERS, model, operators, rewritten, runner

DTYPES = ["bool", "float16", "double", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64))]


def numbers(dtype, *shape):
    drawn = np.random.default_rng(shape).integers(-5, 5, shape)
    return drawn.astype("float64" if dtype == "double" else dtype)


def rows_reduced(dtype, reduction):
    """`x[rows] op= v` at constant and distinct rows, for which ScatterND is the cheapest."""
    return model(
        f"""({dtype}[500, 64] x, {dtype}[100, 64] v) => ({dtype}[500, 64] y) {{
            all = Expand (rows, shape)
            y = ScatterElements <reduction = "{reduction}"> (x, all, v)
        }}""",
        rows=np.random.default_rng(0).permutation(500)[:100, None],
        shape=[100, 64],
    )


def test_a_scatter_nd_gains_no_reduction():
    after = rewritten(rows_reduced("float", "add"))
    assert not any(node.attribute for node in after.graph.node if node.op_type == "ScatterND")


@pytest.mark.parametrize(
    ("dtype", "reduction"),
    [
        pytest.param(*pair, marks=() if pair[1] == "max" and "16" in pair[0] else pytest.mark.slow)
        for pair in itertools.product(DTYPES, ["add", "mul", "min", "max"])
    ],
)
def test_a_reduction_runs_in_every_form(dtype, reduction):
    before, call = (
        rows_reduced(dtype, reduction),
        (numbers(dtype, 500, 64), numbers(dtype, 100, 64)),
    )
    try:
        runner(before)(*call)
    except Exception:
        pytest.skip("ONNX Runtime cannot run the original")
    rewritten(before, call)
    rewritten(before, call, avoid=["ScatterElements"])
    rewritten(before, call, avoid=SCATTERS)


@pytest.mark.parametrize("dtype", ["bool", "int16", "uint32", "uint64"])
def test_a_masked_write_runs_in_every_dtype(dtype):
    before = model(
        f"""({dtype}[6] x, bool[6] m, {dtype}[k] v) => ({dtype}[6] y) {{
            columns = NonZero (m)
            rows = Transpose (columns)
            y = ScatterND (x, rows, v)
        }}"""
    )
    call = numbers(dtype, 6), np.arange(6) % 2 == 0, numbers(dtype, 3)
    assert "Where" in operators(rewritten(before, call, avoid=["NonZero"]))


def test_the_table_of_kernels_claims_none_that_onnx_runtime_lacks():
    from regraft.onnx_rewriting.emit.operators import _ELEMENTWISE

    written = {*_ELEMENTWISE.values(), *runtimes._LACKING, "Expand", "MatMul", "Mod", "Softmax"}
    kernels = [
        (each.op_name, dtype)
        for each in _pybind_state.get_all_opkernel_def()
        if each.provider == "CPUExecutionProvider" and not each.domain
        if each.version_range[0] <= 21 <= each.version_range[1]
        for dtype in each.type_constraints.get("T", each.type_constraints.get("T1", ()))
    ]
    for op, dtype in itertools.product(written, {*DTYPES, "bfloat16"} - {"float16"}):
        formal = onnx.defs.get_schema(op, 21).inputs[op == "Where"]
        if f"tensor({dtype})" in formal.types and (op, f"tensor({dtype})") not in kernels:
            assert not runtimes.has_kernel(op, dtype.replace("double", "float64")), (op, dtype)


def test_a_reducing_scatter_nd_that_stays_is_reported():
    text = """(float[50, 64] x, int64[400, 1] i, float[400, 64] v) => (float[50, 64] y) {
        y = ScatterND <reduction = "add"> (x, i, v)
    }"""
    with pytest.warns(LostUpdatesWarning, match="ScatterND node 'y' .* loses updates"):
        rewrite_onnx(model(text))
    with warnings.catch_warnings(action="error"):
        assert "ScatterND" not in operators(rewrite_onnx(model(text), avoid=["ScatterND"]))
        rewrite_onnx(model(text.replace('"add"', '"none"')))
