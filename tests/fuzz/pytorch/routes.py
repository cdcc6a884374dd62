"""The ways from a PyTorch module, through regraft, to something that can be called."""

import functools
import io
import os
import tempfile
from pathlib import Path
from unittest import mock

import onnx
import torch
import tvm
from torch.export import Dim

import regraft
from regraft.kernels.cpu.threads import pool
from regraft.runtime.dynamo import backend
from tests.kernels.cpu.harness import fenced_machine
from tests.kernels.gpu import pocl
from tests.support import machine

_TARGETS = {
    "host": "cpu",
    "haswell": {"kind": "llvm", "mcpu": "haswell"},
    "generic": {"kind": "llvm"},
    "gpu": "gpu",
}


class NotExported(Exception):
    """PyTorch cannot export the program, so there is nothing to check."""


def _dynamic_shapes(program):
    how = program.settings.symbols
    dims = {name: Dim(name) if how == "named" else Dim.AUTO for name in "nm"}
    shapes = (enumerate(x.shape) for x in program.inputs)
    return how and tuple({at: dims[n] for at, n in axes if n in dims} for axes in shapes)


def _exported(program, example):
    module, route = program.module(), program.settings.route
    names = [x.name for x in program.inputs]
    if route == "legacy_onnx":
        file = io.BytesIO()
        torch.onnx.export(module, example, file, dynamo=False, opset_version=18, input_names=names)
        return onnx.load_from_string(file.getvalue())
    try:
        exported = torch.export.export(module, example, dynamic_shapes=_dynamic_shapes(program))
    except torch._dynamo.exc.UserError:  # A step holds only for some values of a named size.
        shapes = [dict.fromkeys(axes, Dim.AUTO) for axes in _dynamic_shapes(program)]
        exported = torch.export.export(module, example, dynamic_shapes=tuple(shapes))
    if route == "export":
        return exported
    return torch.onnx.export(exported, input_names=names, verbose=False).model_proto


def exported(program, example):
    """An exported program or an ONNX model. For torch.compile, the module itself."""
    if program.settings.is_traced:
        return program.module()
    try:
        return _exported(program, example)
    except Exception as error:
        raise NotExported from error


def input_names(program, source):
    """The ONNX exporters leave out inputs that they do not need."""
    is_onnx = isinstance(source, onnx.ModelProto)
    return [x.name for x in (source.graph.input if is_onnx else program.inputs)]


@functools.cache
def _cache_folder():
    """One for all programs, so that a key which two of them share shows as a wrong result."""
    return tempfile.TemporaryDirectory()


def compiled(program, source):
    if program.settings.way != "cache":
        return _compiled(program, source)
    caching = mock.patch.dict(os.environ, REGRAFT_CACHE="1", XDG_CACHE_HOME=_cache_folder().name)
    with caching:
        first = _compiled(program, source)
        if program.settings.is_traced:
            first(*(x.made(program.settings.calls[0]) for x in program.inputs))
        second = _compiled(program, source)
    return caching(second) if program.settings.is_traced else second


def with_gradients(program, function):
    """On that route, `function` also returns the gradient of each float input."""

    @torch.enable_grad()
    def differentiated(*inputs):
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        results, floats = function(*inputs), [x for x in inputs if x.is_floating_point()]
        # Eighths are exact in every type, and differ from one element to the next.
        pulled = (y * (torch.arange(y.numel()).view(y.shape) % 7 - 3) / 8 for y in results)
        loss = sum(y.sum() for y in pulled if y.requires_grad)
        gradients = torch.autograd.grad(loss, floats, materialize_grads=True)
        return [x.detach() for x in (*results, *gradients)]

    return differentiated if program.settings.route == "gradients" else function


def _compiled(program, source):
    settings, names = program.settings, input_names(program, source)
    if settings.is_traced:
        torch.compiler.reset()
        options = {"freezing": settings.way != "model"}
        dynamic = settings.symbols is not None
        traced = torch.compile(source, backend=backend, dynamic=dynamic, options=options)
        return with_gradients(program, traced)
    target = _TARGETS[settings.target]
    options = {"bounds": settings.bounds, "donate": [x for x in settings.donate if x in names]}
    options["assume_finite"] = settings.assume_finite
    if settings.way in ("compile", "opencl"):
        mod = (regraft.from_torch if settings.route == "export" else regraft.from_onnx)(source)
        if settings.way == "opencl":
            executable = pocl.compile(mod, deterministic=settings.grouped, **options)
            return _on_virtual_machine(machine(executable), settings.threads)
        executable = regraft.compile(mod, target, **options)
        return _on_virtual_machine(fenced_machine(executable), settings.threads)
    model = regraft.Model(source, target, threads=settings.threads, **options)
    if settings.way in ("model", "cache"):
        return model
    with tempfile.TemporaryDirectory() as folder:
        model.save(library := Path(folder, "model.so"))
        return regraft.Model(library, threads=settings.threads, allow_code=True)


def _on_virtual_machine(main, threads):
    def tensor(x):
        if x.numel():
            return tvm.runtime.from_dlpack(x.clone())
        return tvm.runtime.empty(tuple(x.shape), str(x.dtype).removeprefix("torch."))

    def run(*inputs):
        pool.resize(threads)
        results = main(*map(tensor, inputs))
        is_one = hasattr(results, "__dlpack__")
        return [torch.from_dlpack(x) for x in ([results] if is_one else results)]

    return run
