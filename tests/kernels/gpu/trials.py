"""Cases that between them take every strategy, each with the words that name it."""

from dataclasses import replace
from functools import partial

from regraft.indexing.tensors import describe
from tests.kernels import cases
from tests.kernels.cases import ALL, FAULTY, VALID, filled, make, read, write
from tests.kernels.gpu.harness import CHIP, TINY, Trial

SCAN, HASH, PULL = "in the same launch", "hash table", "written once"
SERIAL, SORT, SUMS = "in order", "sorted", "own sums"
ATOMIC = "atomics|compare-and-swap"


def rows(new, reduction="update", dtype="float32", count=75, width=16, height=12):
    """Many duplicates, some negative indices and some bad ones."""
    base = new.values(height, width, dtype=dtype, special=True)
    indices = new.indices(count, below=new._shape([height])[0] + 2)
    return write(new, base, indices, reduction=reduction, special=True)


def cache(new, count=9, dtype="float16"):
    return write(new, new.values(3, 6, 40, dtype=dtype), ALL, new.indices(count, below=7))


def batched(new, reduction="update"):
    """Each row has indices of its own, which can collide only with each other."""
    indices = new.indices(5, 21, below=10)
    return describe.write_elements(new.values(5, 9), indices, new.values(5, 21), 1, reduction)


def symbolic(new, reduction="update", count=75, width=8):
    return rows(new, reduction, count=new.size(count), width=new.size(width), height=new.size(12))


def window(new, reduction="update"):
    return write(new, new.values(21, 48), slice(19, 2, -3), slice(8, 44), reduction=reduction)


def messages(new, **options):
    bad = {name: new.indices(90, below=26) for name in ("sources", "targets")}
    return cases.messages(new, width=24, **bad, **options)


def histogram(new, count):
    return write(new, new.values(4), new.indices(count, below=4), reduction="add")


def trial(recipe, limits=CHIP, in_place=True, **options) -> Trial:
    case = recipe if isinstance(recipe, cases.Case) else make(recipe)
    return Trial(case, limits, in_place and case.can_be_in_place, **options)


def reducing(reduction, dtype, **sizes):
    return partial(rows, reduction=reduction, dtype=dtype, **sizes)


def _bytes(new):
    return read(new.values(9, 48, dtype="int8"), new.indices(70, below=11))


def _sparse(new):
    return write(new, new.values(5000), new.indices(150, low=2000, below=2090))


def _roi(new):
    return filled(new, rows(new, count=20, height=30))


_NEW = {"in_place": False}
_EXACT = {"deterministic": True}
_FEW = replace(TINY, serial_steps=40, comparisons_per_launch=10**6)

STRATEGIES: dict[str, tuple[str, Trial]] = {
    "read_bytes": ("16-byte", trial(_bytes, TINY)),
    "read_points": ("elements", trial(VALID["gather_points"], TINY)),
    "read_extremes": ("elements", trial(FAULTY["take_extremes"])),
    "read_symbolic": ("16-byte vectors if the sizes allow", trial(VALID["take_symbolic"])),
    "push_one_position": ("16-byte", trial(VALID["set_cache"])),
    "push_distinct": ("8-byte", trial(VALID["add_distinct"], TINY)),
    "scan_cache": (SCAN, trial(cache)),
    "scan_many_blocks": (SCAN, trial(partial(rows, width=20), _FEW)),
    "scan_groups": (SCAN, trial(batched, _FEW)),
    "scan_after_copy": (f"copy, then .*{SCAN}", trial(partial(rows, width=7, count=9), **_NEW)),
    "hash_rows": (HASH, trial(rows, TINY)),
    "hash_points": (HASH, trial(_sparse, TINY)),
    "hash_groups": (HASH, trial(batched, TINY)),
    "hash_symbolic": (HASH, trial(symbolic, TINY)),
    "pull_rows": (f"last writer.*{PULL}, 16-byte", trial(_roi, TINY)),
    "pull_columns": (f"last writer.*{PULL}", trial(VALID["fill_columns"], TINY)),
    "pull_groups": (f"last writer.*{PULL}", trial(batched, TINY, **_NEW)),
    "pull_window": (f"{PULL}, 16-byte", trial(partial(window, reduction="mul"), TINY, **_NEW)),
    "pull_one_position": (PULL, trial(VALID["set_cache"], **_NEW)),
    "atomic_messages": (ATOMIC, trial(messages, replace(TINY, shared_elements=0))),
    "atomic_halves": (ATOMIC, trial(reducing("add", "float16"))),
    "atomic_odd_halves": (ATOMIC, trial(reducing("add", "bfloat16", width=5))),
    "atomic_lone_halves": (ATOMIC, trial(reducing("add", "float16", width=3))),
    "atomic_integers": ("atomics", trial(reducing("min", "int32"))),
    "swap_floats": ("compare-and-swap", trial(reducing("max", "float32"))),
    "swap_doubles": ("compare-and-swap", trial(reducing("mul", "float64"))),
    "swap_bytes": ("compare-and-swap, 4-byte", trial(reducing("min", "int8"))),
    "swap_odd_bytes": ("compare-and-swap, elements", trial(reducing("add", "uint8", width=7))),
    "sums_by_block": (SUMS, trial(FAULTY["add_many_bad"], TINY)),
    "sums_of_whole_tiles": (SUMS, trial(reducing("add", "int64", count=40, height=3), TINY)),
    "sums_of_few_bins": (SUMS, trial(partial(histogram, count=300), TINY)),
    "sums_symbolic": (SUMS, trial(lambda new: histogram(new, new.size(70)), TINY)),
    "serial_messages": (SERIAL, trial(partial(messages, dtype="float16"), TINY, **_EXACT)),
    "sort_messages": (SORT, trial(messages, **_EXACT)),
    "sort_groups": (SORT, trial(partial(batched, reduction="add"), TINY, **_EXACT)),
    "sort_past_last_word": (SORT, trial(reducing("add", "int8", width=3, height=3, count=600))),
    "sort_set": (SORT, trial(partial(rows, width=3), TINY, has_atomics=False)),
}

TRIALS = {name: each for name, (_, each) in STRATEGIES.items()}
