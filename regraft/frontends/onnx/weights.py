"""Finds and reads an ONNX model's external weights."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from regraft.frontends.errors import ModelError

_LFS_POINTER = b"version https://git-lfs"


def load_weights(model: onnx.ModelProto, home: Path) -> None:
    """Puts the external weights into the model. `home` is as for `file_of`."""
    for tensor in list(filter(uses_external_data, _tensors(model))):
        info = ExternalDataInfo(tensor)
        tensor.raw_data = read_bytes(home, info.location, info.offset or 0, info.length)
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]


def read_bytes(home: Path, location: str, offset: int, length: int | None) -> bytes:
    """Reads part of a file of weights. Without a `length`, it reads to the end."""
    file = file_of(home, location)
    available = file.stat().st_size - offset
    length = available if length is None else length
    with file.open("rb") as weights:
        if weights.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ModelError(f"{location!r} is a Git LFS pointer; run `git lfs pull`")
        if not 0 <= length <= available:
            raise ModelError(f"the external weights {location!r} are truncated")
        weights.seek(offset)
        return weights.read(length)


def file_of(home: Path, location: str) -> Path:
    """The file of weights that a model names. `home` is the model's own file, or its folder.

    A symbolic link could lead to any file of the user's, so it has to end beside the model's real
    file. That is how the cache of a model hub stores a download.
    """
    folder = home if home.is_dir() else home.parent
    if Path(location).is_absolute() or ".." in Path(location).parts:
        raise ModelError(f"the external weights {location!r} lie outside the model's folder")
    if not (file := folder / location).is_file():
        raise ModelError(f"the external weights {location!r} are missing from its folder")
    real = file.resolve()
    if real != folder.resolve() / location and {real.parent} != _real_folders(home):
        raise ModelError(
            f"the external weights {location!r} are behind a symbolic link that does not end "
            "beside the model's own file; copy them into its folder"
        )
    return real


def _real_folders(home: Path) -> set[Path]:
    """Where the model's real file may be. Of a folder, any ONNX file may be the model."""
    models = home.glob("*.onnx") if home.is_dir() else [home]
    return {model.resolve().parent for model in models} or {home.resolve()}


def locations(model: onnx.ModelProto) -> list[str]:
    """The names of the files that hold the model's external weights."""
    external = filter(uses_external_data, _tensors(model))
    return sorted({ExternalDataInfo(tensor).location for tensor in external})


def _tensors(message: Any) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, content in message.ListFields():
        if field.message_type is not None and field.name not in ("value_info", "metadata_props"):
            for part in [content] if hasattr(content, "ListFields") else content:
                yield from _tensors(part)
