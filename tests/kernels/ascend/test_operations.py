"""Descriptions on the NPU, against the reference."""

import re
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from regraft.indexing.access import Access, Coordinate, Load, loops_over
from regraft.indexing.nests import reordered
from regraft.indexing.operations import Scatter
from regraft.indexing.tensors.describe import Selection
from regraft.indexing.tensors.keys import select
from regraft.kernels.ascend.runtime import npu
from tests import needs
from tests.kernels.ascend.harness import caller, check, tensors_of
from tests.kernels.ascend.support import cann
from tests.kernels.cases import (
    ALL,
    DTYPES,
    FAULTY,
    TYPED,
    VALID,
    Inputs,
    assert_same_bits,
    make,
    messages,
    read,
    write,
)

pytestmark = needs.CXX


def unscaled(new, **options):
    scatter = messages(new, **options)
    return replace(scatter, body=scatter.reads[0])


def transposed(gather):
    moved = reordered(gather, gather.loops[::-1])
    return replace(moved, shape=tuple(loop.extent for loop in moved.loops))


def rows_from_rows(new):
    """`out[1:7] = x[src]`: an indexed read that feeds a slice."""
    source = select(new.values(9, 5), [new.indices(6, below=9)]).access
    return select(new.values(8, 5), [slice(1, 7)]).write_from(source)


def pages(new, dtype="float16"):
    """`cache[page, slot] = k`, with duplicates."""
    page, slot = new.indices(20, below=5), new.indices(20, below=4)
    return write(new, new.values(5, 4, 3, 8, dtype=dtype), page, slot)


def sequences(new, positions=((2, 3), (0, 1), (5, 6))):
    """`cache[b, :, positions[b]] = k`."""
    cache, at = new.values(3, 2, 7, 8), new.given(positions)
    b, h, i, d = loops = loops_over([3, 2, 2, 8])
    access = Access.at(cache, [b, h, Coordinate(Load(at, 2 * b + i), 7), d])
    return Selection(loops, access).write(new.values(3, 2, 2, 8))


def part_of_rows(new, key, reduction=None, dtype="float32"):
    """Three rows of a thousand."""
    data, at = new.values(1000, 6, 8, dtype=dtype), new.indices(3, below=1000)
    return write(new, data, at, *key, reduction=reduction) if reduction else read(data, at, *key)


PARTS = {
    "head": (ALL, slice(4)),
    "stride": (slice(None, None, 2),),
    "odd": (slice(1, 6), slice(1, 8)),
    "corner": (slice(2, 4), slice(6, 8)),
    "column": (ALL, 3),
}

RECIPES = {
    "set_pages": pages,
    "set_sequences": sequences,
    "mul_slice": lambda new: write(
        new, new.values(7, 9), slice(2, 5), slice(1, 8), reduction="mul"
    ),
    "add_symbolic_halves": lambda new: write(
        new,
        new.values(6, 2 * (half := new.size(3))),
        new.indices(9, below=6),
        slice(half, None),
        reduction="add",
    ),
    "take_part_of_rows": lambda new: read(
        new.values(3, 9, 10), slice(1, 3), new.indices(5, below=9), slice(1, 8, 2)
    ),
    "take_transposed": lambda new: transposed(read(new.values(9, 4), new.indices(5, below=9))),
    "set_part_of_rows": lambda new: write(
        new, new.values(9, 4, 10), new.indices(14, below=9), slice(1, 3), slice(2, 9, 3)
    ),
    "set_element": lambda new: write(new, new.values(3, 4), 1, 2),
    "set_slice_from_rows": rows_from_rows,
    "set_rank_nine": lambda new: write(new, new.values(*[2] * 9), ALL, new.indices(3, below=2)),
    "set_no_symbolic_rows": lambda new: write(
        new, new.values(4, 3), new.indices(new.size(0), below=4)
    ),
    "add_slice": lambda new: write(
        new, new.values(7, 9), slice(2, 5), slice(1, 8), reduction="add"
    ),
    "add_gathered": unscaled,
}
CASES = {name: make(recipe, name) for name, recipe in RECIPES.items()} | {
    name: case for name, case in VALID.items() if not getattr(case.operation, "scale", None)
}
MISSES = {name: case for name, case in FAULTY.items() if not getattr(case.operation, "scale", None)}
MISSES["add_bad_source"] = make(lambda new: unscaled(new, sources=new.indices(90, below=30)))


@contextmanager
def summing_in_order(case):
    """CANN promises no order for a sum, and only NumPy's order gives NumPy's last bit."""
    is_sum = isinstance(case.operation, Scatter) and case.operation.reduction != "update"
    if not is_sum or "float" not in case.operation.dtype:
        yield
        return
    stand_in = cann() or pytest.skip("the order of a sum")
    with stand_in.option("duplicates in order"), stand_in.option("sums in one order"):
        yield


@pytest.mark.parametrize("name", CASES)
def test_operands_on_the_device_survive(name):
    with summing_in_order(CASES[name]):
        check(CASES[name], device=npu(), deterministic=True)


@pytest.mark.parametrize(
    "name", ["set_rows", "set_slice", "set_part_of_rows", "set_symbolic", "add_gathered"]
)
def test_in_place(name):
    case = CASES[name]
    base, *others = tensors_of(case, npu())
    with summing_in_order(case):
        caller(case, in_place=True, deterministic=True)(base, *others)
    assert_same_bits(base.numpy(), case.expected())


@pytest.mark.parametrize("name", MISSES)
def test_a_miss_is_dropped(name):
    with summing_in_order(MISSES[name]):
        check(MISSES[name], bounds="drop", deterministic=True)


@pytest.mark.parametrize("name", MISSES)
def test_a_miss_raises_before_anything_is_written(name):
    case = MISSES[name]
    with pytest.raises(IndexError) as expected:
        case.expected()
    tensors = tensors_of(case, npu())
    with pytest.raises(IndexError, match=re.escape(str(expected.value))):
        caller(case, in_place=case.can_be_in_place)(*tensors)
    assert_same_bits(tensors[0].numpy(), case.arrays[0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_last_duplicate_wins_in_every_type(dtype):
    check(TYPED[f"update_{dtype}"], in_place=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "bfloat16"])
def test_sums(dtype):
    with summing_in_order(case := TYPED[f"add_{dtype}"]):
        check(case, deterministic=True)


@pytest.mark.parametrize("name", ["add_int16", "add_float16", "mul_int32", "mul_bfloat16"])
def test_sums_and_products_in_any_order(name):
    with summing_in_order(TYPED[name]):
        check(TYPED[name])


def operators_in(stand_in, case, target="npu", **settings) -> list[str]:
    """What the NPU does for `case`, with every operand there already, beside moving indices."""
    with summing_in_order(case):
        check(case, target, npu(), in_place=case.can_be_in_place, **settings)
    return [each for each in stand_in.take_trace() if each.startswith(("aclnn", "pass over"))]


def largest_pass(events: list[str]) -> int:
    return max((int(each.split()[-1]) for each in events if "pass over" in each), default=0)


@pytest.mark.parametrize("reduction", [None, "update", "add"])
@pytest.mark.parametrize("part", PARTS)
def test_part_of_a_few_rows_costs_no_pass_over_the_tensor(stand_in, part, reduction):
    case = make(partial(part_of_rows, key=PARTS[part], reduction=reduction))
    assert largest_pass(operators_in(stand_in, case)) == 0


@pytest.mark.parametrize(("reduction", "dtype"), [("add", "bfloat16"), ("mul", "float32")])
def test_a_reduction_into_a_few_rows_passes_over_only_those(stand_in, reduction, dtype):
    case = make(partial(part_of_rows, key=(), reduction=reduction, dtype=dtype))
    assert largest_pass(operators_in(stand_in, case, deterministic=True)) == 3 * 6 * 8


@pytest.mark.parametrize(
    ("chip", "name", "operator"),
    [
        ("a2", "Ascend910B1", "aclnnScatterPaKvCache"),
        ("950", "Ascend950DT_9581", "aclnnScatterPaCache"),
    ],
)
def test_paged_caches(stand_in, chip, name, operator):
    with stand_in.chip(name):
        assert operators_in(stand_in, make(pages), f"npu:{chip}")[-1] == operator


@pytest.mark.parametrize(
    ("positions", "operator"),
    [
        ([[2, 3], [0, 1], [-2, -1]], "aclnnInplaceScatterUpdate"),
        ([[2, 3], [0, 2], [5, 6]], "aclnnScatterNdUpdate"),
        ([[2, 3], [1, 1], [5, 6]], "aclnnScatterNdUpdate"),
        ([[2, 3], [0, 1], [6, 7]], "aclnnScatterNdUpdate"),
    ],
)
def test_only_consecutive_positions_are_appended(stand_in, positions, operator):
    case = make(partial(sequences, positions=positions))
    assert operators_in(stand_in, case, bounds="drop")[-1] == operator


@pytest.mark.parametrize(("chip", "name"), [("910", "Ascend910A"), ("310p", "Ascend310P3")])
def test_a_write_into_a_view_spares_what_follows_it(stand_in, chip, name):
    case = make(lambda new: select(new.values(40), [slice(3, 8)]).write(new.values()))
    with stand_in.chip(name):
        check(case, f"npu:{chip}", in_place=True)


def test_deterministic_sums_repeat(stand_in):
    case = CASES["add_histogram"]
    with stand_in.option("deterministic", 0):
        loose, firm = caller(case), caller(case, deterministic=True)
        first, second = (loose(*tensors_of(case)).numpy() for _ in range(2))
        assert not np.array_equal(first, second)
        assert_same_bits(*(firm(*tensors_of(case)).numpy() for _ in range(2)))
    np.testing.assert_allclose(first, case.expected(), atol=1e-5)


@pytest.mark.parametrize(
    ("chip", "name"),
    [("950", "Ascend950PR_9599"), ("910", "Ascend910A"), ("310p", "Ascend310P3")],
)
def test_other_chips_get_only_what_they_have(stand_in, chip, name):
    with stand_in.chip(name):
        for case in ("gather_elements", "gather_points", "set_rows"):
            check(CASES[case], f"npu:{chip}")


def random_operation(new: Inputs):
    """A read or write through a random NumPy key, with sizes that may be symbols or zero."""
    choose = new.random.choice
    sizes = [int(size) for size in choose([1, 2, 3, 4, 6], new.random.integers(1, 5))]
    count = int(choose([0, 1, 4, 7]))
    count = new.size(count) if new.random.random() < 0.5 else count

    def part(size):
        step = int(choose([1, 1, 2, -1]))
        window = slice(int(choose(size)), [None, int(choose(size))][choose(2)], step)
        return [ALL, window, int(choose(size)), new.indices(count, below=size + 1)][choose(4)]

    shape = [new.size(size) if new.random.random() < 0.2 else size for size in sizes]
    data = new.values(*shape, dtype=str(choose(["float32", "int32", "int64", "bool"])))
    key = [part(size) for size in sizes]
    if new.random.random() < 0.4:
        return transposed(read(data, *key)) if choose(2) else read(data, *key)
    is_sum = data.dtype != "float32" and choose(2)
    return write(new, data, *key, reduction=str(choose(["add", "mul"])) if is_sum else "update")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(400))
def test_random_keys(seed):
    case = make(random_operation, str(seed))
    check(case, bounds="drop", in_place=case.can_be_in_place and seed % 2 == 0)
