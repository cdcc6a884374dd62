"""The vectorised elementary functions and divisions, against NumPy over their whole range."""

import itertools

import numpy as np
import pytest
import torch
from tvm.relax import op as R

import regraft
from benchmarks.workload import Model
from regraft.indexing.reference import ELEMENTARY, NOT_IN_RELAX
from tests.dense.support import kernels_of
from tests.support import assert_same, module, run

TARGETS = ["cpu", pytest.param("llvm", marks=pytest.mark.slow)]
UNARY = [name for name in ELEMENTARY if name not in ("power", "atan2", *NOT_IN_RELAX)]
SPECIAL = [0.0, np.inf, np.nan, 1, 2, 3, 0.5, 2.5, 1e-45, 3e38, 2**24 - 1, 2**24 + 2]


def every_kind(dtype, count=2**18):
    """Random bits, everyday numbers, and the neighbours of the points where a formula changes."""
    random = np.random.default_rng(0)
    bits = np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype)
    everyday = random.standard_normal(count) * 10 ** random.uniform(-3, 3, count)
    edges = np.array(
        [*SPECIAL, 88, 89.4, 709.7, 710.4, *np.arange(0, 2**20, 97) * np.pi / 2], dtype
    )
    near = [np.nextafter(edges, side) for side in np.array([-np.inf, np.inf], dtype)]
    x = np.concatenate([edges, *near, everyday, np.linspace(0, 110, count)], dtype=dtype)
    return np.concatenate([bits[~np.isnan(bits)], x, -x])


def every_pair(dtype):
    x = every_kind(dtype, 2**16)
    special = np.array([*SPECIAL, *(-each for each in SPECIAL)], dtype)
    y = np.random.default_rng(1).permutation(x)
    pairs = [(x, y), (x, np.trunc(y)), (x, x), np.meshgrid(special, special)]
    return [np.concatenate([np.ravel(pair[side]) for pair in pairs]) for side in (0, 1)]


def in_more_digits(name, *operands):
    if name == "erf":
        return torch.tensor(operands[0]).double().erf().numpy()
    wide = "float64" if operands[0].dtype == "float32" else "longdouble"
    return getattr(np, name)(*(each.astype(wide) for each in operands))


def assert_within(ulps, got, name, *operands):
    with np.errstate(all="ignore"):
        expected = in_more_digits(name, *operands).astype(got.dtype)
    finite = np.isfinite(expected)
    assert_same(got[~finite], expected[~finite])
    assert_same(np.signbit(got[finite]), np.signbit(expected[finite]))
    np.testing.assert_array_max_ulp(got[finite], expected[finite], ulps)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", UNARY)
def test_a_function_is_within_4_ulp(name, dtype, target):
    x = every_kind(dtype, 2**18 if dtype == "float32" else 2**15)
    assert_within(4, run(module(getattr(R, name), x=x), x, target=target), name, x)


@pytest.mark.parametrize("name", NOT_IN_RELAX)
def test_the_functions_that_relax_lacks_run_in_float32(name):
    x = every_kind("float32")
    mod = regraft.from_torch(torch.export.export(Model(getattr(torch, name)), (torch.tensor(x),)))
    [(kernel, _)] = kernels_of(mod)
    assert str(kernel).startswith(f"{name}(t0")
    assert_within(4, run(mod, x, target="cpu"), name, x)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("base", "powers"), [(2, range(-149, 128)), (10, range(-37, 39))])
def test_the_logarithm_of_a_power_of_its_base_is_whole(base, powers, target):
    x, function = (float(base) ** np.array(powers)).astype("float32"), getattr(torch, f"log{base}")
    mod = regraft.from_torch(torch.export.export(Model(function), (torch.tensor(x),)))
    assert_same(run(mod, x, target=target), np.array(powers, "float32"))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("name", "ulps"), [("atan2", 4), ("power", 1), ("fmod", 0)])
def test_a_function_of_two_floats(name, ulps, dtype, target):
    x, y = every_pair(dtype)
    mod = module(getattr(R, name.replace("fmod", "mod")), x=x, y=y)
    assert_within(ulps, run(mod, x, y, target=target), name, x, y)


def test_a_power_that_a_float_can_hold_is_exact():
    x, y = (each.astype("float32") for each in np.meshgrid(np.arange(-10, 11), np.arange(8)))
    assert_same(run(module(R.power, x=x, y=y), x, y), (x.astype("f8") ** y).astype("float32"))


def _by_definition(x, y):
    """With Python's integers. A divisor of zero gives zero."""
    if y == 0:
        return 0, 0, 0, 0
    towards_zero = abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)
    return x // y, x % y, towards_zero, x - towards_zero * y


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_integer_divisions_are_exact(dtype, target):
    info = np.iinfo(dtype)
    powers = (
        sign * 2**bits for bits in (0, 2, 7, 15, 24, 31, 32, 52, 53, 63, 64) for sign in (1, -1)
    )
    near = {each + step for each in powers for step in (-1, 0, 1, 2)}
    pairs = list(itertools.product([n for n in near if info.min <= n <= info.max], repeat=2))
    x, y = np.array(pairs, dtype).T.copy()
    operators = R.floor_divide, R.floor_mod, R.divide, R.mod
    mod = module(lambda x, y: [each(x, y) for each in operators], x=x, y=y)
    expected = [[n % 2**64 for n in _by_definition(*pair)] for pair in pairs]
    assert_same(np.stack(run(mod, x, y, target=target), 1), np.array(expected, "u8").astype(dtype))
    assert len(kernels_of(mod)) == len(operators)
