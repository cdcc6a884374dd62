"""Loads and imports models. onnx and torch are slow to import, so that waits for first use."""

import importlib.util
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tvm import IRModule

from regraft.formats import relax_json, script
from regraft.formats.sniffing import read_text, sniff
from regraft.frontends.errors import ModelError, blaming, needs_code
from regraft.frontends.interface.sizes import Sizes, fix_sizes
from regraft.tvm_helpers.modules import BUILDING

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram


def load(
    path: str | os.PathLike[str], *, sizes: Sizes | None = None, allow_code: bool = False
) -> IRModule:
    """Read Relax JSON, ONNX, a torch.export archive or TVMScript, whatever the file is called.

    `sizes` fixes symbolic sizes, by their names (`{"batch": 1}`) or as the shapes of inputs
    (`{"tokens": (1, 128)}`). `allow_code` permits files that run Python as they load: TVMScript,
    and archives that hold pickled objects. Any fault is a ModelError that names the file.
    """
    model = read(file := Path(path), allow_code)
    with blaming(file):
        return to_module(model, sizes)


def to_module(model: Any, sizes: Sizes | None) -> IRModule:
    """Imports a model that is in memory."""
    if isinstance(model, IRModule):
        with BUILDING:
            return fix_sizes(model, sizes or {})
    if _is_instance(model, "onnx", "ModelProto"):
        return from_onnx(model, sizes=sizes)
    if _is_instance(model, "torch.export", "ExportedProgram"):
        return from_torch(model, sizes=sizes)
    if _is_instance(model, "torch.nn", "Module"):
        raise TypeError(
            "a PyTorch module needs example inputs: pass torch.export.export(module, inputs), "
            'or use torch.compile(module, backend="regraft")'
        )
    raise TypeError(
        "Model takes a path, an IRModule, an onnx.ModelProto or an ExportedProgram, "
        f"not {type(model).__name__}"
    )


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing `module`, which is slow and may not be installed."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def read(file: Path, allow_code: bool) -> "IRModule | ModelProto | ExportedProgram":
    """The model in a file, not yet imported."""
    with BUILDING, blaming(file):
        match sniff(file):
            case "onnx":
                from regraft.formats.onnx_file import read_model

                return read_model(file)
            case "pt2":
                _require_torch()
                from regraft.formats.torch_archive import read_program

                return read_program(file, allow_code)
            case "json":
                return relax_json.parse_module(read_text(file))
            case "script":
                if not allow_code:
                    raise needs_code("TVMScript is Python, and parsing it runs it")
                return script.parse_module(read_text(file), file)


def from_onnx(model: "ModelProto", *, sizes: Sizes | None = None) -> IRModule:
    """Import an ONNX model as the function `main`. `sizes` is as for `load`."""
    from regraft.frontends.onnx.importer import import_model

    with BUILDING:
        return import_model(model, sizes or {})


def from_torch(program: "ExportedProgram", *, sizes: Sizes | None = None) -> IRModule:
    """Import the result of `torch.export.export` as the function `main`.

    `main` takes the program's inputs, then the buffers that it mutates (see `initial_state`).
    It returns the outputs, then the new value of each mutated input or buffer not among them.
    `sizes` is as for `load`.
    """
    _require_torch()
    from regraft.frontends.torch.importer import import_program

    with BUILDING:
        return import_program(program, sizes or {})


def _require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise ModelError('torch.export programs need PyTorch; run: pip install "regraft[torch]"')
