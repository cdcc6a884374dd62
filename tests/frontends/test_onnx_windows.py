"""ONNX's convolutions and pools against ONNX Runtime, where a window does not fit."""

import pytest

import regraft
from tests.frontends.samples import check, compiled, in_onnxruntime, onnx_model, slow
from tests.support import floats


def layer(call, length="n"):
    return f"""(float[1, 1, {length}] x) => (float[1, 1, ?] y)
        <float[1, 1, 3] w = {{1, 2, 3}}> {{ y = {call} }}"""


@pytest.mark.parametrize("length", ["n", slow(6)])
@pytest.mark.parametrize(
    "options",
    [
        "strides = [2], ceil_mode = 1",
        slow("strides = [3], pads = [1, 1], ceil_mode = 1, p = 3"),
        slow("strides = [2], dilations = [2], ceil_mode = 1, p = 1"),
        slow("pads = [2, 1]"),
    ],
)
def test_a_norm_takes_only_the_part_of_a_window_that_is_there(options, length):
    graph = layer(f"LpPool<kernel_shape = [3], {options}>(x)", length)
    check(graph, *((floats(1, 1, n),) for n in (range(5, 9) if length == "n" else [length])))


@pytest.mark.parametrize(
    ("call", "length"),
    [
        ("Conv(x, w)", 2),
        slow("Conv<pads = [1, 1], strides = [2]>(x, w)", 0),
        slow("ConvTranspose<pads = [2, 2]>(x, w)", 2),
        slow("MaxPool<kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1>(x)", 0),
        slow("AveragePool<kernel_shape = [3], pads = [1, 1]>(x)", 0),
        slow("LpPool<kernel_shape = [3], pads = [1, 1]>(x)", 0),
        ("GlobalMaxPool(x)", 0),
        slow("GlobalLpPool(x)", 0),
    ],
)
def test_an_image_without_pixels_is_an_error(call, length):
    model = onnx_model(layer(call))
    check(model, (floats(1, 1, 5),))
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        in_onnxruntime(model, floats(1, 1, length))
    with pytest.raises(RuntimeError, match=f"n = {length}"):
        compiled(regraft.from_onnx(model))(floats(1, 1, length))
    with pytest.raises(regraft.ModelError, match="check on its sizes fails"):
        regraft.from_onnx(onnx_model(layer(call, length)))


def test_a_pool_whose_window_is_larger_than_its_image_is_an_error():
    graph = layer("MaxPool<kernel_shape = [3], strides = [2]>(x)")
    with pytest.raises(RuntimeError, match="n = 2"):
        compiled(regraft.from_onnx(onnx_model(graph)))(floats(1, 1, 2))
