from dataclasses import fields
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm
from tvm import relax
from tvm.relax import op

import regraft
from regraft.kernels.recipe import Recipe
from regraft.rewrites.kernel_registry import KernelRegistry
from regraft.rewrites.options import Options
from tests import needs
from tests.support import CORPUS, const, emit, floats, ints, machine, module, to_numpy

OWN_RULE = '''
from regraft.matcher import capture, op, rule
from tests import needs

@rule(op.negative(op.negative(capture("x"))))
def cancel_negations(x):
    """-(-x) -> x"""
    print("a stray print")
    return x
'''


@tvm.instrument.pass_instrument
class KernelWatcher:
    def __init__(self):
        self.has_seen = set()

    def run_after_pass(self, mod, info):
        if info.name == "regraft.Lower":
            self.has_seen.add(KernelRegistry(mod).has_any)


def stock_builds(mod):
    target = tvm.target.Target("llvm")
    yield tvm.compile(mod, target)
    yield tvm.compile(mod, target, relax_pipeline=relax.get_default_pipeline(target))


def address(tensor):
    return np.from_dlpack(tensor).ctypes.data


def assert_steps(executable, in_place):
    cache, k = floats(2, 6, 4), floats(2, 1, 4)
    held = tvm.runtime.tensor(cache)
    result = machine(executable)(held, tvm.runtime.tensor(ints(-2)), tvm.runtime.tensor(k))
    cache[:, [-2]] = k
    np.testing.assert_array_equal(result.numpy(), cache)
    assert (address(result) == address(held)) == in_place


def test_stock_tvm_compiles_the_result_and_it_writes_in_place(cli):
    result = cli("rewrite step.onnx -o out.json --target cpu --donate cache")
    assert "In place  1 of 1 write" in result.stdout and result.stderr == ""
    for executable in stock_builds(tvm.ir.load_json(Path("out.json").read_text())):
        assert_steps(executable, in_place=True)


@needs.CXX
def test_a_library_needs_no_target(cli):
    cli("rewrite step.onnx -o out.so --donate 0")
    assert_steps(tvm.runtime.load_module(str(Path("out.so").resolve())), in_place=True)


def test_plain_relax_is_there_for_the_asking(cli):
    cli("rewrite step.onnx -o out.py -t relax --size length=6")
    mod = regraft.load("out.py", allow_code=True)
    assert all(isinstance(function, relax.Function) for function in mod.functions.values())
    assert_steps(tvm.compile(mod, "llvm"), in_place=False)


@pytest.mark.parametrize("output", ["out.json", "out.py", "out.json --skip lift_dense"])
def test_the_default_output_is_right_under_stock_tvm(cli, output):
    text = """<ir_version: 10, opset_import: ["" : 18]>
        main (float[2, 3] x, int64[1, 2] i, float[1] v) => (float[2, 3] y, float[2, 3] z) {
            y = ScatterND (x, i, v)
            z = Relu (x)
        }"""
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    cli(f"rewrite m.onnx -o {output}")
    x = np.array([[np.nan, -1, 2], [3, 4, 5]], "float32")
    for executable in stock_builds(regraft.load(output.split()[0], allow_code=True)):
        step, given, v = machine(executable), tvm.runtime.tensor(x), tvm.runtime.tensor(floats(1))
        _, z = step(given, tvm.runtime.tensor(np.array([[0, 2]])), v)
        np.testing.assert_array_equal(z.numpy(), np.maximum(x, 0))
        with pytest.raises(IndexError):
            step(given, tvm.runtime.tensor(np.array([[0, 3]])), v)


def test_it_suggests_a_donation(cli):
    assert "--donate cache would remove a copy" in cli("rewrite step.onnx -o o.json -t cpu").stdout


def test_rewriting_twice_changes_nothing(cli):
    cli("rewrite step.onnx -o once.json -t cpu -d cache")
    assert cli("rewrite once.json -o twice.json -t cpu -d cache").stderr == ""
    tvm.ir.assert_structural_equal(regraft.load("twice.json"), regraft.load("once.json"))


def test_the_promises_reach_the_kernel(cli):
    cli("rewrite step.onnx -o out.json -t cpu --bounds drop --distinct --deterministic")
    [recipe] = filter(None, map(Recipe.of, regraft.load("out.json").functions.values()))
    assert (recipe.settings.bounds, recipe.settings.deterministic) == ("drop", True)
    assert recipe.operation.distinct


@pytest.mark.parametrize("size", ["length=6", "cache=2x6x4", "cache=2,6,4"])
def test_sizes_and_the_same_report_as_in_python(cli, size):
    facts = cli.json(f"explain step.onnx --size {size}")
    assert facts["operations"][0]["bytes_copied"] == 2 * 6 * 4 * 4
    assert facts == regraft.explain(regraft.load("step.onnx", sizes={"length": 6})).to_dict()


@pytest.mark.parametrize(
    ("name", "asked"), [("2", "2"), ("past.0.key", "past.0.key"), ("past.0.key", "past.*.key")]
)
def test_inputs_go_by_their_names_in_the_file(cli, name, asked):
    model = onnx.load("step.onnx")
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    onnx.save(model, "renamed.onnx")
    assert cli.json("explain renamed.onnx --donate", asked)["operations"][0]["in_place"]


def test_skipping_and_enabling_rules(cli):
    def blend(x, pos, v):
        hot = emit(op.astype(op.equal(const([[0], [1], [2], [3]]), pos), "float32"))
        return x * (relax.const(1.0) - hot) + v * hot

    regraft.save(module(blend, x=(4, 8), pos=((), "int64"), v=(1, 8)), "blend.json")
    for flags, count in {
        "": 0,
        "--enable blend_one_hot": 1,
        "--assume-finite": 1,
        "--assume-finite --skip blend_one_hot": 0,
    }.items():
        assert len(cli.json(f"explain blend.json {flags}")["operations"]) == count
    assert "hoist_view" in cli.json("explain step.onnx")["rules_fired"]
    assert "hoist_view" not in cli.json("explain step.onnx --skip hoist_view")["rules_fired"]


@pytest.mark.parametrize("line", ["check", pytest.param("rewrite -o out.so", marks=needs.CXX)])
def test_a_skipped_rule_stays_out_of_what_is_compiled(cli, line):
    regraft.save(module(op.take, x=(4,), i=((2,), "int64")), "take.json")
    with tvm.transform.PassContext(instruments=[watcher := KernelWatcher()]):
        cli(f"{line} take.json --skip lift_take")
    assert watcher.has_seen == {False}


def test_a_file_of_rules(cli):
    Path("own.py").write_text(OWN_RULE)
    regraft.save(module(lambda x: op.exp(op.negative(op.negative(x))), x=(3,)), "twice.json")
    facts = cli.json("rewrite twice.json -o out.json -t relax --rules own.py")
    assert facts["rules_fired"] == {"cancel_negations": 1}
    assert "negative" not in regraft.load("out.json").script()
    skipped = cli.json("explain twice.json --rules own.py --skip cancel_negations")
    assert "cancel_negations" not in skipped["rules_fired"]
    [miss] = cli.json("explain step.onnx --rules own.py")["near_misses"]
    assert (miss["rule"], miss["reason"]) == ("cancel_negations", "the graph has no negative")
    assert cli.json("rules --rules own.py")["rules"][0]["summary"] == "-(-x) -> x"


def test_a_useless_donation_is_a_warning(cli):
    assert cli("explain step.onnx --donate k").stderr.startswith("Warning: `main` writes nothing")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain absent.onnx", "does not exist"),
        ("explain notes.txt", "notes.txt: this is not Relax JSON"),
        ("explain step.onnx --donate cach", "the parameters of `main` are cache, pos, k"),
        ("explain step.onnx --target tpu", "unknown target 'tpu'"),
        ("explain step.onnx --skip hoist_veiw", "did you mean 'hoist_view'"),
        ("explain step.onnx --size length", "is not like batch=1"),
        ("explain step.onnx --size width=3", "no input or symbolic size is called 'width'"),
        ("explain step.onnx --rules broken.py", "broken.py, line 2: ZeroDivisionError"),
        ("check step.onnx --rules exits.py", "exits.py, line 1: SystemExit"),
        ("explain step.onnx --rules empty.py", "it defines no rule"),
        ("rewrite step.onnx -o out.txt", "must end in .onnx, .json, .py or .so"),
        ("rewrite step.onnx -o absent/out.json", "there is no folder absent"),
        ("rewrite step.onnx -o out.json -t relax --donate cache", "applies to kernels"),
        ("rewrite step.onnx -o out.so -t relax", "ends in .json or .py"),
        ("check step.onnx -t relax", "runs kernels"),
        ("check step.onnx --inputs notes.txt", "this is not an .npz file"),
        ("draw step.onnx -o out.png", "must end in .svg, .dot or .graphml"),
    ],
)
def test_bad_input_gets_one_clear_message(cli, line, message):
    files = {"notes.txt": "hello", "broken.py": "\n1 / 0", "exits.py": "raise SystemExit(0)"}
    for name, text in (files | {"empty.py": ""}).items():
        Path(name).write_text(text)
    assert message in cli.error(line)
    assert not list(Path().glob("out.*"))


@pytest.mark.corpus
def test_a_llama_decode_step_keeps_its_caches(cli):
    model = str(CORPUS / "hf_llama_decode.onnx")
    cli("rewrite -o out.json --target cpu --donate in2 --donate in3", model)
    mod, record = tvm.ir.load_json(Path("out.json").read_text()), np.load(model[:-4] + "npz")
    calls = [each.value for block in mod["main"].body.blocks for each in block.bindings]
    for cache in mod["main"].params[2:4]:
        [write] = [call for call in calls if cache in list(relax.analysis.free_vars(call))]
        assert write.op.name == "relax.call_tir_inplace"
    for executable in stock_builds(mod):
        arguments = [tvm.runtime.tensor(record[f"in{at}"]) for at in range(4)]
        results = machine(executable)(*arguments)
        for at, array in enumerate(to_numpy(results)):
            np.testing.assert_allclose(array, record[f"out{at}"], rtol=1e-4, atol=1e-5)
        assert list(map(address, results[1:])) == list(map(address, arguments[2:]))


def test_every_option_of_the_pipeline_has_a_flag(cli):
    text = cli("rewrite --help").stdout.replace("--no-", "--")
    assert [x.name for x in fields(Options) if f"--{x.name.replace('_', '-')} " not in text] == []


def test_dense_work_can_be_left_to_tvm(cli):
    regraft.save(module(lambda x: x * x, x=(4,)), "square.json")
    cli("rewrite square.json -o ours.py")
    cli("rewrite square.json -o theirs.py --no-dense")
    assert "regraft_dense" in Path("ours.py").read_text()
    assert "R.multiply" in Path("theirs.py").read_text()
    refusal = cli("explain step.onnx -t onnx --no-dense", code=2).stderr
    assert "--no-dense applies to kernels" in refusal
