import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax import dpl
from tvm.relax import op as R

import regraft
from regraft.matcher import capture, op, optional, require, together, wildcard
from regraft.testing import assert_keeps_values, assert_matches, module
from tests import support
from tests.support import assert_same, emit, floats, run_stock

x, w = capture("x"), capture("w")
DENSE = [("toy.dense", optional(op.nn.relu, op.matmul(x, w)))]
S = (4, 4)


def partitioned(patterns, mod, **options):
    result = regraft.Partition(patterns, **options)(mod)
    relax.analysis.well_formed(result)
    return result


def operators(function):
    values = [each.value for block in function.body.blocks for each in block.bindings]
    callees = [value.op for value in values if isinstance(value, relax.Call)]
    return [each.name[6:] if isinstance(each, tvm.ir.Op) else "call" for each in callees]


def composites(mod):
    return [each for each in mod.functions.values() if "Composite" in each.attrs]


def two_layers(a, u):
    return R.exp(R.nn.relu(R.matmul(R.nn.relu(R.matmul(a, u)), u)))


@pytest.mark.parametrize("annotate", [False, True])
@pytest.mark.parametrize("bind", [False, True])
def test_the_functions_are_those_that_tvm_would_make(bind, annotate):
    mod = module(lambda a: R.nn.relu(R.matmul(a, relax.const(floats(*S)))), a=("n", 4))
    theirs = dpl.is_op("relax.nn.relu")(dpl.is_op("relax.matmul")(dpl.wildcard(), dpl.wildcard()))
    options = {"bind_constants": bind, "annotate_codegen": annotate}
    results = [
        partitioned(DENSE, mod, **options),
        relax.transform.FuseOpsByPattern([("toy.dense", theirs)], **options)(mod.clone()),
    ]
    made = [f for each in results for name, f in each.functions_items() if name.name_hint != "main"]
    ours, expected = (function.without_attr("global_symbol") for function in made)
    tvm.ir.assert_structural_equal(ours, expected)


def test_equal_matches_share_a_function():
    mod = module(two_layers, a=S, u=S)
    result = partitioned(dict(DENSE), mod)
    assert operators(result["main"]) == ["call", "call", "exp"]
    assert [operators(each) for each in composites(result)] == [["matmul", "nn.relu"]]
    assert_keeps_values(regraft.Partition(DENSE), mod)


@pytest.mark.parametrize("annotate", [False, True])
def test_matches_that_differ_only_in_a_constant_get_a_function_each(annotate):
    first, second = (relax.const(np.full(S, number, "float32")) for number in (1, 2))
    mod = module(lambda a: R.matmul(R.matmul(a, first), second), a=S)
    assert len(partitioned(DENSE, mod, annotate_codegen=annotate).functions) == 3


@pytest.mark.parametrize("annotate", [False, True])
def test_an_external_code_generator_gets_the_matches(annotate):
    symbols = []

    def dense(a, u, out):
        out.copyfrom(np.maximum(a.numpy() @ u.numpy(), 0))

    @tvm_ffi.register_global_func("relax.ext.toy", override=True)
    def generate(functions, options, constants):
        for function in functions:
            assert function.body.blocks[0].bindings[0].value.attrs["Composite"] == "toy.dense"
            symbols.append(function.attrs["global_symbol"])
            tvm_ffi.register_global_func(symbols[-1], dense, override=True)
        return []

    mod = module(lambda a, u: R.negative(R.nn.relu(R.matmul(a, u))), a=S, u=S)
    mod = partitioned(DENSE, mod, annotate_codegen=annotate)
    mod = mod if annotate else relax.transform.MergeCompositeFunctions()(mod)
    a, u = floats(*S), floats(*S, seed=1)
    assert_same(run_stock(relax.transform.RunCodegen()(mod), a, u), -np.maximum(a @ u, 0))
    assert len(symbols) == 1


def test_neighbours_merge_into_one_region():
    result = partitioned(DENSE, module(two_layers, a=S, u=S))
    assert operators(relax.transform.MergeCompositeFunctions()(result)["main"]) == ["call", "exp"]


def test_an_intermediate_with_other_users_stays():
    mod = module(lambda a, u: R.nn.relu(t := emit(R.matmul(a, u))) * t, a=S, u=S)
    pattern = {"toy.fused": op.nn.relu(op.matmul(x, w))}
    assert operators(partitioned(pattern, mod)["main"]) == ["matmul", "call", "multiply"]
    assert_keeps_values(regraft.Partition(pattern), mod)


@pytest.mark.parametrize("detour", [R.abs, lambda t: R.sum(R.stack([t, t]), 0)])
def test_a_match_that_is_not_convex_is_skipped(detour):
    mod = module(lambda a: (t := emit(R.exp(a))) + detour(t), a=S)
    assert partitioned({"toy.sum": op.add(op.exp(x), w)}, mod).same_as(mod)


def test_a_diamond_is_convex():
    mod, shared = module(lambda a: (t := emit(R.exp(a))) + R.abs(t), a=S), op.exp(x)
    result = partitioned({"toy.sum": op.add(shared, op.abs(shared))}, mod)
    assert operators(result["main"]) == ["call"]


def test_the_check_decides_and_later_entries_get_the_rest():
    def is_first_layer(match):
        require(match["w"].rank == 2, "it is batched")
        return match["x"].name == "a"

    entries = [(*DENSE[0], is_first_layer), ("other.relu", op.nn.relu)]
    result = partitioned(entries, module(two_layers, a=S, u=S))
    assert operators(result["main"]) == ["call", "matmul", "call", "exp"]
    assert {each.attrs["Composite"] for each in composites(result)} == {"toy.dense", "other.relu"}


def test_several_roots_become_several_results():
    mod = module(lambda a: R.exp(R.sin(a)) * R.cos(a), a=S)
    pattern = {"toy.sincos": together(op.sin(x), op.cos(x))}
    assert operators(partitioned(pattern, mod)["main"]) == ["call", "exp", "multiply"]
    assert_keeps_values(regraft.Partition(pattern), mod)


def test_sizes_that_no_parameter_defines_are_passed_along():
    def body(a):
        return R.reshape(R.exp(R.concat([a, a])), (2, a.ty.shape[0]))

    mod, pattern = module(body, a=("n",)), {"toy.fold": op.reshape(op.exp(x), wildcard())}
    (function,) = composites(partitioned(pattern, mod))
    assert isinstance(function.params[-1].ty, relax.ShapeType)
    assert_keeps_values(regraft.Partition(pattern), mod)


def test_tuples_and_slices_go_inside():
    def body(a):
        part = R.strided_slice(relax.TupleGetItem(R.split(a, 2), 1), [1], [0], [2])
        return R.stack([part := emit(part), part])

    mod = module(body, a=S)
    part = op.strided_slice(op.tuple_item(op.split(x)))
    pattern = {"toy.parts": op.stack([part, part])}
    assert operators(partitioned(pattern, mod)["main"]) == ["call"]
    assert_keeps_values(regraft.Partition(pattern), mod)


def test_passes_can_follow_each_other_and_need_no_dataflow_block():
    def body(a):
        early = emit(R.exp(a))
        return emit(R.sin(a)) + R.abs(early)

    first = partitioned({"toy.op": op.sin}, support.module(body, dataflow=False, a=S))
    second = partitioned({"toy.op": op.abs(op.exp), "toy.again": op.sin}, first)
    assert operators(second["main"]) == ["call", "call", "add"]
    assert len(composites(second)) == 2
    assert_matches(op.sin, second, count=1)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([op.exp], r"expected \(name, pattern\)"),
        ([("toy.exp", dpl.wildcard())], "regraft.matcher"),
        ([("toy.exp", op.exp, {})], "not a function"),
        ([("exp", op.exp)], "names no backend"),
    ],
)
def test_bad_entries_are_refused(entries, message):
    with pytest.raises((TypeError, ValueError), match=message):
        regraft.Partition(entries, annotate_codegen=True)


def test_an_attribute_that_the_pattern_leaves_out_has_its_default():
    def scatter(reduction):
        return module(
            lambda a, i, v: R.scatter_nd(a, i, v, reduction), a=S, i=((2, 1), "int64"), v=(2, 4)
        )

    write = op.scatter_nd(x, wildcard(), w)
    assert composites(partitioned({"toy.write": write}, scatter("update")))
    assert not composites(partitioned({"toy.write": write}, scatter("add")))
    assert composites(partitioned({"toy.write": write.ignoring("reduction")}, scatter("add")))


def test_a_check_on_a_symbolic_size_has_to_be_proved():
    entry = ("toy.exp", op.exp(x), lambda match: match["x"].shape[0] != 0)
    assert composites(partitioned([entry], module(R.exp, a=(3,))))
    assert not composites(partitioned([entry], module(R.exp, a=("n",))))


@pytest.mark.parametrize("pattern", [regraft.patterns.cache_write(), op.scatter], ids=str)
def test_a_write_is_partitioned_however_it_was_exported(pattern):
    def write(cache, position, row):
        rows = R.scatter_nd(R.permute_dims(cache), R.expand_dims(position, 1), R.permute_dims(row))
        return R.exp(R.permute_dims(rows))

    mod = module(write, cache=(2, 6), position=((1,), "int64"), row=(2, 1))
    result = partitioned({"toy.write": pattern}, mod)
    (composite,) = composites(result)
    assert len(composite.params) == 3 and "scatter_nd" in operators(composite)
    assert "scatter_nd" not in operators(result["main"])
    cache, row = floats(2, 6), floats(2, 1)
    got = run_stock(result, cache, np.array([-2]), row)
    cache[:, [-2]] = row
    np.testing.assert_allclose(got, np.exp(cache), 1e-6)


def test_a_gather_is_partitioned_and_a_module_without_one_stays():
    mod = module(lambda a, i: R.exp(R.take(a, i, 0)), a=S, i=((2,), "int64"))
    assert len(composites(partitioned({"toy.read": op.gather}, mod))) == 1
    assert_same(partitioned({"toy.write": op.scatter}, mod), mod)
