"""Check many random programs, or the saved ones that are named.

    python -m tests.fuzz.soak --count 10000 --seed 1
    python -m tests.fuzz.soak build/soak/1-17.txt

Each failure is saved as a program. To keep one as a test, move it to tests/fuzz/cases/.
"""

import argparse
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

from tests.fuzz.generator import SHARES, for_each_program
from tests.fuzz.program import Program
from tests.fuzz.shrinking import shrink
from tests.fuzz.worker import Worker

_SLOW_SECONDS = 3


def described(program, outcome):
    """The program, and then what went wrong as comments."""
    lines = [outcome.fault or "passes", *outcome.details.splitlines()]
    return f"{program}\n" + "".join(f"# {line}".rstrip() + "\n" for line in lines)


def shrunk(worker, program, fault):
    smaller = shrink(program, lambda candidate: worker.check(candidate).fault == fault)
    return described(smaller, worker.check(smaller))


class Soak:
    def __init__(self, worker, options):
        self.worker, self.options = worker, options
        self.programs, self.seconds = Counter(), Counter()
        self.fired, self.writes = Counter(), Counter()
        self.failures = defaultdict(list)

    def visit(self, program):
        outcome, path = self.worker.check(program), program.settings.path
        self.programs[path] += 1
        self.seconds[path] += outcome.seconds
        self.fired += outcome.fired
        self.writes += outcome.writes
        if outcome.fault:
            self._save(program, outcome)
        elif outcome.seconds > _SLOW_SECONDS:
            print(f"slow, at {outcome.seconds:.1f} CPU seconds: {self._write(program, outcome)}")
        if self.programs.total() % 500 == 0:
            print(f"{self.programs.total()} programs, {self._failed()} failed", flush=True)

    def _failed(self):
        return sum(map(len, self.failures.values()))

    def _write(self, program, outcome):
        file = self.options.out / f"{self.options.seed}-{self.programs.total()}.txt"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(described(program, outcome))
        return file

    def _save(self, program, outcome):
        file = self._write(program, outcome)
        self.failures[outcome.fault].append(file)
        if len(self.failures[outcome.fault]) <= self.options.shrink and outcome.fault != "hang":
            # The whole program stays, in case that the smaller one no longer fails.
            file.with_suffix(".whole").write_text(file.read_text())
            file.write_text(shrunk(self.worker, program, outcome.fault))
        print(f"{outcome.fault}\n    python -m tests.fuzz.soak {file}", flush=True)

    def report(self):
        from regraft.rewrites.rules import RULES  # This imports TVM, which takes seconds.

        print(f"\n{'path':28}programs  CPU seconds each")
        for path, count in self.programs.most_common():
            print(f"{path:28}{count:8}  {self.seconds[path] / count:.3f}")
        print(f"\n{'rule':28}   fired")
        for name in RULES:
            print(f"{name:28}{self.fired[name]:8}")
        print(f"\nwrites: {self.writes['in place']} in place, {self.writes['copied']} copied")
        print(f"{self.programs.total()} programs, {self._failed()} failed")
        for fault, files in self.failures.items():
            print(f"{len(files):6}  {fault}: {' '.join(file.stem for file in files[:8])}")


def _replay(worker, files, shrinks):
    has_failed = False
    for file in files:
        program = Program.parse(file.read_text())
        outcome = worker.check(program)
        has_failed |= bool(outcome.fault)
        if outcome.fault and shrinks:
            print(f"# {file}\n{shrunk(worker, program, outcome.fault)}")
        else:
            print(f"# {file}\n{described(program, outcome)}" if outcome.fault else f"{file} passes")
    return has_failed


def _options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="saved programs to check again")
    add("--count", type=int, default=1000)
    add("--seed", type=int, default=0)
    add("--paths", nargs="+", choices=[*SHARES, "cuda"], default=list(SHARES))
    add("--shrink", type=int, default=5, help="how many failures of each kind to shrink")
    add("--out", type=Path, default=Path("build/soak"), help="where failures are saved")
    return parser.parse_args()


def main():
    options = _options()
    with Worker() as worker:
        if options.files:
            return _replay(worker, options.files, options.shrink)
        soak = Soak(worker, options)
        for_each_program(soak.visit, options.count, options.seed, options.paths)
    print(f"generating took {time.process_time():.0f} CPU seconds")
    soak.report()
    return bool(soak.failures)


if __name__ == "__main__":
    sys.exit(main())
