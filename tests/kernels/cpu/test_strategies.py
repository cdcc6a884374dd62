"""Which strategy a job gets, and the corners of each, at several thread counts."""

from dataclasses import replace

import pytest

from regraft.indexing.tensors.keys import select
from regraft.kernels import Settings, build_kernel
from regraft.kernels.targets import resolve_target
from tests.kernels.cases import ALL, columns, filled, make, messages, read, write
from tests.kernels.cpu.harness import EAGER, compiled

SWEEP, TILES, COPIES = "in one sweep", "tile by tile", "threads count into copies"
OWNERS, RANGES, SERIAL = "threads own destinations", "threads take ranges of steps", "one thread"


def rows(new, *leading, height=50, width=40, count=120, reduction="update"):
    data, key = new.values(*leading, height, width), new.indices(count, below=height)
    return write(new, data, *[ALL] * len(leading), key, reduction=reduction)


def batched_columns(new):
    """`canvas[batch, :, cell] = features`."""
    return write(
        new, new.values(3, 9, 41), new.indices(60, below=3), ALL, new.indices(60, below=41)
    )


def narrow_rows(new):
    return rows(new, height=9, width=3, reduction="add")


def counts(new, reduction="add", dtype="int64", bins=7):
    data = new.values(bins, dtype=dtype)
    return write(new, data, new.indices(1001, below=data.shape[0]), reduction=reduction)


FORCED = {
    "more_rows_than_slots": (rows, False, SWEEP),
    "more_slots_than_notes": (lambda new: rows(new, height=9001, width=32, count=70), False, SWEEP),
    "rows_with_margins": (
        lambda new: write(new, new.values(31, 99), new.indices(9, below=31), slice(7, 80)),
        False,
        SWEEP,
    ),
    "rows_backwards": (
        lambda new: write(new, new.values(31, 45), slice(27, 2, -3)),
        False,
        SWEEP,
    ),
    "one_long_row": (lambda new: write(new, new.values(3001), slice(17, 2500)), False, SWEEP),
    "one_value_into_a_fill": (
        lambda new: filled(new, select(new.values(20, 33), [slice(3, 9)]).write(new.values())),
        False,
        SWEEP,
    ),
    "columns_in_a_batch": (batched_columns, False, TILES),
    "columns_of_symbolic_size": (
        lambda new: filled(new, columns(new, new.size(50), new.size(70), new.size(5), "max")),
        False,
        TILES,
    ),
    "columns_in_place": (columns, True, "in blocks"),
    "duplicates_in_place": (rows, True, OWNERS),
    "duplicates_under_two_heads": (lambda new: rows(new, 2, reduction="add"), True, OWNERS),
    "duplicates_under_many_heads": (lambda new: rows(new, 23, height=5, count=9), True, OWNERS),
    "duplicates_in_long_rows": (
        lambda new: rows(new, height=3, width=1001, count=9, reduction="add"),
        True,
        OWNERS,
    ),
    "messages": (lambda new: filled(new, messages(new, 41, 700, 48)), False, OWNERS),
    "narrow_duplicates": (narrow_rows, False, SERIAL),
    "counts": (counts, False, COPIES),
    "extremes_in_place": (lambda new: counts(new, "min", "int8"), True, COPIES),
    "few_counts_of_symbolic_size": (lambda new: counts(new, bins=new.size(900)), False, COPIES),
    "many_counts_of_symbolic_size": (lambda new: counts(new, bins=new.size(9)), False, COPIES),
    "two_long_rows": (lambda new: read(new.values(5, 999), new.indices(2, below=5)), False, RANGES),
}


@pytest.mark.parametrize("name", FORCED)
def test_each_strategy_agrees_with_numpy(name):
    recipe, in_place, strategy = FORCED[name]
    kernel = compiled(make(recipe, name), EAGER, in_place=in_place)
    assert strategy in kernel.strategy
    kernel.check()


def test_a_large_job_with_the_real_thresholds():
    kernel = compiled(make(lambda new: filled(new, messages(new, 3001, 20_011, 64))))
    assert OWNERS in kernel.strategy
    kernel.check()


def strategy_of(recipe, **settings):
    return build_kernel(
        make(recipe).operation, resolve_target("cpu"), Settings(**settings)
    ).strategy


def test_a_small_write_in_place_stays_on_one_thread_however_large_the_base():
    def decode(new):
        return rows(new, 8, height=1024, width=128, count=1)

    assert strategy_of(decode, in_place=True) == "rows of 128, on one thread"
    assert SWEEP in strategy_of(decode)


def test_a_symbolic_job_holds_a_large_and_a_small_strategy():
    large, small = strategy_of(lambda new: messages(new, edges=new.size(9))).split("; if small: ")
    assert OWNERS in large
    assert SERIAL in small


def test_distinct_indices_need_no_owners():
    assert OWNERS in strategy_of(lambda new: rows(new, count=2000), in_place=True)
    promised = strategy_of(lambda new: replace(rows(new, count=2000), distinct=True), in_place=True)
    assert RANGES in promised
