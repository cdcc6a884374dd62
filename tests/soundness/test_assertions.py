"""What `assert_sound` reports, and what its options do."""

import numpy as np
import onnx
import pytest
from tvm import relax, te
from tvm.relax import op as R

import regraft
from regraft import patterns
from regraft.matcher import (
    build,
    by_example,
    capture,
    is_call,
    is_const,
    one_of,
    op,
    repeated,
    require,
)
from regraft.testing import assert_sound, assert_sound_on, module, onnx_model, verify

x, y, z, i = map(capture, "xyzi")
LITTLE = 0.02


@regraft.rule(x - x)
def cancel(x):
    return build.zeros_like(x)


@regraft.rule(op.flip(op.flip(x, axis=capture("axis")), axis=capture("axis")))
def cancel_flips(x):
    return x


@regraft.rule(x.has_dtype("float32") / 3)
def by_reciprocal(root, x):
    require(root.shape == x.shape, "it broadcasts")
    return build.multiply(x, 1 / 3)


def test_the_counterexample_is_the_smallest():
    with pytest.raises(AssertionError) as caught:
        assert_sound(cancel)
    summary, *code = (line.strip() for line in str(caught.value).splitlines() if line)
    assert summary == "cancel is refuted: output 0 is 0.0, and was nan"
    assert code[3:6] == [
        "def before(x):",
        "return R.subtract(x, x)",
        "graph = module(before, x=())",
    ]


def test_a_rule_by_example_is_called_by_its_variable():
    globals()["no_silu"] = by_example(lambda x: x * R.sigmoid(x), R.nn.relu, x=("n",))
    assert "assert_sound_on(no_silu, " in verify(globals()["no_silu"]).counterexample.code


def test_a_seed_fixes_the_search():
    first, again, other = (verify(by_reciprocal, seed=seed, effort=LITTLE) for seed in (1, 1, 2))
    assert first == again != other


def test_a_pass_says_what_was_tried(capsys):
    verdict = assert_sound(cancel, assume="finite", effort=LITTLE)
    assert f"cancel fired on {verdict.fired} of {verdict.graphs} graphs" in capsys.readouterr().out
    assert {"float32", "int32"} <= set(verdict.dtypes) and len(verdict.ranks) > 2


def test_rounding_counts_only_if_the_result_has_to_be_exact():
    verdict = verify(by_reciprocal, effort=LITTLE)
    assert verdict.passed and verdict.rounded
    assert "exact=True" in verify(by_reciprocal, exact=True).counterexample.code


def test_rounding_that_is_magnified_is_still_rounding():
    @regraft.rule(op.floor(x.has_dtype("float32") / is_const(0.1).has_rank(0)))
    def count_tenths(x):
        return build.floor(build.multiply(x, 10))

    graph = module(lambda x: R.floor(x / relax.const(0.1)), x=(1,))
    assert_sound_on(count_tenths, graph, {"x": [1.3]})
    with pytest.raises(AssertionError, match=r"is 13\.0, and was 12\.0"):
        assert_sound_on(count_tenths, graph, {"x": [1.3]}, exact=True)


def test_a_condition_sees_the_captures():
    @regraft.rule(op.abs(x))
    def drop_abs(x):
        return x

    assert verify(drop_abs, assume=lambda x: x >= 0, effort=LITTLE).passed
    assert verify(drop_abs, assume=lambda x: x >= -1).counterexample


@regraft.rule(op.take(x.has_shape(5), i.has_shape(2), axis=0))
def read_clipped(x, i):
    return build.take(x, i, 0, mode="clip")


@regraft.rule(op.gather_elements(op.scatter_elements(x.has_shape(5), i.has_shape(2), y), i))
def read_back(y):
    return y


@regraft.rule(op.greater(x.has_dtype("int32") + is_const(1).has_rank(0), x))
def successor_is_greater(root):
    return build.ones(root.shape, "bool")


@regraft.rule(op.max(op.broadcast_to(x.has_rank(0), ("n",))) | op.mean(op.ones(("n",)).ignoring()))
def of_copies(root, x):
    require("float" in root.dtype, "integers wrap round")
    return x or build.ones((), root.dtype)


@pytest.mark.parametrize(
    ("rule", "others", "needed"),
    [
        (read_clipped, ["in_range"], "non_negative"),
        (read_clipped, ["non_negative"], "in_range"),
        (read_back, ["in_range"], "distinct"),
        (successor_is_greater, [], "no_overflow"),
        (of_copies, [], "non_empty"),
    ],
)
def test_an_assumption_excludes_its_inputs(rule, others, needed):
    assert verify(rule, assume=others).counterexample
    assert verify(rule, assume=[*others, needed], effort=2 * LITTLE).passed


def test_a_write_through_a_mask_has_to_skip_a_position_out_of_range():
    @regraft.rule(patterns.cache_write(cache=x.has_rank(1)))
    def by_scatter(root, x, positions, values):
        require(root.rank == 1, "it is no vector")
        return build.scatter_nd(x, build.expand_dims(positions, 1), values)

    found = verify(by_scatter).counterexample
    assert "came from a mask" in found.reason
    assert_sound_on(by_scatter, found.graph, found.inputs, assume="in_range")


def test_alternatives_that_never_took_part_are_named():
    @regraft.rule(op.abs(op.negative(x) | op.sin(x).named("wave")).has_rank(one_of(1, 9)))
    def drop_sign(x, wave):
        require(wave is None and "float" in x.dtype, "it is no change of sign")
        return build.abs(x)

    with pytest.warns(UserWarning, match="never exercised: wave=sin"):
        assert "wave=sin(x)" in assert_sound(drop_sign, effort=LITTLE).unexercised


def test_a_chain_is_exercised():
    @regraft.rule(op.exp(repeated(lambda y: op.negative(op.negative(y)) | op.flip(y, axis=0), x)))
    def drop_chain(x):
        return build.exp(x)

    assert "R.flip" in verify(drop_chain).counterexample.code


def test_a_rule_that_never_fires_fails():
    @regraft.rule(op.exp(x))
    def shy(x):
        require(x.name == "logits", "it is not the logits")

    with pytest.raises(AssertionError, match=r"(?s)shy never fired.*not the logits.*examples"):
        assert_sound(shy, effort=LITTLE)


def test_a_rule_that_cannot_be_compared_fails():
    @regraft.rule(op.exp(x))
    def outsource(root, x):
        return build.call_dps_packed("no.such.function", [x], root.ty)

    with pytest.raises(AssertionError, match=r"(?s)none could be compared.*no.such.function"):
        assert_sound(outsource, effort=LITTLE / 4)


def test_a_pattern_that_cannot_be_generated_says_so():
    rule = regraft.rule(is_call("kernel", x))(lambda x: x)
    with pytest.raises(AssertionError, match=r"no call of \w+ can be generated"):
        assert_sound(rule, effort=LITTLE)


def test_an_endless_rule_is_remarked_on():
    rule = regraft.rule(op.maximum(x, y))(lambda x, y: build.maximum(y, x))
    assert "endless" in str(verify(rule, effort=LITTLE / 4))


def is_logits(value):
    return value.name == "logits"


def test_an_example_is_varied():
    @regraft.rule(op.sum(x.where(is_logits), axis=capture("axis")))
    def sum_the_last(x):
        require(x.rank == 2 and x.shape[0] == x.shape[1], "it is not square")
        return build.sum(x, -1, keepdims=False) if x.dtype == "float32" else None

    example = module(lambda logits: R.sum(logits, 1), logits=(6, 6))
    assert not verify(sum_the_last, effort=LITTLE).fired
    assert "axis=[0]" in verify(sum_the_last, examples=[example]).counterexample.code


def test_an_onnx_example_is_varied():
    @regraft.rule(op.onnx.Softmax(x.where(is_logits), axis=capture("axis")))
    def over_the_last(x, axis):
        return build.onnx.Exp(build.onnx.LogSoftmax(x, axis=-1))

    example = onnx_model(lambda logits: build.onnx.Softmax(logits, axis=1), logits=("batch", 4))
    verdict = verify(over_the_last, examples=example, assume="finite")
    assert "build.onnx.Softmax(logits, axis=" in verdict.counterexample.code
    assert_sound_on(over_the_last, example, {"logits": [[1, 2, 3, 4]]})


def test_an_example_with_branches_is_run_as_it_is():
    example = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]> main (bool c, float[2] logits) => (float[2] y) {
            y = If(c) <then_branch = a () => (float[2] t) { t = Abs(logits) },
                       else_branch = b () => (float[2] e) { e = Neg(logits) }>
        }""")
    rule = regraft.rule(op.onnx.Abs(x.where(is_logits)))(lambda x: build.onnx.Relu(x))
    assert (
        "graph = examples[0]" in verify(rule, examples=example, effort=LITTLE).counterexample.code
    )


def test_a_kernel_is_compiled_and_run():
    def doubled(x):
        return te.compute(x.shape, lambda at: x[0] * 2)

    @regraft.rule(x.has_shape(2).has_dtype("float32") + x)
    def by_kernel(x):
        return build.call_te(doubled, x)

    assert "output 0 at [1]" in verify(by_kernel).counterexample.reason


def test_a_rule_that_only_moves_data_is_proved():
    proof = verify(cancel_flips, effort=0.04).proof
    assert proof.rank >= 2 and proof.size >= 2
    assert verify(by_reciprocal, effort=LITTLE).proof is None


@pytest.mark.slow
def test_a_proof_finds_the_one_index_that_is_wrong():
    points = i.has_shape(3).has_dtype("int64")

    @regraft.rule(op.take(x.has_shape(4), points, axis=0))
    def misread(x, i):
        is_rare = build.equal(i, np.array([-3, 2, -4]))
        count = build.sum(build.astype(is_rare, "int64"))
        return build.index_tensor(x, [build.where(build.equal(count, 3), 0, i)])

    assert "[-3, 2, -4]" in verify(misread, assume="in_range", effort=0.3).counterexample.code


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"assume": "finit"}, ValueError, "did you mean 'finite'"),
        ({"assume": lambda w: w > 0}, ValueError, "no capture is named 'w'"),
        ({"effort": 0}, ValueError, "positive"),
        ({"examples": ["model.json"]}, TypeError, "expected an IRModule"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        assert_sound(cancel, **options)


def test_bad_arguments():
    with pytest.raises(TypeError, match="expected a rule, not Pattern"):
        assert_sound(x - x)
    with pytest.raises(ValueError, match=r"takes \['x'\], and was given \['y'\]"):
        assert_sound_on(cancel, module(lambda x: x - x, x=(2,)), {"y": [1, 2]})
    with pytest.raises(ValueError, match="`x` has the shape"):
        assert_sound_on(cancel, module(lambda x: x - x, x=(2,)), {"x": [1, 2, 3]})
