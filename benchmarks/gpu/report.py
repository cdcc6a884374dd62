"""The tables for a bundle's results.json. Run this on that file to put them into docs/gpu.md."""

import json
import statistics
import sys
from pathlib import Path

from benchmarks import workloads
from benchmarks.gpu.bundle import BOUNDS
from benchmarks.markdown import duration, table, times

_GROUPS = {
    "Single gathers and scatters": workloads.MAIN | workloads.VARIANTS,
    "Fused with arithmetic": workloads.FUSED,
    "Sorting and selecting": workloads.ORDERING,
    "Experts, bags and graphs": workloads.RAGGED | workloads.RAGGED_VARIANTS,
    "Models that we wrote": workloads.MODELS,
    "Models that others wrote": workloads.PUBLISHED,
}
_HEADER = ("regraft", "eager", "torch.compile", "Faster by", "Unchecked", "Share of a copy")


def text(results: dict) -> str:
    setup = (
        f"{results['device']}, PyTorch {results['torch']}, scale {results['scale']:g}. "
        f"A copy moves {results['bandwidth'] / 1e9:,.0f} GB/s."
    )
    groups = {
        title: {name: results["races"][name] for name in members if name in results["races"]}
        for title, members in _GROUPS.items()
    }
    tables = (_table(title, x, results["bandwidth"]) for title, x in groups.items() if x)
    return "\n\n".join([setup, *tables])


def _table(title: str, races: dict[str, dict], bandwidth: float) -> str:
    rows = [[name, *_cells(race, bandwidth)] for name, race in races.items()]
    means = (
        statistics.geometric_mean(_ratio(x, build) for x in races.values()) for build in BOUNDS
    )
    last = ["Geometric mean", "", "", "", *map(times, means), ""]
    return table([title, *_HEADER], [*rows, last])


def _cells(race: dict, bandwidth: float) -> list[str]:
    seconds, moved = race["seconds"], race["moved_bytes"]
    return [
        *(duration(seconds.get(name)) for name in _HEADER[:3]),
        *(times(_ratio(race, build)) for build in BOUNDS),
        f"{moved / seconds['unchecked'] / bandwidth:.0%}" if moved else "",
    ]


def _ratio(race: dict, build: str) -> float:
    """The fastest peer's time over that of one of our builds."""
    seconds = race["seconds"]
    return min(time for name, time in seconds.items() if name not in BOUNDS) / seconds[build]


if __name__ == "__main__":
    from benchmarks import pages

    results = json.loads(Path(sys.argv[1]).read_text())
    pages.rewrite({"gpu": text(results)}, pages.PAGE.with_name("gpu.md"))
