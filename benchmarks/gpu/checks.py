"""Compares a bundle's kernels with NumPy, and its workloads with PyTorch on the CPU."""

import ml_dtypes  # noqa: F401  (teaches NumPy the name bfloat16)
import numpy as np
import torch

from benchmarks.gpu import bundle
from benchmarks.workload import Workload

# Relative to the largest element: sums in another order round differently.
TOLERANCE = 1e-4


def wrong_kernels() -> list[str]:
    device = bundle.device()
    import tvm

    library = tvm.runtime.load_module(str(bundle.FOLDER / "checks.so"))
    stored, wrong = np.load(bundle.FOLDER / "checks.npz"), []
    for name, check in bundle.plan()["checks"].items():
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


def is_right(workload: Workload, mains: list) -> bool:
    """Whether each of the compiled functions `mains` gives what PyTorch gives on the CPU."""
    import tvm

    with torch.no_grad():
        expected = workload.model(*(each.clone() for each in workload.inputs))
    on_host = [tvm.runtime.from_dlpack(each.contiguous()) for each in workload.inputs]
    results = (listed(main(*(each.copyto(bundle.device()) for each in on_host))) for main in mains)
    return all(
        agrees([torch.from_dlpack(each.copyto(tvm.cpu())) for each in result], expected)
        for result in results
    )


def listed(result) -> list:
    return [result] if hasattr(result, "__dlpack__") else list(result)


def agrees(actual, expected) -> bool:
    """regraft also returns the inputs that a model overwrites, after the model's own results."""
    actual, expected = listed(actual), listed(expected)
    return len(actual) >= len(expected) and all(map(_is_close, actual, expected))


def _is_close(got: torch.Tensor, want: torch.Tensor) -> bool:
    if got.shape != want.shape or not want.is_floating_point():
        return got.equal(want)
    return got.allclose(want, 0, TOLERANCE * float(want.nan_to_num(0, 0, 0).abs().max()))
