"""ONNX Runtime's own operators, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper

import regraft
from tests.frontends.samples import assert_close, compiled, in_onnxruntime, slow
from tests.support import floats, ints

HEADS, GROUPS, WIDTH = 4, 2, 16
ANGLES = np.outer(np.arange(32), 0.5 ** np.arange(8)).astype("float32")


def model_of(operator, inputs, outputs, constants=(), symbols=(), **attributes):
    """One node. `inputs` maps names to arrays, or to None for those that are left out."""
    domain = "" if operator.startswith("Simplified") else "com.microsoft"
    names = ["" if x is None else name for name, x in inputs.items()]
    node = helper.make_node(operator, names, outputs, domain=domain, **attributes)
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            dict(symbols).get(name, x.shape),
        )
        for name, x in inputs.items()
        if x is not None and name not in constants
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs if name]
    weights = [onnx.numpy_helper.from_array(inputs[name], name) for name in constants]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "node", declared, results, weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def fed(model, inputs):
    return [inputs[each.name] for each in model.graph.input]


def check(operator, inputs, outputs, tolerance=2e-5, **others):
    model = model_of(operator, inputs, outputs, **others)
    ours = compiled(regraft.from_onnx(model))(*fed(model, inputs))
    assert_close(ours, in_onnxruntime(model, *fed(model, inputs)), tolerance, tolerance)


def test_simplified_layer_norm():
    inputs = {"x": floats(2, 3, 8), "scale": floats(3, 8)}
    check("SimplifiedLayerNormalization", inputs, ["y", "inverse"], axis=1, epsilon=0.1)


@pytest.mark.parametrize("kind", ["", "Simplified"])
@pytest.mark.parametrize("outputs", [["y", "", "", "sum"], slow(["y", "mean", "inverse", "sum"])])
def test_skip_layer_norm(kind, outputs):
    inputs = {"x": floats(2, 3, 8), "skip": floats(3, 8, seed=1), "gamma": floats(8, seed=2)}
    inputs |= {"bias": floats(8, seed=3)} | ({} if kind else {"later_bias": floats(8, seed=4)})
    check(f"Skip{kind}LayerNormalization", inputs, outputs, epsilon=0.1)


@pytest.mark.parametrize(
    ("shape", "positions", "attributes"),
    [
        ((2, 3, 32), ints(4, 5, 9, 0, 1, 2).reshape(2, 3), {}),
        ((2, 2, 3, 16), ints(7), {"interleaved": 1}),
        slow((2, 3, 48), ints(7), {"num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
def test_rotary_embedding(shape, positions, attributes):
    inputs = {"x": floats(*shape), "at": positions, "cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}
    check("RotaryEmbedding", inputs, ["y"], **attributes)


@pytest.mark.parametrize(
    ("bits", "depth", "zeros"),
    [
        (4, 96, None),
        (4, 72, "packed"),
        slow(4, 64, "floats"),
        slow(8, 64, "packed"),
        slow(2, 64, None),
    ],
)
def test_matmul_n_bits(bits, depth, zeros):
    rng, blocks = np.random.default_rng(0), -(-depth // 32)
    points = {
        None: None,
        "packed": rng.integers(0, 256, (20, -(-blocks * bits // 8)), "uint8"),
        "floats": floats(20, blocks) + 8,
    }
    inputs = {"x": floats(2, 3, depth), "w": rng.integers(0, 256, (20, blocks, 4 * bits), "uint8")}
    inputs |= {"scales": floats(20, blocks) / 2**bits, "zeros": points[zeros], "g_idx": None}
    inputs |= {"bias": floats(20)}
    constants = ["w", "scales", *["zeros"] * bool(zeros)]
    sizes = {"K": depth, "N": 20, "bits": bits, "block_size": 32}
    check("MatMulNBits", inputs, ["y"], 1e-4, constants=constants, **sizes)


def attention_inputs(batch, tokens, past, last, total, **extra):
    shapes = {"query": HEADS, "key": GROUPS, "value": GROUPS}
    inputs = {x: floats(batch, tokens, n * WIDTH, seed=len(x) + n) for x, n in shapes.items()}
    for seed, name in enumerate(["past_key", "past_value"]):
        inputs[name] = floats(batch, GROUPS, past, WIDTH, seed=seed)
    inputs |= {"last": np.array(last, "int32"), "total": np.array(total, "int32")}
    inputs |= {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}
    return inputs | dict.fromkeys(["at", "bias", "sink"]) | extra


GQA = {"num_heads": HEADS, "kv_num_heads": GROUPS, "do_rotary": 1}
PRESENTS = ["y", "present_key", "present_value"]


@pytest.mark.parametrize(
    "attributes",
    [
        {"local_window_size": 3},
        slow({"rotary_interleaved": 1, "softcap": 1.5, "scale": 0.4}),
        slow({"do_rotary": 0, "smooth_softmax": 1}),
    ],
    ids=str,
)
def test_group_query_attention_with_every_kind_of_call(attributes):
    calls = {
        "first": (2, 5, 0, [4, 4], 5),
        "next token": (2, 1, 6, [6, 6], 7),
        "more tokens": (1, 3, 4, [6], 7),
        "unequal lengths": (2, 1, 6, [3, 6], 7),
        "spare room": (2, 1, 12, [5, 2], 6),
    }
    symbols = {name: ["b", "s", n * WIDTH] for name, n in [("query", 4), ("key", 2), ("value", 2)]}
    symbols |= dict.fromkeys(["past_key", "past_value"], ("b", GROUPS, "p", WIDTH)) | {
        "last": ["b"]
    }
    inputs = attention_inputs(*calls["first"])
    model = model_of("GroupQueryAttention", inputs, PRESENTS, (), symbols, **GQA | attributes)
    ours = compiled(regraft.from_onnx(model))
    for *sizes, last, total in calls.values():
        inputs = attention_inputs(*sizes, last, total)
        for sequence, end in enumerate(last):
            inputs["past_value"][sequence, :, end:] = np.nan
        results = [ours(*fed(model, inputs)), in_onnxruntime(model, *fed(model, inputs))]
        for _, *presents in results:  # What lies past a sequence's end is not defined.
            for present, (sequence, end) in (
                (x, each) for x in presents for each in enumerate(last)
            ):
                present[sequence, :, end + 1 :] = 0
        assert_close(*results, atol=2e-5)
    with pytest.raises(RuntimeError, match="seqlens_k_out_of_range = 1"):
        ours(*fed(model, attention_inputs(2, 1, 6, [7, 6], 7)))


@pytest.mark.parametrize(
    ("sizes", "extra"),
    [
        ((1, 2, 3, [4], 5), {"query": floats(1, 2, 8 * WIDTH), "key": None, "value": None}),
        slow((1, 2, 3, [4], 5), {"at": ints(9, 4)[None], "bias": floats(1, 4, 2, 5)}),
        slow((2, 2, 0, [1, 1], 2), {"at": ints(9, 4, 1, 7).reshape(2, 2), "sink": floats(4)}),
        slow((1, 2, 0, [1], 2), {"past_key": None, "past_value": None}),
    ],
    ids=["packed", "positions and bias", "first positions and sink", "no past"],
)
def test_group_query_attention_with_optional_inputs(sizes, extra):
    check("GroupQueryAttention", attention_inputs(*sizes, **extra), PRESENTS, **GQA)


@pytest.mark.parametrize(
    ("mask", "past", "attributes"),
    [
        (np.array([[1, 1, 1, 1, 1], [0, 1, 1, 1, 1]], "int32"), 2, {"unidirectional": 1}),
        slow(np.array([3, 2], "int32"), None, {"scale": 0.3}),
        slow(np.eye(3, dtype="int32")[None].repeat(2, 0), None, {"mask_filter_value": -2.0}),
    ],
)
def test_multi_head_attention(mask, past, attributes):
    inputs = {name: floats(2, 3, 32, seed=seed) for seed, name in enumerate("qkv")}
    inputs |= {"bias": floats(96), "mask": mask, "added": floats(1, 2, 3, 3 + (past or 0))}
    inputs |= {name: past and floats(2, 2, past, 16, seed=len(name)) for name in ("pk", "pvalue")}
    check("MultiHeadAttention", inputs, PRESENTS if past else ["y"], num_heads=2, **attributes)


def test_cross_attention_to_keys_that_are_already_in_heads():
    inputs = {"q": floats(2, 3, 32), "k": floats(2, 2, 5, 16), "v": floats(2, 2, 5, 16, seed=1)}
    check("MultiHeadAttention", inputs | {"bias": floats(96)}, ["y"], num_heads=2)


def test_an_unsupported_attribute_is_refused_by_name():
    inputs = attention_inputs(1, 1, 1, [1], 2)
    model = model_of("GroupQueryAttention", inputs, PRESENTS, **GQA, k_quant_type="PER_TENSOR")
    with pytest.raises(regraft.ModelError, match="attribute k_quant_type = 'PER_TENSOR'"):
        regraft.from_onnx(model)


@pytest.mark.parametrize(
    ("mask", "attributes"),
    [
        (np.tril(np.ones((3, 3), "int32")), {}),
        slow(np.array([3, 1, 2], "int32"), {"unidirectional": 1, "scale": 0.3}),
        slow(np.eye(3, dtype="int32")[None].repeat(3, 0), {"mask_filter_value": -2.0}),
        slow(None, {"qkv_hidden_sizes": [4, 4, 16]}),
    ],
)
def test_attention_with_its_own_product(mask, attributes):
    inputs = {"x": floats(3, 3, 8), "w": floats(8, 24) / 4, "bias": floats(24), "mask": mask}
    inputs |= {"past": None, "added": floats(1, 2, 3, 3) if attributes else None}
    how = {"constants": ["w", "bias"], "symbols": {"x": ["batch", "tokens", 8]}}
    check("Attention", inputs, ["y"], num_heads=2, **how, **attributes)


def embedding_inputs(has_all):
    ids = np.array([[4, 0, 2], [1, 1, 3]], "int32")
    inputs = {
        "ids": ids,
        "segments": ids % 2,
        "words": floats(5, 8),
        "places": floats(4, 8, seed=1),
    }
    inputs |= {"kinds": floats(2, 8, seed=2), "scale": floats(8), "bias": floats(8, seed=1)}
    inputs |= {"mask": (ids > 1).astype("int32"), "positions": ids[1:]}
    return inputs if has_all else inputs | dict.fromkeys(["segments", "kinds", "mask", "positions"])


@pytest.mark.parametrize("has_all", [True, slow(False)])
def test_the_norm_of_embeddings(has_all):
    symbols = {"ids": ["batch", "tokens"], "segments": ["n", "m"], "mask": ["p", "q"]}
    outputs = ["y", "counts", "total"]
    check("EmbedLayerNormalization", embedding_inputs(has_all), outputs, symbols=symbols)


@pytest.mark.slow
@pytest.mark.parametrize("word", [-1, 5])
def test_a_word_that_has_no_embedding(word):
    inputs = embedding_inputs(False)
    model = model_of("EmbedLayerNormalization", inputs, ["y"])
    inputs["ids"][1, 1] = word
    with pytest.raises(Exception, match="out of range"):
        in_onnxruntime(model, *fed(model, inputs))
    with pytest.raises(IndexError):
        compiled(regraft.from_onnx(model))(*fed(model, inputs))


@pytest.mark.slow
@pytest.mark.parametrize("operator", ["BiasGelu", "FastGelu"])
def test_a_gelu_with_a_bias(operator):
    check(operator, {"x": floats(2, 3, 8), "bias": floats(8)}, ["y"], symbols={"x": ["n", "m", 8]})


@pytest.mark.slow
def test_the_inner_sizes_of_an_integer_product_have_to_agree():
    inputs = {"x": np.arange(6, dtype="int16").reshape(2, 3), "w": np.ones((3, 2), "int16")}
    model = model_of("MatMulInteger16", inputs, ["y"], symbols={"x": [2, "k"]})
    function = compiled(regraft.from_onnx(model))
    assert_close(function(*inputs.values()), in_onnxruntime(model, *inputs.values()))
    with pytest.raises(RuntimeError, match="k = 2"):
        function(inputs["x"][:, :2].copy(), inputs["w"])
