"""Reads and writes an ONNX file, without reading its external weights."""

import itertools
import math
import shutil
from pathlib import Path

import onnx
from onnx.external_data_helper import set_external_data

from regraft.formats.onnx_file import read_binary, read_model
from regraft.formats.saving import replacing
from regraft.formats.sniffing import onnx_text_format, sniff
from regraft.frontends.errors import ModelError
from regraft.graph.onnx.inference import MOST_SHOWN, graphs_in
from regraft.onnx_rewriting.weights import files_to_copy

_MOST_NEW_BYTES = 2**29


def read(path: Path) -> onnx.ModelProto:
    if sniff(path) != "onnx":
        raise ModelError(
            "only an ONNX file has ONNX's operators to work on; export the model first"
        )
    return read_model(path) if onnx_text_format(path) else read_binary(path)


def write(model: onnx.ModelProto, path: Path, source: Path) -> None:
    """Writes `model`, and copies its external weights from the folder `source` beside it."""
    for new, old in files_to_copy(model, source, path).items():
        new.parent.mkdir(parents=True, exist_ok=True)
        with replacing(new) as draft:
            shutil.copyfile(old, draft)
    _move_out_new_weights(model, path)
    with replacing(path) as draft:
        draft.write_bytes(model.SerializeToString())


def _move_out_new_weights(model: onnx.ModelProto, path: Path) -> None:
    """Gives the weights that rules computed a file of their own, if they near protobuf's limit."""
    stored = (tensor for graph in graphs_in(model.graph) for tensor in graph.initializer)
    new = [x for x in stored if x.name.startswith("regraft_") and math.prod(x.dims) > MOST_SHOWN]
    if sum(len(each.raw_data) for each in new) <= _MOST_NEW_BYTES:
        return
    files = (path.with_name(f"{path.name}.{serial}.data") for serial in itertools.count(1))
    file = next(each for each in files if not each.exists())
    with replacing(file) as draft, draft.open("wb") as weights:
        for tensor in (each for each in new if each.raw_data):
            offset = weights.tell()
            set_external_data(tensor, file.name, offset, weights.write(tensor.raw_data))
            tensor.ClearField("raw_data")
