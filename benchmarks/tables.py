"""The results of the workloads, and the machine that gave them."""

import os
import platform
import statistics
from collections.abc import Collection, Sequence
from importlib.metadata import version

from tvm.target import codegen

from benchmarks import contenders
from benchmarks.markdown import MISSING, duration, size, table, times
from benchmarks.race import Race

_RELATIVE = {
    "regraft-varying": "Varying sizes",
    "regraft-symbolic": "All symbolic",
    "regraft-model": "`Model`",
    "regraft-backend": "Back end",
}


def results(races: Sequence[Race], counted: Collection[str], noun: str) -> str:
    """The mean over the `counted` races, a table against the peers, and one of details."""
    peers = [peer for peer in contenders.PEERS if any(peer in race.seconds for race in races)]
    others = [name for name in _RELATIVE if any(name in race.seconds for race in races)]
    has_floor = any(race.moves_rows for race in races)
    speedups = table(
        [noun.title(), "regraft", "Best peer", *peers], (_against(race, peers) for race in races)
    )
    header = [noun.title(), "ONNX", "torch.export", *map(_RELATIVE.get, others), "Scratch"]
    details = table(
        [*header, *["Copy"] * has_floor], (_details(race, others, has_floor) for race in races)
    )
    summary = _summary([race for race in races if race.name in counted], noun)
    return "\n\n".join(filter(None, [summary, speedups, details]))


def mean_speedup(races: Sequence[Race]) -> float:
    return statistics.geometric_mean(race.speedup for race in races)


def _summary(races: Sequence[Race], noun: str) -> str:
    if not races or not all(race.speedup for race in races):
        return ""
    lowest = min(races, key=lambda race: race.speedup)
    return (
        f"Over {len(races)} {noun}s, the geometric mean is **{times(mean_speedup(races))}** the "
        f"best peer. The lowest is {lowest.name}, at {times(lowest.speedup)}."
    )


def headline(races: Sequence[Race]) -> str:
    peers = [peer for peer in contenders.PEERS if any(peer in race.seconds for race in races)]
    rows = (_against(race, peers) for race in races)
    return f"{_summary(races, 'model')}\n\n{table(['Model', 'regraft', 'Best peer', *peers], rows)}"


def line(races: Sequence[Race], subject: str) -> str:
    lowest = min(races, key=lambda race: race.speedup)
    mean = f"**{times(mean_speedup(races))}** over {len(races)} {subject}"
    return f"- {mean}. The lowest is {lowest.name}, at {times(lowest.speedup)}."


def _against(race: Race, peers: Sequence[str]) -> list[str]:
    ratios = [race.left_out.get(peer) or times(race.ratio(peer)) for peer in peers]
    return [race.name, duration(race.ours), f"**{times(race.speedup)}**", *ratios]


def _details(race: Race, others: Sequence[str], has_floor: bool) -> list[str]:
    onnx, static = map(race.seconds.get, contenders.ROUTES)
    relative = [
        race.left_out.get(name)
        or times(race.seconds[name] / static if static and name in race.seconds else None)
        for name in others
    ]
    copy = times(race.ours / race.floor) if race.ours and race.moves_rows else MISSING
    cells = [race.name, duration(onnx), duration(static), *relative, size(race.extra_bytes)]
    return [*cells, *[copy] * has_floor]


def setup(threads: int) -> str:
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("apache-tvm", "torch", "onnxruntime")
    )
    return (
        f"Measured by `make bench` on {os.cpu_count()} cores ({codegen.llvm_get_system_cpu()}, "
        f"{platform.system()}, {platform.machine()}), every contender on {threads} threads, "
        f"with {packages}."
    )
