"""Check and time what `prepare` has compiled. `python FOLDER` runs this.

It needs NumPy, ml_dtypes, TVM's runtime and PyTorch, which has to be a build for CUDA only for the
timings. The figures go to results.json, from which `benchmarks.gpu.report` writes the tables.
"""

import argparse
import json
import multiprocessing
import os
import sys
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection

import torch

from benchmarks.gpu import bundle, checks, race, report

# A process for each workload keeps their memory apart, and a fault on the device to itself.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch"])


def main() -> int:
    options, plan, device = parse_arguments(), bundle.plan(), bundle.device()
    if not options.checks_only and plan["device"] == "cuda" and not torch.cuda.is_available():
        sys.exit("the timings need a PyTorch that can use this GPU")
    wrong, count = checks.wrong_kernels(), len(plan["checks"])
    print(f"{count - len(wrong)} of {count} kernels agree with NumPy", flush=True)
    names, races = options.names or plan["workloads"], {}
    results = {} if options.checks_only else {**_setup(device), "races": races}
    for name, result in _results(names, options):
        races[name] = result
        if results:
            (bundle.FOLDER / "results.json").write_text(json.dumps(results, indent=1))
    print(f"{len(races)} of {len(names)} workloads agree with PyTorch")
    if results:
        print(report.text(results))
    wrong += [name for name in names if name not in races]
    print(*(f"WRONG: {name}" for name in wrong), sep="\n")
    return 1 if wrong else 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default every workload")
    parser.add_argument("--checks-only", action="store_true", help="as under compute-sanitizer")
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile")
    parser.add_argument(
        "--jobs", type=int, default=len(os.sched_getaffinity(0)), help="workloads set up at once"
    )
    return parser.parse_args()


def _setup(device) -> dict:
    name = device.device_name if bundle.plan()["device"] == "cuda" else "CPU"
    bandwidth, scale = race.copy_bandwidth(), bundle.plan()["scale"]
    return {"device": name, "torch": torch.__version__, "scale": scale, "bandwidth": bandwidth}


def _results(names: list[str], options: argparse.Namespace) -> Iterator[tuple[str, dict]]:
    """The workloads that are right. Several are set up at once, and then each is timed alone."""
    for start in range(0, len(names), options.jobs):
        started = {name: _start(name, options) for name in names[start : start + options.jobs]}
        ready = {name: pipe for name, pipe in started.items() if _answer(pipe)}
        for name, pipe in ready.items():
            pipe.send("time")
            if (result := _answer(pipe)) is not None:
                yield name, result
        for pipe in started.values():
            pipe.close()


def _start(name: str, options: argparse.Namespace) -> Connection:
    ours, theirs = _CONTEXT.Pipe()
    _CONTEXT.Process(target=_serve, args=(theirs, name, options)).start()
    theirs.close()
    return ours


def _answer(pipe: Connection):
    """None if the process has failed."""
    try:
        return pipe.recv()
    except EOFError:
        return None


def _serve(pipe: Connection, name: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    try:
        contest = race.Race(name)
        if contest.is_right and not options.checks_only:
            contest.enter(options.eager_only)
        pipe.send(contest.is_right)
        if _answer(pipe):
            pipe.send({} if options.checks_only else contest.result())
            _answer(pipe)  # Leaving now would disturb the next one's timing.
    except Exception:
        print(f"{name}: {traceback.format_exc()}", file=sys.stderr, flush=True)
