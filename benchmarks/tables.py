"""The results of the workloads, and the machine that gave them."""

import os
import platform
import statistics
from collections.abc import Sequence
from importlib.metadata import version

from tvm.target import codegen

from benchmarks import contenders
from benchmarks.markdown import MISSING, duration, size, table, times
from benchmarks.race import Race
from benchmarks.workloads import MAIN


def workloads(races: Sequence[Race]) -> str:
    speedups = table(
        ["Workload", "regraft", "Best peer", *contenders.PEERS], map(_against_peers, races)
    )
    details = table(
        ["Workload", "ONNX", "torch.export", "Varying sizes", "All symbolic", "Floor", "Scratch"],
        map(_details, races),
    )
    return "\n\n".join(filter(None, [_summary(races), speedups, details]))


def _summary(races: Sequence[Race]) -> str:
    ratios = {race.name: race.ratio(race.best_peer) for race in races if race.name in MAIN}
    if not ratios or None in ratios.values():
        return ""
    mean, lowest = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
    return (
        f"Over {len(ratios)} workloads, the geometric mean is **{times(mean)}** the best peer. "
        f"The lowest is {lowest}, at {times(ratios[lowest])}."
    )


def _against_peers(race: Race) -> list[str]:
    peers = [race.left_out.get(peer) or times(race.ratio(peer)) for peer in contenders.PEERS]
    return [race.name, duration(race.ours), f"**{times(race.ratio(race.best_peer))}**", *peers]


def _details(race: Race) -> list[str]:
    onnx, static = map(race.seconds.get, contenders.ROUTES)
    reached = f"{race.floor / race.ours:.0%}" if race.ours and race.moves_rows else MISSING
    slowdowns = [
        race.left_out.get(name)
        or times(race.seconds[name] / static if static and name in race.seconds else None)
        for name in contenders.SYMBOLIC
    ]
    return [
        race.name,
        duration(onnx),
        duration(static),
        *slowdowns,
        reached,
        size(race.extra_bytes),
    ]


def setup(threads: int) -> str:
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("apache-tvm", "torch", "onnxruntime")
    )
    return (
        f"Measured by `make bench` on {os.cpu_count()} cores of a {codegen.llvm_get_system_cpu()} "
        f"CPU ({platform.system()}, {platform.machine()}), every contender on {threads} threads, "
        f"with {packages}."
    )
