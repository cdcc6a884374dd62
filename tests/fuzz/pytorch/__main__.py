"""Check random PyTorch programs against eager.

    python -m tests.fuzz.pytorch --count 1000 --seed 1

Each failure is shrunk, and printed as a script that can be run from the repository's root.
"""

import argparse
import sys
from collections import Counter

import torch

from tests.fuzz.pytorch.generator import ROUTES, generate, on_gpu
from tests.fuzz.pytorch.shrinking import shrink
from tests.fuzz.pytorch.worker import Worker
from tests.fuzz.soak import described


def _options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--count", type=int, default=100)
    add("--seed", type=int, default=0)
    add("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    add("--gpu", action="store_true", help="run each as a Model on this machine's GPU")
    add("--tries", type=int, default=30, help="how many smaller programs to try for each failure")
    return parser.parse_args()


def _shrunk(worker, program, outcome, tries):
    outcomes = [outcome]

    def fails(candidate):
        if (found := worker.check(candidate)).fault == outcome.fault:
            outcomes.append(found)
        return found.fault == outcome.fault

    return described(shrink(program, fails, tries * (outcome.fault != "hang")), outcomes[-1])


def main():
    options, counts, faults = _options(), Counter(), Counter()
    torch.set_num_threads(1)
    with Worker() as worker:
        for number in range(options.count):
            program = generate(f"{options.seed} {number}", options.routes)
            program = on_gpu(program) if options.gpu else program
            outcome, route = worker.check(program), program.settings.route
            verdict = "failed" if outcome.fault else "passed" if outcome.calls else "not compared"
            counts[route, verdict] += 1
            print(f"# {number}: {route}, {verdict}, {outcome.seconds:.1f} CPU seconds", flush=True)
            if outcome.fault:
                faults[outcome.fault] += 1
                print(_shrunk(worker, program, outcome, options.tries), flush=True)
    for (route, verdict), count in sorted(counts.items()):
        print(f"# {count:6}  {route}, {verdict}")
    for fault, count in faults.most_common():
        print(f"# {count:6}  {fault}")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
