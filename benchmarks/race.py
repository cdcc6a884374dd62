"""One workload: build each contender, check its result, and time those that are right."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks import contenders, memory, timing, workloads
from benchmarks.contenders import Call
from benchmarks.workload import Workload


class WrongResult(Exception):
    """A contender does not give what PyTorch eager gives."""


@dataclass(frozen=True)
class Race:
    name: str
    seconds: dict[str, float]
    left_out: dict[str, str]
    """Why a contender has no time."""
    floor: float
    """The seconds that a plain copy takes, which moves as many bytes as the workload has to."""
    moves_rows: bool
    extra_bytes: int | None
    """What regraft allocates besides the result."""

    @property
    def best_peer(self) -> str | None:
        peers = [name for name in self.seconds if name in contenders.PEERS]
        return min(peers, key=self.seconds.get, default=None)

    @property
    def ours(self) -> float | None:
        """The slower of the two routes, which should end in the same kernels, or the back end."""
        routes = (self.seconds[name] for name in contenders.ROUTES if name in self.seconds)
        return max(routes, default=self.seconds.get("regraft-backend"))

    @property
    def speedup(self) -> float | None:
        return self.ratio(self.best_peer)

    def ratio(self, contender: str | None) -> float | None:
        """The contender's time over regraft's."""
        return (
            self.seconds[contender] / self.ours if self.ours and contender in self.seconds else None
        )


@torch.no_grad()
def run(name: str, names: Iterable[str], scale: float = 1, rounds: int = timing.ROUNDS) -> Race:
    print(name, file=sys.stderr)
    workload = workloads.make(name, scale)
    referee, calls, left_out = Referee(workload), {}, {}
    for contender in names:
        exactly = workload.is_exact and contender not in contenders.PEERS
        if not workload.suits(contender):
            continue
        try:
            calls[contender] = referee.checked(contenders.CONTENDERS[contender](workload), exactly)
        except Exception as error:
            if contender in contenders.ROUTES:
                raise
            left_out[contender] = "wrong" if isinstance(error, WrongResult) else "fails"
            print(f"  {contender} is left out: {error!r:.200}", file=sys.stderr)
    seconds = timing.medians(calls | {"copy": _copy(workload.moved_bytes)}, rounds)
    floor = seconds.pop("copy")
    moves_rows = workload.moves_rows and workload.moved_bytes > 0
    return Race(name, seconds, left_out, floor, moves_rows, _extra_bytes(calls, workload))


def _extra_bytes(calls: dict[str, Call], workload: Workload) -> int | None:
    call = next((calls[route] for route in contenders.ROUTES if route in calls), None)
    allocated = call and memory.allocated_by(call)
    if allocated is None or workload.donates:
        return allocated
    return max(allocated - contenders.first_output(call()).nbytes, 0)


class Referee:
    """Holds what PyTorch eager gives on one thread, where it adds in index order."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._before = [each.clone() for each in workload.inputs[: workload.donates]]
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        inputs = [*map(torch.clone, self._before), *workload.inputs[workload.donates :]]
        self._expected = torch.from_numpy(contenders.first_output(workload.function(*inputs)))
        torch.set_num_threads(threads)

    def checked(self, call: Call, exactly: bool) -> Call:
        """A peer may add in another order, so it has a tolerance. So has regraft, where it may."""
        tolerance = 0 if exactly else 1e-4 * float(self._expected.abs().max())
        for _ in range(2):
            # Or an earlier call's write would pass for this one's.
            for tensor, before in zip(self._workload.inputs, self._before, strict=False):
                tensor.copy_(before)
            actual = torch.from_numpy(contenders.first_output(call()))
            is_right = actual.shape == self._expected.shape
            if not (is_right and (actual - self._expected).abs().max() <= tolerance):
                raise WrongResult
        return call


def _copy(moved_bytes: int) -> Call:
    source, target = (torch.ones(moved_bytes // 8) for _ in range(2))
    return partial(target.copy_, source)
