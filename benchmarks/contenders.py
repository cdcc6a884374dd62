"""Each contender turns a workload into a call without arguments. All read the same memory."""

import contextlib
import hashlib
import inspect
import io
import logging
import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import torch._inductor.config
import tvm
from torch.export import Dim
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

import regraft
from benchmarks.workload import Workload
from regraft.kernels.targets import resolve_target
from regraft.runtime import dynamo

Call = Callable[[], object]
Sizes = Callable[[Workload], tuple[list[object], ...]] | None

CACHE = Path(__file__).parent / ".cache"


def use_threads(count: int) -> None:
    """Must come before TVM's first parallel loop. ONNX Runtime follows PyTorch's count."""
    os.environ["TVM_NUM_THREADS"] = str(count)
    torch.set_num_threads(count)


def eager(workload: Workload) -> Call:
    return partial(workload.function, *workload.inputs)


def by_hand(workload: Workload) -> Call:
    return partial(workload.by_hand, *workload.inputs)


def inductor(workload: Workload) -> Call:
    torch.compiler.reset()
    return _frozen(workload, "inductor")


def regraft_backend(workload: Workload) -> Call:
    return _frozen(workload, dynamo.backend)


def _frozen(workload: Workload, backend: object) -> Call:
    """Compiled by the first call. The weights of a module are taken for constants."""
    function = workload.function
    options = {"freezing": isinstance(function, torch.nn.Module)}
    compiled = torch.compile(function, backend=backend, dynamic=False, options=options)
    # Dynamo counts the versions of a function for all back ends together, and then runs it eagerly.
    with torch._inductor.config.patch(**options), torch._dynamo.config.patch(recompile_limit=64):
        compiled(*workload.inputs)
    return partial(compiled, *workload.inputs)


def onnx_runtime(workload: Workload) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(exported_onnx(workload), options)
    binding, outputs = session.io_binding(), [each.name for each in session.get_outputs()]
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(each.numpy()) for each in workload.inputs]
    for declared, value in zip(session.get_inputs(), values, strict=True):
        binding.bind_ortvalue_input(declared.name, value)
    # The new values of what is overwritten come last. In the input's own buffer, they may be
    # written without a copy.
    for name in outputs[: len(outputs) - workload.donates]:
        binding.bind_output(name)
    for name, value in zip(outputs[len(outputs) - workload.donates :], values, strict=False):
        binding.bind_ortvalue_output(name, value)

    def call() -> object:
        session.run_with_iobinding(binding)
        return binding

    return call


def stock_tvm(workload: Workload) -> Call:
    target, module = resolve_target("cpu"), from_onnx(onnx.load(exported_onnx(workload)))
    pipeline = relax.get_default_pipeline(target)
    return on_vm(tvm.compile(module, target, relax_pipeline=pipeline), workload.inputs)


def regraft_from_onnx(workload: Workload) -> Call:
    module = regraft.load(exported_onnx(workload))
    return under_regraft(module, workload)


def regraft_from_torch(workload: Workload, symbolic: Sizes = None) -> Call:
    module = regraft.from_torch(exported_program(workload, symbolic))
    return under_regraft(module, workload)


def regraft_model(workload: Workload) -> Call:
    """Called with PyTorch's own tensors."""
    program = exported_program(workload)
    model = regraft.Model(program, donate=range(workload.donates), threads=torch.get_num_threads())
    return partial(model, *workload.inputs)


def under_regraft(module: tvm.IRModule, workload: Workload) -> Call:
    return on_vm(regraft.compile(module, donate=range(workload.donates)), workload.inputs)


def on_vm(executable: tvm.runtime.Executable, inputs: tuple[torch.Tensor, ...]) -> Call:
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return partial(main, *map(tvm.runtime.from_dlpack, inputs))


def varying_sizes(workload: Workload) -> tuple[list[object], ...]:
    """The sizes that differ between the calls of a real model, declared by name."""
    unnamed = {".": Dim.STATIC, "?": Dim.AUTO}
    dims = {letter: Dim(letter) for letter in workload.varying if letter.isalpha()} | unnamed
    return tuple([dims[letter] for letter in axes] for axes in workload.varying.split())


def all_sizes(workload: Workload) -> tuple[list[object], ...]:
    """Every size that PyTorch can leave open, even the number of coordinates in a point."""
    shapes = (each.shape for each in workload.inputs)
    return tuple([Dim.AUTO if size > 1 else Dim.STATIC for size in shape] for shape in shapes)


def exported_program(workload: Workload, symbolic: Sizes = None) -> torch.export.ExportedProgram:
    inputs = tuple(each.clone() for each in workload.inputs)
    shapes = symbolic and (symbolic(workload),)
    return torch.export.export(workload.model, inputs, dynamic_shapes=shapes)


def exported_onnx(workload: Workload) -> Path:
    types = [(each.shape, each.dtype) for each in workload.inputs]
    function = getattr(workload.function, "forward", workload.function)
    source = Path(inspect.getfile(function)).read_text()
    layers = workload.function if isinstance(workload.function, torch.nn.Module) else None
    key = repr((source, function.__qualname__, layers, types, torch.__version__))
    path = CACHE / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.onnx"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            torch.onnx.export(exported_program(workload), f=path, external_data=False)
    return path


def first_output(result: object) -> np.ndarray:
    """What a contender's call returned, as an array."""
    if isinstance(result, onnxruntime.IOBinding):
        return result.get_outputs()[0].numpy()
    return result.numpy() if hasattr(result, "numpy") else first_output(result[0])


PEERS = {
    "eager": eager,
    "torch.compile": inductor,
    "onnxruntime": onnx_runtime,
    "tvm": stock_tvm,
    "by hand": by_hand,
}
ROUTES = {"regraft-onnx": regraft_from_onnx, "regraft-torch": regraft_from_torch}
SYMBOLIC = {
    "regraft-varying": partial(regraft_from_torch, symbolic=varying_sizes),
    "regraft-symbolic": partial(regraft_from_torch, symbolic=all_sizes),
}
FRONTS = {"regraft-model": regraft_model, "regraft-backend": regraft_backend}
CONTENDERS = PEERS | ROUTES | SYMBOLIC | FRONTS
