"""Runs the source file in the framework that it was made for, to compare with or to time."""

import importlib.util
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from regraft.formats.sniffing import sniff
from regraft.indexing.reference import Array
from regraft.tvm_helpers.names import parameter_named


class Source(NamedTuple):
    name: str
    package: str
    run: Callable[[Mapping[str, Array]], list[Array]]
    """From the inputs of `main` to its first outputs."""
    prepare: Callable[[Mapping[str, Array]], Callable[[], Any]]
    """From those inputs to a call that can be timed."""
    diagnose: Callable[[Mapping[str, Array], float | None], str | None] = lambda *_: None
    """Says more about a difference on these inputs, beyond this tolerance."""

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


def source_of(path: Path, allow_code: bool) -> Source | None:
    match sniff(path):
        case "onnx":
            from regraft.inspection.verify import onnx_runtime

            run, prepare = partial(onnx_runtime.run, path), partial(onnx_runtime.prepare, path)
            diagnose = partial(onnx_runtime.diagnose, path)
            return Source("ONNX Runtime", "onnxruntime", run, prepare, diagnose)
        case "pt2":
            call = partial(_prepare_torch, path, allow_code)
            return Source("PyTorch", "torch", lambda inputs: _torch_arrays(call(inputs)()), call)
    return None


def _prepare_torch(path: Path, allow_code: bool, inputs: Mapping[str, Array]) -> Callable[[], Any]:
    import torch

    from regraft.formats.torch_archive import read_program
    from regraft.frontends.torch.signature import flattened

    module, arguments = flattened(read_program(path, allow_code))

    def value(argument: Any) -> Any:
        if (name := parameter_named(argument.name, inputs)) is None:
            return argument.example if argument.stored is None else argument.stored
        array = np.array(inputs[name])
        if not isinstance(argument.example, torch.Tensor):
            return array.item()
        return torch.from_numpy(_widened(array)).to(argument.example.dtype)

    return partial(torch.no_grad()(module.forward), *map(value, arguments))


def _torch_arrays(outputs: Any) -> list[Array]:
    import torch

    tensors = [torch.as_tensor(x) for x in outputs if x is not None and not isinstance(x, str)]
    return list(map(_to_numpy, tensors))


def _widened(array: Array) -> Array:
    """PyTorch and NumPy cannot hand each other bfloat16 and its kin."""
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)


def _to_numpy(tensor: Any) -> Array:
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    return np.asarray((tensor if dtype.isbuiltin == 1 else tensor.float()).numpy(), dtype)
