"""regraft's own rules and named patterns, as far as the search reaches them."""

import functools
import warnings

import numpy as np
import pytest
from tvm.relax import op as R

import regraft
from regraft import ops, patterns
from regraft.graph.build import apply
from regraft.matcher import build, op, require
from regraft.rewrites.journal import recording
from regraft.rewrites.rules import NEED_FINITE_VALUES, RULES
from regraft.testing import verify
from regraft.testing.soundness.relax.operators import Relax
from tests.fuzz.generator import for_each_program
from tests.fuzz.translation import to_relax
from tests.support import const, module

pytestmark = pytest.mark.slow

# These match only a size that depends on data, a lifted sort, or large or fused dense work.
OUT_OF_REACH = {
    *("fill_under_mask", "write_by_permutation", "compute_once", "store_as_computed"),
    *("group_scatter", "group_for_order", "read_at_row", "order_indices", "skip_missing_rows"),
    *("store_shared_reduction", "split_reduction", "sample_channels_last", "store_together"),
    "fill_then_write",
}


def logarithm(x, base):
    return R.astype(R.log(R.astype(x, "float64")) / R.log(const(base, "float64")), "float32")


EXAMPLES = {
    "join_in_groups": [module(lambda x, y: R.concat([x, y] * 9, 1), x=(2, 3), y=(2, 1))],
    "lift_exp2": [module(lambda x: R.power(const(2, "float32"), x), x=(2, 3))],
    "lift_logarithm": [module(functools.partial(logarithm, base=n), x=(2, 3)) for n in (2, 10)],
}


@functools.cache
def fuzzed():
    """For each rule, the smallest of some random programs in which it fires."""
    found = {name: [] for name in RULES}

    def visit(program):
        mod = to_relax(program)
        try:
            if {"fence", "nested", "call"} & set(Relax().runnable(mod).operators):
                return
        except ValueError:  # It takes a tuple or a shape.
            return
        with recording() as journal, warnings.catch_warnings(action="ignore"):
            regraft.Lower("llvm", assume_finite=True)(mod)
        for name in journal.fired.keys() & found.keys():
            found[name].append((len(str(program)), mod))

    for_each_program(visit, 1200, seed=0, paths=("pipeline",))
    return {
        name: [mod for _, mod in sorted(each, key=lambda pair: pair[0])[:8]]
        for name, each in found.items()
    }


@pytest.mark.parametrize("name", RULES)
def test_a_built_in_rule_is_not_refuted(name):
    assume = ["finite"] * (name in NEED_FINITE_VALUES)
    verdict = verify(
        RULES[name], assume=assume, examples=EXAMPLES.get(name) or fuzzed()[name], effort=0.3
    )
    print(verdict)
    assert not verdict.counterexample, str(verdict)
    assert verdict.passed or name in OUT_OF_REACH, str(verdict)


def fused(operator):
    """A rule's body that builds one operator from the captures, as the pattern says it may."""

    def rewrite(root, **parts):
        require(root.op != operator, "it is one operator already")
        tensors = [parts[name] for name in ("x", "weight", "bias") if name in parts]
        attrs = {"axes": -1, "epsilon": parts["epsilon"]} if "epsilon" in parts else {}
        return getattr(build.nn, operator.removeprefix("nn."))(*tensors, **attrs)

    return rewrite


def rotated(x, cos, sin):
    half = x.shape[-1] // 2
    require(isinstance(half, int) and half, "it is symbolic or empty")
    signs = np.repeat([-1.0, 1.0], half)
    turned = build.take(x, build.const(np.roll(np.arange(2 * half), half)), -1)
    require("float" in x.dtype, "it has no sign")
    return build.add(build.multiply(x, cos), build.multiply(build.multiply(turned, signs), sin))


def repeated(root, x, repeats, axis):
    require(root.op != "repeat" and isinstance(repeats, int) and repeats, "it is no such repeat")
    return build.repeat(x, repeats, axis)


def attended(query, key, value, scale, mask):
    last = list(range(key.rank))
    last[-2:] = last[:-3:-1]
    scores = build.multiply(build.matmul(query, build.permute_dims(key, last)), scale)
    weights = build.exp(build.nn.log_softmax(build.add(scores, mask) if mask else scores))
    return build.matmul(weights, value)


def indexed(root, data, key, values=None, reduction="update"):
    """`data[key]`, or a write there, which no longer matches since it is in plain Relax."""
    require(0 not in (*data.shape, *root.shape), "it is empty")
    require(all(isinstance(size, int) for size in data.shape), "it is symbolic")
    positions = [each for each in key if not isinstance(each, slice)]

    def make(data, values, *tensors):
        spare = iter(tensors)
        items = tuple(each if isinstance(each, slice) else next(spare) for each in key)
        if values is None:
            return ops.getitem(data, items)
        return ops.setitem(data, items, values, reduction)

    return build.reshape(apply(make, data, values, *positions), root.shape)


def by_key(root):
    move = patterns.indexing(root)
    return indexed(root, move.data, move.key, move.values, move.reduction)


def cached(root, cache, positions, values, axis):
    return indexed(root, cache, (*[slice(None)] * axis, positions), values)


def assigned(root, data, key, values):
    return indexed(root, data, key, values)


def picked(root, data, indices):
    return build.reshape(build.gather_nd(data, indices), root.shape)


NAMED = {
    **{
        name: (getattr(patterns, name)(), fused(f"nn.{name}"))
        for name in ("silu", "gelu", "gelu_tanh", "rms_norm", "layer_norm")
    },
    "rotary": (patterns.rotary(), rotated),
    "repeated_heads": (patterns.repeated_heads(), repeated),
    "attention": (patterns.attention(), attended),
    "cache_write": (patterns.cache_write(), cached),
    "slice_assignment": (patterns.slice_assignment(), assigned),
    "point_gather": (patterns.point_gather(), picked),
    "indexing": (op.gather | op.scatter, by_key),
}


@pytest.mark.parametrize("name", NAMED)
def test_a_named_pattern_computes_what_it_says(name):
    pattern, meaning = NAMED[name]
    verdict = verify(regraft.rule(pattern)(meaning), assume="in_range", name=name)
    print(verdict)
    assert verdict.passed, str(verdict)
