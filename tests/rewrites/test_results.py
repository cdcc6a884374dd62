"""No result shares memory with a constant, another result or an input that was not donated."""

import itertools

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax import op as R

import regraft
from regraft import ops
from tests.rewrites.checks import is_same_buffer, operators, written
from tests.support import assert_same, compile_stock, const, emit, floats, ints, machine, module

X, ONE, LLVM = floats(2, 3), const(1, "float32"), tvm.target.Target("llvm")


def twice(value):
    return value, value


def handed_back(x):
    tvm.register_global_func("test.handed_back", lambda x: x, override=True)
    return emit(relax.call_pure_packed("test.handed_back", x, ty_args=x.ty))


def saved(mod, donate=()):
    return regraft.UseInPlace(donate)(regraft.Lower(LLVM)(mod))


BUILDS = {
    "regraft": lambda mod: regraft.compile(mod, LLVM),
    "stock": lambda mod: compile_stock(saved(mod)),
    "fusing": lambda mod: compile_stock(
        saved(mod), relax_pipeline=relax.get_default_pipeline(LLVM)
    ),
}
PROGRAMS = {
    "the input": (lambda x: (x,), [X]),
    "a view of it": (lambda x: (R.reshape(x, (6,)),), [X.ravel()]),
    "operators that do nothing": (
        lambda x: (x * ONE, R.astype(x, "float32"), R.concat([x]), R.nn.pad(x, [0] * 4)),
        [X] * 4,
    ),
    "views that cancel": (lambda x: (R.permute_dims(R.permute_dims(x)),), [X]),
    "a view of a copy": (lambda x: (R.reshape(x * ONE, (6,)),), [X.ravel()]),
    "a read of everything": (lambda x: (R.take(x, const([0, 1]), 0),), [X]),
    "a split into one": (lambda x: (R.split(x, 1),), [X]),
    "a packed function's operand": (lambda x: (handed_back(handed_back(x)),), [X]),
    "a tensor, and the same handed back": (lambda x: (y := emit(-x), handed_back(y)), [-X, -X]),
    "one tensor twice": (lambda x: twice(emit(-x)), [-X, -X]),
    "a tensor and its view": (lambda x: (y := emit(-x), R.reshape(y, (6,))), [-X, -X.ravel()]),
    "constants": (lambda x: (ONE, R.zeros((3,), "float32"), -ONE), [1, [0, 0, 0], -1]),
    "a shape": (lambda x: (R.zeros_like(x), R.shape_to_tensor(R.shape_of(x))), [X * 0, [2, 3]]),
}


def tensors_in(result):
    return [result] if hasattr(result, "numpy") else [x for y in result for x in tensors_in(y)]


def assert_separate(*tensors):
    assert not any(itertools.starmap(is_same_buffer, itertools.combinations(tensors, 2)))


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("build", BUILDS)
def test_results_are_separate(build, name):
    body, expected = PROGRAMS[name]
    main, x = machine(BUILDS[build](module(body, x=X))), tvm.runtime.tensor(X)
    first, second = tensors_in(main(x)), tensors_in(main(x))
    assert [each.numpy().tolist() for each in first] == [np.array(y).tolist() for y in expected]
    assert_separate(x, *first, *second)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_second_run_adds_no_copy(name):
    once = saved(module(PROGRAMS[name][0], x=X))
    assert tvm_ffi.structural_equal(saved(once), once)


def test_new_tensors_are_not_copied():
    n = tirx.Var("n", "int64")
    mod = module(lambda x: (R.exp(x), R.reshape(-x, (n, 1)), R.zeros((n,), "int8")), x=(n,))
    assert "call_dps_packed" not in operators(saved(mod))


def test_a_donated_input_is_returned_once():
    x = tvm.runtime.tensor(X)
    first, second = machine(regraft.compile(module(twice, x=X), donate="x"))(x)
    assert is_same_buffer(first, x) and not is_same_buffer(second, x)


def test_a_snapshot_outlives_the_next_step():
    mod = module(lambda x, i: twice(emit(ops.setitem(x, i, 1.0))), x=(3,), i=ints(0))
    step, state = machine(regraft.compile(mod, donate="x")), tvm.runtime.tensor(np.zeros(3, "f4"))
    new, snapshot = step(state, tvm.runtime.tensor(ints(0)))
    step(new, tvm.runtime.tensor(ints(1)))
    assert (state.numpy().tolist(), snapshot.numpy().tolist()) == ([1, 1, 0], [1, 0, 0])


def branching(yes, no, results=lambda x, chosen: (chosen,)):
    def arm(body, *arguments):
        builder = relax.BlockBuilder.current()
        builder._begin_binding_block()
        result = emit(body(*arguments))
        return relax.SeqExpr([builder._end_block()], result)

    def body(flag, x):
        return results(x, emit(relax.If(flag, arm(yes, x), arm(no, x))))

    return module(body, dataflow=False, flag=((), "bool"), x=X)


def test_a_branch_that_resets_the_state_returns_no_constant():
    mod = branching(lambda x: const(X, "float32"), lambda x: ops.setitem(x, const([0]), 9.0))
    main, state = machine(regraft.compile(mod, donate="x")), tvm.runtime.tensor(X * 0)
    for resets in (True, False, True, False):
        [new] = main(tvm.runtime.tensor(np.array(resets)), state)
        assert_same(new.numpy(), X if resets else written(X, 0, 9))
        assert is_same_buffer(new, state) != resets
        state = new


@pytest.mark.filterwarnings("ignore:.*writes nothing in place")
@pytest.mark.parametrize(
    ("results", "donate", "keeper"),
    [
        (lambda x, chosen: (chosen,), [], None),
        (lambda x, chosen: (chosen, chosen), ["x"], 0),
        (lambda x, chosen: (chosen, x), ["x"], 1),
    ],
)
def test_a_branch_that_returns_what_it_captures(results, donate, keeper):
    main = machine(regraft.compile(branching(lambda x: x, R.negative, results), donate=donate))
    tensors = main(tvm.runtime.tensor(np.array(True)), x := tvm.runtime.tensor(X))
    assert_separate(*tensors)
    assert next((at for at, each in enumerate(tensors) if is_same_buffer(each, x)), None) == keeper


def test_what_another_function_returns_is_copied():
    builder, x, y = relax.BlockBuilder(), *(relax.Var(n, relax.TensorType(X.shape)) for n in "xy")
    with builder.function("same", [y], private=True):
        same = builder.emit_func_output(y)
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(same(x)))
    result = machine(regraft.compile(builder.get()))(given := tvm.runtime.tensor(X))
    assert_separate(result, given)


def test_new_tensors_in_a_nested_tuple_are_not_copied():
    mod = module(lambda x: (R.exp(x), relax.Tuple([-x, R.abs(x)])), x=X)
    assert "call_dps_packed" not in operators(saved(mod))


@pytest.mark.parametrize("spec", [(0, 3), relax.TensorType((2, 3), None)], ids=["empty", "untyped"])
def test_what_cannot_be_allocated_is_not_copied(spec):
    assert not operators(saved(module(lambda x: x, x=spec)))


def test_the_copies_of_one_input_are_not_copied_again():
    once = saved(module(lambda x: relax.Tuple([x, x]), x=X))
    assert tvm_ffi.structural_equal(regraft.UseInPlace(())(once), once)
