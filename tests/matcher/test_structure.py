import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op as R

from regraft.graph.operators import COMMUTATIVE
from regraft.matcher import (
    build,
    capture,
    find,
    is_const,
    is_shape,
    is_tuple,
    is_tuple_get_item,
    one_of,
    op,
    optional,
    repeated,
    rest,
    rule,
    together,
    wildcard,
)
from regraft.testing import assert_matches, assert_no_match, assert_rewrites, module
from tests.support import emit

a, b, c = map(capture, "abc")
V = (4,)


def names(match):
    return {key: value.name for key, value in match.captures.items()}


def test_one_pattern_object_is_one_value():
    shared = op.exp(wildcard())
    diamond = op.add(op.sin(shared), op.cos(shared))
    assert_matches(diamond, module(lambda x: R.sin(t := emit(R.exp(x))) + R.cos(t), x=V))
    assert_no_match(diamond, module(lambda x: R.sin(R.exp(x)) + R.cos(R.exp(x)), x=V), "again")


def test_two_variables_may_be_one_value():
    assert_matches(op.subtract(a, b), module(lambda x: x - x, x=V))
    assert_no_match(op.subtract(a, a), module(lambda x, y: x - y, x=V, y=V))


def test_a_later_operand_can_undo_an_earlier_choice():
    mod = module(lambda x, y: (x + y) - y, x=V, y=V)
    assert names(assert_matches(op.subtract(op.add(a, b), a), mod)[0]) == {"a": "y", "b": "x"}


@pytest.mark.parametrize("name", [*sorted(COMMUTATIVE), "subtract", "less", "power"])
def test_only_commutative_operands_swap(name):
    dtype = "bool" if "logical" in name else "int32" if "bitwise" in name else "float32"
    call = getattr(R, name)
    mod = module(lambda x: call(x, R.flip(x, 0)), x=(V, dtype))
    assert_matches(getattr(op, name)(op.flip, a), mod, count=int(name in COMMUTATIVE))


def test_an_optional_node_is_taken_if_it_is_there():
    pattern = op.exp(optional(op.nn.relu, a))
    assert names(find(pattern, module(lambda x: R.exp(R.nn.relu(x)), x=V))[0]) == {"a": "x"}
    assert names(find(pattern, module(R.exp, x=V))[0]) == {"a": "x"}


def test_a_match_says_which_alternative_it_took():
    sine, cosine = op.sin(a), op.cos(b)
    (match,) = find(sine | cosine, module(R.cos, x=V))
    assert cosine in match and "b" in match and sine not in match
    with pytest.raises(KeyError, match="a took no part"):
        match["a"]


def test_a_match_says_which_attributes_it_took():
    mean = op.mean(a)
    first, last = mean.has_attr(axis=0), mean.has_attr(axis=-1)
    (match,) = find(first | last.has_attr(keepdims=False), module(lambda x: R.mean(x, 1), x=(2, 3)))
    assert match[mean] is match[last] is match.root and first not in match


@pytest.mark.parametrize("reduced", [op.sum(a), (op.sum | op.mean)(a), op.sum(a).has_rank(1)])
def test_a_pattern_is_one_value_whatever_is_added_to_it(reduced):
    pattern = op.subtract(reduced.has_attr(axis=0), reduced.ignoring("keepdims"))
    (match,) = find(pattern, module(lambda x: (t := emit(R.sum(x, 0))) - t, x=(2, 2)))
    assert match[reduced].op == "sum"
    for other in (R.sum, R.mean):
        assert_no_match(pattern, module(lambda x, f=other: R.sum(x, 0) - f(x, 0), x=(2, 2)))


def test_and_and_not():
    mod = module(lambda x: R.exp(R.exp(x)) + R.abs(x), x=V)
    assert_matches(op.exp(~op.exp), mod, count=1)
    assert_matches(op.add(op.exp & op.exp(op.exp), ...), mod, count=1)
    assert_no_match(op.abs(~wildcard()), mod, because="wanted anything else")


def chain(length):
    def body(x):
        for _ in range(length):
            x = emit(R.abs(x))
        return R.exp(x)

    return module(body, x=V)


@pytest.mark.parametrize(
    ("length", "limits", "calls"),
    [
        (3, (1, None), 4),
        (3, (1, 2), 3),
        (0, (0, None), 1),
        (1, (2, None), None),
        (1500, (1,), 1501),
    ],
)
def test_a_chain_is_as_long_as_it_may_be(length, limits, calls):
    found = find(op.exp(repeated(op.abs, a, *limits)), chain(length))
    assert [len(match.calls) for match in found] == ([calls] if calls else [])


def test_a_chain_gives_links_back_and_its_names_agree():
    assert_matches(op.exp(repeated(op.abs, op.abs(op.abs))), chain(3))
    mod = module(lambda x, y, z: R.exp(((x - z) - y) - y), x=V, y=V, z=V)
    (same,) = find(op.exp(repeated(lambda link: op.subtract(link, b), a)), mod)
    (any_,) = find(op.exp(repeated(lambda link: op.subtract(link, wildcard()), a)), mod)
    assert (len(same.calls), len(any_.calls)) == (3, 4)


def test_variadic_operands():
    mod = module(lambda x, y: R.concat([x, R.exp(x), R.exp(y)]), x=V, y=V)
    (match,) = find(op.concat([a, rest("others", each=op.exp(wildcard()))]), mod)
    assert [value.op for value in match["others"]] == ["exp", "exp"]
    assert_matches(op.concat([a, ..., op.exp(a), ...]), mod)
    assert_no_match(op.concat([rest(each=op.exp)]), mod, because="wanted exp")
    assert_no_match(op.concat([a, b]), mod, because="operand count is 3, wanted 2")


def test_a_list_of_operands_can_be_longer_than_the_stack_is_deep():
    mod = module(lambda x: R.concat([x] * 1200), x=V)
    assert_matches(op.concat([a] * 1200), mod)


def test_tuples_and_their_items():
    mod = module(lambda x: relax.Tuple([relax.TupleGetItem(R.split(x, 2), 1), x]), x=V)
    assert_matches(is_tuple([is_tuple_get_item(op.split(a), 1), a]), mod)
    assert_matches(is_tuple_get_item(op.split(a)), mod)
    assert_no_match(is_tuple_get_item(a, 0), mod, because="index is 1, wanted 0")


@pytest.mark.parametrize(
    ("data", "dtype", "yes", "no"),
    [
        (0.1, "float32", 0.1, 0.2),
        ([2, 2], "int64", 2, 2.5),
        ([1, 2], "int32", np.array([1, 2]), np.array([[1, 2]])),
        (np.nan, "float32", np.nan, 0),
        (-0.0, "float32", -0.0, 0),
        (np.inf, "float16", np.inf, 1e10),
        (0, "float16", 0, 1e-20),
        (np.nan, "float8_e4m3fn", np.nan, 1e10),
        ([], "float32", np.array([]), 0),
    ],
)
def test_constants_by_value(data, dtype, yes, no):
    mod = module(lambda: R.abs(relax.const(np.array(data, dtype))))
    assert_matches(op.abs(yes), mod)
    assert_matches(op.abs(is_const()), mod)
    assert_no_match(op.abs(is_const(no)), mod, because="value is")


def test_numbers_and_shapes_that_are_written_as_operands():
    mod = module(lambda x: R.reshape(R.clip(x, 0, 6), (2, 2)), x=V)
    assert_matches(op.reshape(op.clip(a, 0, is_const(1) | is_const(6)), ("n", "n")), mod)
    assert_matches(op.reshape(a, is_shape([2, ...])), mod)
    assert_no_match(op.reshape(a, [4, 1]), mod, because="shape is (2, 2), wanted (4, 1)")


def test_use_counts_include_the_result():
    mod = module(lambda x: relax.Tuple([t := emit(R.exp(x)), R.abs(t * t)]), x=V)
    assert_matches(op.exp.has_users(2), mod)
    assert_matches(op.abs(op.multiply.used_once()), mod)
    assert_no_match(op.exp.used_once(), mod, because="use count is 2, wanted 1")


def test_use_counts_reach_across_side_effects():
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType(V, "float32"))
    with builder.function("main", [x], pure=False):
        t = emit(R.exp(x))
        early = emit(R.abs(t))
        emit(R.print(x))
        builder.emit_func_output(early + R.sin(t) + R.cos(t))
    assert_matches(op.exp.has_users(3), builder.get())
    assert_matches(op.sin(a.has_users(3)), builder.get())


def test_a_rule_sees_a_new_user_through_a_negation():
    @rule(op.exp(a & ~wildcard().used_once()))
    def shared(a):
        return build.cos(a)

    @rule(op.sin(op.negative(op.exp(a)).named("b")))
    def share(a, b):
        return build.add(b, a)

    before = module(lambda x: R.sin(R.negative(R.exp(x))), x=V)
    assert_rewrites([shared, share], before, module(lambda x: R.negative(R.cos(x)) + x, x=V))


def test_dtypes_ranks_and_types():
    mod = module(R.exp, x=((2, 3), "float16"))
    assert_matches(op.exp(a.has_dtype(one_of("float16", "float32"))).has_rank(2), mod)
    assert_matches(op.exp.has_dtype(np.float16).has_ty(relax.TensorType(None, None, ndim=2)), mod)
    assert_no_match(op.exp.has_dtype("float32"), mod, because="dtype is float16")
    assert_no_match(op.exp.has_rank(lambda rank: rank > 2), mod, because="rank is 2")
    assert_no_match(op.exp.where(lambda v: v.shape[0] > 2, "being tall"), mod, "being tall")


def test_symbolic_sizes_agree_only_if_they_are_the_same():
    square = op.matmul(a.has_shape("n", "k"), b.has_shape(["k", "n"]))
    assert_matches(square, module(R.matmul, x=("rows", 3), y=(3, "rows")))
    assert_no_match(square, module(R.matmul, x=("rows", 3), y=(3, "columns")), "where")
    n = tvm.tirx.Var("n", "int64")
    mod = module(lambda x: R.concat([x, x]), x=relax.TensorType([n, 3], "float32"))
    assert_matches(op.concat.has_shape([2 * n, 3]), mod)
    assert_matches(op.concat.has_shape(..., 3), mod)
    assert_no_match(op.concat.has_shape(n, 3), mod)
    unknown = module(R.exp, x=relax.TensorType(dtype="float32", ndim=1))
    assert_no_match(op.exp.has_shape("n"), unknown, because="shape is not known")


def test_several_roots_are_found_once():
    mod = module(lambda x, u, v: R.matmul(x, u) + R.matmul(x, v), x=(2, 2), u=(2, 2), v=(2, 2))
    pair = together(op.matmul(a, b), op.matmul(a, c))
    for pattern in (pair, pair.has_rank(2), pair | op.exp):
        (match,) = find(pattern, mod)
        assert len(match.roots) == 2 and names(match) == {"a": "x", "b": "u", "c": "v"}
    assert_no_match(together(op.matmul(a, b), op.matmul(c, b)), mod)


def test_matches_name_their_function():
    mod = module(R.exp, x=V)
    mod["second"] = relax.utils.copy_with_new_vars(mod["main"]).with_attr("global_symbol", "second")
    assert {match.function for match in find(op.exp, mod)} == {"main", "second"}
    assert_matches(op.exp, mod["second"], count=1)
