"""regraft against PyTorch, ONNX Runtime and stock TVM on this CPU.

With no arguments this measures everything, and rewrites the tables and the chart in docs/.
"""

import argparse
import os

from benchmarks import contenders, models, pages, race, scaling, tables, workloads

SECTIONS = {"scaling": scaling, "models": models}


def main() -> None:
    options = parse_arguments()
    contenders.use_threads(options.threads)
    chosen = options.names or [*workloads.WORKLOADS, *SECTIONS]
    sections = {}
    races = [
        race.run(name, options.contenders, options.scale, options.rounds)
        for name in chosen
        if name in workloads.WORKLOADS
    ]
    if races:
        sections["workloads"] = tables.workloads(races)
    sections |= {
        name: SECTIONS[name].table_of(options.rounds) for name in chosen if name in SECTIONS
    }
    print(*sections.values(), sep="\n\n")
    if not options.names and options.contenders == [*contenders.CONTENDERS] and options.scale == 1:
        pages.rewrite(sections | {"setup": tables.setup(options.threads)}, races)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    known = [*workloads.WORKLOADS, *SECTIONS]
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(known)}")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the amount of work")
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender takes")
    everyone = [*contenders.CONTENDERS]
    parser.add_argument("--contenders", nargs="+", choices=everyone, default=everyone)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"no benchmark is called {unknown[0]!r}; there are: {', '.join(known)}")
    return options


if __name__ == "__main__":
    main()
