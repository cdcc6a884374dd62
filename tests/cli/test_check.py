import importlib.util
import os
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm
from click.testing import CliRunner
from tvm import relax
from tvm.relax import op

import regraft
from regraft._crashes import crash_of
from regraft.cli import main
from tests.frontends.samples import onnx_model
from tests.support import CORPUS, floats, ints, module

FINISHED = "regraft.inspection.rewriting.Rewriting.finished"
VERIFY = "regraft.inspection.verify"
WRONG_RULE = """
from regraft.matcher import build, capture, op, rule

@rule(op.scatter_nd(capture("x"), capture("i"), capture("v")))
def add_instead(x, i, v):
    return build.scatter_nd(x, i, v, reduction="add")
"""


def statuses(facts):
    return {each["subject"]: each["status"] for each in facts["comparisons"]}


def unplanned(mod):
    """`mod` after the pipeline, but for the pass that keeps results apart."""
    with tvm.transform.PassContext(disabled_pass=["regraft.UseInPlace"]):
        return regraft.pipeline("llvm")(mod)


def test_the_model_is_called_as_a_user_calls_it(cli, monkeypatch):
    monkeypatch.setattr("regraft.runtime.tensors._NumPy.adopt", lambda _, x: x.numpy() + 1)
    assert statuses(cli.json("check step.onnx", code=1))["the graph before"] == "different"


def test_a_cache_that_grows_is_appended_to(cli, monkeypatch):
    graph = """(float[2, n] past, float[2, 1] k) => (float[2, ?] present, float[2, 1] total) {
        present = Concat<axis = 1>(past, k)
        total = ReduceMax<axes = [1]>(present)
    }"""
    onnx.save(onnx_model(graph, 17), "grow.onnx")
    assert set(statuses(cli.json("check grow.onnx --donate past")).values()) == {"same"}
    monkeypatch.setattr("regraft.runtime.caches._viewed", lambda bits, dtype, *_: -bits.view(dtype))
    assert statuses(cli.json("check grow.onnx --donate past", code=1))["the graph before"] != "same"


def test_a_right_rewrite_passes(cli):
    facts = cli.json("check step.onnx --donate cache")
    assert facts["passed"] and facts["generated_inputs"] == ["cache", "pos", "k"]
    subjects = ["the graph before", "ONNX Runtime", "a second call", "the inputs not donated"]
    assert statuses(facts) == dict.fromkeys(subjects, "same")


def test_a_wrong_rule_is_caught_at_its_first_element(cli):
    Path("wrong.py").write_text(WRONG_RULE)
    np.savez("in.npz", cache=np.ones((2, 5, 4)), pos=ints(3), k=np.full((2, 1, 4), 7.0))
    printed = cli("check step.onnx --rules wrong.py --inputs in.npz", code=1).stdout
    for subject in ("the graph before", "ONNX Runtime"):
        assert f"{subject}: output 0 at [0, 3, 0] is 8.0, expected 7.0 (8 elements" in printed


def test_a_rule_that_makes_the_model_raise_is_a_difference(cli):
    Path("wrong.py").write_text(WRONG_RULE.replace("(x, i, v, r", "(x, build.add(i, 100), v, r"))
    printed = cli("check step.onnx --rules wrong.py", code=1).stdout
    assert "Different the graph before: it now fails: index 10" in printed


@pytest.mark.parametrize(
    ("graph", "target"),
    [
        ("(float[4] x) => (seq(float[1]) y) { y = SplitToSequence (x) }", "cpu"),
        ('(float[4] x) => (string[1] y) { y = Constant <value_strings = ["a"]> () }', "onnx"),
    ],
    ids=["sequence", "text"],
)
def test_outputs_that_are_no_tensors_of_numbers(cli, graph, target):
    header = '<ir_version: 10, opset_import: ["" : 18]>'
    onnx.save(onnx.parser.parse_model(f"{header} g {graph}"), "g.onnx")
    assert set(statuses(cli.json(f"check g.onnx --target {target}")).values()) == {"same"}


def test_an_input_that_is_overwritten_unasked_is_caught(cli, monkeypatch):
    def finished(rewriting):
        return regraft.pipeline("cpu", donate=["cache"])(rewriting.before)

    monkeypatch.setattr(FINISHED, finished)
    assert statuses(cli.json("check step.onnx", code=1))["the inputs not donated"] == "different"


def test_an_assignment_into_a_constant_is_caught(cli, monkeypatch):
    def finished(rewriting):
        donating = module(op.scatter_nd, x=(64,), **params)
        mod = regraft.UseInPlace("x")(regraft.Lower("llvm")(donating))
        return unplanned(relax.transform.BindParams("main", {"x": base})(mod))

    base, params = floats(64), {"i": ((2, 1), "int64"), "v": (2,)}
    write = module(lambda i, v: op.scatter_nd(relax.const(base), i, v), **params)
    regraft.save(write, "write.json")
    monkeypatch.setattr(FINISHED, finished)
    found = statuses(cli.json("check write.json", code=1))
    assert (found["the graph before"], found["a second call"]) == ("same", "different")


def test_nan_does_not_hide_a_wrong_rule(cli):
    def norm(x, i, v):
        return op.sum(op.sqrt(op.scatter_nd(x, i, v)))

    Path("wrong.py").write_text(WRONG_RULE)
    regraft.save(module(norm, x=(20,), i=((2, 1), "int64"), v=(2,)), "norm.json")
    cli("check norm.json --rules wrong.py", code=1)
    np.savez("in.npz", x=np.full(20, -1.0))
    assert "output 0 is NaN throughout" in cli("check norm.json --inputs in.npz", code=1).stderr


def test_inputs_are_found_on_which_the_output_is_not_nan(cli):
    regraft.save(module(lambda x: op.sum(op.log(x)), x=(50,)), "log.json")
    assert set(statuses(cli.json("check log.json")).values()) == {"same"}


def test_such_inputs_are_found_for_a_model_that_stays_in_onnx(cli):
    graph = "(float[50] x) => (float[1] y) { angles = Acos (x) y = ReduceSum (angles) }"
    onnx.save(onnx_model(graph, 17), "acos.onnx")
    assert set(statuses(cli.json("check acos.onnx -t onnx")).values()) == {"same"}


def test_a_sequence_that_has_grown_is_a_difference(cli):
    graph = "(float[4] x) => (seq(float[4]) y) { y = SequenceConstruct (x) }"
    onnx.save(onnx_model(graph, 17), "one.onnx")
    Path("twice.py").write_text(
        "from regraft.matcher import *\n"
        "@rule(op.onnx.SequenceConstruct(capture('x')))\n"
        "def twice(x): return build.onnx.SequenceConstruct(x, x)\n"
    )
    printed = cli("check one.onnx -t onnx --rules twice.py", code=1).stdout
    assert "the number of outputs is 2, expected 1" in printed


def test_results_that_share_memory_are_caught(cli, monkeypatch):
    def twice(x):
        return relax.Tuple([y := relax.BlockBuilder.current().emit(-x), y])

    regraft.save(module(twice, x=(4,)), "twice.json")
    cli("check twice.json")
    monkeypatch.setattr(FINISHED, lambda rewriting: unplanned(rewriting.before))
    assert statuses(cli.json("check twice.json", code=1))["a second call"] == "different"


def test_duplicates_excuse_only_the_elements_that_they_reach(cli, monkeypatch):
    text = """
    <ir_version: 10, opset_import: ["" : 18]>
    both (float[3] x, int64[2, 1] i, float[2] v) => (float[3] y, float[3] z) {
        y = ScatterND (x, i, v)
        z = Neg (x)
    }"""
    onnx.save(onnx.parser.parse_model(text), "both.onnx")
    np.savez("in.npz", x=np.ones(3), i=ints([0], [0]), v=np.array([5.0, 6]))
    for z, status, code in [(-1, "skipped", 0), (7, "different", 1)]:
        outputs = [np.array([5, 1, 1], "float32"), np.full(3, z, "float32")]
        monkeypatch.setattr(f"{VERIFY}.onnx_runtime.run", lambda *_, outputs=outputs: outputs)
        facts = cli.json("check both.onnx --inputs in.npz", code=code)
        assert statuses(facts)["ONNX Runtime"] == status


def test_a_given_index_out_of_range_is_blamed(cli):
    np.savez("in.npz", pos=ints(99))
    message = cli.error("check step.onnx --inputs in.npz --size length=5")
    assert "index 99 is out of bounds" in message and "comes from `pos`" in message


@pytest.mark.slow
def test_a_sentence_encoder_and_its_quantised_file(cli):
    from huggingface_hub import hf_hub_download

    download = partial(hf_hub_download, "Xenova/all-MiniLM-L6-v2")
    assert set(statuses(cli.json("check", download("onnx/model.onnx"))).values()) == {"same"}
    printed = CliRunner().invoke(main, ["check", download("onnx/model_quantized.onnx")])
    assert printed.exit_code == 0 or "first arises at" in printed.stdout


def test_without_onnx_runtime_it_says_so(cli, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: None if name == "onnxruntime" else find_spec(name, *rest),
    )
    assert "Skipped   ONNX Runtime: run: pip install onnxruntime" in cli("check step.onnx").stdout


def test_where_stock_tvm_is_wrong_the_check_still_passes(cli):
    regraft.save(module(op.gather_nd, x=(3, 4), i=((1, 2), "int64")), "read.json")
    np.savez("in.npz", floats(3, 4), ints([1, -1]))
    assert cli.json("check read.json --inputs in.npz")["passed"]


@pytest.mark.slow
def test_a_torch_program_with_a_buffer(cli):
    import torch

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.ones(6, 4))

        def forward(self, pos, k):
            self.cache[pos] = k
            return self.cache.sum(1)

    torch.export.save(torch.export.export(Step(), (torch.tensor([1]), torch.ones(1, 4))), "a.pt2")
    facts = cli.json("check a.pt2")
    assert facts["generated_inputs"] == ["pos", "k"]
    assert statuses(facts)["PyTorch"] == "same" and facts["passed"]


@pytest.mark.corpus
@pytest.mark.parametrize(
    "name",
    ["hf_llama_decode.onnx", "hf_gpt2_decode.pt2", "moe_expert_loop.onnx", "clip_pool_dyn.pt2"],
)
def test_exported_models_on_generated_inputs(cli, name):
    assert set(statuses(cli.json("check", str(CORPUS / name))).values()) == {"same"}


def test_a_missing_npu_is_no_failure_of_ours(cli, monkeypatch):
    def npu():
        raise RuntimeError("CANN was not found")

    monkeypatch.setattr("regraft.kernels.ascend.npu", npu)
    assert cli.error("check step.onnx --target npu") == "Error: CANN was not found\n"


def test_bench_gives_the_ratio(cli):
    facts = cli.json("bench step.onnx --size length=16 --seconds 0")
    assert facts["speedup"] == facts["seconds_before"] / facts["seconds_after"] > 0
    assert (facts["input_shapes"]["cache"], facts["suggested_donations"]) == ([2, 16, 4], ["cache"])


def test_bench_says_when_there_is_no_before(cli):
    empty = module(op.scatter_nd, x=(4,), i=((0, 1), "int64"), v=(0,))
    regraft.save(empty, "empty.json")
    assert "stock TVM cannot compile this model" in cli.error("bench empty.json")


def test_a_call_that_ends_its_process_is_noticed():
    assert crash_of(lambda: os._exit(139))
    assert not crash_of(lambda: None)


@pytest.mark.parametrize("target", ["cpu", "onnx"])
def test_sizes_differ_and_a_rule_that_never_fired_is_named(cli, target):
    text = """<ir_version: 10, opset_import: ["" : 17]>
        main (float[n, m] x) => (float[n] y) { y = ReduceMean <axes = [1], keepdims = 0> (x) }"""
    onnx.save(onnx.parser.parse_model(text), "mean.onnx")
    Path("own.py").write_text(
        "from regraft.matcher import *\n"
        "@rule(op.mean(capture('x'), axis=1))\n"
        "def by_rows(x): return build.divide(build.sum(x, 1), x.shape[0])\n"
    )
    assert "Different" in cli(f"check mean.onnx --rules own.py -t {target}", code=1).stdout
    idle = cli.json(f"check step.onnx --rules own.py -t {target}")["comparisons"][-1]
    assert (idle["subject"], idle["status"]) == ("rule by_rows", "skipped")
    assert idle["reason"] == "it never fired: the graph has no mean"


def test_sizes_that_the_model_needs_equal_are_equal(cli):
    text = """<ir_version: 10, opset_import: ["" : 17]>
        main (float[a, k] x, float[j] w) => (float[a] y) { y = MatMul (x, w) }"""
    onnx.save(onnx.parser.parse_model(text), "product.onnx")
    shapes = cli.json("check product.onnx")["input_shapes"]
    assert shapes["x"][0] != shapes["x"][1] == shapes["w"][0]
