"""The ONNX importer against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import regraft
from tests.frontends.samples import (
    CACHE_WRITE,
    CACHE_WRITE_INPUTS,
    assert_close,
    check,
    compiled,
    onnx_model,
)
from tests.support import floats, ints, run_stock


def test_cache_write_at_any_batch_size():
    check(CACHE_WRITE, CACHE_WRITE_INPUTS, (floats(1, 6, 2), ints(5), floats(1, 1, 2)))


def test_shape_arithmetic_is_resolved_at_import():
    graph = """(float[n, m, 4] x) => (float[?, ?] y, int64[1] count)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] rest = {-1}> {
            shape = Shape(x)
            n = Gather(shape, zero)
            m = Gather(shape, one)
            count = Mul(n, m)
            wanted = Concat<axis = 0>(count, rest)
            y = Reshape(x, wanted)
        }"""
    text = check(graph, (floats(2, 3, 4),), (floats(5, 1, 4),))
    assert "tensor_to_shape" not in text
    assert "R.Tensor((n * m, 4)" in text


def test_sizes_that_arrive_as_data():
    graph = """(float[6, 4] x, int64[2] shape, int64[1] start, int64[1] stop) => (float[?, ?] y) {
            shaped = Reshape(x, shape)
            y = Slice(shaped, start, stop)
        }"""
    bounds = [((-1, 2), 1, 4), ((0, -1), -2, 2**63 - 1), ((3, 8), 2, 1)]
    check(graph, *((floats(6, 4), ints(*shape), ints(a), ints(b)) for shape, a, b in bounds))


def test_shapes_that_depend_on_the_data():
    graph = """(float[n, 3] x) => (float[?] y) <float zero = {0}> {
            positive = Greater(x, zero)
            columns = NonZero(positive)
            rows = Transpose(columns)
            y = GatherND(x, rows)
        }"""
    check(graph, (floats(4, 3),), (-abs(floats(2, 3)),))


def test_a_write_under_a_mask_has_static_shapes():
    graph = """(float[2, 3] x, bool[2, 3] mask, float[6] source) => (float[2, 3] y)
        <int64[1] zero = {0}> {
            columns = NonZero(mask)
            rows = Transpose(columns)
            count = Shape<end = 1>(rows)
            values = Slice(source, zero, count)
            y = ScatterND(x, rows, values)
        }"""
    text = check(graph, *((floats(2, 3), floats(2, 3) > at, floats(6)) for at in (-9, 0, 9)))
    assert "match_cast" not in text


def test_the_count_of_a_mask_is_not_read_to_write_one_number():
    graph = """(float[2, 3] x, bool[2, 3] mask) => (float[2, 3] y)
        <int64[1] flat = {-1}, float half = {0.5}> {
            columns = NonZero(mask)
            rows = Transpose(columns)
            line = Reshape(mask, flat)
            ones = Cast<to = 7>(line)
            count = ReduceSum(ones)
            values = Expand(half, count)
            y = ScatterND(x, rows, values)
        }"""
    assert "match_cast" not in check(graph, (floats(2, 3), floats(2, 3) > 0))


def test_a_size_scales_a_tensor_whose_own_size_is_a_sum():
    graph = """(float[n] x, float[m] w) => (float[?] y) {
            longer = Concat<axis = 0>(x, x)
            count = Size(w)
            factor = Cast<to = 1>(count)
            y = Mul(longer, factor)
        }"""
    check(graph, (floats(3), floats(2)))


@pytest.mark.parametrize("value", ["-inf", "-1e300"])
def test_a_tensor_filled_with_more_than_a_float_holds(value):
    graph = f"""(float[n] x) => (double[n] y) {{
            shape = Shape(x)
            y = ConstantOfShape<value = double[1] {{{value}}}>(shape)
        }}"""
    check(graph, (floats(3),))


def test_a_slice_of_an_arange_becomes_an_offset():
    graph = """(float[8, 2] x, int64[1] start, float[1, 2] row) => (float[8, 2] y)
        <int64[8] all = {0, 1, 2, 3, 4, 5, 6, 7}, int64[1] one = {1}> {
            stop = Add(start, one)
            some = Slice(all, start, stop)
            at = Unsqueeze(some, one)
            y = ScatterND(x, at, row)
        }"""
    text = check(graph, *((floats(8, 2), ints(at), floats(1, 2)) for at in (0, 7, -3)))
    assert "tensor_to_shape" not in text


def test_a_slice_from_the_end_of_a_shorter_arange():
    graph = """(float[8] x, int64[1] start, float[1] new) => (float[8] y)
        <int64[4] all = {0, 1, 2, 3}, int64[1] one = {1}> {
            stop = Add(start, one)
            some = Slice(all, start, stop)
            at = Unsqueeze(some, one)
            y = ScatterND(x, at, new)
        }"""
    check(graph, (floats(8), ints(-3), floats(1)))


def test_one_row_of_a_symbolic_number_broadcasts():
    graph = """(float[n, 2] x) => (float[n, 2] y, float[n, 2] z)
        <int64[1] last = {-1}, int64[1] end = {9223372036854775807}> {
            row = Slice(x, last, end)
            y = Sub(x, row)
            shape = Shape(x)
            z = Expand(row, shape)
        }"""
    check(graph, (floats(3, 2),), (floats(1, 2),))


def test_sums_along_an_axis_that_may_be_empty():
    graph = """(float[n, 2] x) => (float[1, 2] norm, float[n, 2] after, float[2, 2] gram)
        <int64[1] axes = {0}, int64 axis = {-2}> {
            norm = ReduceL2(x, axes)
            after = CumSum<exclusive = 1, reverse = 1>(x, axis)
            gram = Einsum<equation = "ni,nj->ij">(x, x)
        }"""
    check(graph, (floats(3, 2),), (floats(0, 2),))


def test_large_uniform_tensors_are_not_stored():
    model = onnx_model("""(float[512, 512] x) => (float[512, 512] y)
        <int64[2] shape = {512, 512}> {
            zeros = ConstantOfShape(shape)
            y = Sum(x, zeros, twos)
        }""")
    twos = np.full((512, 512), 2, "float32")
    model.graph.initializer.append(onnx.numpy_helper.from_array(twos, "twos"))
    mod = regraft.from_onnx(model)
    assert len(mod.script(show_meta=True)) < 5000
    assert_close([run_stock(mod, twos)], [twos * 2])


def test_branches_and_loops():
    graph = """(float[3] x, bool flag) => (float[3] y) <int64 times = {3}> {
            y = If(flag) <
                then_branch = yes () => (float[3] a) { a = Neg(x) },
                else_branch = no () => (float[3] b) {
                    b = Loop(times, "", x) <
                        body = step (int64 i, bool go, float[3] old) => (bool on, float[3] new) {
                            on = Identity(go)
                            new = Add(old, old)
                        }
                    >
                }
            >
        }"""
    check(graph, (floats(3), np.array(True)), (floats(3), np.array(False)))


def test_a_scan_backwards_along_another_axis():
    graph = """(float[2] start, float[2, 3] x) => (float[2] total, float[2, 3] sums) {
            total, sums = Scan(start, x) <
                num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [-1], scan_output_directions = [1],
                body = step (float[2] old, float[2] item) => (float[2] new, float[2] out) {
                    new = Add(old, item)
                    out = Neg(new)
                }
            >
        }"""
    check(graph, (floats(2), floats(2, 3)))


@pytest.mark.parametrize(
    "options",
    [
        'mode = "linear"',
        pytest.param(
            'mode = "cubic", coordinate_transformation_mode = "align_corners"',
            marks=pytest.mark.slow,
        ),
        'nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"',
    ],
)
def test_resize_by_a_fraction(options):
    graph = f"""(float[1, 1, h, 5] x) => (float[?, ?, ?, ?] y)
        <float[4] scales = {{1, 1, 1.5, 0.75}}> {{ y = Resize<{options}>(x, "", scales) }}"""
    check(graph, (floats(1, 1, 3, 5),), (floats(1, 1, 4, 5),))


def test_automatic_padding_with_strides():
    graph = """(float[1, 1, 5, 6] x, float[2, 1, 3, 2] w) => (float[?, ?, ?, ?] y) {
            features = Conv<auto_pad = "SAME_UPPER", strides = [1, 2]>(x, w)
            y = MaxPool<auto_pad = "SAME_LOWER", strides = [2, 2], kernel_shape = [2, 3]>(features)
        }"""
    check(graph, (floats(1, 1, 5, 6), floats(2, 1, 3, 2)))


def test_sizes_that_must_agree_are_checked_when_the_function_runs():
    mod = regraft.from_onnx(onnx_model("(float[n] a, float[m] b) => (float[?] c) {c = Add(a, b)}"))
    function = compiled(mod)
    assert_close(function(floats(3), floats(3)), [2 * floats(3)])
    with pytest.raises(RuntimeError, match="mismatch"):
        function(floats(3), floats(2))


def test_a_reshape_that_does_not_fit_raises():
    graph = "(float[n] a) => (float[?, 2] b) <int64[2] s = {-1, 2}> { b = Reshape(a, s) }"
    function = compiled(regraft.from_onnx(onnx_model(graph)))
    assert_close(function(floats(4)), [floats(4).reshape(2, 2)])
    with pytest.raises(RuntimeError, match="mismatch"):
        function(floats(5))


@pytest.mark.parametrize("sizes", [{"batch": 3}, {"cache": (3, 6, 2)}])
def test_fixed_sizes(sizes):
    main = regraft.from_onnx(onnx_model(CACHE_WRITE), sizes=sizes)["main"]
    assert [int(size) for size in main.params[2].ty.shape] == [3, 1, 2]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"bach": 3}, r"no input or symbolic size is called 'bach'.*cache\[batch, 6, 2\]"),
        ({"cache": (3, 7, 2)}, r"'cache' cannot be \[3, 7, 2\]: it is \[3, 6, 2\]"),
        ({"batch": -1}, "not negative"),
    ],
)
def test_wrong_sizes(sizes, message):
    with pytest.raises(regraft.ModelError, match=message):
        regraft.from_onnx(onnx_model(CACHE_WRITE), sizes=sizes)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Det(x)\n y = my.Thing(a)", "unsupported ONNX operators: Det, my.Thing"),
        ("y = ConvTranspose<output_shape = [5, 5]>(x, x)", "attribute output_shape is not"),
        ("y, no = Abs(x)", "output 1 is not supported"),
        ("y = Add(x, z)", "Add node 'y': nothing before it defines 'z'"),
    ],
)
def test_refusals_name_the_cause(body, message, capfd):
    with pytest.raises(regraft.ModelError, match=message):
        regraft.from_onnx(onnx_model(f"(float[1, 1, 2, 2] x) => (float[?] y) {{ {body} }}"))
    assert capfd.readouterr().err == ""


def test_a_function_that_takes_a_graph():
    """onnx-ir's inliner refuses these, so the importer expands calls itself."""
    text = """<ir_version: 10, opset_import: ["": 18, "own": 1]> model (bool c) => (float y) {
        y = own.Either<arm = two () => (float z) { z = Constant<value_float = 2.0>() }>(c)
    }
    <domain: "own", opset_import: ["": 18]> Either<arm>(c) => (y) {
        y = If<then_branch: graph = @arm, else_branch: graph = @arm>(c)
    }"""
    assert regraft.Model(onnx.parser.parse_model(text))(np.array(True)) == 2
