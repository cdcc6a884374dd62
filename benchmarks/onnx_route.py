"""The workloads under ONNX Runtime: as exported, rewritten by regraft, and by two other optimisers.

With no arguments this measures everything, and rewrites the tables in docs/onnx.md.
"""

import argparse
import os
import re
import statistics
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import onnxscript.optimizer
import onnxslim

from benchmarks import contenders, markdown, timing, workloads
from benchmarks.workload import Workload
from regraft.kernels.targets import resolve_target
from regraft.onnx_rewriting import rewrite_onnx

PAGE = Path(__file__).parents[1] / "docs" / "onnx.md"

OPTIMISERS: dict[str, Callable[[onnx.ModelProto], onnx.ModelProto]] = {
    "regraft": rewrite_onnx,
    "onnxslim": onnxslim.slim,
    "onnxscript": onnxscript.optimizer.optimize,
}
IN_PLACE = {"regraft": rewrite_onnx, "regraft, opset 24": partial(rewrite_onnx, opset=24)}
EXPORTED = "exported"

Times = Mapping[str, Mapping[str, float]]
"""The seconds of each form of each workload."""


def call_of(
    model: onnx.ModelProto, workload: Workload, threads: int, in_place: bool = False
) -> Callable[[], onnxruntime.IOBinding]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    arrays = [each.numpy() for each in workload.inputs]
    arrays[0] = arrays[0].copy() if in_place else arrays[0]
    values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, arrays))
    binding, output = session.io_binding(), session.get_outputs()[0].name
    for declared, value in zip(session.get_inputs(), values, strict=True):
        binding.bind_ortvalue_input(declared.name, value)
    if in_place:
        binding.bind_ortvalue_output(output, values[0])
    else:
        binding.bind_output(output)

    def call(kept_alive: object = arrays) -> onnxruntime.IOBinding:
        session.run_with_iobinding(binding)
        return binding

    return call


def race(name: str, threads: int, rounds: int, in_place: bool) -> dict[str, float]:
    """Each form is first checked against PyTorch, on one thread, where ScatterND cannot race."""
    print(name, file=sys.stderr)
    workload = workloads.make(name)
    path = contenders.exported_onnx(workload)
    expected = workload.function(*(each.clone() for each in workload.inputs)).numpy()
    forms = {EXPORTED: onnx.load(path)}
    forms |= {
        key: run(onnx.load(path)) for key, run in (IN_PLACE if in_place else OPTIMISERS).items()
    }
    for key, model in forms.items():
        call = call_of(model, workload, 1, in_place)
        result = contenders.first_output(call())
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4, err_msg=f"{name}, {key}")
    # A form that equals an earlier one shares its time: another session would only add noise.
    first = {key: next(k for k in forms if forms[k] == model) for key, model in forms.items()}
    calls = {key: call_of(forms[key], workload, threads, in_place) for key in first.values()}
    seconds = timing.medians(calls, rounds)
    return {key: seconds[first[key]] for key in forms}


def table(times: Times, columns: list[str], with_mean: bool) -> str:
    gains = {name: [row[EXPORTED] / row[key] for key in columns] for name, row in times.items()}
    rows = [
        [name, markdown.duration(times[name][EXPORTED]), *map(markdown.times, gains[name])]
        for name in times
    ]
    means = map(statistics.geometric_mean, zip(*gains.values(), strict=True))
    rows += [["**Geometric mean**", "", *map(markdown.times, means)]] if with_mean else []
    return markdown.table(["Workload", "As exported", *columns], rows)


def setup(threads: int) -> str:
    versions = ", ".join(f"{n} {version(n)}" for n in ("onnxruntime", "onnxslim", "onnxscript"))
    cpu = resolve_target("cpu").attrs["mcpu"]
    return f"Measured on {threads} threads of a `{cpu}`, with {versions}."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.onnx_route", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(workloads.MAIN))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=9, help="turns that each form takes")
    options = parser.parse_args()
    if unknown := set(options.names) - set(workloads.MAIN):
        parser.error(f"no workload is called {min(unknown)!r}")
    names, run = (
        options.names or workloads.MAIN,
        partial(race, threads=options.threads, rounds=options.rounds),
    )
    copying = {name: run(name, in_place=False) for name in names}
    bound = {name: run(name, in_place=True) for name in names if workloads.make(name).donates}
    sections = {
        "setup": setup(options.threads),
        "workloads": table(copying, list(OPTIMISERS), with_mean=True),
        "in place": table(bound, list(IN_PLACE), with_mean=False),
    }
    print(*sections.values(), sep="\n\n")
    text = PAGE.read_text()
    for name, section in () if options.names else sections.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        text = re.sub(f"(?s){start}.*{end}", f"{start}\n{section}\n{end}", text)
        PAGE.write_text(text)


if __name__ == "__main__":
    main()
