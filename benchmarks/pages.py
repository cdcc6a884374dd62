"""Puts the results into docs/: each table between its two markers, and the chart beside them."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.markdown import times
from benchmarks.race import Race
from benchmarks.workloads import MAIN

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")


def rewrite(sections: Mapping[str, str], races: Sequence[Race]) -> None:
    text = PAGE.read_text()
    for name, section in sections.items():
        text = _replaced(text, name, section)
    PAGE.write_text(text)
    _draw([race for race in races if race.name in MAIN])


def _replaced(text: str, name: str, section: str) -> str:
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    text, count = re.subn(f"(?s){start}.*{end}", lambda _: f"{start}\n{section}\n{end}", text)
    if not count:
        raise ValueError(f"{PAGE} has no place marked {start} ... {end}")
    return text


def _draw(races: Sequence[Race]) -> None:
    races = sorted(races, key=lambda race: race.ratio(race.best_peer))
    ratios = [race.ratio(race.best_peer) for race in races]
    figure = Figure(figsize=(7.5, 0.3 * len(races) + 1), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([race.name for race in races], ratios, color="#2b6cb0")
    labels = [f"{times(race.ratio(race.best_peer))} {race.best_peer}" for race in races]
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.axvline(1, color="#c53030", linewidth=1)
    axes.set_xlim(0, 1.35 * max(ratios))
    axes.set_xlabel("Speed of regraft over the fastest peer of each workload")
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "regraft"}):
        figure.savefig(CHART, metadata={"Date": None})
