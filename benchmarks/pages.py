"""Puts the results into the docs, each between its two markers."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks import tables
from benchmarks.markdown import times
from benchmarks.race import Race

ROOT = Path(__file__).parents[1]
PAGE, README = ROOT / "docs" / "performance.md", ROOT / "README.md"
CHART = PAGE.with_suffix(".svg")
_SUBJECTS = {
    "ragged": "layers of experts, bags and graphs",
    "ordering": "pipelines that sort or select",
    "models": "whole models that we wrote",
    "fused": "gathers and scatters fused with arithmetic",
    "kernels": "single gathers and scatters",
}


def rewrite(sections: Mapping[str, str], page: Path = PAGE) -> None:
    text = page.read_text()
    for name, section in sections.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, _, rest = text.partition(start)
        if end not in rest:
            raise ValueError(f"{page} has no place marked {start} ... {end}")
        text = f"{before}{start}\n{section}\n{rest[rest.index(end) :]}"
    page.write_text(text)


def rewrite_headline(group: str, races: Sequence[Race]) -> None:
    """The README repeats the table of models that others wrote, and a line for each other group."""
    is_table = group == "published"
    text = tables.headline(races) if is_table else tables.line(races, _SUBJECTS[group])
    rewrite({group: text}, README)
    if group == "kernels":
        _draw(races)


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
