"""Reads the external weights that a rewrite needs, and finds the files to copy with a model."""

import filecmp
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.weights import file_of, locations, read_bytes
from regraft.indexing.reference import Array


def elements_of(tensor: ir.TensorProtocol, folder: Path | None) -> Array | None:
    """The tensor's elements, or None if they are external and their folder is not known."""
    if not isinstance(tensor, ir.ExternalTensor):
        return np.asarray(tensor.numpy())
    if folder is None:
        return None
    content = read_bytes(folder, str(tensor.location), tensor.offset or 0, tensor.nbytes)
    return np.frombuffer(content, tensor.dtype.numpy()).reshape(tensor.shape.numpy())


def files_to_copy(model: onnx.ModelProto, source: Path, target: Path) -> dict[Path, Path]:
    """Maps each file of weights that is missing beside `target` to its original in `source`."""
    missing = {}
    for location in locations(model):
        old, new = file_of(source, location), target.parent / location
        if new.resolve() == target.resolve():
            raise ModelError("the model keeps its external weights in that file")
        if not new.exists():
            missing[new] = old
        elif not (new.samefile(old) or filecmp.cmp(old, new, shallow=False)):
            raise ModelError(f"{new} holds other weights; write the model to another folder")
    return missing
