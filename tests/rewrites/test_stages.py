"""Every entry point runs the same stages, and writes in place and fusion both get their due."""

import pytest
import tvm
import tvm_ffi
from tvm import relax, tirx
from tvm.relax import op as R

import regraft
from regraft.inspection.rewriting import rewrite
from regraft.rewrites.options import Options
from tests.rewrites.checks import call_twice, is_same_buffer, written
from tests.support import const, emit, floats, ints, module

LLVM = tvm.target.Target("llvm")
X, Y, AT, V = floats(64, 8), floats(64, 8, seed=1), ints([3]), floats(1, 8)
NEW = written(X, 3, V[0])


def kernels(mod):
    names = (each.name_hint for each, f in mod.functions_items() if isinstance(f, tirx.PrimFunc))
    return sorted(name for name in names if name not in ("shape_func", "regraft_check_overlap"))


def step(body):
    return module(
        lambda x, y, i, v: body(x, y, lambda: emit(R.scatter_nd(x, i, v))), x=X, y=Y, i=AT, v=V
    )


CASES = {
    "a reader of the base": (
        lambda x, y, write: emit(-x) + write(),
        NEW - X,
        ["add", "tir_negative"],
    ),
    "unrelated work before the write": (
        lambda x, y, write: emit(-y) + write(),
        NEW - Y,
        ["fused_tir_negative_add"],
    ),
    "a reader that ends after the write": (
        lambda x, y, write: (lambda old, new: (new, R.abs(old) + y))(emit(-x), write()),
        [NEW, abs(X) + Y],
        ["fused_tir_negative_tir_abs_add"],
    ),
    "a cut at the smallest tensor": (
        lambda x, y, write: emit(R.strided_slice(-x, [0], [0], [1]) * y) + write(),
        NEW - X[:1] * Y,
        ["fused_multiply_add", "fused_tir_negative_strided_slice"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_write_is_in_place_and_the_rest_is_fused(name):
    body, expected, fused = CASES[name]
    mod = step(body)
    assert [each.in_place for each in regraft.explain(mod, donate="x").operations] == [True]
    compiled = regraft.pipeline(LLVM, donate="x", dense=False)(mod)
    assert kernels(compiled) == sorted([*fused, "regraft_scatter_in_place"])
    assert len(kernels(regraft.pipeline(LLVM, donate="x")(mod))) <= len(fused) + 1
    for dense in (False, True):
        executable = regraft.compile(mod, LLVM, donate="x", dense=dense)
        tensors, _ = call_twice(executable, [X, Y, AT, V], expected, [0])
        assert (tensors[0].numpy() == NEW).all()


@pytest.mark.parametrize("name", CASES)
def test_a_saved_module_fuses_as_well_under_stock_tvm(name):
    saved = rewrite(step(CASES[name][0]), LLVM, Options(donate="x", dense=False)).after
    assert set(CASES[name][2]) < set(kernels(relax.get_default_pipeline(LLVM)(saved)))


def test_a_small_copy_is_preferred_to_storing_a_large_reader():
    def body(x, y, i, v):
        return emit(x * y) + R.scatter_nd(x, i, v)

    mod = module(body, x=X, y=(100, 1, 1), i=AT, v=V)
    with pytest.warns(UserWarning, match="writes nothing in place"):
        [write] = regraft.explain(mod, donate="x", dense=False).operations
        assert (
            kernels(regraft.pipeline(LLVM, donate="x", dense=False)(mod))[0] == "fused_multiply_add"
        )
    assert "a copy is cheaper than storing multiply" in write.copy_reason


def test_a_bad_index_is_still_reported_before_a_later_write():
    def body(x, y, i, v):
        read = emit(R.take(y, R.reshape(i, (1,)) + const(100), 0))
        return -read + R.scatter_nd(x, i, v)

    tensors = list(map(tvm.runtime.tensor, (X, Y, AT, V)))
    mod = module(body, x=X, y=Y, i=AT, v=V)
    executable = regraft.compile(mod, LLVM, donate="x", dense=False, skip="fuse_into_users")
    with pytest.raises(IndexError):
        relax.VirtualMachine(executable, tvm.cpu())["main"](*tensors)
    assert (tensors[0].numpy() == X).all()


def test_the_stages_are_the_pipeline():
    mod, stages = step(CASES["a reader of the base"][0]), regraft.stages(LLVM, donate="x")
    with LLVM:
        by_stages = tvm.transform.Sequential(stages)(mod)
    assert tvm_ffi.structural_equal(by_stages, regraft.pipeline(LLVM, donate="x")(mod))
    assert "regraft.Offload" in [each.info.name for each in regraft.stages("npu")]


def test_own_rules_run_in_the_pipeline():
    @regraft.rule(regraft.matcher.op.negative(regraft.matcher.capture("x")))
    def drop_sign(x):
        return x

    x = tvm.runtime.tensor(X)
    executable = regraft.compile(module(R.negative, x=X), LLVM, rules=drop_sign, donate="x")
    assert is_same_buffer(relax.VirtualMachine(executable, tvm.cpu())["main"](x), x)


def test_an_unknown_option_is_refused_at_once():
    with pytest.raises(TypeError, match="'donated'"):
        regraft.pipeline(LLVM, donated="x")


def test_only_the_operators_that_tvm_fails_to_fuse_stay_unfused():
    n, m = tirx.Var("n", "int64"), tirx.Var("m", "int64")

    def body(x, y):
        padded = R.concat([x, R.zeros((1,), "int64")])
        return padded * const(2) + R.reshape(R.arange(m, m + 1, 1, "int64"), ()), R.abs(R.exp(y))

    with pytest.warns(UserWarning, match=r"without TVM's fusion of \w+, which failed"):
        compiled = regraft.pipeline(LLVM, dense=False)(module(body, x=((n,), "int64"), y=(m,)))
    assert "fused_tir_exp_tir_abs" in kernels(compiled)


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        ((tirx.Var("n", "int64"),), r"cannot infer a shape from .*\(n,\).*\(m,\)"),
        (relax.TensorType(ndim=1, dtype="float32"), "the shape of `x` is not known"),
    ],
)
def test_an_operator_whose_shapes_are_unknown_is_named(x, cause):
    with pytest.raises(ValueError, match=f"relax.add at main.* cannot be compiled: .*{cause}"):
        regraft.compile(module(R.add, x=x, y=(tirx.Var("m", "int64"),)))
