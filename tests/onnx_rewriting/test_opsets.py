"""Raising the opset keeps every value, as ONNX Runtime computes it, or is refused."""

import numpy as np
import onnx
import pytest

from regraft.frontends.errors import ModelError
from regraft.onnx_rewriting import rewrite_onnx
from tests.onnx_rewriting.support import model, runner
from tests.support import floats

WEIGHTS = {
    "down": np.float32([1, 1, 0.6, 0.6]),
    "up": np.float32([1, 1, 1.7, 3]),
    "mixed": np.float32([1, 1, 0.6, 1.7]),
    "two": floats(2),
    "four": abs(floats(4)),
    "boxes": np.float32([[0.5, 1, 4, 5]]),
    "first": np.array([0]),
    "grid": floats(2, 3, 3, 2),
    "places": np.zeros((1, 4, 5, 7), "int64"),
    "kernel": floats(4, 4, 2, 2),
}
CHANGED = [
    *((10, f"y = Resize (x, {scales})") for scales in ("down", "up", "mixed")),
    *((10, f'y = Resize <mode = "linear"> (x, {scales})') for scales in ("down", "up")),
    (10, "s = Abs (mixed)  y = Resize (x, s)"),
    (9, "y = Upsample (x, up)"),
    (7, 'y = Upsample <mode = "linear", scales = [1.0, 1.0, 2.0, 2.5]> (x)'),
    *((11, f"y = {op} (x)") for op in ("Softmax", "LogSoftmax", "Hardmax")),
    (11, "y = Hardmax <axis = 3> (x)"),
    (11, "y = Softmax <axis = -2> (x)"),
    (18, "y = GroupNormalization <num_groups = 2> (x, two, two)"),
    (9, "y = Clip <min = 0.25> (x)"),
    (9, "h = Cast <to = 10> (x)  c = Clip <max = 0.5> (h)  y = Cast <to = 1> (c)"),
    (9, "d = Cast <to = 11> (x)  p = Pad <pads = [0,0,1,0,0,0,0,2], value = 3.0> (d)"
        "  y = Cast <to = 1> (p)"),
    (9, 'y = Pad <mode = "reflect", pads = [0,0,1,0,0,0,0,2]> (x)'),
    (9, "y = Slice <starts = [1, -3], ends = [2, 99]> (x)"),
    (9, "y, i = TopK <k = 2, axis = 1> (x)"),
    (9, "y, mask = Dropout <ratio = 0.3> (x)"),
    (9, "s = Slice <starts = [0], ends = [1]> (x)  y = Scatter (x, places, s)"),
    (7, "y = BatchNormalization <spatial = 1> (x, four, four, four, four)"),
    (11, "a, y = Split <axis = 1> (x)"),
    (11, "a, y = Split <axis = -1, split = [3, 4]> (x)"),
    (11, "u = Unsqueeze <axes = [-1, 0]> (x)  y = Squeeze (u)"),
    (11, "y = ReduceSum (x)"),
    (11, "y = ReduceL2 <axes = [-1, 1], keepdims = 0> (x)"),
    (10, "y = RoiAlign <output_height = 2> (x, boxes, first)"),
    (16, 'y = GridSample <mode = "bicubic"> (x, grid)'),
    (16, "y = GridSample (x, grid)"),
    (17, "u = Slice (x, first, first)  c = ReduceMax <axes = [3]> (x)  y = DFT (c)"),
    (10, "y = MaxPool <kernel_shape = [2, 2], strides = [3, 3], ceil_mode = 1> (x)"),
    (10, "y = AveragePool <kernel_shape = [2, 2], strides = [2, 2], pads = [0, 0, 0, 0],"
         " ceil_mode = 1, count_include_pad = 1> (x)"),
    (10, 'y = ConvTranspose <auto_pad = "SAME_UPPER", strides = [1, 1]> (x, kernel)'),
    (11, "y = LpPool <kernel_shape = [2, 2]> (x)"),
]  # fmt: skip


def one_step(opset, nodes):
    used = {name: x for name, x in WEIGHTS.items() if name in nodes}
    proto = model(f"(float[n, 4, 5, 7] x) => (float[] y) {{ {nodes} }}", opset, **used)
    rank = runner(proto)(floats(2, 4, 5, 7))[0].ndim
    proto.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [None] * rank))
    return proto


@pytest.mark.parametrize(("opset", "nodes"), CHANGED)
def test_a_node_keeps_its_values(opset, nodes):
    before, x = one_step(opset, nodes), (floats(2, 4, 5, 7) * 64).round() / 64
    newest = 21 if "RoiAlign" in nodes else 24  # ONNX Runtime has no later one.
    for new in (each for each in (11, 13, 21, newest) if each > opset):
        after = rewrite_onnx(before, opset=new)
        onnx.checker.check_model(after, full_check=True)
        np.testing.assert_allclose(runner(after)(x)[0], runner(before)(x)[0], 1e-5, 1e-6)


def test_an_operator_that_is_deprecated_in_the_new_opset_is_refused():
    before = one_step(18, "y = GroupNormalization <num_groups = 2> (x, two, two)")
    with pytest.raises(ModelError, match="cannot go to opset 20: GroupNormalization is deprecated"):
        rewrite_onnx(before, opset=20)


def test_a_result_that_fails_the_checker_is_refused():
    before = model("(float[3] x) => (float[3] y, float[3] mask) { y, mask = Dropout (x) }", 9)
    with pytest.raises(ModelError, match=r"checker|cannot go"):
        rewrite_onnx(before, opset=13)


def test_each_branch_has_its_own_types():
    before = model(
        """(float[2, 3, 4] x, bool flag) => (float[2, 3, 4] y) {
            y = If (flag) <
                then_branch = a () => (float[2, 3, 4] r) { t = Neg (x)  r = Softmax (t) },
                else_branch = b () => (float[2, 3, 4] r) {
                    t = Flatten (x)  s = Softmax (t)  shape = Shape (x)  r = Reshape (s, shape)
                }>
        }""",
        11,
    )
    after, x = rewrite_onnx(before, opset=18), floats(2, 3, 4)
    for flag in (True, False):
        np.testing.assert_allclose(runner(after)(x, flag), runner(before)(x, flag), 1e-6)
