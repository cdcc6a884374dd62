"""Runs PyTorch's own samples of an operator through `Model`, and compares with eager.

The samples come from the installed PyTorch. Each is also called with one element spoilt: an index
that is negative or too large, a zero, a NaN. Wherever eager raises, regraft has to raise.
A sample with symbolic sizes is called with axes of length 0 and 1, which regraft may refuse.
"""

import itertools
import warnings
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import regraft
from tests.frontends.programs import Function

# Their results are not defined, or eager itself does not check their indices.
_UNDEFINED = ("empty", "new_empty", "resize", "_unsafe", "jiterator")
OPERATORS = {
    op.full_name: op
    for op in op_db
    if not op.name.startswith(_UNDEFINED) and not op.has_nondeterministic_output
}
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass
class Findings:
    counts: Counter = field(default_factory=Counter)
    faults: list = field(default_factory=list)


def samples_of(op, dtype, most):
    """At most `most` samples, evenly spread."""
    if dtype not in op.supported_dtypes("cpu"):
        return []
    found = list(op.sample_inputs("cpu", dtype))
    count = min(most, len(found))
    return [found[(2 * at + 1) * len(found) // (2 * count)] for at in range(count)]


def error_samples_of(op):
    """Those without `out`, whose type and memory a functional program does not have."""
    found = [each.sample_input for each in op.error_inputs("cpu")] if op.error_inputs_func else []
    return [sample for sample in found if "out" not in sample.kwargs]


def _as_function(op, sample):
    """The sample as a function of its tensors, and those tensors."""
    leaves, nesting = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, rest, named = nesting.unflatten([given.get(*pair) for pair in enumerate(leaves)])
        return pytree.tree_leaves(op(first, *rest, **named))

    return function, [leaves[at].detach().clone().contiguous() for at in places]


def _with_result_written(function, tensors):
    """If `function` returns a view, one that also writes through it and returns the base."""
    first, result = tensors[0], function(*tensors)[0]
    if not first.numel() or result.untyped_storage().data_ptr() != first.data_ptr():
        return function

    def writing(x, *others):
        results = function(x := x.clone(), *others)
        before = [each.clone() for each in results]
        results[0].fill_(1)
        return [*before, x]

    return function if isinstance(_outcome(writing, tensors), Exception) else writing


def _shortened(tensors):
    """The tensors with every axis of one length cut to 0 or 1."""
    lengths = {n for x in tensors for n in x.shape if n > 1}
    for length, new in itertools.product(sorted(lengths), (0, 1)):
        cut = (x[tuple(slice(new if n == length else n) for n in x.shape)] for x in tensors)
        yield f"{new} for {length}", [x.contiguous() for x in cut]


def _spoilers(x):
    if x.dtype == torch.bool:
        return [not x.view(-1)[x.numel() // 2]]
    if x.is_floating_point():
        return [torch.nan, torch.inf, -torch.inf, 0]
    return [0, 100, *([-1, -100] if x.dtype.is_signed else [])]


def _spoilt(tensors):
    """Each way of spoiling one element."""
    for at, x in enumerate(tensors[:4]):
        for value in _spoilers(x) if x.numel() else ():
            spoilt = x.clone()
            spoilt.view(-1)[x.numel() // 2] = value
            yield f"{value} in tensor {at}", [*tensors[:at], spoilt, *tensors[at + 1 :]]


def _as_tensor(x):
    """A model without inputs returns NumPy's arrays."""
    if isinstance(x, np.ndarray) and x.dtype.name == "bfloat16":
        return torch.tensor(x.astype("float32")).bfloat16()
    return torch.as_tensor(x)


def _outcome(function, tensors):
    try:
        return [_as_tensor(x) for x in function(*map(torch.clone, tensors)) if x is not None]
    except Exception as error:
        return error


def _without_kind(x):
    """Whether an infinity that meets another gives NaN depends on the order of the arithmetic."""
    return x.where(x.isfinite(), torch.nan) if x.is_floating_point() else x


def _difference(ours, eager, has_infinity):
    if isinstance(eager, Exception):
        return None if isinstance(ours, Exception) else f"a value, where eager raises {eager!r}"
    if isinstance(ours, Exception):
        return f"raises {ours!r}"
    try:
        for got, wanted in zip(ours, eager, strict=True):
            if has_infinity:
                got, wanted = _without_kind(got), _without_kind(wanted)
            tolerance = _TOLERANCES.get(wanted.dtype, 0)
            torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    except AssertionError as error:
        return str(error)
    return None


def _exported(op, sample, is_symbolic):
    function, tensors = _as_function(op, sample)
    if tensors and not isinstance(_outcome(function, tensors), Exception):
        function = _with_result_written(function, [x.clone() for x in tensors])
    axes = tuple(dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in tensors)
    shapes = (axes,) if is_symbolic else None
    program = torch.export.export(Function(function), tuple(tensors), dynamic_shapes=shapes)
    return function, tensors, program


def _check(op, sample, is_symbolic, findings):
    try:
        function, tensors, program = _exported(op, sample, is_symbolic)
    except Exception:
        findings.counts["not exported"] += 1
        return
    try:
        model = regraft.Model(program, threads=1)
    except regraft.ModelError:
        findings.counts["refused"] += 1
        return
    findings.counts["compiled"] += 1
    for how, call in [("as given", tensors), *(_shortened if is_symbolic else _spoilt)(tensors)]:
        eager, ours = _outcome(function, call), _outcome(model, call)
        findings.counts["errors" if isinstance(eager, Exception) else "values"] += 1
        may_refuse = is_symbolic and call is not tensors and isinstance(ours, Exception)
        difference = None if may_refuse else _difference(ours, eager, "inf" in how)
        # Export may itself have changed the meaning, which regraft cannot know.
        if difference and not _difference(_outcome(program.module(), call), eager, False):
            described = f"{op.full_name}, {how}: {difference[:200]} for {sample.summary()[:300]}"
            findings.faults.append(" ".join(described.split()))


def sweep(name, dtypes, most, is_symbolic=False):
    """Checks `most` samples of each type, and all of the operator's error inputs."""
    op, findings = OPERATORS[name], Findings()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        samples = [samples_of(op, dtype, most) for dtype in dtypes]
        for sample in itertools.chain(*samples, [] if is_symbolic else error_samples_of(op)):
            _check(op, sample, is_symbolic, findings)
            if findings.counts["refused"] > most and not findings.counts["compiled"]:
                break
    return findings
