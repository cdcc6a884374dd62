import pytest
import tvm
from tvm import relax

import regraft
from regraft import ops
from tests.rewrites.checks import call_twice, operators, written
from tests.support import floats, ints, module

X, AT, V = floats(4, 3), ints(1), floats(1, 3)


def write():
    return module(ops.setitem, cache=X, pos=AT, k=V)


def placed(mod, donate=()):
    return regraft.UseInPlace(donate)(regraft.Lower("llvm")(mod))


@pytest.mark.parametrize("donate", [["cache"], [0], "cache", 0, iter(["cache"])])
def test_by_name_or_position(donate):
    assert operators(placed(write(), donate)) == ["call_tir_inplace"]


def test_by_the_name_in_the_model_file():
    mod = module(ops.setitem, past_0_key=X, pos=AT, k=V)
    assert operators(placed(mod, "past.0.key")) == ["call_tir_inplace"]


@pytest.mark.parametrize("wrong", ["cach", 3, -1])
def test_an_unknown_parameter_is_an_error_that_lists_them(wrong):
    with pytest.raises(ValueError, match="the parameters of `main` are cache, pos, k"):
        regraft.compile(write(), donate=[wrong])


@pytest.mark.parametrize("wrong", [1.0, True, None])
def test_other_things_cannot_be_donated(wrong):
    with pytest.raises(TypeError, match="names or positions"):
        regraft.UseInPlace([wrong])


def test_an_unusable_donation_is_a_warning():
    with pytest.warns(UserWarning, match="nothing in place into the donated k"):
        placed(write(), ["cache", "k"])


def test_a_function_may_declare_its_own_donations():
    mod = write()
    mod["main"] = mod["main"].with_attr("regraft.donate", ["cache"])
    assert operators(placed(mod)) == ["call_tir_inplace"]


def two_entry_points():
    other = write()["main"].with_attr("global_symbol", "prefill")
    return tvm.IRModule({"main": write()["main"], "prefill": other})


@pytest.mark.parametrize(("donate", "expected"), [("cache", "call_tir_inplace"), (0, "call_tir")])
def test_a_name_counts_everywhere_and_a_position_in_main(donate, expected):
    mod = placed(two_entry_points(), donate)
    assert operators({"main": mod["prefill"]}) == [expected]


@pytest.mark.filterwarnings("ignore:.*donated")
def test_a_function_that_the_module_calls_owns_nothing():
    builder = relax.BlockBuilder()
    inner = write()["main"].with_attr({"global_symbol": "inner", "regraft.donate": ["cache"]})
    callee, params = builder.add_func(inner, "inner"), write()["main"].params
    with builder.function("main", params):
        builder.emit_func_output(builder.emit(callee(*params)) - params[0])
    executable = regraft.compile(builder.get(), donate=["cache"])
    call_twice(executable, [X, AT, V], written(X, AT, V) - X)
