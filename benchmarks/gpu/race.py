"""One workload's contenders on the device: set up first, and timed once the machine is quiet."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import torch

from benchmarks import timing, workloads
from benchmarks.gpu import bundle, checks

# Calls are timed in a row, as in a model, so that launching one overlaps with running another.
CALLS = 10
_ROUNDS = 5
_COPIED_BYTES = 2**28

Calls = dict[str, Callable[[], object]]


class Race:
    def __init__(self, name: str) -> None:
        self.mains = {build: bundle.compiled(name, build) for build in bundle.BOUNDS}
        self.workload = workloads.make(name, bundle.plan()["scale"])
        self.is_right = checks.is_right(self.workload, list(self.mains.values()))
        self.calls: Calls = {}

    @torch.no_grad()
    def enter(self, eager_only: bool) -> None:
        """Sets up a call for each of our builds, and for each peer that gives eager's result."""
        from tvm.runtime import from_dlpack

        model = self.workload.model.to(bundle.plan()["device"])
        for build, main in self.mains.items():
            self.calls[build] = partial(main, *map(from_dlpack, self._inputs()))
        self.calls["eager"] = partial(model, *self._inputs())
        if not eager_only:
            torch.compiler.reset()
            call = partial(torch.compile(model, dynamic=False), *self._inputs())
            if checks.agrees(call(), model(*self._inputs())):
                self.calls["torch.compile"] = call

    @torch.no_grad()
    def result(self) -> dict:
        moved = self.workload.moved_bytes if self.workload.moves_rows else 0
        kernels = _kernel_seconds(self.calls["regraft"]) if torch.cuda.is_available() else {}
        return {"seconds": _seconds(self.calls), "moved_bytes": moved, "kernels": kernels}

    def _inputs(self) -> list[torch.Tensor]:
        device = bundle.plan()["device"]
        return [each.to(device, copy=True).contiguous() for each in self.workload.inputs]


def copy_bandwidth() -> float:
    """The bytes that a large copy reads and writes in a second."""
    source = torch.randint(256, [_COPIED_BYTES], dtype=torch.uint8, device=bundle.plan()["device"])
    copy = partial(torch.empty_like(source).copy_, source)
    return 2 * _COPIED_BYTES / _seconds({"copy": copy})["copy"]


def _in_a_row(call: Callable[[], object]) -> None:
    for _ in range(CALLS):
        call()
    bundle.device().sync()


def _seconds(calls: Calls) -> dict[str, float]:
    rows = {name: partial(_in_a_row, call) for name, call in calls.items()}
    return {name: time / CALLS for name, time in timing.medians(rows, _ROUNDS).items()}


def _kernel_seconds(call: Callable[[], object]) -> dict[str, float]:
    """What each kernel takes on the device in one call, the slowest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _in_a_row(call)
    seconds = Counter({x.key: x.device_time_total / CALLS / 1e6 for x in profile.key_averages()})
    return dict((+seconds).most_common())
