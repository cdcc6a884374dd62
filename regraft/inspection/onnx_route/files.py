"""Reads and writes an ONNX file, without reading its external weights."""

import shutil
from pathlib import Path

import onnx

from regraft.formats import limits
from regraft.formats.onnx_file import read_model
from regraft.formats.saving import replacing
from regraft.formats.sniffing import sniff
from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.surgery.weights import files_to_copy


def read(path: Path) -> onnx.ModelProto:
    if sniff(path) != "onnx":
        raise ModelError(
            "only an ONNX file has ONNX's operators to work on; export the model first"
        )
    limits.check_size("the file", path.stat().st_size, limits.ONNX_BYTES)
    try:
        return onnx.load_model(path, "protobuf", load_external_data=False)
    except Exception:  # `read_model` reads the text formats, and has better error messages.
        return read_model(path)


def write(model: onnx.ModelProto, path: Path, source: Path) -> None:
    """Writes `model`, and copies its external weights from the folder `source` beside it."""
    for new, old in files_to_copy(model, source, path).items():
        new.parent.mkdir(parents=True, exist_ok=True)
        with replacing(new) as draft:
            shutil.copyfile(old, draft)
    with replacing(path) as draft:
        draft.write_bytes(model.SerializeToString())
