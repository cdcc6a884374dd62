"""Each operator alone, through `regraft.Model`, beside PyTorch eager. The slowest come first."""

import argparse
import inspect
import os
import statistics
import sys
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import contenders, timing
from benchmarks.markdown import duration, table, times
from benchmarks.operator_cases import CASES, FAMILIES, INPUTS, WEIGHTS
from benchmarks.workload import Workload

_SLOWEST = 10
# There are so many operators that each gets only a part of the usual turns.
_FEWER_ROUNDS = 3


class Result(NamedTuple):
    name: str
    eager: float
    ours: float

    @property
    def speedup(self) -> float:
        return self.eager / self.ours


def workload_of(name: str) -> Workload:
    torch.manual_seed(0)
    tensors = {each: INPUTS[each]() for each in inspect.signature(CASES[name]).parameters}
    given = [each for each in tensors if each not in WEIGHTS]

    def operator(*inputs: Tensor) -> Tensor:
        return CASES[name](**tensors | dict(zip(given, inputs, strict=True)))

    return Workload(operator, tuple(tensors[each] for each in given))


def measured(name: str, rounds: int) -> Result:
    workload = workload_of(name)
    calls = {"eager": contenders.eager(workload), "ours": contenders.regraft_model(workload)}
    got, expected = (_as_list(calls[each]()) for each in ("ours", "eager"))
    rtol = 2e-2 if expected[0].element_size() == 2 else 1e-3
    torch.testing.assert_close(
        got, expected, rtol=rtol, atol=1e-3, msg=lambda why: f"{name}: {why}"
    )
    result = Result(name, **timing.medians(calls, rounds))
    print(*_row(result), file=sys.stderr, flush=True)
    return result


def _as_list(result: object) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def _ranked(names: Collection[str], rounds: int) -> list[Result]:
    """Among so many, the lowest are mostly the unluckiest. A longer run replaces their figure."""
    results = {name: measured(name, max(rounds // _FEWER_ROUNDS, 1)) for name in names}
    settled: set[str] = set()
    while True:
        ranking = sorted(results.values(), key=lambda each: each.speedup)
        if not (doubtful := [x.name for x in ranking[:_SLOWEST] if x.name not in settled]):
            return ranking
        results |= {name: measured(name, rounds) for name in doubtful}
        settled.update(doubtful)


def table_of(rounds: int, names: Collection[str] = CASES) -> str:
    results = _ranked(names, rounds)
    families = {title: [x for x in results if x.name in cases] for title, cases in FAMILIES.items()}
    summary = table(
        ["Family", "Operators", "Geometric mean", "Lowest", "Highest"],
        (_summary(*each) for each in (families | {"**All**": results}).items() if each[1]),
    )
    slowest = table(["Slowest", "regraft", "Eager", "Speed"], map(_row, results[:_SLOWEST]))
    return f"{summary}\n\n{slowest}"


def _summary(title: str, results: list[Result]) -> list[str]:
    speedups = [each.speedup for each in results]
    figures = statistics.geometric_mean(speedups), min(speedups), max(speedups)
    return [title, str(len(results)), *map(times, figures)]


def _row(result: Result) -> list[str]:
    return [result.name, duration(result.ours), duration(result.eager), times(result.speedup)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in CASES]:
        parser.error(f"no operator is called {unknown[0]!r}; there are: {', '.join(CASES)}")
    contenders.use_threads(options.threads)
    print(table_of(timing.ROUNDS, options.names or CASES))


if __name__ == "__main__":
    main()
