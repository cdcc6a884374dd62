import random

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op as R

import regraft
from regraft.matcher import (
    RuleError,
    build,
    capture,
    op,
    repeated,
    require,
    rule,
    together,
    why_not,
    wildcard,
)
from regraft.testing import assert_keeps_values, assert_matches, assert_rewrites, module
from tests.support import emit

x, y, z = map(capture, "xyz")
V = (4,)


@rule(op.negative(op.negative(x)))
def cancel(x):
    return x


@rule(op.add(x, op.negative(y)))
def subtract(x, y):
    return build.subtract(x, y)


@rule(op.abs(op.negative(x).used_once()))
def drop_sign(x):
    return build.abs(x)


@rule(together(op.matmul(x, y), op.matmul(x, z)))
def merge_matmuls(x, y, z):
    parts = build.split(build.matmul(x, build.concat([y, z], axis=1)), [y.shape[1]], axis=1)
    return build.tuple_item(parts, 0), build.tuple_item(parts, 1)


def applied(calls):
    def body(x):
        for call in calls:
            x = emit(call(x))
        return x

    return module(body, x=V)


def test_rules_run_on_each_others_results():
    before = module(lambda a, b: a + R.negative(R.negative(R.negative(b))), a=V, b=V)
    assert_rewrites([cancel, subtract], before, module(R.subtract, a=V, b=V))


def test_the_earlier_rule_wins():
    sine, cosine = (rule(op.exp(x))(lambda x, f=f: f(x)) for f in (build.sin, build.cos))
    assert_rewrites([sine, cosine], applied([R.exp]), applied([R.sin]))
    anywhere = rule(wildcard().where(lambda value: value.op == "exp"))(
        lambda root: build.tan(*root.operands)
    )
    assert_rewrites([anywhere, sine], applied([R.exp]), applied([R.tan]))


def test_a_rule_that_declines_is_offered_the_other_order():
    @rule(op.add(x, y))
    def keep_b(x, y):
        require(x.name == "b", "it is not b")
        return x

    assert_rewrites(keep_b, module(R.add, a=V, b=V), module(lambda a, b: b, a=V, b=V))


def test_an_intermediate_with_other_users_stays():
    before = module(lambda a, b: (a + (t := emit(R.negative(b)))) * t, a=V, b=V)
    after = module(lambda a, b: (lambda t: (a - b) * t)(emit(R.negative(b))), a=V, b=V)
    assert_rewrites(subtract, before, after)


def test_a_match_is_seen_once_a_later_rewrite_removes_a_user():
    before = module(lambda a: R.abs(t := emit(R.negative(a))) + t, a=V)
    assert_rewrites([drop_sign, subtract], before, module(lambda a: R.abs(a) - a, a=V))


def test_a_match_is_seen_once_a_later_rewrite_adds_a_user():
    shared = rule(op.exp(x.has_users(3)))(lambda x: build.sin(x))
    spread = rule(op.square(x))(lambda x: build.multiply(build.abs(x), build.abs(x)))
    after = regraft.Rewrite([shared, spread])(module(lambda a: R.exp(a) + R.square(a), a=V))
    assert_matches(op.sin, after)


def test_only_what_changed_is_looked_at_again():
    looks = []
    counting = rule(op.exp(wildcard()).where(looks.append))(lambda: None)
    idle = rule(op.sin.where(lambda _: pytest.fail("tried at another operator")))(lambda: None)
    regraft.Rewrite([idle, counting, cancel])(applied([R.exp, R.negative, R.negative] * 100))
    assert 100 <= len(looks) <= 200


def test_long_chains_need_no_deep_stack_and_are_no_loop():
    sink = rule(op.sin(op.negative(x)))(lambda x: build.negative(build.sin(x)))
    assert_rewrites(
        sink, applied([R.negative] + [R.sin] * 1500), applied([R.sin] * 1500 + [R.negative])
    )


def test_a_repeated_pattern_in_a_rule():
    once = rule(op.exp(repeated(op.abs, x, at_least=2)))(lambda x: build.exp(build.abs(x)))
    assert_rewrites(once, applied([R.abs] * 5 + [R.exp]), applied([R.abs, R.exp]))


def test_several_roots_are_replaced_together_even_if_an_operand_comes_late():
    def body(a, u, v):
        return R.exp(R.matmul(a, u)) + R.matmul(a, R.abs(v))

    before = module(body, a=(2, 3), u=(3, 4), v=(3, 4))
    assert_matches(op.matmul, regraft.Rewrite(merge_matmuls)(before), count=1)
    assert_keeps_values(merge_matmuls, before)


def test_roots_that_depend_on_each_other_are_left():
    before = module(lambda a, u: R.matmul(a, R.exp(R.matmul(a, u))), a=(2, 2), u=(2, 2))
    assert why_not(merge_matmuls.pattern, before) is None
    assert regraft.Rewrite(merge_matmuls)(before).same_as(before)


def test_a_rule_that_needs_an_unknown_shape_declines():
    flat = rule(op.flatten(x))(lambda x: build.reshape(x, x.shape))
    before = module(R.flatten, a=relax.TensorType(dtype="float32", ndim=1))
    assert regraft.Rewrite(flat)(before).same_as(before)
    assert "the shape of `a` is not known" in why_not(flat, before)


@rule(op.add(x, y))
def swap(x, y):
    return build.add(y, x)


@rule(op.subtract(x, y))
def add_negative(x, y):
    return build.add(x, build.negative(y))


@rule(op.add(x, y))
def grow(x, y):
    return build.add(build.add(x, y), build.add(y, x))


@rule(op.add(x, y))
def wrap_root(root):
    return build.abs(root)


@rule(op.add(x, y))
def wrap_operand(x):
    return {x: build.abs(x)}


@pytest.mark.parametrize(
    "rules", [[swap], [add_negative, subtract], [grow], [wrap_root], [wrap_operand]]
)
def test_rules_that_loop_are_named(rules):
    before = module(lambda a, b: R.negative(R.negative(a)) + R.negative(b), a=V, b=V)
    with pytest.raises(RuleError, match="does not end") as caught:
        regraft.Rewrite([cancel, *rules])(before)
    assert all(each.name in str(caught.value) for each in rules)
    assert "cancel" not in str(caught.value)


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (lambda x: build.astype(x, "float16"), r"replaced exp `lv2`, a .*float32.*float16"),
        (lambda x: build.concat([x, x]), r"replaced exp `lv2`, a .*\(4,\).*\(8,\)"),
        (lambda x: build.tuple([x]), "replaced exp"),
        (lambda x: 1 / 0, "raised ZeroDivisionError at exp `lv2`"),
        (lambda x: build.sinn(x), "did you mean 'sin"),
        (lambda x: R.sin(x), r"write regraft.matcher.build.add"),
        (lambda x: x + x, r"write regraft.matcher.build.add"),
        (lambda x: relax.const(1.0), "return a Value"),
        (lambda x: build.tuple_item(build.tuple([x, build.print(x)]), 0), "has side effects"),
    ],
)
def test_a_faulty_rule_is_named_and_the_module_is_left(replace, message):
    @rule(op.exp(x))
    def faulty(x):
        return replace(x)

    before = applied([R.negative, R.negative, R.exp])
    saved = tvm.ir.save_json(before)
    with pytest.raises(RuleError, match=f"(?s)rule faulty .*{message}"):
        regraft.Rewrite([cancel, faulty])(before)
    assert tvm.ir.save_json(before) == saved


def test_a_size_may_be_spelled_differently_but_must_be_provably_the_same():
    twice = rule(op.concat([x, x]))(lambda x: build.tile(x, 2))
    assert_keeps_values(twice, module(lambda a: R.concat([a, a]), a=("n",)))
    other = rule(op.tuple(x, y))(lambda x, y: build.tuple([y, x]))
    with pytest.raises(RuleError, match="replaced"):
        regraft.Rewrite(other)(module(lambda a, b: relax.Tuple([a, b]), a=("n",), b=("m",)))


def test_rewrite_is_an_ordinary_pass():
    passes = tvm.transform.Sequential([regraft.Rewrite(cancel), regraft.Rewrite(subtract)])
    before = module(lambda a: a + R.negative(R.negative(R.negative(a))), a=V)
    assert_rewrites(passes, before, module(lambda a: a - a, a=V))


def random_program(rng):
    """Blocks of both kinds, with aliases, tuples, casts and calls that overwrite a tensor."""
    builder, ty = relax.BlockBuilder(), relax.TensorType(V, "int64")
    visible = [relax.Var("a", ty), relax.Var("b", ty)]

    def step(values, emit):
        one, other = rng.choice(values[-3:]), rng.choice(values)
        pair = relax.TupleGetItem(relax.Tuple([one, other]), 1)
        values.append(
            emit(rng.choice([*[R.negative(one)] * 4, one + other, R.abs(one), one, pair]))
        )

    with builder.function("main", list(visible), pure=False):
        for _ in range(rng.randint(4, 14)):
            if (kind := rng.random()) < 0.3:
                with builder.dataflow():
                    local = list(visible)
                    for _ in range(rng.randint(0, 4)):
                        step(local, builder.emit)
                    step(local, builder.emit_output)
                visible.append(local[-1])
            elif kind < 0.45:
                builder.emit(relax.Call(relax.ExternFunc("bump"), [rng.choice(visible)]))
            elif kind < 0.5:
                visible.append(builder.match_cast(rng.choice(visible), ty))
            else:
                step(visible, builder.emit)
        builder.emit_func_output(relax.Tuple(visible[-3:]))
    return builder.get()


def interpreted(function):
    """The results and the parameters after a run in NumPy."""
    arrays = [np.array([1, -2, 30, -400]), np.array([-7, 50, 600, -9000])]
    known = dict(zip(function.params, arrays, strict=True))

    def value(expr):
        if isinstance(expr, relax.Tuple):
            return [value(field) for field in expr.fields]
        if isinstance(expr, relax.TupleGetItem):
            return value(expr.tuple_value)[expr.index]
        if not isinstance(expr, relax.Call):
            return known[expr]
        args = [value(arg) for arg in expr.args]
        if isinstance(expr.op, relax.ExternFunc):
            return np.add(args[0], 1, out=args[0])
        return getattr(np, expr.op.name.removeprefix("relax."))(*args)

    for binding in (each for block in function.body.blocks for each in block.bindings):
        known[binding.var] = value(binding.value)
    return np.array([*value(function.body.body), *arrays])


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 5000), marks=pytest.mark.slow)]
)
def test_random_programs_keep_their_meaning(seeds):
    first = rule(op.tuple_item([x, y], index=1))(lambda y: y)
    rewrite, changed = regraft.Rewrite([cancel, subtract, drop_sign, first]), 0
    for seed in seeds:
        before = random_program(random.Random(seed))
        after = rewrite(before)
        relax.analysis.well_formed(after)
        assert (interpreted(after["main"]) == interpreted(before["main"])).all(), seed
        changed += not after.same_as(before)
    assert changed > len(seeds) / 2


def test_a_rule_may_replace_only_what_is_in_the_graph():
    stray = rule(op.exp(x))(lambda x: {build.abs(x): x})
    with pytest.raises(RuleError, match="is not in the graph"):
        regraft.Rewrite(stray)(applied([R.exp]))


def test_sizes_that_only_tvm_proves_equal_are_equal():
    n = tvm.tirx.Var("n", "int64")
    whole = n // 2 * 2 + n % 2
    flat = rule(op.reshape(x, wildcard()))(lambda x: x)
    before = module(lambda a: R.reshape(a, (whole, 3)), a=(n, 3))
    assert_matches(op.reshape, regraft.Rewrite(flat)(before), count=0)


def with_effects(body):
    builder, a = relax.BlockBuilder(), relax.Var("a", relax.TensorType(V, "float32"))
    with builder.function("main", [a], pure=False):
        builder.emit_func_output(body(a))
    return builder.get()


def bump(tensor):
    emit(relax.Call(relax.ExternFunc("bump"), [tensor]))
    return tensor


def test_a_tensor_that_is_overwritten_does_not_become_a_constant():
    fold = rule(op.zeros_like(x))(lambda: build.const(np.zeros(V, "float32")))
    before = with_effects(lambda a: bump(emit(R.zeros_like(a))))
    assert regraft.Rewrite(fold)(before).same_as(before)


def test_a_tensor_that_is_overwritten_may_be_computed_another_way():
    before = with_effects(lambda a: bump(emit(a + R.negative(a))))
    assert_matches(op.subtract, regraft.Rewrite(subtract)(before))


def test_a_call_with_side_effects_elsewhere_does_not_stop_sharing():
    before = with_effects(lambda a: (bump(emit(R.exp(a))), emit(R.negative(R.negative(a))))[1])
    assert_matches(op.negative, regraft.Rewrite(cancel)(before), count=0)


def test_a_rule_cannot_reach_back_across_a_call_with_side_effects():
    stale = rule(op.exp(x))(lambda x: build.sin(x.inputs[0]))
    before = with_effects(lambda a: R.exp(bump(a)))
    assert regraft.Rewrite(stale)(before).same_as(before)


def test_a_rule_may_make_an_in_place_call_which_tvm_counts_as_pure():
    @rule(op.exp(op.negative(x).used_once().named("scratch")))
    def reuse(scratch):
        return build.call_inplace_packed("exp_", scratch, inplace_indices=[0], ty_args=scratch.ty)

    assert_matches(op.exp, regraft.Rewrite(reuse)(applied([R.negative, R.exp])), count=0)
