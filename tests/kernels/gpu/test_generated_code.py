"""What compilers make of the kernels."""

import re
from functools import cache, partial
from itertools import product

import pytest
import tvm
from tvm import relax, tirx
from tvm.target import Target

import regraft
from regraft.kernels import Settings, build_kernel
from regraft.kernels.gpu.device import Rocm
from tests import needs
from tests.kernels.cases import DTYPES, VALID, make, read
from tests.kernels.fused_cases import FUSED, INEXACT
from tests.kernels.gpu import tools, trials
from tests.kernels.gpu.harness import CHIP, TINY, Trial, cuda_target, module_of
from tests.kernels.gpu.test_catalogue import typed_trials
from tests.kernels.gpu.trials import TRIALS
from tests.support import emit, module


def source_of(chosen: dict[str, Trial], target: Target) -> str:
    return tools.device_source(tvm.tirx.build(module_of(chosen, target), target))


def assert_nvcc_compiles(chosen: dict[str, Trial], architecture: int) -> None:
    binary = tools.nvcc(source_of(chosen, cuda_target(architecture)), architecture)
    assert all(f"{name}_kernel".encode() in binary for name in chosen)


@pytest.mark.parametrize("architecture", [pytest.param(80, marks=pytest.mark.slow), 90])
@needs.NVCC
def test_nvcc_compiles_every_strategy(architecture):
    assert_nvcc_compiles(TRIALS, architecture)


@needs.NVCC
def test_nvcc_compiles_bodies():
    cases = FUSED | {"inexact": INEXACT}
    assert_nvcc_compiles({name: Trial(case, CHIP) for name, case in cases.items()}, 90)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("architecture", [80, 90])
@needs.NVCC
def test_nvcc_compiles_every_type(architecture, dtype):
    assert_nvcc_compiles(typed_trials(dtype), architecture)


@cache
def ptx() -> dict[str, str]:
    names = ("read_bytes", "read_symbolic", "scan_cache", "atomic_messages", "atomic_halves")
    names += ("atomic_odd_halves",)
    source = source_of({name: TRIALS[name] for name in names}, cuda_target(90))
    kernels = tools.nvcc(source, 90, "ptx").decode().split(".entry ")[1:]
    return {kernel.partition("(")[0]: kernel for kernel in kernels}


@pytest.mark.parametrize("name", ["read_bytes", "read_symbolic", "scan_cache"])
@needs.NVCC
def test_rows_move_16_bytes_at_a_time(name):
    kernel = ptx()[f"{name}_kernel"]
    assert re.search(r"ld\.global\.nc\.(v4\.\w32|v2\.\w64)", kernel)
    assert re.search(r"st\.global\.(v4\.\w32|v2\.\w64)", kernel)


@needs.NVCC
def test_sums_are_vector_atomics():
    assert "red.global.add.v4.f32" in ptx()["atomic_messages_kernel"]
    assert "red.global.add.noftz.v4.f16x2" in ptx()["atomic_halves_kernel"]


@needs.NVCC
def test_a_lone_narrow_float_is_added_as_a_pair():
    """ptxas turns the instruction for a single one into a swap loop."""
    assert re.findall(r"red\.global\S*", ptx()["atomic_odd_halves_kernel"]) == [
        "red.global.add.noftz.bf16x2"
    ]


@needs.NVCC
def test_values_stay_in_registers_and_static_shapes_need_no_division():
    for name, kernel in ptx().items():
        assert ".local" not in kernel, name
        assert "symbolic" in name or not re.search(r"\b(div|rem)\.", kernel), name


@pytest.mark.parametrize(("height", "offset_type"), [(2**25, "int"), (2**25 + 1, "int64_t")])
def test_offsets_have_64_bits_only_in_a_large_tensor(height, offset_type):
    def recipe(new):
        return read(new.given([[0.0]], (height, 64)), new.indices(5, below=9))

    source = source_of({"take": Trial(make(recipe))}, cuda_target(90))
    assert re.findall(r"(\w+) offset = ", source) == [offset_type]


@pytest.mark.parametrize("kind", ["metal", "webgpu"])
def test_other_gpus_get_kernels_without_atomics(kind):
    def rows(new, reduction):
        indices = new.indices(70, below=12, dtype="int32")
        return trials.write(new, new.values(12, 8), indices, reduction=reduction)

    chosen = {
        "scan": Trial(make(partial(rows, reduction="update")), CHIP),
        "sort": Trial(make(partial(rows, reduction="max")), TINY),
    }
    source = source_of(chosen, Target(kind, host="llvm"))
    assert "scan_kernel" in source and "sort_kernel" in source
    assert "atomic" not in source


@pytest.mark.parametrize(
    ("target", "name", "settings", "message"),
    [
        (Target("webgpu"), "take_rows", Settings("drop"), "only 32-bit types, not int64"),
        (Target("hexagon"), "take_rows", Settings("drop"), "no kernels for 'hexagon'"),
    ],
)
def test_refusals_name_their_cause(target, name, settings, message):
    with pytest.raises(ValueError, match=message):
        build_kernel(VALID[name].operation, target, settings)


@pytest.mark.parametrize("kind", ["metal", "webgpu"])
def test_other_gpus_report_a_bad_index_or_refuse(kind):
    def body(table, picks):
        return relax.op.cumsum(relax.op.take(table, picks, 0), 1)

    mod, target = module(body, table=(9, 4), picks=((3,), "int32")), Target(kind, host="llvm")
    assert "cumsum" in tools.device_source(regraft.compile(mod, target, bounds="drop").mod)
    if kind == "webgpu":
        with pytest.raises(ValueError, match='cannot report a bad index; pass bounds="drop"'):
            regraft.compile(mod, target)
    else:
        assert "fault" in tools.device_source(regraft.compile(mod, target).mod)


def test_rocm_wraps_round_without_an_overflow():
    """TVM's LLVM code for a CPU makes the same promises of no overflow as that for ROCm."""
    x, y = tirx.Var("x", "int64"), tirx.Var("y", "int64")
    odd = tirx.const(-7046029254386353131, "int64")
    total = Rocm().wrapping_sum([[x, y, odd], [y], [tirx.const(-1, "int64")]])
    out = tirx.decl_buffer([1], "int64")
    function = tirx.PrimFunc([x, y, out], tirx.BufferStore(out, total, [0]))
    compiled = tvm.tirx.build(function.with_attr({"global_symbol": "f", "s_tir": True}), "llvm")
    result, edges = tvm.runtime.empty([1], "int64"), (0, -1, 2**32 - 1, 2**63 - 1, -(2**63), 3**39)
    for a, b in product(edges, edges):
        compiled["f"](a, b, result)
        assert int(result.numpy()[0]) % 2**64 == (a * b * odd.value + b - 1) % 2**64


def float_operators(x, y):
    R = relax.op
    unary = (R.abs, R.sqrt, R.rsqrt, R.exp, R.log, R.sin, R.cos, R.tan, R.tanh, R.sigmoid, R.ceil)
    binary = (R.power, R.add, R.subtract, R.multiply, R.divide, R.maximum, R.less, R.not_equal)
    binary += (R.mod,)
    binary = binary[x.ty.dtype == "bfloat16" :]  # TVM has no power of those.
    casts = [R.astype(x, dtype) for dtype in ("bool", "float64")]
    reduced = [R.sum(x, 1), R.max(x, 1), R.matmul(x, y), R.cumsum(x, 1), R.nn.softmax(x, 1)]
    return relax.Tuple([*(f(x) for f in unary), *(f(x, y) for f in binary), *casts, *reduced])


def ptx_by_kernel(executable):
    kernels = tools.nvcc(tools.device_source(executable.mod), 90, "ptx").decode().split(".entry ")
    return {each.partition("(")[0]: each.partition("\n}\n")[0] for each in kernels[1:]}


@pytest.mark.parametrize(
    "dtype",
    ["float32", *(pytest.param(x, marks=pytest.mark.slow) for x in ("float16", "bfloat16"))],
)
@pytest.mark.parametrize("is_fused", [False, True])
@needs.NVCC
def test_fast_math_changes_no_arithmetic(is_fused, dtype):
    """Stock TVM builds the fused kernels, as it would those of a saved module."""

    def fused(x, y, picks):
        # A remainder has no body, and so would be stock TVM's own kernel.
        fields = [f for f in float_operators(x, y).fields[:-5] if f.op.name != "relax.mod"]
        return relax.Tuple([relax.op.take(emit(each), picks, 0) for each in fields])

    square, target = ((64, 64), dtype), cuda_target(90)
    if is_fused:
        mod = module(fused, x=square, y=square, picks=((3,), "int64"))
        kernels = ptx_by_kernel(tvm.compile(regraft.Lower(target)(mod), target))
        kernels = {name: each for name, each in kernels.items() if "regraft" in name}
    else:
        kernels = ptx_by_kernel(
            regraft.compile(module(float_operators, x=square, y=square), target)
        )
    library = {name for name, each in kernels.items() if "cvt.rn.f32.f64" in each}
    assert 7 <= len(library) <= 11 and len(kernels) > 20
    for name, kernel in kernels.items():
        # A library function flushes, and float64 then takes over. It uses no rough shortcut.
        rough = r"(lg2|sin|cos|tanh)\.approx" if name in library else r"\.ftz|\.approx|\.full"
        assert not re.findall(rough, kernel), name


@needs.NVCC
def test_the_flag_would_be_noticed():
    mod = module(relax.op.power, x=(64,), y=(64,))
    [kernel] = ptx_by_kernel(tvm.compile(mod, cuda_target(90))).values()
    assert "lg2.approx.ftz" in kernel
