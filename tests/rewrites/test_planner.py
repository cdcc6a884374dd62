"""Writes in place. Each case is called twice, and what was not donated must come back intact."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax import op as R

import regraft
from regraft import ops
from regraft.rewrites.journal import recording
from tests.rewrites.checks import call_twice, is_same_buffer, operators, written
from tests.support import branch, const, emit, floats, ints, module

pytestmark = pytest.mark.filterwarnings(
    "ignore::regraft.tvm_helpers.donation.UnusedDonationWarning"
)

X, V, AT = floats(4, 3), floats(2, 3), ints(3, -4)
INPUTS = {"x": X, "i": AT, "v": V}


def put(x, key, v):
    return emit(ops.setitem(x, key, v))


def planned(mod, donate):
    with recording() as journal:
        mod = regraft.UseInPlace(donate)(regraft.Lower("llvm")(mod))
    assert relax.analysis.check_well_formed(mod)
    return mod, [each.obstacle for each in journal.placements]


def builds(mod, donate):
    """The module through our pipeline, and as a written file through TVM's."""
    yield regraft.compile(mod, "llvm", donate=donate)
    stored = tvm.ir.load_json(tvm.ir.save_json(planned(mod, donate)[0]))
    yield tvm.compile(stored, "llvm")
    stored = relax.transform.EliminateCommonSubexpr()(stored)
    fusing = relax.get_default_pipeline(tvm.target.Target("llvm"))
    yield tvm.compile(stored, "llvm", relax_pipeline=fusing)


def check(mod, meaning, *obstacles, donate=(), arrays=(X, AT, V)):
    """`obstacles` has, for each write, None if it is in place, or else words of the reason."""
    found = planned(mod, donate)[1]
    assert len(found) == len(obstacles), found
    for reason, words in zip(found, obstacles, strict=True):
        assert reason is None if words is None else words in str(reason), found
    for executable in builds(mod, donate):
        call_twice(executable, arrays, meaning(*arrays), donate)


def program(body, **options):
    return module(body, **INPUTS | options)


def function(body, is_pure=True, **params):
    """A module without dataflow blocks, whose `main` may have side effects."""
    builder = relax.BlockBuilder()
    variables = module(lambda *each: each[0], **INPUTS | params)["main"].params
    with builder.function("main", variables, pure=is_pure):
        builder.emit_func_output(body(*variables))
    return builder.get()


def test_a_donated_parameter_is_the_result():
    for executable in builds(program(put), [0]):
        tensors, result = call_twice(executable, [X, AT, V], written(X, AT, V), [0])
        assert is_same_buffer(result, tensors[0])


def test_a_parameter_that_is_not_donated_is_copied():
    with recording() as journal:
        regraft.compile(program(put))
    [placement] = journal.placements
    assert (placement.size, placement.would_donate) == (X.nbytes, ("x",))
    check(program(put), written, "`x` is a parameter that is not donated")


def test_a_chain_of_writes_shares_one_buffer():
    check(
        program(lambda x, i, v: put(put(put(x, i, v), 1, 7.0), np.s_[:, 0], 8.0)),
        lambda x, i, v: written(written(written(x, i, v), 1, 7), np.s_[:, 0], 8),
        *("not donated", None, None),
    )


def test_an_intermediate_is_overwritten_and_its_memory_not_reused():
    def body(x, i, v):
        y = put(emit(-x), i, v)
        return R.permute_dims(emit(R.permute_dims(emit(x + x)))) + y

    check(program(body), lambda x, i, v: x + x + written(-x, i, v), None)


@pytest.mark.parametrize("length", [4, 2**20])
def test_what_constants_alone_give_is_never_written(length):
    def body(i, v):
        return emit(ops.setitem(emit(R.arange(0, length, 1)), i, v, "add"))

    arrays = ints(1), ints(5)
    mod = module(body, i=arrays[0], v=arrays[1])
    check(mod, lambda i, v: written(np.arange(length), i, 6), "constants alone", arrays=arrays)


@pytest.mark.parametrize("length", [4, 2**20])
def test_zeros_are_filled_anew_in_each_call(length):
    arrays = ints(1), floats(1)
    mod = module(
        lambda i, v: ops.setitem(emit(R.zeros((length,), "float32")), i, v, "add"),
        i=arrays[0],
        v=arrays[1],
    )
    check(mod, lambda i, v: written(np.zeros(length, "float32"), i, v), arrays=arrays)


@pytest.mark.parametrize(
    "like", [R.ones_like, lambda x: R.full_like(x, const(1, "float32"))], ids=["ones", "full"]
)
def test_what_only_a_shape_gives_is_never_written(like):
    def body(x, i, v):
        return emit(ops.setitem(emit(-emit(like(x))), i, v, "add"))

    check(program(body), lambda x, i, v: written(0 * x - 1, i, v, np.add), "constants alone")


def test_what_weights_alone_give_is_never_written():
    mod = module(lambda i, v, x: put(emit(-x), i, v), i=AT, v=V, x=X)
    mod["main"] = mod["main"].with_attr("num_input", 2)
    check(mod, lambda i, v, x: written(-x, i, v), "constants alone", arrays=(AT, V, X))


def test_an_equal_producer_is_not_changed():
    check(
        program(lambda x, i, v: relax.Tuple([put(emit(-x), i, v), emit(-x)])),
        lambda x, i, v: [written(-x, i, v), -x],
        "returned too",
    )


def test_producers_that_differ_in_an_attribute_are_not_equal():
    check(
        program(lambda x, i, v: relax.Tuple([put(emit(R.cumsum(x, 0)), i, v), R.cumsum(x, 1)])),
        lambda x, i, v: [written(x.cumsum(0), i, v), x.cumsum(1)],
        None,
    )


def test_an_earlier_read_is_not_fused_past_the_write():
    check(
        program(lambda x, i, v: emit(-x) + put(x, i, v)),
        lambda x, i, v: written(x, i, v) - x,
        None,
        donate=[0],
    )


def test_a_later_reader_is_moved_ahead():
    check(
        program(
            lambda x, i, v: put(x, i, v) + emit(R.reshape(emit(R.reshape(x, (12,))), (4, 3)) * x)
        ),
        lambda x, i, v: written(x, i, v) + x * x,
        None,
        donate=[0],
        arrays=(X.round(), AT, V.round()),
    )


def test_a_reader_of_both_values_forces_a_copy():
    check(
        program(lambda x, i, v: put(x, i, v) - x),
        lambda x, i, v: written(x, i, v) - x,
        "needs both",
        donate=[0],
    )


def test_two_writes_that_each_wait_for_the_other():
    def body(x, i, v, y):
        first = put(x, i, v)
        old_y = emit(first + y)
        second = put(y, i, v)
        return relax.Tuple([old_y, second + x])

    def meaning(x, i, v, y):
        return [written(x, i, v) + y, written(y, i, v) + x]

    reasons, arrays = ("needs a later write", None), (X, AT, V, 2 * X)
    check(program(body, y=X), meaning, *reasons, donate=[0, 3], arrays=arrays)


@pytest.mark.parametrize(
    "alias",
    [
        lambda x: R.reshape(R.reshape(x, (12,)), (4, 3)),
        lambda x: R.strided_slice(x, [0], [0], [4]),
        lambda x: R.astype(x, "float32"),
        lambda x: R.concat([x]),
        lambda x: emit(relax.Tuple([-x, x]))[1],
        R.grad.no_grad,
    ],
    ids=["reshape", "full slice", "cast", "concat", "tuple", "no_grad"],
)
def test_a_view_of_a_parameter_is_not_written(alias):
    check(program(lambda x, i, v: put(emit(alias(x)), i, v)), written, "not donated")


def test_a_copy_of_a_parameter_does_not_become_a_view():
    check(program(lambda x, i, v: put(emit(x * const(1, "float32")), i, v)), written, None)


def test_a_reshape_of_unknown_shape_is_a_view():
    def body(x, i, v):
        flat = emit(R.flatten(emit(R.expand_dims(x, 0))))
        return put(relax.BlockBuilder.current().match_cast(flat, relax.TensorType((12,))), 1, 2.0)

    mod = program(body, x=relax.TensorType(ndim=2, dtype="float32"))
    assert planned(mod, ())[1] == ["`x` is a parameter that is not donated"]


def test_one_field_of_a_tuple_is_written_and_the_other_returned():
    def body(x, i, v):
        halves = emit(R.split(emit(R.concat([x, -x])), 2))
        return relax.Tuple([put(emit(halves[0]), i, v), emit(halves[1])])

    check(program(body), lambda x, i, v: [written(x, i, v), -x], None)


def test_a_returned_view_keeps_the_old_value():
    check(
        program(lambda x, i, v: relax.Tuple([emit(R.reshape(x, (12,))), put(x, i, v)])),
        lambda x, i, v: [x.reshape(12), written(x, i, v)],
        "returned too",
        donate=[0],
    )


def test_of_two_writes_into_one_base_one_copies():
    check(
        program(lambda x, i, v: relax.Tuple([put(x, i, v), put(x, 1, 5.0)])),
        lambda x, i, v: [written(x, i, v), written(x, 1, 5)],
        *("needs a later write", None),
        donate=[0],
    )


def test_of_two_writes_into_what_a_write_took_over_one_copies():
    def body(x, i, v):
        first = put(x, 0, 7.0)
        return relax.Tuple([put(first, i, v), put(first, 1, 5.0)])

    def meaning(x, i, v):
        return [written(written(x, 0, 7), i, v), written(written(x, 0, 7), 1, 5)]

    check(program(body), meaning, None, "needs a later write", None, donate=[0])
    once = planned(program(body), [0])[0]
    assert tvm_ffi.structural_equal(regraft.UseInPlace(())(once), once)


def test_an_overlapping_shift():
    check(
        program(lambda x, i, v: put(x, np.s_[1:], emit(ops.getitem(x, np.s_[:-1])))),
        lambda x, i, v: written(x, np.s_[1:], x[:-1]),
        None,
        donate=[0],
    )


def test_a_tensor_that_indexes_itself():
    x = ints(1, 2, 0)
    mod = module(lambda x: put(x, x, x), x=x)
    check(mod, lambda x: written(x, x, x), "also reads its base", donate=[0], arrays=[x])


def test_values_that_are_a_view_of_the_base():
    check(
        program(lambda x, i, v: put(x, np.s_[::-1], emit(R.reshape(x, (1, 4, 3))))),
        lambda x, i, v: x[::-1],
        "may share its memory",
        donate=[0],
    )


def test_symbolic_sizes():
    mod = program(put, x=(tirx.Var("n", "int64"), 3))
    check(mod, written, None, donate=[0])


KEPT = []


@tvm.register_global_func("test_planner.keep")
def keep(tensor):
    KEPT.append((tensor, tensor.numpy()))
    return tensor


def call_keep(x):
    return emit(relax.Call(relax.ExternFunc("test_planner.keep"), [x], ty_args=[x.ty]))


def test_what_an_unknown_function_returns_is_not_written():
    def body(x, i, v):
        same = emit(R.call_pure_packed("test_planner.keep", emit(-x), ty_args=x.ty))
        return put(same, i, v)

    check(program(body), lambda x, i, v: written(-x, i, v), "nothing is known")


def test_what_an_unknown_function_was_given_may_come_back():
    def body(x, i, v):
        same = emit(R.call_pure_packed("test_planner.keep", x, ty_args=x.ty))
        return relax.Tuple([put(x, i, v), same])

    check(program(body), lambda x, i, v: [written(x, i, v), x], "returned too", donate=[0])


def test_what_an_impure_call_may_keep_is_not_written():
    def body(x, i, v):
        call_keep(y := emit(-x))
        return put(y, i, v)

    KEPT.clear()
    check(function(body, is_pure=False), lambda x, i, v: written(-x, i, v), "may keep")
    assert all(np.array_equal(tensor.numpy(), then) for tensor, then in KEPT)


def test_a_reader_is_not_moved_across_an_impure_call():
    def body(x, i, v):
        new = put(x, i, v)
        call_keep(v)
        return relax.Tuple([new, emit(-x)])

    check(
        function(body, is_pure=False),
        lambda x, i, v: [written(x, i, v), -x],
        "side effects",
        donate=[0],
    )


def test_a_write_is_not_moved_after_an_impure_reader():
    def body(x, i, v, flag):
        new = put(flag, (), False)
        emit(R.assert_op(flag))
        return new

    mod = function(body, is_pure=False, flag=np.array(True))
    assert "side effects" in planned(mod, ["flag"])[1][0]


def test_a_reader_before_an_impure_call_is_no_obstacle():
    def body(x, i, v):
        old = emit(-x)
        call_keep(v)
        return relax.Tuple([put(x, i, v), old])

    check(function(body, is_pure=False), lambda x, i, v: [written(x, i, v), -x], None, donate=[0])


def write_if(flag, x, i, v):
    return emit(relax.If(flag, branch(lambda: put(x, i, v)), x))


@pytest.mark.parametrize("flag", [True, False])
def test_a_branch_writes_into_a_donated_parameter(flag):
    def body(x, i, v, flag):
        return relax.Tuple([write_if(flag, x, i, v), emit(-x)])

    check(
        function(body, flag=np.array(flag)),
        lambda x, i, v, flag: [written(x, i, v) if flag else x, -x],
        None,
        donate=[0],
        arrays=(X, AT, V, np.array(flag)),
    )


@pytest.mark.parametrize(
    ("body", "meaning", "donate"),
    [
        (lambda x, i, v, c: write_if(c, x, i, v), lambda x, i, v, c: written(x, i, v), []),
        (
            lambda x, i, v, c: emit(write_if(c, x, i, v) - x),
            lambda x, i, v, c: written(x, i, v) - x,
            [0],
        ),
    ],
    ids=["not donated", "read afterwards"],
)
def test_a_branch_copies_what_is_not_its_to_write(body, meaning, donate):
    mod = function(body, flag=np.array(True))
    check(
        mod,
        meaning,
        "needs both" if donate else "not donated",
        donate=donate,
        arrays=(X, AT, V, np.array(True)),
    )


def test_a_branch_does_not_write_what_constants_alone_give():
    def body(x, i, v, flag):
        table = emit(R.negative(const(X, "float32")))
        return emit(relax.If(flag, branch(lambda: put(emit(-table), i, v)), x))

    [reason] = planned(function(body, flag=np.array(True)), ())[1]
    assert "constants alone" in reason


def test_a_branch_does_not_write_a_view_of_a_parameter():
    def body(x, i, v, flag):
        return write_if(flag, emit(R.reshape(x, (4, 3))), i, v)

    mod = function(body, flag=np.array(True), x=X.reshape(12))
    assert planned(mod, ())[1] == ["`x` is a parameter that is not donated"]


def test_a_local_function_does_not_write_what_it_captures():
    def body(x, i, v):
        local = emit(relax.Function([], branch(lambda: put(x, i, v)), x.ty))
        return relax.Tuple([emit(local()), emit(local())])

    [reason] = planned(function(body), ["x"])[1]
    assert "may be called again" in reason


def test_running_the_passes_again_is_harmless():
    once, _ = planned(program(lambda x, i, v: put(put(x, i, v), 1, 2.0)), ["x"])
    assert operators(once) == ["call_tir_inplace"] * 2
    tvm.ir.assert_structural_equal(planned(once, ["x"])[0], once)


def test_a_second_write_does_not_follow_a_first_into_a_parameter():
    once, _ = planned(program(put), ["x"])
    [first] = once["main"].body.blocks[0].bindings
    builder = relax.BlockBuilder(once)
    with builder.function("again", once["main"].params):
        builder.emit_func_output(put(builder.emit(first.value), 1, 2.0))
    again = builder.get()
    del again["main"]
    assert planned(again, ())[1] == ["`x` is a parameter that is not donated"]


@pytest.mark.parametrize("length", [2, "m"])
def test_a_cast_that_equates_sizes_leaves_a_write_in_place(length):
    n = tirx.Var("n", "int64")
    length = tirx.Var(length, "int64") if length == "m" else length

    def body(x, i, v):
        return put(x, i, relax.BlockBuilder.current().match_cast(v, x.ty))

    x = floats(2, 3, seed=1)
    mod = module(body, x=(n, 3), i=((n,), "int64"), v=(length, 3))
    check(mod, written, None, donate=[0], arrays=(x, ints(1, 0), V))


def test_a_base_with_renamed_sizes_is_written_in_place():
    def body(x, i, v):
        renamed = relax.TensorType((tirx.Var("m", "int64"), 3), "float32")
        builder = relax.BlockBuilder.current()
        return builder.match_cast(put(builder.match_cast(x, renamed), i, v), x.ty)

    check(program(body), written, None, donate=[0])


def test_a_constant_that_is_cast_to_the_size_of_the_base():
    def body(x, i, v):
        return put(x, i, relax.BlockBuilder.current().match_cast(const(V, "float32"), x.ty))

    n, x = tirx.Var("n", "int64"), floats(2, 3, seed=1)
    mod = module(body, x=(n, 3), i=((n,), "int64"), v=V)
    call_twice(regraft.compile(mod, donate=[0]), (x, ints(1, 0), V), V[::-1], [0])


@pytest.mark.parametrize(
    "renamed", [emit, lambda x: emit(relax.Tuple([x]))[0]], ids=["alias", "field of a tuple"]
)
def test_an_equal_producer_under_another_name_is_not_changed(renamed):
    check(
        program(lambda x, i, v: relax.Tuple([put(emit(-x), i, v), emit(-renamed(x))])),
        lambda x, i, v: [written(-x, i, v), -x],
        "returned too",
    )


def test_producers_that_differ_in_a_constant_are_not_equal():
    def body(x, i, v):
        return relax.Tuple([put(emit(x + const(1, "float32")), i, v), x + const(2, "float32")])

    check(program(body), lambda x, i, v: [written(x + 1, i, v), x + 2], None)


def test_one_part_of_a_split_is_written_and_returned():
    def body(x, i, v):
        parts = emit(R.split(R.concat([x, -x]), 2))
        return relax.Tuple([put(emit(parts[0]), i, v), parts[0]])

    check(program(body), lambda x, i, v: [written(x, i, v), x], "returned too")


def test_a_tensor_is_written_beside_a_parameter_in_one_tuple():
    def body(x, i, v):
        both = emit(relax.Tuple([x, -x]))
        return relax.Tuple([put(emit(relax.TupleGetItem(both, 1)), i, v), x])

    check(program(body), lambda x, i, v: [written(-x, i, v), x], None)


def test_the_result_of_a_library_operator_is_overwritten():
    mod = program(lambda x, i, v: put(emit(R.sort(x, 0)), i, v))
    assert planned(mod, ())[1] == [None]


def test_what_is_read_off_a_tensor_header_counts_as_constant():
    def body(x, i, v):
        start = emit(relax.Call(tvm.ir.Op.get("relax.inspect.tensor_ndim"), [x]))
        return put(emit(R.clip(R.zeros((4, 3), "float32"), start, 9)), i, v)

    assert "constants alone" in planned(program(body), ())[1][0]


def test_printing_the_old_value_first_is_no_obstacle():
    def body(x, i, v):
        emit(R.print(x))
        return put(x, i, v)

    assert planned(function(body, is_pure=False), [0])[1] == [None]
