"""Single ONNX operators against ONNX Runtime, at their corners."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import tvm

import regraft
from regraft.frontends.builder import Builder
from regraft.frontends.onnx.values import Value
from tests import needs
from tests.frontends.samples import assert_close, check, compiled, in_onnxruntime, onnx_model, slow
from tests.kernels.gpu import pocl
from tests.support import floats, ints

ODD = np.array([np.nan, np.inf, -np.inf, 0, -1.5, 2], "float32")


def reals(*values):
    return np.array(values, "float32")


def with_weights(model, **arrays):
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in arrays.items())
    return model


DETECTOR = """(float[1, n, 4] boxes, float[1, 1, n] scores)
    => (int64[2] shape, float[1, ?, 4] kept)
    <int64[1] limit = {9223372036854775807}, float[1] overlap = {0.5}, int64 two = {2}> {
        picks = NonMaxSuppression(boxes, scores, limit, overlap)
        shape = Shape(picks)
        at = Gather<axis = 1>(picks, two)
        kept = Gather<axis = 1>(boxes, at)
    }"""


@pytest.mark.parametrize("count", ["n", slow("2")])
def test_the_tail_of_a_detector(count):
    boxes = reals([[0, 0, 1, 1]] * 2)
    calls = [(boxes, reals([scores])) for scores in ([0.9, 0.8], [1, 0], [-1, -2])]
    graph = DETECTOR.replace(" n,", f" {count},").replace(" n]", f" {count}]")
    check(graph, *calls, *[(floats(1, 0, 4), floats(1, 1, 0))] * (count == "n"))


@pytest.mark.parametrize("is_centred", [0, 1])
@pytest.mark.slow
def test_suppression_with_limits_as_inputs(is_centred):
    graph = f"""(float[b, n, 4] boxes, float[b, c, n] scores, int64[1] most, float[1] overlap,
        float[1] least) => (int64[?, 3] y) {{
            y = NonMaxSuppression<center_point_box = {is_centred}>(
                boxes, scores, most, overlap, least)
        }}"""
    boxes, tied = abs(floats(2, 40, 4)), floats(2, 3, 40).round(1)
    limits = [(5, 0.3, 0), (2**63 - 1, 0, -9), (0, 0.5, 0), (-1, 0.5, 0), (9, 0.1, 9), (99, 1, 1)]
    check(graph, *((boxes, tied, ints(k), reals(a), reals(b)) for k, a, b in limits))


def test_suppression_of_many_boxes_with_a_least_score():
    graph = """(float[2, 300, 4] boxes, float[2, 3, 300] scores, float[1] least)
        => (int64[?, 3] y) <int64[1] most = {40}, float[1] overlap = {0.4}> {
            y = NonMaxSuppression(boxes, scores, most, overlap, least)
        }"""
    boxes, tied = floats(2, 300, 4), floats(2, 3, 300).round(1)
    tied[:, 1, ::7], tied[:, 2, ::5], tied[0, 0, 9] = np.nan, -np.inf, np.inf
    check(graph, *((boxes, tied, reals(least)) for least in (1.5, 9, -np.inf, np.inf)))


@pytest.mark.parametrize(
    "options", ["sorted = 1", slow("sorted = 0"), slow("axis = 0"), slow("axis = -1, sorted = 0")]
)
def test_unique(options):
    shape = "3, n" if "-1" in options else "n, 3"
    rank = "?, ?" if "axis" in options else "?"
    graph = f"""(float[{shape}] x)
        => (float[{rank}] y, int64[?] first, int64[?] which, int64[?] count, int64[?] shape) {{
            y, first, which, count = Unique<{options}>(x)
            shape = Shape(y)
        }}"""
    calls = [np.sign(floats(n, 3)) * (floats(n, 3, seed=1) > 0) + 0 for n in (40, 1)]
    check(graph, *((x.T.copy() if "-1" in options else x,) for x in calls))


@pytest.mark.slow
def test_a_squeeze_whose_rank_would_depend_on_the_data():
    graph = "(float[n] x) => (int64[?] y) { at = NonZero(x)\n y = Squeeze(at) }"
    check(graph, (reals(1, 0, 2),))
    with pytest.raises(RuntimeError, match="count != 1, but count = 1"):
        compiled(regraft.from_onnx(onnx_model(graph)))(reals(1, 0))


@pytest.mark.parametrize(
    "options",
    [
        'mode = "avg"',
        slow("spatial_scale = 0.5, output_height = 2, output_width = 3"),
        'mode = "max", output_height = 2, sampling_ratio = 2',
        slow('mode = "max", coordinate_transformation_mode = "output_half_pixel"'),
    ],
)
def test_roi_align(options):
    graph = f"""(float[2, 3, h, w] x, float[n, 4] boxes, int64[n] at) => (float[n, 3, ?, ?] y) {{
            y = RoiAlign<{options}>(x, boxes, at)
        }}"""
    boxes = reals([1, 1, 1, 1], [0, 1, 4.5, 3], [-4, -3, 9, 12], [3, 3, 1, 1], [20, 20, 22, 22])
    x, at = floats(2, 3, 5, 6), ints(0, 1, 1, 0, 1)
    check(graph, (x, boxes, at), (x, boxes[:0], at[:0]))
    with pytest.raises(IndexError, match="2"):
        compiled(regraft.from_onnx(onnx_model(graph)))(x, boxes, at + 1)


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("is_aligned", [0, 1])
@pytest.mark.slow
def test_grid_sample(mode, padding, is_aligned):
    graph = f"""(float[n, 2, 4, 5] x, float[n, 3, 6, 2] grid) => (float[n, 2, 3, 6] y) {{
        y = GridSample<mode = "{mode}", padding_mode = "{padding}", align_corners = {is_aligned}>(
            x, grid)
    }}"""
    model, inputs = onnx_model(graph, 20), (floats(2, 2, 4, 5), 1.5 * floats(2, 3, 6, 2))
    mod = regraft.from_onnx(model)
    assert_close(compiled(mod)(*inputs), in_onnxruntime(model, *inputs), atol=1e-5)
    assert "call_tir" not in mod.script()


@pytest.mark.slow
def test_detection_is_scheduled_for_a_gpu():
    pooling = """(float[1, 3, 5, 5] x, float[n, 4] boxes, int64[n] at) => (float[n, 3, 1, 1] y) {
        y = RoiAlign(x, boxes, at)
    }"""
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90"}, host="llvm")
    for graph, kernel in (DETECTOR, "non_max_suppression"), (pooling, "regraft_gather"):
        mod = regraft.pipeline(target)(regraft.from_onnx(onnx_model(graph)))
        assert "threadIdx.x" in mod[kernel].script()


@needs.OPENCL
@pytest.mark.slow
@pytest.mark.parametrize("options", ['mode = "avg"', 'mode = "max", sampling_ratio = 2'])
def test_detection_through_opencl(options):
    model = onnx_model(f"""(float[1, 5, 9, 8] x, float[1, n, 4] boxes, float[1, 1, n] scores)
        => (float[?, 5, 3, 2] y)
        <int64[1] limit = {{6}}, float[1] overlap = {{0.3}},
        int64 zero = {{0}}, int64 two = {{2}}> {{
            picks = NonMaxSuppression(boxes, scores, limit, overlap)
            at = Gather<axis = 1>(picks, two)
            images = Gather<axis = 1>(picks, zero)
            listed = Gather(boxes, zero)
            kept = Gather(listed, at)
            y = RoiAlign<output_height = 3, output_width = 2, {options}>(x, kept, images)
        }}""")
    corners = abs(floats(1, 30, 2)) * 3
    boxes = np.concatenate([corners, corners + abs(floats(1, 30, 2, seed=1)) * 5], -1)
    inputs = floats(1, 5, 9, 8), boxes, floats(1, 1, 30)
    got = pocl.run(regraft.from_onnx(model), *inputs)
    assert_close([got], in_onnxruntime(model, *inputs), atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        "strides = [2, 1], pads = [1, 1, 0, 1]",
        "dilations = [2, 1], pads = [1, 0, 1, 0], storage_order = 1",
    ],
)
@pytest.mark.slow
def test_positions_of_a_pooling(options):
    graph = f"""(float[n, 2, 5, 4] x) => (float[n, 2, ?, ?] y, int64[n, 2, ?, ?] at) {{
            y, at = MaxPool<kernel_shape = [2, 3], {options}>(x)
        }}"""
    check(graph, (floats(2, 2, 5, 4).round(),))


@pytest.mark.slow
def test_unpooling():
    graph = """(float[n, 2, 5, 4] x) => (float[n, 2, 5, 4] y, float[n, 2, 4, 4] z) {
            pooled, at = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
            shape = Shape(x)
            y = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(pooled, at, shape)
            small, places = MaxPool<kernel_shape = [1, 1]>(pooled)
            z = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(small, places)
        }"""
    check(graph, (floats(2, 2, 5, 4),))


def test_casts_to_and_from_double():
    graph = """(float[3] x) => (double[3] y, int32[3] z) {
        y = Cast<to = 11>(x)
        z = Cast<to = 6>(y)
    }"""
    check(graph, (floats(3) * 9,))


def test_activations_of_values_that_are_not_finite():
    names = [
        "Relu",
        "LeakyRelu",
        "Elu",
        "Selu",
        "Celu",
        "HardSigmoid",
        "Softplus",
        "Sigmoid",
        "Tanh",
        "Sign",
        "ThresholdedRelu",
    ]
    results = ", ".join(f"float[6] y{name}" for name in names)
    body = "\n".join(f"y{name} = {name}(x)" for name in names)
    check(f"(float[6] x) => ({results}) {{ {body} }}", (ODD,))


@pytest.mark.parametrize("dtype", [slow("int8"), slow("uint4"), "int4", slow("float8_e4m3fn")])
def test_weights_that_are_quantised_in_blocks(dtype):
    model = onnx_model(
        """(float[3, 3] scale) => (float[3, 10] y) {
            y = DequantizeLinear<axis = 1, block_size = 4>(weights, scale, zero)
        }""",
        opset=21,
    )
    weights, zero = (np.arange(30) % 8).reshape(3, 10), np.arange(9).reshape(3, 3) % 7
    zero *= "int" in dtype
    with_weights(model, weights=weights.astype(dtype), zero=zero.astype(dtype))
    scale, zero = (np.repeat(x, 4, axis=1)[:, :10] for x in (floats(3, 3), zero))
    expected = ((weights - zero) * scale).astype("float32")
    assert_close(compiled(regraft.from_onnx(model))(floats(3, 3)), [expected])


@pytest.mark.parametrize(
    ("dtype", "bits", "has_zero", "axis"),
    [
        ("uint8", 4, True, 0),
        slow("uint8", 4, False, 0),
        slow("uint8", 2, True, 0),
        slow("uint8", 8, False, 0),
        slow("int4", 4, False, 0),
        slow("uint4", 4, True, 1),
    ],
)
def test_a_quantised_embedding_table(dtype, bits, has_zero, axis):
    model = onnx_model(
        f"""(int64[n, 2] at) => (float[?, ?, ?] y) {{
            y = com.microsoft.GatherBlockQuantized<bits = {bits}, block_size = 16,
                gather_axis = {axis}>(table, at, scales{", zero" * has_zero})
        }}""",
        opset=21,
    )
    packing, rng = 8 // bits if dtype == "uint8" else 1, np.random.default_rng(0)
    limits = ml_dtypes.iinfo(dtype)
    table, zero = (
        rng.integers(limits.min, limits.max + 1, (5, -(-length // packing))).astype(dtype)
        for length in (48, 3)
    )
    with_weights(model, table=table, scales=floats(5, 3), **{"zero": zero} if has_zero else {})
    check(model, (ints([4, 0], [-1, 2], [20, -60]),))


def test_packed_tensors_are_refused_outside_weights():
    graph = "(float[2] x) => (int4[2] y) { y = Cast<to = 22>(x) }"
    with pytest.raises(regraft.ModelError, match="int4 is supported only for weights"):
        regraft.from_onnx(onnx_model(graph, 21))


def test_weights_are_held_once():
    model = with_weights(
        onnx_model("(float[99] x) => (float[99] y) { y = Add(x, w) }"), w=floats(99)
    )
    value = Value.stored(model.graph.initializer[0])
    tensor = value.literal(Builder()).value
    assert np.shares_memory(value.constant, np.from_dlpack(tensor))


@pytest.mark.slow
def test_reductions_of_infinities_and_of_integers():
    graph = """(float[3, 2] x, int32[2, 3] n) => (float[3, 1] y, int32[2, 1] mean, int32[2, 1] norm)
        <int64[1] axes = {1}> {
            y = ReduceLogSumExp(x, axes)
            mean = ReduceMean(n, axes)
            norm = ReduceL2(n, axes)
        }"""
    x = reals([-np.inf, -np.inf], [np.inf, 1], [200, 199])
    check(graph, (x, np.array([[-7, 1, 2], [4, 5, 5]], "int32")))


@pytest.mark.slow
def test_a_layer_norm_whose_scale_broadcasts():
    graph = """(float[3, 3, 3] x, float[3] row, float[3, 1, 1] each)
        => (float[3, 3, 3] y, float[3, 3, 3] z) {
            y = LayerNormalization<axis = 1>(x, row)
            z = LayerNormalization(x, each, row)
        }"""
    check(graph, (floats(3, 3, 3), floats(3), floats(3, 1, 1)))


@pytest.mark.slow
def test_sizes_and_counts_that_are_worked_out_at_import():
    graph = """(float[n] x) => (float[?] resized, float[n] once, int64[?] first)
        <float[1] scale = {0.3333}, int64 three = {3}, int64[2] pair = {7, 8},
            int64[1] before = {-9}, int64[1] zero = {0}, int64[1] back = {-1}> {
            resized = Resize(x, , scale)
            once = Loop(three, , x) <body = step (int64 i, bool going, float[n] a)
                => (bool more, float[n] b) { more = Not(going)\n b = Add(a, a) }>
            first = Slice(pair, before, before, zero, back)
        }"""
    check(graph, (floats(9),), (floats(10),))


def test_a_refusal_by_tvm_keeps_its_reason():
    with pytest.raises(regraft.ModelError, match=r"'y': relax\.tanh requires .* float"):
        regraft.from_onnx(onnx_model("(int32[2] x) => (int32[2] y) { y = Tanh(x) }"))
