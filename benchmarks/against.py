"""This checkout against another, on the other's workloads: python -m benchmarks.against FOLDER

Each checkout runs in a process of its own, and the two take turns.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

_ROUNDS = 11
_calls = {}


def _start(folder: str) -> None:
    sys.path.insert(0, folder)
    sys.modules.pop("benchmarks", None)
    import torch

    import regraft
    from benchmarks import contenders

    assert regraft.__file__.startswith(folder) and contenders.__file__.startswith(folder)
    contenders.use_threads(len(os.sched_getaffinity(0)))
    torch.set_grad_enabled(False)


def _names() -> list[str]:
    from benchmarks import workloads

    return list(workloads.WORKLOADS)


def _build(name: str) -> None:
    from benchmarks import contenders, workloads

    _calls.clear()
    _calls[name] = contenders.regraft_from_torch(workloads.make(name))


def _turn(name: str) -> float:
    from benchmarks import timing

    seconds = timing.medians(_calls, 1)[name]
    timing._wait_until_idle()  # The other process cannot see these threads spin.
    return seconds


def _process(stack: ExitStack, package: Path, benchmarks: Path) -> ProcessPoolExecutor:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    for each in (package / "regraft", benchmarks / "benchmarks"):
        (folder / each.name).symlink_to(each)
    context = multiprocessing.get_context("spawn")
    return stack.enter_context(ProcessPoolExecutor(1, context, _start, (str(folder),)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.against", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME")
    options = parser.parse_args()
    other, ratios = options.folder.resolve(), []
    with ExitStack() as stack:
        both = [_process(stack, each, other) for each in (Path(__file__).parents[1], other)]
        for name in options.names or both[1].submit(_names).result():
            for built in [each.submit(_build, name) for each in both]:
                built.result()
            turns = [[each.submit(_turn, name).result() for each in both] for _ in range(_ROUNDS)]
            ratios.append(statistics.median(theirs / ours for ours, theirs in turns))
            print(f"{name}: {ratios[-1]:.2f}x as fast", flush=True)
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
