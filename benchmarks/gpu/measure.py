"""Check and time what `prepare` has compiled. This file is the `__main__` of that folder.

The checks need NumPy, ml_dtypes and TVM's runtime. The timings also need PyTorch.
"""

import argparse
import json
import os
import statistics
import sys
from functools import partial
from pathlib import Path

FOLDER = Path(__file__).parent

# Calls are timed in a row, as in a model, so that launching one overlaps with running another.
CALLS = 10
COPIED_BYTES = 2**28
# Relative to the largest element: sums in another order round differently.
TOLERANCE = 1e-4


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks-only", action="store_true", help="as under compute-sanitizer")
    parser.add_argument("--eager-only", action="store_true", help="leave out torch.compile")
    options = parser.parse_args()
    os.environ["TVM_USE_RUNTIME_LIB"] = "1"
    import tvm

    plan = json.loads((FOLDER / "plan.json").read_text())
    device = tvm.device(plan["device"])
    if not device.exist:
        sys.exit(f"this folder was compiled for a {plan['device']} device, and there is none")
    wrong = failed_checks(plan["checks"], device)
    print(f"{len(plan['checks']) - len(wrong)} of {len(plan['checks'])} kernels agree with NumPy")
    if not options.checks_only:
        wrong += race(plan, device, options.eager_only)
    for name in wrong:
        print(f"WRONG: {name}")
    return 1 if wrong else 0


def failed_checks(checks: dict[str, dict], device) -> list[str]:
    import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
    import numpy as np
    import tvm

    library = tvm.runtime.load_module(str(FOLDER / "checks.so"))
    stored, wrong = np.load(FOLDER / "checks.npz"), []
    for name, check in checks.items():
        *inputs, expected = (
            stored[f"{name}.{at}"].view(dtype) for at, dtype in enumerate(check["dtypes"])
        )
        tensors = [tvm.runtime.tensor(array, device) for array in inputs]
        fresh = (
            [] if check["in_place"] else [tvm.runtime.tensor(np.full_like(expected, 77), device)]
        )
        library[name](*tensors, *check["sizes"], *fresh)
        actual = (fresh or tensors)[0].numpy()
        with np.errstate(invalid="ignore"):
            if not np.all((actual == expected) | ((actual != actual) & (expected != expected))):
                wrong.append(name)
    return wrong


def race(plan: dict, device, eager_only: bool) -> list[str]:
    """Print a table of the workloads, and return those that regraft gets wrong."""
    import torch
    import workloads

    source = torch.zeros(COPIED_BYTES, dtype=torch.uint8, device=plan["device"])
    copy = partial(torch.empty_like(source).copy_, source)
    bandwidth = 2 * COPIED_BYTES / seconds({"copy": copy}, device)["copy"]
    print(f"\nScale {plan['scale']:g}. A copy moves {bandwidth / 1e9:.0f} GB/s.\n")
    print("| Workload | regraft, µs | Best peer | Faster by | Share of copy bandwidth |")
    print("|---|---|---|---|---|")
    wrong, ratios = [], {}
    for name in plan["workloads"]:
        workload = workloads.make(name, plan["scale"])
        calls = correct_contenders(name, workload, plan["device"], eager_only)
        if "regraft" not in calls:
            wrong.append(name)
            continue
        times = seconds(calls, device)
        ours, peer = times.pop("regraft"), min(times, key=times.get)
        ratios[name] = times[peer] / ours
        share = f"{workload.moved_bytes / ours / bandwidth:.0%}" if workload.moves_rows else ""
        print(f"| {name} | {ours * 1e6:.1f} | {peer} | {ratios[name]:.2f} | {share} |", flush=True)
    if counted := [ratio for name, ratio in ratios.items() if name in workloads.MAIN]:
        mean = statistics.geometric_mean(counted)
        print(f"\nGeometric mean of {len(counted)}: {mean:.2f}. Lowest: {min(counted):.2f}.")
    return wrong


def correct_contenders(name: str, workload, device: str, eager_only: bool) -> dict:
    """A call without arguments for each contender that gives PyTorch's result."""
    import torch
    import tvm
    from tvm.runtime.vm import VirtualMachine

    def inputs():
        return [each.to(device, copy=True) for each in workload.inputs]

    machine = VirtualMachine(
        tvm.runtime.load_module(str(FOLDER / f"{name}.so")), tvm.device(device)
    )
    calls = {
        "regraft": partial(machine["main"], *map(tvm.runtime.from_dlpack, inputs())),
        "eager": partial(workload.function, *inputs()),
    }
    if not eager_only:
        torch.compiler.reset()
        calls["torch.compile"] = partial(torch.compile(workload.function, dynamic=False), *inputs())
    expected = workload.function(*inputs())
    margin = TOLERANCE * float(expected.abs().max())

    def is_right(result) -> bool:
        actual = torch.from_dlpack(result if hasattr(result, "__dlpack__") else result[0])
        return actual.shape == expected.shape and torch.allclose(actual, expected, 0, margin)

    return {contender: call for contender, call in calls.items() if is_right(call())}


def seconds(calls: dict, device) -> dict[str, float]:
    import timing

    def in_a_row(call) -> None:
        for _ in range(CALLS):
            call()
        device.sync()

    times = timing.medians({name: partial(in_a_row, call) for name, call in calls.items()})
    return {name: time / CALLS for name, time in times.items()}


if __name__ == "__main__":
    sys.exit(main())
