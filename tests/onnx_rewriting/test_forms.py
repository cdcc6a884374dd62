"""What each kind of read and write becomes."""

import numpy as np
import pytest

from regraft.frontends.errors import ModelError
from regraft.matcher import build, capture, op, rule
from regraft.onnx_rewriting import rewrite_onnx
from regraft.onnx_rewriting.driver import UnwrittenRuleWarning
from tests.onnx_rewriting.support import SCATTERS, model, operators, rewritten, runner
from tests.support import floats, ints


def write(shape="2, 64, 16", count="1", reduction="", positions="", opset=18, **weights):
    """`x[:, pos] = v`, as it is exported. `positions` may compute `pos` from `given`."""
    batch, _, width = shape.split(", ")
    given = "" if "Range" in positions else f"[{count}]"
    return model(
        f"""(float[{shape}] x, int64{given} given,
             float[{batch}, {count}, {width}] v) => (float[{shape}] y) {{
            {positions or "pos = Identity (given)"}
            rows = Unsqueeze (pos, last)
            xt = Transpose <perm = [1, 0, 2]> (x)
            vt = Transpose <perm = [1, 0, 2]> (v)
            yt = ScatterND <reduction = "{reduction or "none"}"> (xt, rows, vt)
            y = Transpose <perm = [1, 0, 2]> (yt)
        }}""",
        opset,
        last=[-1],
        **weights,
    )


def static_write(positions, length=12, **options):
    count = len(positions)
    before = write(
        f"2, {length}, 16", count, positions="pos = Identity (at)", at=positions, **options
    )
    x = floats(2, length if isinstance(length, int) else 12, 16)
    return before, (x, np.zeros(count, "int64"), floats(2, count, 16))


def attributes(proto, op_type):
    (node,) = (each for each in proto.graph.node if each.op_type == op_type)
    return {each.name: each.s or each.i for each in node.attribute}


@pytest.mark.parametrize("opset", [16, 18, 23])
def test_a_write_loses_its_transposes_and_keeps_negative_indices(opset):
    calls = [(floats(2, 64, 16), ints(*at), floats(2, 2, 16)) for at in ([5, 9], [-1, -64])]
    after = rewritten(write(count=2, opset=opset), *calls)
    assert "Transpose" not in operators(after)
    assert not any(a.name == "reduction" for node in after.graph.node for a in node.attribute)


def test_symbolic_sizes_stay_and_may_be_zero():
    sizes = [(2, 9, 3), (1, 4, 1), (3, 5, 0), (0, 5, 2)]
    calls = [(floats(b, n, 16), np.arange(t) - 1, floats(b, t, 16)) for b, n, t in sizes]
    assert "Transpose" not in operators(rewritten(write("b, n, 16", "t"), *calls))


def test_a_static_slice_becomes_slice_and_concat():
    after = rewritten(*static_write([3, 4, 5]))
    assert operators(after) == {"Slice": 2, "Concat": 1}


@pytest.mark.parametrize("length", [12, "n"])
@pytest.mark.parametrize("reduction", ["", "add"])
@pytest.mark.parametrize(
    "positions", [[3, 4], [1, 4, 7, 10], [0, 5, 10], [9, 7, 5], [7, 0, -1], [4, 1, -8]]
)
def test_any_write_at_static_places_can_do_without_a_scatter(positions, reduction, length):
    rewritten(*static_write(positions, length, reduction=reduction), avoid=SCATTERS)


def test_one_position_needs_no_scatter_even_if_it_is_data():
    calls = [(floats(2, 64, 16), ints(at), floats(2, 1, 16)) for at in (0, 63, -2)]
    rewritten(write(), *calls, avoid=SCATTERS)


def test_what_cannot_be_avoided_is_named_with_the_reason():
    with pytest.raises(ModelError, match=r"ScatterND node 'yt' cannot be avoided: .* from data"):
        rewrite_onnx(write(count=3), avoid=SCATTERS)
    with pytest.raises(ValueError, match="ScatterND"):
        rewrite_onnx(write(), avoid="ScaterND")


def test_a_reduction_into_indices_that_may_repeat_never_becomes_a_scatter_nd():
    before = model(
        """(float[50, 64] x, int64[4000, 1] i, float[4000, 64] v) => (float[50, 64] y) {
            all = Expand (i, shape)
            y = ScatterElements <reduction = "add"> (x, all, v)
        }""",
        shape=[4000, 64],
    )
    assert rewrite_onnx(before) == rewrite_onnx(before, distinct=True) == before
    with pytest.raises(ModelError, match="ScatterND races on indices that may repeat"):
        rewrite_onnx(before, avoid=["ScatterElements"])


def test_an_assignment_keeps_its_order_unless_the_indices_are_promised_distinct():
    before = model(
        """(float[500, 64] x, int64[400, 1] i, float[400, 64] v) => (float[500, 64] y) {
            all = Expand (i, shape)
            y = ScatterElements (x, all, v)
        }""",
        shape=[400, 64],
    )
    assert rewrite_onnx(before) == before
    call = floats(500, 64), np.arange(400)[:, None] - 7, floats(400, 64)
    assert operators(rewritten(before, call, distinct=True)) == {"ScatterND": 1}


COLUMNS = """(float[30, 40] x, int64[2, 5000] c) => (float[5000] y) {
    rows = Transpose (c)
    y = GatherND (x, rows)
}"""


@pytest.mark.parametrize("avoid", [[], ["GatherND", "GatherElements"]])
def test_a_flat_index_still_wraps_and_checks_each_coordinate(avoid):
    x, c = floats(30, 40), np.arange(10000).reshape(2, -1) % 60 - 30
    after = rewritten(model(COLUMNS), (x, c), avoid=avoid)
    assert "GatherND" not in operators(after)
    c[:, 0] = 0, 40
    with pytest.raises(Exception, match=r"(?i)out of"):
        runner(after)(x, c)


@pytest.mark.parametrize("opset", [11, 18])
def test_an_expanded_index_reads_whole_rows(opset):
    before = model(
        """(float[4, 20, 256] x, int64[4, 6, 1] i) => (float[4, 6, 256] y) {
            all = Expand (i, shape)
            y = GatherElements <axis = 1> (x, all)
        }""",
        opset,
        shape=[4, 6, 256],
    )
    after = rewritten(before, (floats(4, 20, 256), np.arange(24).reshape(4, 6, 1) - 10))
    assert "Expand" not in operators(after) and after.graph.node[-1].op_type == "GatherND"


def test_a_masked_write_needs_no_nonzero_but_a_masked_read_does():
    def masked(shape, last):
        return model(
            f"""(float[n, 3] x, bool[n] m, float[1] v) => (float[{shape}] y) {{
                columns = NonZero (m)
                rows = Transpose (columns)
                old = GatherND (x, rows)
                shape = Shape (old)
                new = Expand (v, shape)
                y = {last}
            }}"""
        )

    calls = [(floats(4, 3), np.array(m, bool), floats(1)) for m in ([1, 0, 1, 1], [0] * 4)]
    rewritten(masked("n, 3", "ScatterND (x, rows, new)"), *calls, avoid=["NonZero", *SCATTERS])
    with pytest.raises(ModelError, match=r"NonZero node 'columns' .* depends on the data"):
        rewrite_onnx(masked("k, 3", "Add (old, new)"), avoid=["NonZero"])


def test_one_position_of_a_cache_becomes_tensor_scatter():
    calls = [(floats(2, 64, 16), ints(at), floats(2, 1, 16)) for at in (0, 63, -1)]
    after = rewritten(write(), *calls, opset=24)
    assert attributes(after, "TensorScatter") == {"axis": 1}


@pytest.mark.parametrize("count", [3, "t"])
def test_a_window_becomes_tensor_scatter_even_where_it_wraps(count):
    positions = """length = Shape <start = 1, end = 2> (v)
        scalar = Squeeze (length, last)
        stop = Add (given, scalar)
        pos = Range (given, stop, one)"""
    x, v = floats(2, 64, 16), floats(2, 3, 16)
    calls = [(x, np.int64(start), v) for start in (0, 61, -3, -1)]
    after = rewritten(write(count=count, positions=positions, one=1), *calls, opset=24)
    assert "TensorScatter" in operators(after)
    with pytest.raises(Exception, match=r"(?i)out of"):
        runner(after)(x, np.int64(62), v)


def test_positions_that_may_have_gaps_do_not_become_tensor_scatter():
    call = floats(2, 64, 16), ints(7, 2, 30), floats(2, 3, 16)
    assert "TensorScatter" not in operators(rewritten(write(count=3), call, opset=24))


def test_a_size_that_may_broadcast_is_not_taken_for_the_other():
    before = model(
        """(float[n, 8, 64] a, float[m, 8, 64] b, int64[1, 1] i, float[1, k, 64] v)
            => (float[k, 8, 64] y) {
            x = Add (a, b)
            xt = Transpose <perm = [1, 0, 2]> (x)
            yt = ScatterND (xt, i, v)
            y = Transpose <perm = [1, 0, 2]> (yt)
        }"""
    )
    sizes = (1, 5), (5, 1), (5, 5)
    calls = [(floats(n, 8, 64), floats(m, 8, 64), [[3]], floats(1, 5, 64)) for n, m in sizes]
    rewritten(before, *calls, avoid=["ScatterND"])


TWO_SUMS = """(int32[2, 3, 4] x) => (int32[2] y) {
    inner = ReduceSum <keepdims = 0> (x, one)
    y = ReduceSum <keepdims = 0> (inner, one)
}"""


def test_a_rule_of_the_users_applies():
    from examples.merge_sums import merge_sums

    x = np.arange(24, dtype="int32").reshape(2, 3, 4)
    after = rewritten(model(TWO_SUMS, one=[1]), [x], rules=[merge_sums])
    assert operators(after) == {"ReduceSum": 1}


def test_a_rule_whose_result_cannot_be_written_is_reported():
    @rule(op.exp(capture("x")))
    def sort_instead(x):
        return build.sort(x)

    before = model("(float[4] x) => (float[4] y) { y = Exp (x) }")
    with pytest.warns(UnwrittenRuleWarning, match="Exp node 'y' stays.*Relax's sort"):
        assert rewrite_onnx(before, rules=sort_instead) == before


def test_a_write_into_a_constant_is_folded_for_a_reader_that_is_no_view():
    text = "(float[4] x) => (float[4] y) { mask = ScatterND (base, at, v)  y = Add (x, mask) }"
    before = model(text, base=floats(4), at=[[1]], v=floats(1, seed=1))
    assert operators(rewritten(before, [floats(4)])) == {"Add": 1}


def test_a_long_chain_of_column_assignments_needs_few_copies():
    count = 70
    steps = "\n".join(
        f"""t{k} = Transpose (y{k})
            v{k} = Mul (v, scale{k})
            s{k} = ScatterND (t{k}, at{k}, v{k})
            y{k + 1} = Transpose (s{k})"""
        for k in range(count)
    )
    weights = {f"at{k}": [[k]] for k in range(count)}
    weights |= {f"scale{k}": np.float32(k) for k in range(count)}
    text = f"(float[500, 80] y0, float[1, 500] v) => (float[500, 80] y{count}) {{ {steps} }}"
    after = rewritten(model(text, **weights), (floats(500, 80), floats(1, 500)))
    assert operators(after).keys() == {"Mul", "Reshape", "Slice", "Concat"}
    assert operators(after)["Concat"] <= 3


def test_writes_that_share_a_mask_all_do_without_its_nonzero():
    before = model(
        """(float[4] x, float[4] z, bool[4] m, float[k] v) => (float[4] a, float[4] b) {
            columns = NonZero (m)
            rows = Transpose (columns)
            a = ScatterND (x, rows, v)
            b = ScatterND (z, rows, v)
        }"""
    )
    masks = np.array([[1, 0, 1, 1], [0] * 4], bool)
    calls = [(floats(4), floats(4, seed=1), m, floats(m.sum())) for m in masks]
    rewritten(before, *calls, avoid=["NonZero"])


def test_a_slice_whose_bounds_follow_a_symbolic_size():
    positions = """shape = Shape <start = 1, end = 2> (x)
        length = Squeeze (shape)
        all = Range (zero, length, one)
        pos = Slice (all, first, last)"""
    before = write("2, n, 16", "m", positions=positions, zero=0, one=1, first=[1])
    calls = [(floats(2, n, 16), 0, floats(2, max(n - 2, 0), 16)) for n in (9, 3, 2, 1)]
    assert not operators(rewritten(before, *calls)).keys() & {"Transpose", *SCATTERS}


def test_a_slice_past_the_end_of_a_symbolic_axis_is_still_an_error():
    before, (x, *others) = static_write([3, 4], "n")
    after = rewritten(before, (x, *others), (x[:, :5], *others), avoid=SCATTERS)
    assert operators(after)["Concat"] == 1 and "Where" not in operators(after)
    with pytest.raises(Exception, match=r"(?i)out of"):
        runner(after)(x[:, :4], *others)
