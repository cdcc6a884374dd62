"""`getitem` and `setitem` against NumPy, over random keys."""

import os

import numpy as np
import pytest

from regraft import ops
from tests.support import assert_same, floats, module, run, run_stock

SEEDS = range(int(os.environ.get("REGRAFT_KEY_SEEDS", "6")))
KEYS_PER_MODULE = 8


def random_item(rng, sizes, picked):
    """One item of a key for the leading `sizes`, and how many axes it takes."""
    size = sizes[0]
    match rng.choice(["int", "slice", "whole", "array", "mask"], p=[0.15, 0.3, 0.15, 0.3, 0.1]):
        case "int":
            return int(rng.integers(-size, size)), 1
        case "slice":
            start, stop = (rng.choice([None, *range(-size - 1, size + 2)]) for _ in range(2))
            return slice(start, stop, rng.choice([None, 1, 2, 3, -1, -2])), 1
        case "array":
            shape = [rng.choice([1, n, n]) for n in picked[rng.integers(len(picked) + 1) :]]
            return rng.integers(-size, size, shape).astype(rng.choice(["int32", "int64"])), 1
        case "mask":
            width = rng.integers(min(2, len(sizes)) + 1)
            return np.asarray(rng.random(sizes[:width]) < 0.6), width
    return slice(None), 1


def random_key(rng, x):
    while True:
        key, sizes = [], list(x.shape)
        picked = rng.integers(1, 4, rng.integers(1, 3))
        while sizes and rng.random() < 0.85:
            if rng.random() < 0.12:
                key.append(None)
            elif rng.random() < 0.15 and not any(item is Ellipsis for item in key):
                key.append(...)
                sizes = sizes[rng.integers(len(sizes)) :]
            else:
                item, width = random_item(rng, sizes, picked)
                key.append(item)
                sizes = sizes[width:]
        try:
            x[tuple(key)]
        except IndexError:
            continue
        return tuple(key)


def random_values(rng, shape):
    kept = shape[rng.integers(len(shape) + 1) :] if rng.random() < 0.4 else shape
    return np.asarray(rng.standard_normal([rng.choice([1, n, n, n]) for n in kept]), "float32")


@pytest.mark.parametrize("seed", SEEDS)
def test_reads_and_writes_agree_with_numpy(seed):
    rng = np.random.default_rng(seed)
    x = floats(*rng.integers(1, 5, rng.integers(1, 5)))
    keys = [random_key(rng, x) for _ in range(KEYS_PER_MODULE)]
    values = [random_values(rng, x[key].shape) for key in keys]
    arrays = [item for key in keys for item in key if isinstance(item, np.ndarray)]
    inputs = [x, *values, *(array for array in arrays if rng.random() < 0.8)]

    def body(*variables):
        passed = {id(array): var for array, var in zip(inputs, variables, strict=True)}
        results = []
        for key, value in zip(keys, values, strict=True):
            key = tuple(passed.get(id(item), item) for item in key)
            results += [ops.getitem(variables[0], key)]
            results += [ops.setitem(variables[0], key, passed[id(value)])]
        return results

    expected = []
    for key, value in zip(keys, values, strict=True):
        written = x.copy()
        written[key] = value
        expected += [np.asarray(x[key]), written]
    mod = module(body, **{f"in{at}": array for at, array in enumerate(inputs)})
    assert_same(run_stock(mod, *inputs), expected)
    assert_same(run(mod, *inputs), expected)
