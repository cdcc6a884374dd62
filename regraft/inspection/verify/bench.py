"""The time of one call before and after a rewrite, on the same inputs and the same target."""

import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax
from tvm.runtime.vm import VMInstrumentReturnKind

from regraft._crashes import crash_of
from regraft.indexing.reference import Array
from regraft.inspection.rewriting import Rewriting
from regraft.inspection.text import first_line
from regraft.inspection.verify.calling import FlatModel
from regraft.inspection.verify.sources import Source
from regraft.inspection.verify.stock import stock_executable
from regraft.inspection.verify.trial import Trial
from regraft.kernels import backend_for
from regraft.testing.running import Runner
from regraft.tvm_helpers.donation import entry_name

_ROUNDS = 5
_PROFILED_SHARE, _MOST_PROFILED = 0.1, 100

Call = Callable[[], object]


@dataclass(frozen=True)
class SourceTime:
    name: str
    seconds: float | None
    reason: str | None = None
    """Why it has no time."""


@dataclass(frozen=True)
class KernelTime:
    name: str
    calls: int
    seconds: float
    """The total of its calls in one call of the model."""


@dataclass(frozen=True)
class Timing:
    seconds_before: float
    seconds_after: float
    source: SourceTime | None = None
    kernels: Sequence[KernelTime] = ()
    """The kernels of the rewritten model, the slowest first."""

    @property
    def speedup(self) -> float:
        return self.seconds_before / self.seconds_after


def measure(
    rewriting: Rewriting, trial: Trial, seconds: float, source: Source | None = None
) -> Timing:
    """Times stock TVM, the rewritten model and `source`, for about `seconds` in all."""
    compiled, inputs = rewriting.compiled(), trial.inputs
    after = FlatModel(compiled, trial.names)
    stock = _stock(rewriting, inputs)
    rewritten = after.prepared(*after.arguments(inputs))
    calls: list[Call] = [functools.partial(stock.call, *stock.arguments(inputs)), rewritten]
    own, reason = _prepared(source, trial) if source else ([], None)
    synchronous = [_synchronous(call, compiled.device) for call in calls]
    before_time, after_time, *own_time = medians([*synchronous, *own], seconds)
    theirs = SourceTime(source.name, next(iter(own_time), None), reason) if source else None
    count = min(int(_PROFILED_SHARE * seconds / after_time) + 1, _MOST_PROFILED)
    kernels = _by_kernel(compiled.machine, rewritten, compiled.device, count)
    return Timing(before_time, after_time, theirs, kernels)


def medians(calls: Sequence[Call], seconds: float) -> list[float]:
    """The median time of each call. They take turns, so that other load slows them all alike."""
    turn = seconds / _ROUNDS / len(calls)
    turns = [[_median_time(call, turn) for call in calls] for _ in range(_ROUNDS)]
    return list(map(statistics.median, zip(*turns, strict=True)))


def _prepared(source: Source, trial: Trial) -> tuple[list[Call], str | None]:
    try:
        (call := source.prepare(trial.by_name()))()
    except Exception as error:  # Each framework has classes of its own.
        return [], f"it fails on these inputs: {first_line(error)}"
    return [call], None


def _by_kernel(
    machine: relax.VirtualMachine, call: Call, device: tvm.runtime.Device, count: int
) -> list[KernelTime]:
    """The median over `count` calls of each kernel's time. The VM's built-ins are left out."""
    runs: list[dict[str, list[float]]] = []
    starts: list[float] = []
    wait = (lambda: None) if device == tvm.cpu() else device.sync

    def instrument(function: Any, name: str, is_before: bool, *_: Any) -> VMInstrumentReturnKind:
        wait()
        if is_before:
            starts.append(time.perf_counter())
        else:
            runs[-1][str(name)].append(time.perf_counter() - starts.pop())
        return VMInstrumentReturnKind.NO_OP

    call()
    machine.set_instrument(instrument)
    for _ in range(count):
        runs.append(defaultdict(list))
        call()
    kernels = [
        KernelTime(name, len(times), statistics.median(sum(run[name]) for run in runs))
        for name, times in runs[0].items()
        if not name.startswith("vm.builtin.")
    ]
    return sorted(kernels, key=lambda each: -each.seconds)


def _stock(rewriting: Rewriting, inputs: Sequence[Array]) -> Runner:
    """The module as it was, through TVM's own fusing pipeline."""
    mod, target = rewriting.before, rewriting.target
    try:
        executable = stock_executable(mod, target)
    except Exception as error:
        raise ValueError(
            f"stock TVM cannot compile this model, so it has no time: {first_line(error)}"
        ) from error
    program = Runner(executable, entry_name(mod), backend_for(target).device())
    # Some of TVM's indexed operators read out of bounds on valid inputs.
    if program.device == tvm.cpu() and crash_of(functools.partial(program.run, inputs)):
        raise ValueError("stock TVM crashes on this model, so it has no time")
    return program


def _synchronous(call: Call, device: tvm.runtime.Device) -> Call:
    call()  # The first call allocates, and starts the threads.
    return call if device == tvm.cpu() else lambda: (call(), device.sync())


def _median_time(call: Call, duration: float) -> float:
    times: list[float] = []
    end = time.perf_counter() + duration
    while (start := time.perf_counter()) < end or not times:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
