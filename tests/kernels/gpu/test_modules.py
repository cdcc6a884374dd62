"""Whole modules on a GPU target, with TVM's own schedules for the other operators."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import tvm
from tvm import relax, tirx

import regraft
import regraft.testing
from regraft.indexing.reference import ELEMENTARY
from tests import needs, support
from tests.kernels.gpu import pocl, tools
from tests.kernels.gpu.harness import cuda_target

RANDOM = np.random.default_rng(0)
CACHE, NEW = support.floats(40, 4), support.floats(700, 4)
SLOTS = RANDOM.integers(-40, 40, (700, 1))


def write_and_read():
    """So many indices that the write needs scratch memory."""

    def body(cache, slots, new):
        written = support.emit(relax.op.scatter_nd(cache, slots, new + new))
        return relax.Tuple([written, relax.op.gather_nd(written, slots) * new])

    return support.module(body, cache=CACHE, slots=SLOTS, new=NEW)


def expected():
    written = CACHE.copy()
    written[SLOTS[:, 0]] = NEW + NEW
    return [written, written[SLOTS[:, 0]] * NEW]


@needs.OPENCL
def test_a_donated_cache_is_written_in_place():
    tensors = [tvm.runtime.tensor(array) for array in (CACHE, SLOTS, NEW)]
    results = support.machine(pocl.compile(write_and_read(), donate=["cache"]))(*tensors)
    support.assert_same(support.to_numpy(results), expected())
    support.assert_same(tensors[0].numpy(), expected()[0])


@pytest.mark.parametrize("is_computed", [False, True])
@needs.OPENCL
def test_a_write_among_constants(is_computed):
    """Either regraft folds it, or TVM finds out that it cannot run the kernel on the host."""

    def body(x):
        half = support.const(NEW, "float32")
        new = half + half if is_computed else support.const(NEW + NEW, "float32")
        return relax.op.scatter_nd(support.const(CACHE, "float32"), support.const(SLOTS), new) + x

    support.assert_same(pocl.run(support.module(body, x=CACHE), CACHE), expected()[0] + CACHE)


@needs.OPENCL
def test_a_bad_index_is_an_error_by_default():
    slots = SLOTS.copy()
    slots[[300, 301, 600], 0] = 41, -50, 40
    with pytest.raises(IndexError, match="index 41 is out of bounds for axis 0 with size 40"):
        pocl.run(support.module(relax.op.gather_nd, cache=CACHE, slots=SLOTS), CACHE, slots)


@needs.OPENCL
def test_a_write_through_a_mask_needs_no_lockstep():
    """PoCL runs the threads of a block one after another, from barrier to barrier."""
    x, mask = support.floats(5000), RANDOM.random(5000) < 0.5
    new, wanted = support.floats(5000), x.copy()
    wanted[mask] = new[: mask.sum()]
    mod = support.module(regraft.ops.masked_scatter, x=x, mask=mask, new=new)
    support.assert_same(pocl.run(mod, x, mask, new), wanted)


@needs.OPENCL
def test_cumulative_sums_of_any_length():
    shape = tirx.Var("rows", "int64"), tirx.Var("length", "int64")
    mod = support.module(lambda x: relax.op.cumsum(x, 1, "int64"), x=(shape, "int32"))
    executable = pocl.compile(mod)
    for size in ((3, 1), (2, 2048), (2, 2049), (0, 5), (1, 600_000)):
        x = RANDOM.integers(-(2**30), 2**31, size, "int32")
        support.assert_same(support.call(executable, x), x.cumsum(1, "int64"))


def test_the_pipeline_plans_scratch_memory_instead_of_taking_it_from_a_pool():
    target = cuda_target(90)
    lowered = regraft.Lower(target)(write_and_read())
    for executable, uses_pool in (
        (tvm.compile(lowered, target), True),
        (regraft.compile(write_and_read(), target), False),
    ):
        [host] = executable.mod.imports
        assert ("TVMBackendAllocWorkspace" in host.inspect_source()) == uses_pool


@needs.OPENCL
def test_a_kernel_with_scratch_memory_is_called_twice():
    def body(keys, values, slots, new):
        return [relax.op.scatter_nd(cache, slots, new) for cache in (keys, values)]

    written = CACHE.copy()
    written[SLOTS[:, 0]] = NEW
    mod = support.module(body, keys=CACHE, values=CACHE, slots=SLOTS, new=NEW)
    support.assert_same(pocl.run(mod, CACHE, CACHE, SLOTS, NEW), [written, written])


def test_launches_can_be_captured_in_a_cuda_graph():
    def body(cache, slots, new):
        written = relax.op.scatter_nd(relax.op.exp(cache), relax.op.abs(slots), new + new)
        return relax.op.exp(written)

    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        mod = support.module(body, cache=CACHE, slots=SLOTS, new=NEW)
        # TVM captures only launches on memory of its own, which a fused parameter is not.
        compiled = regraft.pipeline(cuda_target(90), skip="fuse_operand")(mod)
    captured = [f for name, f in compiled.functions_items() if "capture" in name.name_hint]
    names = " ".join(v.name_hint for f in captured for v in relax.analysis.all_global_vars(f))
    assert "regraft_scatter" in names and "regraft_report" not in names


@pytest.mark.parametrize("pipeline", ["default", "fusing"])
@needs.OPENCL
def test_a_written_module_runs_under_stock_tvm(pipeline, tmp_path):
    lowered = regraft.UseInPlace(["cache"])(regraft.Lower(pocl.TARGET)(write_and_read()))
    regraft.save(lowered, tmp_path / "written.json")
    loaded = tvm.ir.load_json((tmp_path / "written.json").read_text())
    stock = pipeline if pipeline == "default" else relax.get_default_pipeline(pocl.TARGET)
    results = support.call(pocl.compile_with(loaded, stock), CACHE, SLOTS, NEW)
    support.assert_same(results, expected())


@pytest.mark.slow
@needs.NVCC
def test_a_written_module_compiles_for_cuda_without_regraft(tmp_path):
    regraft.save(regraft.Lower(cuda_target(90))(write_and_read()), tmp_path / "written.json")
    script = """
import sys, tvm
target = tvm.target.Target({"kind": "cuda", "arch": "sm_90"}, host="llvm")
executable = tvm.compile(tvm.ir.load_json(open("written.json").read()), target)
assert "regraft" not in sys.modules
open("kernels.cu", "w").write(executable.mod.imports[0].imports[0].inspect_source())
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert b"regraft_scatter" in tools.nvcc((tmp_path / "kernels.cu").read_text(), 90)


@pytest.mark.slow
@needs.NVCC
def test_tensor_cores_survive_the_cutting_of_grids():
    batch = tirx.Var("batch", "int64")
    mod = support.module(lambda x: relax.op.matmul(x, x), x=((batch, 256, 256), "float16"))
    source = tools.device_source(regraft.compile(mod, cuda_target(80)).mod)
    assert b"wmma.mma" in tools.nvcc(source, 80, "ptx")


@needs.OPENCL
def test_every_elementary_function_fused_with_a_read():
    names = [name for name in ELEMENTARY if hasattr(relax.op, name) and name != "erf"]
    x, i = np.array([0.2, 0.9, 1.7], "float32"), np.array([2, 0, 1, 1])

    def results(library, x):
        return [getattr(library, f)(*[x] * (1 + (f in ("power", "atan2")))) for f in names]

    def body(x, i):
        read = support.emit(relax.op.take(x, i, 0))
        return [*results(relax.op, read), relax.op.nn.softplus(read), relax.op.nn.selu(-read)]

    with np.errstate(invalid="ignore"):
        expected = [*results(np, x[i]), np.logaddexp(0, x[i]), 1.7580993 * np.expm1(-x[i])]
    np.testing.assert_allclose(pocl.run(support.module(body, x=x, i=i), x, i), expected, rtol=1e-5)


@needs.OPENCL
@pytest.mark.filterwarnings("ignore:compiled without TVM's fusion")
def test_a_pool_that_rounds_up_a_symbolic_length():
    def body(x):
        pooled = relax.op.nn.avg_pool1d(x, 3, 3, 1, ceil_mode=True, count_include_pad=True)
        return relax.op.negative(relax.op.abs(pooled))

    executable = pocl.compile(regraft.testing.module(body, x=(1, 2, "n")))
    for x in (support.floats(1, 2, length) for length in (10, 11, 12)):
        expected = torch.nn.functional.avg_pool1d(torch.tensor(x), 3, 3, 1, ceil_mode=True)
        np.testing.assert_allclose(support.call(executable, x), -expected.abs(), atol=1e-6)
