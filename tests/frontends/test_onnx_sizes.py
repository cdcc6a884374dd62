"""Symbolic sizes that have to agree, or to be multiples, and turn out not to."""

import numpy as np
import pytest

import regraft
from tests.frontends.samples import assert_close, compiled, in_onnxruntime, onnx_model, slow
from tests.support import floats


def model_of(call, shapes):
    """It has a symbol of its own for every axis."""
    names = "xyz"[: len(shapes)]
    axes = (
        ", ".join(f"{x}{at}" for at in range(len(s))) for x, s in zip(names, shapes, strict=True)
    )
    inputs = ", ".join(f"float[{each}] {x}" for each, x in zip(axes, names, strict=True))
    constants = "<float[2, 2, 1] w = {1, 2, 3, 4}, int64[4] size = {2, 1, 3, 3}>"
    return onnx_model(f"({inputs}) => (float[] out) {constants} {{ out = {call} }}", 23)


@pytest.mark.parametrize(
    ("call", "good", "bad"),
    [
        ("Conv(x, w)", [(2, 2, 5)], [(2, 1, 5)]),
        slow("Conv<group = 2>(x, w)", [(2, 4, 5)], [(2, 6, 5)]),
        slow("Conv<kernel_shape = [2]>(x, y)", [(2, 2, 5), (3, 2, 2)], [(2, 2, 5), (3, 2, 3)]),
        slow("ConvTranspose(x, w)", [(2, 2, 5)], [(2, 3, 5)]),
        ("SpaceToDepth<blocksize = 2>(x)", [(2, 2, 4, 6)], [(2, 2, 5, 6)]),
        slow("DepthToSpace<blocksize = 2>(x)", [(2, 8, 3, 2)], [(2, 6, 3, 2)]),
        ('Einsum<equation = "ij,jk->ik">(x, y)', [(2, 3), (3, 4)], [(2, 3), (2, 4)]),
        slow('Einsum<equation = "...ii->...i">(x)', [(2, 3, 3)], [(2, 3, 4)]),
        slow('Einsum<equation = "...i,...i">(x, y)', [(4, 3), (4, 3)], [(4, 3), (5, 3)]),
        slow(
            "Attention<q_num_heads = 2, kv_num_heads = 1>(x, y, z)",
            [(2, 3, 8), (2, 5, 4), (2, 5, 4)],
            [(2, 3, 8), (2, 5, 4), (3, 5, 4)],
        ),
        slow("AffineGrid(x, size)", [(2, 2, 3)], [(3, 2, 3)]),
        *(
            slow("GroupNormalization<num_groups = 2>(x, y, z)", [(2, 4, 3), (4,), (4,)], bad)
            for bad in ([(2, 3, 3), (3,), (3,)], [(2, 4, 3), (0,), (4,)], [(2, 4, 3), (4,), (5,)])
        ),
    ],
)
def test_sizes_that_do_not_suit_the_operator(call, good, bad):
    model = model_of(call, good)
    function, inputs = compiled(regraft.from_onnx(model)), [floats(*shape) for shape in good]
    assert_close(function(*inputs), in_onnxruntime(model, *inputs))
    inputs = [floats(*shape) for shape in bad]
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        in_onnxruntime(model, *inputs)
    with pytest.raises(RuntimeError, match=r"[xyz]\d = \d"):
        function(*inputs)


def test_an_equation_has_to_suit_its_operands():
    with pytest.raises(regraft.ModelError, match=r"does not suit operands of ranks \[2, 2\]"):
        regraft.from_onnx(model_of('Einsum<equation = "ij,j">(x, y)', [(2, 3), (3, 4)]))


@pytest.mark.slow
@pytest.mark.parametrize("image", [-1, 2])
def test_a_region_of_an_image_that_is_not_there(image):
    model = onnx_model("""(float[2, 1, 4, 4] x, float[1, 5] regions) => (float[1, 1, 2, 2] y) {
        y = MaxRoiPool<pooled_shape = [2, 2]>(x, regions)
    }""")
    function, x = compiled(regraft.from_onnx(model)), floats(2, 1, 4, 4)
    good, bad = (np.array([[at, 0, 1, 3, 3]], "float32") for at in (1, image))
    assert_close(function(x, good), in_onnxruntime(model, x, good))
    with pytest.raises(RuntimeError, match="batch_indices_out_of_range = 1"):
        function(x, bad)
