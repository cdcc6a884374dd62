"""Kernels for LLVM targets.

A small job is one plain loop nest. A large one gets the strategy that `build` picks. If
sizes are symbolic the kernel holds both, and chooses when it is called.
"""

from tvm.target import Target

from regraft.indexing.dependence import colliding_loops
from regraft.indexing.operations import Operation
from regraft.kernels.addressing import Signature
from regraft.kernels.cpu import checks
from regraft.kernels.cpu.direct import Direct, Watch
from regraft.kernels.cpu.job import Job, as_scatter
from regraft.kernels.cpu.machine import Machine, with_support
from regraft.kernels.cpu.memory import StackCode
from regraft.kernels.cpu.sweep import Sweep
from regraft.kernels.cpu.tiles import Tiles
from regraft.kernels.settings import Kernel, Settings


def build(
    operation: Operation, target: Target, settings: Settings, machine: Machine | None = None
) -> Kernel:
    signature, code = Signature(operation, settings, any_alignment=True), StackCode()
    scatter, scope = as_scatter(operation), signature.scope
    guards = checks.strict_guards(scatter) if settings.bounds == "error" else []
    checked = checks.once_checked(scatter) if guards else scatter
    job = Job(
        checked, colliding_loops(scatter), scope, machine or Machine.of(target), settings.in_place
    )
    one_pass = _one_pass_strategy(job)

    # A new result is thrown away after an error, so its indices can be checked along the way.
    watch = None
    if guards and (job.in_place or one_pass or checks.window_guards(scatter)):
        checks.check_first(code, scope, scatter, job.machine)
    elif guards:
        watch = Watch(guards, checks.Alarm.new(code))

    chosen = []
    for is_large in code.either(job.cost >= job.machine.worth_threads):
        chosen.append(one_pass if is_large and one_pass else Direct(job, is_large, watch))
        chosen[-1].emit(code)
    if watch:
        checks.report(code, scope, scatter, watch.alarm)
    function = signature.function(with_support(code.finish()))
    return Kernel(function, "; if small: ".join(map(str, chosen)))


def _one_pass_strategy(job: Job) -> Sweep | Tiles | None:
    """A way to write the base and the updates together, if the job has both and allows it."""
    return (Sweep.of(job) or Tiles.of(job)) if job.starts_from_base else None
