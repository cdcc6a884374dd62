"""Whole programs through `regraft.compile`, among them those that stock TVM gets wrong."""

import re

import numpy as np
import pytest
import tvm
from tvm import relax, tirx
from tvm.relax import op as R

import regraft
from regraft import ops
from regraft.kernels.recipe import Recipe
from tests.rewrites.checks import Case, call_twice, operators, written
from tests.support import assert_same, const, emit, floats, ints, module, run


def f32(data):
    return np.array(data, "float32")


def zeros(*shape):
    return np.zeros(shape, "float32")


def counting(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)


def put(x, i, v, accumulate=False):
    return R.index_put(x, (i,), v, accumulate)


NAN, NOWHERE = np.nan, np.zeros((0, 1), "int64")
PROGRAMS = {
    "index_put into zeros": (
        lambda i, j, v: R.index_put(R.zeros((3, 3), "float32"), (i, j), v),
        [ints(0, 1, 2, 2), ints(0, 1, 1, 2), f32([2, 4, 7, 9])],
        [[2, 0, 0], [0, 4, 0], [0, 7, 9]],
    ),
    "strided_set": (
        lambda x, v: ops.strided_set(x, v, [1], [2]),
        [f32([1, 2, 3]), f32([4])],
        [1, 4, 3],
    ),
    "scatter_nd at int32": (
        R.scatter_nd,
        [counting(8) + 1, ints([4], [3], [1], [7], dtype="int32"), f32([9, 10, 11, 12])],
        [1, 11, 3, 10, 9, 6, 7, 12],
    ),
    "one row of a large slice_scatter": (
        lambda x, v: R.slice_scatter(x, v, 5, 6, 1),
        [zeros(1024, 1024), zeros(1, 1024) + 1],
        written(zeros(1024, 1024), 5, 1),
    ),
    "negative bounds of slice_scatter": (
        lambda x, v: R.slice_scatter(x, v, -3, -1, 1),
        [zeros(6), f32([1, 2])],
        [0, 0, 0, 1, 2, 0],
    ),
    "scatter_elements with fewer indices": (
        R.scatter_elements,
        [zeros(1, 2, 2), ints([[0], [0]]), f32([[[7], [8]]])],
        [[[7, 0], [8, 0]]],
    ),
    "mean": (
        lambda x, i, v: R.scatter_elements(x, i, v, reduction="mean"),
        [f32([1]), ints(0, 0), f32([3, 6])],
        [np.float32(10) / 3],
    ),
    "many additions to one cell": (
        lambda x, i, v: put(x, i, v, accumulate=True),
        [zeros(1), np.zeros(200_000, "int64"), zeros(200_000) + 1],
        [200_000],
    ),
    "broadcast values": (put, [zeros(4), ints(0, 1, 3), f32([5])], [5, 5, 0, 5]),
    "negative gather_nd": (R.gather_nd, [counting(3, 4), ints([1, -1])], [7]),
    "negative index_tensor": (
        lambda x, i, j: R.index_tensor(x, [i, j]),
        [counting(3, 4), ints(1), ints(-1)],
        [7],
    ),
    "negative scatter_nd": (
        R.scatter_nd,
        [zeros(2, 3), ints([1, -1]), f32([9])],
        [[0, 0, 0], [0, 0, 9]],
    ),
    "NaN in max": (
        lambda x, i, v: R.scatter_nd(x, i, v, "max"),
        [f32([NAN, 1]), ints([0], [1]), f32([1, NAN])],
        [NAN, NAN],
    ),
    "NaN in min": (
        lambda x, i, v: R.scatter_nd(x, i, v, "min"),
        [f32([NAN, 1]), ints([0], [1]), f32([1, NAN])],
        [NAN, NAN],
    ),
    "scatter_nd of nothing": (R.scatter_nd, [f32([1, 2]), NOWHERE, zeros(0)], [1, 2]),
    "index_put of nothing": (put, [f32([1, 2]), NOWHERE[:, 0], zeros(0)], [1, 2]),
    "gather_elements of nothing": (R.gather_elements, [f32([1, 2]), NOWHERE[:, 0]], []),
    "backward slice": (lambda x: R.strided_slice(x, [0], [4], [2]), [counting(6)], []),
    "what follows a backward slice": (
        lambda x: R.concat([R.strided_slice(x, [0], [4], [2]), x]),
        [counting(6)],
        counting(6),
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_known_answers(name):
    body, arrays, expected = PROGRAMS[name]
    case = Case(body, lambda *_: f32(expected), {f"in{at}": a for at, a in enumerate(arrays)})
    case.compiled()
    case.check_simplified()


OUT_OF_RANGE = {"x": zeros(2, 3), "i": ints([0, 1], [0, 3]), "v": f32([8, 9])}


def test_an_index_out_of_range_is_an_error_before_anything_is_written():
    executable = regraft.compile(module(R.scatter_nd, **OUT_OF_RANGE), donate=["x"])
    x, i, v = map(tvm.runtime.tensor, OUT_OF_RANGE.values())
    with pytest.raises(IndexError, match="index 3 is out of bounds for axis 1 with size 3"):
        relax.VirtualMachine(executable, tvm.cpu())["main"](x, i, v)
    assert not x.numpy().any()


def test_an_index_out_of_range_can_be_dropped():
    result = run(module(R.scatter_nd, **OUT_OF_RANGE), *OUT_OF_RANGE.values(), bounds="drop")
    assert_same(result, f32([[0, 8, 0], [0, 0, 0]]))


@pytest.mark.parametrize(("reduction", "is_distinct"), [("update", True), ("add", False)])
def test_distinct_is_a_promise_about_assignments(reduction, is_distinct):
    mod = module(lambda x, i, v: R.scatter_nd(x, i, v, reduction), **OUT_OF_RANGE)
    kernel = regraft.Lower("llvm", distinct=True)(mod)["regraft_scatter"]
    assert Recipe.of(kernel).operation.distinct == is_distinct


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": "clip"}, "bounds must be 'error' or 'drop'"),
        ({"skip": ["absorb_warp"]}, "did you mean 'absorb_wrap'"),
        ({"target": "tpu"}, "unknown target 'tpu'"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        regraft.pipeline(**options)


def test_a_rule_can_be_skipped():
    mod = module(lambda x, i: R.take(x, R.astype(i, "int64"), 0), x=(4,), i=((2,), "int32"))
    lowered = regraft.Lower("llvm", skip=["absorb_index_cast", "fuse_operand"])(mod)
    assert operators(lowered) == ["astype", "call_tir"]


def test_equal_operations_share_a_kernel():
    mod = module(lambda x, y, i: R.take(x, i, 0) + R.take(y, i, 0), x=(4,), y=(4,), i=ints(0))
    assert len(regraft.Lower("llvm")(mod).functions) == 2


def test_the_passes_leave_their_input_and_an_idle_module_alone():
    busy = module(R.scatter_nd, **OUT_OF_RANGE)
    before = busy.script()
    idle = module(lambda x: R.reshape(R.exp(x), (6,)), x=(2, 3))
    for stage in (regraft.Simplify(), regraft.Lower("llvm"), regraft.UseInPlace()):
        stage(busy)
        assert stage(idle)["main"].same_as(idle["main"])
    assert busy.script() == before


def test_the_pipeline_takes_the_current_target():
    with tvm.target.Target({"kind": "llvm", "opt-level": 1}) as target:
        lowered = regraft.Lower()(module(R.scatter_nd, **OUT_OF_RANGE))
    assert lowered["regraft_scatter"].attrs["regraft.target"] == str(target)


def test_a_kernel_between_operators_survives_fusion():
    x, i = floats(5, 3), ints(4, -1)
    mod = module(lambda x, i: R.reshape(-R.take(-x, i, 0), (6,)) + const(0, "float32"), x=x, i=i)
    call_twice(regraft.compile(mod), [x, i], x[i].reshape(6))


def test_fusion_does_not_move_a_kernel_ahead_of_its_size():
    def body(x, count):
        early = emit(-x)
        length = tirx.Var("length", "int64")
        builder = relax.BlockBuilder.current()
        builder.match_cast(R.tensor_to_shape(count), relax.ShapeType([length]))
        return early + R.slice_scatter(x, R.ones((1,), "float32"), length, length + 1, 1)

    x = floats(4)
    call_twice(
        regraft.compile(module(body, x=x, count=ints(2))), [x, ints(2)], written(x, 2, 1) - x
    )


def test_a_tensor_on_another_device_gets_a_kernel_for_that_device():
    device = relax.VDevice(tvm.target.Target({"kind": "cuda", "arch": "sm_80"}))
    x, i = (relax.TensorType((4,), dtype, device) for dtype in ("float32", "int64"))
    lowered = regraft.Lower("llvm")(module(lambda x, i: R.take(x, i, 0), x=x, i=i))
    assert '"cuda"' in Recipe.of(lowered["regraft_gather"]).target


@pytest.mark.parametrize("has_a_kernel", [False, True])
def test_a_cast_may_read_from_the_middle_of_a_fused_group(has_a_kernel):
    def body(x, i):
        middle = emit(-(R.take(x, i, 0) if has_a_kernel else x))
        square = emit(middle * middle)
        return relax.BlockBuilder.current().match_cast(middle, middle.ty) + square

    x, i = floats(3), ints(0, 1, 2)
    mod = module(body, x=x, i=i)
    call_twice(regraft.compile(mod, "llvm"), [x, i], -x + x * x)
    if has_a_kernel:
        fusing = relax.get_default_pipeline(tvm.target.Target("llvm"))
        saved = tvm.compile(regraft.Lower("llvm")(mod), "llvm", relax_pipeline=fusing)
        call_twice(saved, [x, i], -x + x * x)


def test_a_tensor_that_int64_cannot_count_is_refused():
    mod = module(lambda x, i: R.take(x, i, axis=0), x=(2**62, 4), i=ints(0))
    with pytest.raises(ValueError, match="a tensor is too large"):
        regraft.Lower("llvm")(mod)


@pytest.mark.parametrize("name", ["operation", "settings", "target"])
def test_a_kernel_with_a_damaged_attribute_is_refused(name):
    mod = regraft.Lower("llvm")(module(R.scatter_nd, **OUT_OF_RANGE))
    mod["regraft_scatter"] = mod["regraft_scatter"].with_attr(f"regraft.{name}", '{"format": 1')
    with pytest.raises(ValueError, match="cannot read a regraft kernel's attributes"):
        regraft.UseInPlace()(mod)


def test_fusion_does_not_move_a_stock_operator_ahead_of_its_size():
    def body(x, count):
        early, length = emit(-x), tirx.Var("length", "int64")
        builder = relax.BlockBuilder.current()
        builder.match_cast(R.tensor_to_shape(count), relax.ShapeType([length]))
        return R.broadcast_to(early, (length, 4))

    x = floats(4)
    executable = regraft.compile(module(body, x=x, count=ints(2)), "llvm")
    call_twice(executable, [x, ints(2)], np.stack([-x, -x]))


def test_what_tvm_fails_to_fuse_is_compiled_unfused():
    n, m = tirx.Var("n", "int64"), tirx.Var("m", "int64")

    def body(x, y):
        padded = R.concat([x, R.zeros((1,), "int64")])
        return padded * const(2) + R.reshape(R.arange(m, m + 1, 1, "int64"), ())

    with pytest.warns(UserWarning, match="without TVM's fusion"):
        executable = regraft.compile(module(body, x=((n,), "int64"), y=(m,)), "llvm", dense=False)
    call_twice(executable, [ints(1, 2), floats(3)], ints(5, 7, 3))


def test_a_reshape_that_tvm_fails_to_make_a_view_of_is_copied():
    n = tirx.Var("n", "int64")

    def body(y, x):
        return R.cumsum(R.expand_dims(x, 3), axis=3)  # Nothing is fused into a `cumsum`.

    mod = module(body, y=(n,), x=(2, 2, n * 2 + 1))
    with pytest.warns(UserWarning, match="without TVM's views for reshapes"):
        executable = regraft.compile(mod, "llvm", dense=False)
    x = floats(2, 2, 7)
    call_twice(executable, [floats(3), x], x[..., None])


def test_such_a_reshape_from_a_builder_compiles_once_the_pass_is_disabled():
    n = tirx.Var("n", "int64")
    x, i = floats(2, 3, 5), ints(2, -3)
    types = {"x": (2, n, n * 2 - 1), "i": i}
    mod = regraft.Simplify()(module(lambda x, i: ops.setitem(x, np.s_[:, i], 1.0), **types))
    with tvm.transform.PassContext(disabled_pass=["RewriteDataflowReshape"]):
        executable = tvm.compile(mod, "llvm")
    call_twice(executable, [x, i], written(x, np.s_[:, i], 1.0))


@pytest.mark.parametrize("donate", [[], ["x"]])
def test_kernels_with_symbolic_sizes_know_that_their_tensors_do_not_overlap(donate):
    n = tirx.Var("n", "int64")
    at = relax.TensorType((n,), "int64")
    mod = module(lambda x, i, v: (put(x, i, v), R.concat([v, v])), x=(9,), i=at, v=(n,))
    code = regraft.compile(mod, donate=donate).mod.imports[0].inspect_source("ll")
    assert "shape_func" in code
    assert re.search(r"@__tvm_ffi_regraft_scatter\w*\(ptr noalias", code)
