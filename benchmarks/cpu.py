"""regraft against PyTorch, ONNX Runtime and stock TVM on this CPU.

A group or a section that is run whole, with no other option, rewrites its tables in the docs.
With no arguments, all of them are run.
"""

import argparse
import os
from collections.abc import Collection
from typing import NamedTuple

from benchmarks import (
    contenders,
    decoders,
    footprint,
    operators,
    pages,
    pretrained,
    race,
    scaling,
    tables,
    timing,
    workloads,
)
from benchmarks.fused import FUSED
from benchmarks.models import MODELS
from benchmarks.ordering import ORDERING
from benchmarks.published import PUBLISHED
from benchmarks.ragged import RAGGED, RAGGED_VARIANTS


class Group(NamedTuple):
    noun: str
    names: Collection[str]
    counted: Collection[str]
    left_out: Collection[str]
    """Contenders that would take minutes or gigabytes, or that make no sense."""


_SLOW = ("tvm", "regraft-symbolic")
GROUPS = {
    "models": Group("model", MODELS, MODELS, _SLOW),
    "fused": Group("workload", FUSED, FUSED, (*_SLOW, *contenders.FRONTS)),
    "ordering": Group("workload", ORDERING, ORDERING, (*_SLOW, *contenders.FRONTS)),
    "ragged": Group(
        "workload", RAGGED | RAGGED_VARIANTS, RAGGED, (*_SLOW, "regraft-varying", "regraft-model")
    ),
    "published": Group("model", PUBLISHED, PUBLISHED, (*_SLOW, "regraft-varying", "regraft-model")),
    "kernels": Group(
        "workload", workloads.MAIN | workloads.VARIANTS, workloads.MAIN, ["regraft-backend"]
    ),
}
SECTIONS = {
    "operators": operators,
    "scaling": scaling,
    "pretrained": pretrained,
    "decoders": decoders,
    "footprint": footprint,
}


def main() -> None:
    options = parse_arguments()
    contenders.use_threads(options.threads)
    chosen = options.names or [*GROUPS, *SECTIONS]
    is_standard = options.contenders is None and options.scale == 1

    def publish(name: str, text: str) -> None:
        print(text, end="\n\n", flush=True)
        if is_standard and name in chosen:
            pages.rewrite({name: text, "setup": tables.setup(options.threads)})

    for title, group in GROUPS.items():
        entered = options.contenders or [
            x for x in contenders.CONTENDERS if x not in group.left_out
        ]
        names = [name for name in group.names if name in chosen or title in chosen]
        if races := [race.run(name, entered, options.scale, options.rounds) for name in names]:
            publish(title, tables.results(races, group.counted, group.noun))
        if is_standard and title in chosen:
            pages.rewrite_headline(title, [each for each in races if each.name in group.counted])
    for name in (name for name in chosen if name in SECTIONS):
        publish(name, SECTIONS[name].table_of(options.rounds))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    known = [*GROUPS, *SECTIONS, *workloads.WORKLOADS]
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(known)}")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the amount of work")
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS, help="turns of each contender")
    parser.add_argument("--contenders", nargs="+", choices=[*contenders.CONTENDERS])
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"no benchmark is called {unknown[0]!r}; there are: {', '.join(known)}")
    return options


if __name__ == "__main__":
    main()
