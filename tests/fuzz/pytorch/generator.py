"""Writes the random program that a seed stands for."""

import math
import random
from contextlib import suppress
from dataclasses import replace

from tests.fuzz.pytorch import layers, ordering, ragged, steps
from tests.fuzz.pytorch.draft import Draft, Unfit
from tests.fuzz.pytorch.program import Program, Settings, names_in
from tests.fuzz.pytorch.shrinking import pruned

ROUTES = {"export": 14, "onnx": 1, "legacy_onnx": 2, "torch.compile": 1, "gradients": 2}
# ONNX has none of these.
_NOT_ONNX = ("stable=True", "kthvalue", "median", "unique", "segment_reduce", "cumm", "cumprod")
# Their exports have a `ReduceMax`, which keeps a NaN that eager passes over.
_NOT_ONNX_WITH_NANS = ("logcumsumexp", "mode='max'")
# The legacy exporter refuses these, and some writes in place.
_NOT_LEGACY = (
    *("_(", ".mT", "rms_norm", "enable_gqa=True"),
    *("padding_idx", "include_self", "logcumsumexp"),
)
# The OpenCL device of the tests has no halves.
_NOT_OPENCL = ("float16",)
_MOST_ELEMENTS = 2**22
_STEPS = {
    steps.unary: 4,
    steps.binary: 4,
    steps.select: 1,
    steps.cast: 1,
    steps.integers: 1,
    steps.view: 6,
    steps.join: 3,
    steps.reduce: 3,
    steps.normalise: 2,
    steps.read: 3,
    steps.lookup: 1,
    steps.write: 2,
    steps.update: 1,
    ordering.sort: 2,
    ordering.select: 1,
    ordering.compact: 1,
    ragged.bag: 1,
    ragged.segments: 1,
    ragged.aggregate: 2,
    ragged.by_group: 1,
    ragged.neighbours: 1,
    ragged.scan: 2,
    layers.linear: 3,
    layers.product: 3,
    layers.convolution: 3,
    layers.pool: 2,
    layers.attention: 1,
}


def _weighted(rng, shares):
    return rng.choices(list(shares), list(shares.values()))[0]


def _settings(rng, routes):
    route = _weighted(rng, {each: ROUTES[each] for each in routes})
    # The legacy exporter traces, and so takes some sizes for constants without saying so.
    symbols = None if route == "legacy_onnx" else rng.choice([None, None, None, "named", "auto"])
    calls = [{"n": rng.choice([19, 21, 37]), "m": rng.choice([11, 13, 23])}] * 2
    if symbols:
        lengths = (0, 1, 1, 2, 3, 8, 16, 17, 32, 64, 65, 130)
        # Dynamo would compile again for most other sizes.
        count = 1 if route in ("torch.compile", "gradients") else 5
        calls += [{symbol: rng.choice(lengths) for symbol in "nm"} for _ in range(count)]
    return Settings(
        route=route,
        way=_weighted(rng, {"model": 5, "cache": 2, "library": 1, "compile": 2, "opencl": 1}),
        target=_weighted(rng, {"host": 3, "haswell": 1, "generic": 1}),
        threads=rng.choice([1, 1, 2]),
        bounds=rng.choice(["error", "error", "drop"]),
        assume_finite=rng.random() < 0.3,
        grouped=rng.random() < 0.6,
        symbols=symbols,
        calls=tuple(calls),
    )


def _is_small(draft, sizes):
    """With four symbolic axes, eager alone would run out of time or of memory."""
    sizes = sizes | {None: max(sizes.values())}
    shapes = (x.shape for x in (*draft.tensors, *draft.values))
    return all(math.prod(sizes.get(n, n) for n in shape) <= _MOST_ELEMENTS for shape in shapes)


def on_gpu(program):
    """`program` as a `Model` on this machine's GPU."""
    way = "library" if program.settings.way == "library" else "model"
    return replace(program, settings=replace(program.settings, target="gpu", way=way))


def generate(seed, routes=tuple(ROUTES)):
    rng = random.Random(seed)
    settings = _settings(rng, routes)
    is_onnx = "onnx" in settings.route
    dtypes = {"float32": 14, "float16": 2, "bfloat16": 0 if is_onnx else 2, "float64": 1}
    dtypes = {"float32": 1} if settings.way == "opencl" else dtypes
    may_mutate = not is_onnx and settings.way in ("model", "cache", "library")
    may_mutate &= settings.route != "gradients"
    draft, count = Draft(rng, settings, _weighted(rng, dtypes), may_mutate), rng.randint(4, 12)
    while len(draft.steps) < count:
        before = len(draft.steps), len(draft.values), len(draft.tensors)
        with suppress(Unfit):
            _weighted(rng, _STEPS)(draft)
        new = str([draft.steps[before[0] :], [x.dtype for x in draft.tensors[before[2] :]]])
        refused = _NOT_ONNX * is_onnx + _NOT_LEGACY * (settings.route == "legacy_onnx")
        refused += _NOT_OPENCL * (settings.way == "opencl")
        refused += _NOT_ONNX_WITH_NANS * (is_onnx and draft.has_specials)
        if any(each in new for each in refused):
            del draft.steps[before[0] :], draft.values[before[1] :]
    used = {name for _, expression in draft.steps for name in names_in(expression)}
    results = [name for name, _ in draft.steps if name not in used or rng.random() < 0.1]
    program = pruned(Program(settings, tuple(draft.tensors), tuple(draft.steps), tuple(results)))
    calls = [sizes for sizes in settings.calls[2:] if _is_small(draft, sizes)]
    if draft.has_specials and "attention" in str(program.steps):
        # Over no keys, eager gives NaN throughout if any query has one.
        calls = [sizes for sizes in calls if all(sizes.values())]
    settings = replace(settings, calls=(*settings.calls[:2], *calls))
    program = replace(program, settings=settings)
    if settings.is_traced or rng.random() < 0.7:
        return program
    donate = tuple(x.name for x in program.inputs if x.below is None and rng.random() < 0.6)
    return replace(program, settings=replace(settings, donate=donate))
