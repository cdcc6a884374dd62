"""A concatenation onto a donated input is an append."""

import gc
import weakref

import numpy as np
import pytest
import torch
import tvm
from tvm import relax

import regraft
from regraft import patterns
from regraft.matcher import build
from regraft.testing import assert_keeps_values, assert_no_match, module
from tests import needs
from tests.frontends.programs import Function
from tests.frontends.samples import assert_close, compiled, in_onnxruntime, onnx_model
from tests.frontends.test_onnx_contrib import GQA, PRESENTS, attention_inputs, fed, model_of
from tests.support import floats

STEP = """(float[b, 2, n, 4] new, float[b, 2, p, 4] past)
    => (float[b, 2, 4] y, float[b, 2, t, 4] present)
    <int64[1] axis = {2}> {
    present = Concat<axis = 2>(past, new)
    y = ReduceSum<keepdims = 0>(present, axis)
}"""
MERGED = """(float[b, n, 4] new, float[b, p, 4] past, bool[1] cached)
    => (float[b, 4] y, float[b, t, 4] present)
    <int64[1] axis = {1}> {
    y, present = If(cached) <
        then_branch = later () => (float[b, 4] y1, float[b, t, 4] p1) {
            p1 = Concat<axis = 1>(past, new)
            y1 = ReduceSum<keepdims = 0>(p1, axis)
        },
        else_branch = first () => (float[b, 4] y2, float[b, n, 4] p2) {
            p2 = Neg(new)
            y2 = ReduceSum<keepdims = 0>(p2, axis)
        }>
}"""


@pytest.fixture(scope="module")
def step():
    return regraft.Model(onnx_model(STEP), donate=["pa*"])


def advanced(step, past, count, seed=0):
    """One call, checked against NumPy."""
    new = floats(len(past), 2, count, 4, seed=seed)
    expected = np.concatenate([past, new], 2)
    y, present = step(new, past)
    np.testing.assert_array_equal(present, expected)
    np.testing.assert_allclose(y, expected.sum(2), atol=1e-4)
    return present


def test_a_loop_moves_its_cache_only_a_few_times(step):
    past, moves = advanced(step, floats(1, 2, 0, 4), 5), 0
    for seed in range(200):
        present = advanced(step, past, 1, seed)
        moves += not np.shares_memory(past, present)
        past = present
        assert past.base.nbytes <= 2 * past.nbytes
    assert moves <= 10


def test_a_rollback_appends_in_place_and_a_reordered_batch_is_copied(step):
    past = advanced(step, floats(3, 2, 9, 4), 1)
    assert np.shares_memory(past, advanced(step, past[:, :, :4], 3))
    for other in (past[[2, 0, 0]], past[::-1], past[1:], past[:, :, ::2], past[:, ::-1]):
        assert not np.shares_memory(past, advanced(step, other, 1))


def test_an_array_of_the_callers_own_is_never_written_past_its_end(step):
    whole = floats(1, 2, 9, 4)
    advanced(step, whole[:, :, :4], 2)
    np.testing.assert_array_equal(whole, floats(1, 2, 9, 4))


def test_a_read_only_cache_is_copied(step):
    past = advanced(step, floats(1, 2, 9, 4), 1)
    past.flags.writeable = False
    assert not np.shares_memory(past, advanced(step, past, 1))


def test_conversations_take_turns_and_release_their_buffers(step):
    pasts = [advanced(step, floats(1, 2, 20, 4, seed=seed), 1) for seed in range(3)]
    presents = [advanced(step, past, 1) for past in pasts]
    assert all(map(np.shares_memory, pasts, presents))
    buffer = weakref.ref(presents[0].base.base)
    del pasts, presents
    gc.collect()
    assert buffer() is None


def test_a_wrong_cache_is_named(step):
    with pytest.raises(TypeError, match="`past` must be float32"):
        step(floats(1, 2, 1, 4), np.zeros((1, 2, 3, 4)))
    with pytest.raises(ValueError, match="`past` must be float32"):
        step(floats(1, 2, 1, 4), floats(1, 3, 3, 4))


def test_tvm_tensors(step):
    past = tvm.runtime.tensor(floats(1, 2, 9, 4))
    _, first = step(tvm.runtime.tensor(floats(1, 2, 1, 4)), past)
    _, second = step(tvm.runtime.tensor(floats(1, 2, 1, 4)), first)
    assert first.data_ptr() == second.data_ptr()
    expected = np.concatenate([past.numpy(), *[floats(1, 2, 1, 4)] * 2], 2)
    np.testing.assert_array_equal(np.from_dlpack(second), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sliding_window_from_pytorch(dtype):
    def function(past, new):
        seen = torch.cat([past, new], 1)
        return seen.amax(1), seen[:, -16:]

    example = torch.ones(2, 20, 3, dtype=dtype), torch.ones(2, 5, 3, dtype=dtype)
    shapes = (({1: torch.export.Dim.AUTO},) * 2,)
    step = regraft.Model(
        torch.export.export(Function(function), example, dynamic_shapes=shapes), donate=[0]
    )
    past, moves = example[0], 0
    for _ in range(100):
        new = torch.randn(2, 1, 3).to(dtype)
        expected, (top, present) = function(past, new), step(past, new)
        torch.testing.assert_close((top, present), expected)
        moves += present.data_ptr() != past[:, 1:].data_ptr()
        past = present
    assert moves <= 15


def test_a_merged_decoder_appends_in_its_branch():
    model = onnx_model(MERGED)
    step, past = regraft.Model(model, donate=["past"]), floats(2, 1, 4)
    for call, count in enumerate([6, 1, 1]):
        inputs = floats(2, count, 4, seed=call), past, np.array([call > 0])
        expected, results = in_onnxruntime(model, *inputs), step(*inputs)
        assert_close(results, expected)
        assert np.shares_memory(past, results.present) == (call > 0)
        past = results.present


def test_group_query_attention_appends_in_place():
    symbols = {name: ["b", "s", n * 16] for name, n in [("query", 4), ("key", 2), ("value", 2)]}
    symbols |= dict.fromkeys(["past_key", "past_value"], ("b", 2, "p", "width")) | {"last": ["b"]}
    inputs = attention_inputs(1, 6, 0, [5], 6)
    model = model_of("GroupQueryAttention", inputs, PRESENTS, (), symbols, **GQA)
    step = regraft.Model(model, donate=["past_*"])
    for length in (6, 7, 8):
        expected, results = in_onnxruntime(model, *fed(model, inputs)), step(*fed(model, inputs))
        assert_close(results, expected, atol=2e-5)
        assert np.shares_memory(inputs["past_key"], results[1]) == (length > 6)
        pasts = {"past_key": results[1], "past_value": results[2]}
        inputs = attention_inputs(1, 1, length, [length], length + 1) | pasts


def test_main_keeps_its_parameters_for_callers_without_buffers():
    mod, inputs = regraft.from_onnx(onnx_model(STEP)), (floats(1, 2, 3, 4), floats(1, 2, 5, 4))
    main = relax.VirtualMachine(regraft.compile(mod, donate=["past"]), tvm.cpu())["main"]
    results = [each.numpy() for each in main(*map(tvm.runtime.tensor, inputs))]
    assert_close(results, compiled(mod)(*inputs))


def test_a_buffer_without_room_is_refused(step):
    append = step._compiled.machine[step.manifest.appending.function]
    tensors = map(tvm.runtime.tensor, (floats(1, 2, 3, 4), floats(1, 2, 7, 4)))
    with pytest.raises(RuntimeError, match="past_capacity = 7"):
        append(*tensors, tvm.runtime.ShapeTuple([1, 2, 3, 4, 1, 2, 5, 4, 0]))


@needs.CXX
def test_a_saved_library_appends_in_place(step, tmp_path):
    step.save(tmp_path / "step.so")
    loaded = regraft.Model(tmp_path / "step.so")
    past = advanced(loaded, floats(1, 2, 9, 4), 1)
    assert np.shares_memory(past, advanced(loaded, past, 1))


def test_a_saved_graph_appends_in_place(tmp_path):
    mod = regraft.from_onnx(onnx_model(STEP))
    for stage in regraft.stages("cpu", donate=["past"])[:6]:
        mod = stage(mod)
    regraft.save(mod, tmp_path / "step.json")
    loaded = regraft.Model(tmp_path / "step.json")
    past = advanced(loaded, floats(1, 2, 9, 4), 1)
    assert np.shares_memory(past, advanced(loaded, past, 1))


def test_explain_hints_at_the_donation_and_then_shows_the_write():
    mod = regraft.from_onnx(onnx_model(STEP))
    assert regraft.explain(mod).suggested_donations == ["past"]
    report = regraft.explain(mod, donate=["past"])
    assert [(each.kind, each.in_place) for each in report.operations] == [("write", True)]
    assert not report.suggested_donations


def test_cache_write_finds_an_append():
    @regraft.rule(patterns.cache_write(axis=0))
    def as_scatter(cache, positions, values):
        return build.scatter_nd(cache, build.expand_dims(positions, 1), values)

    def joined(past, new):
        return relax.op.concat([past, new])

    assert_keeps_values(as_scatter, module(joined, past=("p", 4), new=("n", 4)))
    assert_no_match(patterns.cache_write(), module(joined, past=(3, 4), new=("n", 4)))
