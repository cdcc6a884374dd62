"""The ways from a module to an executable, and the check of one program against the oracle."""

import ast
import difflib
import functools
import itertools
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.target import Target

import regraft
from regraft.kernels.cpu.machine import Machine
from regraft.kernels.targets import resolve_target
from regraft.rewrites.journal import recording
from regraft.tvm_helpers.donation import UnusedDonationWarning
from regraft.tvm_helpers.expressions import parts_of
from tests.fuzz import oracle
from tests.fuzz.grouping import always_grouping
from tests.fuzz.translation import NOTED, to_relax
from tests.kernels.ascend import support as ascend
from tests.kernels.cpu.harness import EAGER, on_threads
from tests.kernels.gpu import pocl
from tests.support import compile_stock, to_numpy


class Mismatch(AssertionError):
    """The first line says what kind, and the rest gives the values."""


@functools.cache
def _target(name, optimise):
    target = resolve_target(name)
    return target if optimise else Target({**target.export(), "opt-level": 0})


def _options(settings):
    return {
        "bounds": "drop" if settings.drop else None,
        "assume_finite": settings.finite,
        "distinct": settings.distinct,
        "deterministic": settings.deterministic,
    }


@contextmanager
def _simplified(mod, settings):
    simplify = regraft.Simplify(assume_finite=settings.finite)
    once = _well_formed(simplify(mod))
    yield compile_stock(once, _target("cpu", settings.optimise))
    with recording():
        twice = simplify(once)
    if not tvm_ffi.structural_equal(once, twice):
        changes = difflib.unified_diff(*(str(each).splitlines() for each in (once, twice)), n=1)
        raise Mismatch("\n".join(["a second Simplify changes the module", *changes]))


def _well_formed(mod):
    if not relax.analysis.check_well_formed(mod):
        raise Mismatch(f"the module is not well formed\n{mod}")
    return mod


@contextmanager
def _through_pipeline(mod, settings):
    target = _target("cpu", settings.optimise)
    yield regraft.compile(mod, target, donate=settings.donate, **_options(settings))


@contextmanager
def _saved(fuses, mod, settings):
    target = _target("cpu", settings.optimise)
    mod = regraft.UseInPlace(settings.donate)(regraft.Lower(target, **_options(settings))(mod))
    mod = _well_formed(tvm.ir.load_json(tvm.ir.save_json(mod)))
    if settings.cse:
        mod = relax.transform.EliminateCommonSubexpr()(mod)
    pipeline = relax.get_default_pipeline(target) if fuses else "default"
    yield compile_stock(mod, target, relax_pipeline=pipeline)


@contextmanager
def _on_opencl(mod, settings):
    yield pocl.compile(mod, donate=settings.donate, **_options(settings))


@contextmanager
def _on_cuda(mod, settings):
    yield regraft.compile(mod, "gpu", donate=settings.donate, **_options(settings))


@contextmanager
def _on_npu(mod, settings):
    target = _target("npu", settings.optimise)
    with ascend.audited():
        yield regraft.compile(mod, target, donate=settings.donate, **_options(settings))


PATHS = {
    "simplify": _simplified,
    "pipeline": _through_pipeline,
    "saved": functools.partial(_saved, False),
    "saved_fused": functools.partial(_saved, True),
    "opencl": _on_opencl,
    "cuda": _on_cuda,
    "npu": _on_npu,
}
"""Each gives an executable, and may check more once its results have been found right."""


def _compare(what, got, expected, settings):
    if isinstance(expected, list | tuple):
        if len(got) != len(expected):
            raise Mismatch(f"{what}\ngot {len(got)} tensors, expected {len(expected)}")
        for pair in zip(got, expected, strict=True):
            _compare(what, *pair, settings)
    elif not oracle.has_same_bits(
        np.asarray(got), np.asarray(expected), signed_zeros=not settings.finite
    ):
        raise Mismatch(f"{what}\ngot\n{got!r}\nexpected\n{expected!r}")


def _depends_on_a_stray(program, call):
    """Work whose result nobody uses may be removed, and its bad index with it."""
    clamped = oracle.evaluate(program, clamps=True)[call.number]
    try:
        _compare("", clamped.names["result"], call.names["result"], program.settings)
    except Mismatch:
        return True
    return False


def _result_of(main, tensors, program, call):
    """None if the call reports an index that is out of range, as it may and sometimes must."""
    may_raise = program.settings.strays and call.has_strayed
    NOTED.clear()
    try:
        result = main(*tensors)
    except IndexError:
        if may_raise:
            return None
        raise
    if may_raise and _depends_on_a_stray(program, call):
        raise Mismatch(f"an index out of range is not reported\nin call {call.number}")
    _compare("an impure call sees a wrong value", NOTED, call.noted, program.settings)
    return result


def _run(executable, program):
    """Results are read only after the last call, which must not have touched them."""
    settings, calls, results, kept = program.settings, oracle.evaluate(program), [], []
    device = tvm.cuda() if settings.path == "cuda" else tvm.cpu()
    main = relax.VirtualMachine(executable, device)["main"]
    for call in [*calls, calls[0]]:
        arrays = {name: np.array(call.names[name]) for name in program.parameter_names}
        tensors = {name: tvm.runtime.tensor(array, device) for name, array in arrays.items()}
        if (result := _result_of(main, tensors.values(), program, call)) is not None:
            results.append((call, result))
        for name in arrays.keys() - settings.donate:
            what = f"an input that was not donated has changed\n{name}"
            _compare(what, tensors[name].numpy(), arrays[name], settings)
            kept.append(tensors[name])
    for number, (call, result) in enumerate(results):
        what = f"wrong result\nin call {number}"
        _compare(what, to_numpy(result), call.names["result"], settings)
    if settings.path == "pipeline" or (settings.path.startswith("saved") and not settings.cse):
        _require_separate([*kept, *(result for _, result in results)])


def _require_separate(nested):
    arrays = [np.from_dlpack(each) for each in _tensors_in(nested)]
    if any(itertools.starmap(np.shares_memory, itertools.combinations(arrays, 2))):
        raise Mismatch("a result shares memory")


def _tensors_in(item):
    return [item] if hasattr(item, "numpy") else [x for part in item for x in _tensors_in(part)]


def _compare_with_report(mod, executable, program):
    """The writes that `explain` calls in place, and no others, are run in place."""
    settings, ran = program.settings, Counter()
    target = _target("cpu", settings.optimise)
    with recording():
        report = regraft.explain(mod, target, donate=settings.donate, **_options(settings))
    kernels = [each for each in report.operations if each.kernel]
    runs = _calls_by_function(mod)
    said = Counter(x.in_place is True for x in kernels for _ in range(runs[x.function] or 1))
    # These are reported as copying, whatever their own kernels do.
    if any("rearranged copy" in (each.copy_reason or "") for each in kernels):
        return

    def count(function, name, is_before, *_):
        if is_before and name.startswith(("regraft_scatter", "regraft_gather")):
            ran["in_place" in name] += 1
        return 0

    vm, call = relax.VirtualMachine(executable, tvm.cpu()), oracle.evaluate(program)[0]
    vm.set_instrument(count)
    if not call.has_strayed:
        vm["main"](*(tvm.runtime.tensor(np.array(call.names[x])) for x in program.parameter_names))
        # TVM may fold a kernel that is not in place, and only one arm of an `if` runs.
        if not ran <= said or (ran[True] != said[True] and not _has_branch(program)):
            raise Mismatch(f"the executable differs from the report\nit runs {ran}\n{report}")


def _calls_by_function(mod):
    """Equal functions are one in a module, and so in a report, but each call runs."""
    callees = (call.op for call in parts_of(mod["main"], relax.Call))
    return Counter(each.name_hint for each in callees if isinstance(each, relax.GlobalVar))


def _has_branch(program):
    return any(isinstance(statement, ast.If) for statement in program.body)


def _pass_context(program):
    """Under TVM's own pipelines, storage that one arm of an `if` allocates is reused after it."""
    is_stock = program.settings.path in ("simplify", "saved", "saved_fused")
    disabled = ["StaticPlanBlockMemory"] if _has_branch(program) and is_stock else []
    return tvm.transform.PassContext(disabled_pass=disabled)


def check(program):
    """Raise unless `program`, compiled as its settings say, does what it does in NumPy."""
    settings = program.settings
    with (
        warnings.catch_warnings(action="error", category=UserWarning),
        warnings.catch_warnings(action="ignore", category=UnusedDonationWarning),
        _pass_context(program),
        always_grouping(settings.grouped),
        mock.patch.object(Machine, "of", lambda _: EAGER) if settings.eager else nullcontext(),
        PATHS[settings.path](mod := to_relax(program), settings) as executable,
    ):
        if settings.eager:
            on_threads(3, lambda: _run(executable, program))
        else:
            _run(executable, program)
        if settings.path == "pipeline":
            _compare_with_report(mod, executable, program)
