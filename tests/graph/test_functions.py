"""Whatever a function holds, a rewrite changes only what it matched."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import regraft
from regraft.matcher import build, capture, is_const, op, rule, why_not
from tests.support import assert_same, floats, run_stock

x, y = capture("x"), capture("y")
Vector = R.Tensor((4,), "float32")


@rule(op.negative(op.negative(x)))
def cancel(x):
    return x


@rule(op.add(x, op.negative(y)))
def subtract(x, y):
    return build.subtract(x, y)


def rewritten(mod, rules=(cancel, subtract)):
    before = tvm.ir.save_json(mod)
    result = regraft.Rewrite(rules)(mod)
    relax.analysis.well_formed(result)
    assert tvm.ir.save_json(mod) == before
    return result


def bindings(function):
    return {str(each.var.name): each for block in function.body.blocks for each in block.bindings}


def negations(mod):
    return len(regraft.find(op.negative, mod))


def test_what_no_rule_touches_comes_out_as_it_went_in():
    @I.ir_module
    class Before:
        I.module_attrs({"origin": "test"})
        I.module_global_infos({"vdevice": [I.vdevice("llvm")]})

        @T.prim_func(private=True)
        def kernel(a: T.Buffer((4,), "float32"), b: T.Buffer((4,), "float32")):
            for i in range(4):
                b[i] = a[i]

        @R.function(private=True)
        def idle(a: Vector):
            return R.exp(a)

        @R.function
        def other(a: Vector):
            return R.negative(R.negative(a))

        @R.function
        def main(a: Vector, b: Vector):
            R.func_attr({"num_input": 1})
            with R.dataflow():
                unused = R.abs(a)  # noqa: F841
                copied = R.call_tir(Before.kernel, (a,), Vector)
                minus = R.negative(b)
                total = R.add(copied, minus)
                result = R.exp(total)
                R.output(result)
            return result

    after = rewritten(Before)
    assert after["kernel"].same_as(Before["kernel"]) and after["idle"].same_as(Before["idle"])
    assert tvm_ffi.structural_equal(after.attrs, Before.attrs)
    assert tvm_ffi.structural_equal(after.global_infos, Before.global_infos)
    assert after["main"].attrs.same_as(Before["main"].attrs)
    old, new = bindings(Before["main"]), bindings(after["main"])
    assert list(new) == ["unused", "copied", "total", "result"]
    assert all(new[name].same_as(old[name]) for name in ("unused", "copied", "result"))
    assert negations(after) == 0
    assert rewritten(after).same_as(after)


def test_a_match_may_span_blocks_of_either_kind():
    @I.ir_module
    class Before:
        @R.function
        def main(a: Vector):
            with R.dataflow():
                local = R.exp(a)
                first = R.negative(local)
                R.output(first)
            second = R.negative(first)
            with R.dataflow():
                result = R.add(second, first)
                R.output(result)
            return result

    after = rewritten(Before)
    assert negations(after) == 0
    assert_same(run_stock(after, floats(4)), np.zeros(4, "float32"))


def test_branches_are_rewritten_and_follow_what_they_capture():
    @I.ir_module
    class Before:
        @R.function
        def main(flag: R.Tensor((), "bool"), a: Vector, b: Vector):
            same = R.negative(R.negative(a))
            test = R.logical_not(flag)
            if test:  # noqa: SIM108
                result = R.add(same, R.negative(b))
            else:
                result = same
            return R.negative(R.negative(result))

    after, a, b = rewritten(Before), floats(4), floats(4, seed=1)
    assert negations(after) == 0
    assert_same(run_stock(after, np.array(False), a, b), a - b)
    assert_same(run_stock(after, np.array(True), a, b), a)


def test_a_local_function_is_rewritten_and_follows_what_it_captures():
    @I.ir_module
    class Before:
        @R.function
        def main(a: Vector):
            same = R.negative(R.negative(a))

            @R.function
            def inner(b: Vector) -> Vector:
                return R.add(same, R.negative(b))

            return inner(a)

    assert negations(rewritten(Before)) == 0


def test_tuples_follow_their_fields():
    @I.ir_module
    class Before:
        @R.function
        def main(pair: R.Tuple(Vector, Vector)):
            same = R.negative(R.negative(pair[0]))
            both = (same, pair[1])
            return (R.concat((same, both[1])), (same, both))

    after = rewritten(Before)
    assert negations(after) == 0
    assert tvm_ffi.structural_equal(after["main"].ret_ty, Before["main"].ret_ty)


def test_a_new_value_stays_below_the_cast_that_defines_its_size():
    @I.ir_module
    class Before:
        @R.function
        def main(a: R.Tensor(ndim=1, dtype="float32")):
            n = T.int64()
            with R.dataflow():
                same = R.negative(R.negative(a))
                sized = R.match_cast(same, R.Tensor((n,), "float32"))
                result = R.zeros_like(sized)
                R.output(result)
            return result

    @rule(op.zeros_like(x))
    def by_shape(x):
        return build.zeros(x.shape, x.dtype)

    after = rewritten(Before, [cancel, by_shape])
    assert list(bindings(after["main"])) == ["sized", "result"]
    assert_same(run_stock(after, floats(3)), np.zeros(3, "float32"))


def test_a_constant_can_be_replaced_inside_a_dataflow_block():
    @I.ir_module
    class Before:
        @R.function
        def main(a: Vector):
            with R.dataflow():
                result = R.add(R.abs(a), R.const(0, "float32"))
                R.output(result)
            return result

    after = rewritten(Before, [rule(is_const(0))(lambda root: build.zeros((), root.dtype))])
    (block,) = after["main"].body.blocks
    assert isinstance(block, relax.DataflowBlock) and len(block.bindings) == 3


def test_nothing_moves_across_an_impure_call():
    @I.ir_module
    class Before:
        @R.function(pure=False)
        def main(a: Vector):
            minus = R.negative(a)
            R.call_packed("overwrite", a, ty_args=R.Tuple())
            back = R.negative(minus)
            return R.add(back, R.negative(a))

    after = rewritten(Before, [cancel])
    assert after.same_as(Before)
    assert "`minus`: is behind a call with side effects" in why_not(cancel, Before)
    first, effect, *_ = rewritten(Before, [subtract])["main"].body.blocks[0].bindings
    assert first.var.name == "minus" and effect.value.op.global_symbol == "overwrite"


def test_a_rule_cannot_reach_across_an_impure_call_by_itself():
    @I.ir_module
    class Before:
        @R.function(pure=False)
        def main(a: Vector):
            minus = R.negative(a)
            R.call_packed("overwrite", a, ty_args=R.Tuple())
            return R.abs(minus)

    @rule(op.abs(x))
    def dig(x):
        return build.exp(x.operands[0].operands[0])

    assert rewritten(Before, [dig]).same_as(Before)


def test_a_tensor_that_is_overwritten_later_is_not_merged_with_another():
    @I.ir_module
    class Before:
        @R.function(pure=False)
        def main(a: Vector):
            copy = R.negative(R.negative(a))
            R.call_packed("overwrite", copy, ty_args=R.Tuple())
            return (a, copy)

        @R.function(pure=False)
        def branching(flag: R.Tensor((), "bool"), a: Vector):
            if flag:  # noqa: SIM108
                copy = R.negative(R.negative(a))
            else:
                copy = R.exp(a)
            R.call_packed("overwrite", copy, ty_args=R.Tuple())
            return (a, copy)

    assert rewritten(Before).same_as(Before)


@pytest.mark.parametrize(("callee", "left"), [("reads", 0), ("writes", 2), ("delegates", 2)])
def test_a_pure_function_is_an_obstacle_only_if_it_writes_in_place(callee, left):
    @I.ir_module
    class Library:
        @R.function
        def reads(a: Vector) -> Vector:
            return R.exp(a)

        @R.function
        def writes(a: Vector) -> Vector:
            return R.call_inplace_packed("overwrite", a, inplace_indices=0, ty_args=Vector)

        @R.function
        def delegates(a: Vector) -> Vector:
            return Library.writes(a)

    builder, a = relax.BlockBuilder(Library.clone()), relax.Var("a", Vector.as_ty())
    with builder.function("main", [a]):
        minus = builder.emit(relax.op.negative(a))
        called = builder.emit(Library.get_global_var(callee)(a))
        builder.emit_func_output(relax.op.add(relax.op.negative(minus), called))
    assert negations(rewritten(builder.get(), [cancel])) == left
