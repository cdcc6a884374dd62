"""The user's own inputs for a model, from an `.npz` file."""

import difflib
import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and its kin)
import numpy as np
import tvm
from numpy.lib.npyio import NpzFile

from regraft.frontends.errors import blaming
from regraft.graph.operators import unknown_name
from regraft.indexing.reference import Array
from regraft.testing.parameters import Parameter
from regraft.tvm_helpers.defaults import FIXED_INPUT, feeding, fixed_inputs, overridable_in
from regraft.tvm_helpers.names import parameter_named


def read_inputs(path: Path, parameters: Sequence[Parameter], unnamed: int) -> dict[str, Array]:
    """The arrays of an `.npz` by name, or else in order for the first `unnamed` parameters."""
    with _opened(path) as archive, blaming(path):
        keys = _keys(archive.files, [each.name for each in parameters], unnamed)
        arrays = {name: archive[key] for name, key in keys.items()}
    return {
        each.name: _fitted(arrays[each.name], each, f"{path}: `{keys[each.name]}`")
        for each in parameters
        if each.name in arrays
    }


def names_in(path: Path, names: Collection[str], others: Collection[str] = ()) -> list[str]:
    """Those of `names` for which the file has an array. `others` are the model's other inputs."""
    with _opened(path) as archive, blaming(path):
        _refuse_misspelt(archive.files, [*others, *names] if others else [])
        return [name for key in archive.files if (name := parameter_named(key, names))]


def feeding_from(path: Path | None, mod: tvm.IRModule) -> tvm.IRModule:
    """`mod`, with the defaults that the file overrides as further inputs of `main`."""
    if path is None or "main" not in mod:
        return feeding(mod, ())
    for name in names_in(path, fixed_inputs(mod["main"])):
        raise ValueError(f"{path}: {FIXED_INPUT.format(name=name)}")
    required = [str(each.name) for each in mod["main"].params]
    return feeding(mod, names_in(path, overridable_in(mod), required))


def _opened(path: Path) -> NpzFile:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
        if any(member.endswith("data.pkl") for member in members):
            raise ValueError(f"{path}: torch.save wrote this file; write one with numpy.savez")
        if all(member.endswith(".npy") for member in members):
            return NpzFile(path.open("rb"), own_fid=True)
    raise ValueError(f"{path}: this is not an .npz file; write one with numpy.savez")


def _keys(keys: list[str], names: list[str], unnamed: int) -> dict[str, str]:
    """The key of each parameter that is given.

    Other keys are ignored only if every input is given, since they may then be recorded outputs.
    """
    named = {name: key for key in keys if (name := parameter_named(key, names))}
    strays = [key for key in keys if key not in named.values()]
    is_numbered = keys == [f"arr_{at}" for at in range(len(keys))]
    if not named and (is_numbered or len(keys) >= unnamed > 0):
        return dict(zip(names[:unnamed], keys, strict=False))
    if strays and not named.keys() >= set(names[:unnamed]):
        raise ValueError(unknown_name("input", strays[0], names))
    _refuse_misspelt(keys, names)
    return named


def _refuse_misspelt(keys: list[str], names: list[str]) -> None:
    """Refuses an unused key that is close to the name of a parameter that is not given."""
    named = {key: parameter_named(key, names) for key in keys}
    left_out = [name for name in names if name not in named.values()]
    for key in keys if any(named.values()) else ():
        if not named[key] and difflib.get_close_matches(key, left_out, cutoff=0.75):
            raise ValueError(unknown_name("input", key, names))


def _fitted(array: Array, parameter: Parameter, source: str) -> Array:
    """`array` in the parameter's dtype, if that changes no integer and no kind of number."""
    array = _typed(array, parameter.dtype)
    is_float = "float" in parameter.dtype and "float" in array.dtype.name
    if array.dtype.kind in "biuf" or "float" in array.dtype.name:
        with np.errstate(all="ignore"):
            converted = array.astype(parameter.dtype)
        if parameter.has_shape_of(array) and (is_float or np.array_equal(converted, array)):
            return converted
    raise ValueError(
        f"{source} is {array.dtype} {array.shape}, but the input `{parameter.name}` is "
        f"{parameter.dtype} {parameter.shape}"
    )


def _typed(array: Array, wanted: str) -> Array:
    """NumPy saves bfloat16 and the 8-bit floats as bare bytes."""
    if array.dtype == "V2":
        return array.view("bfloat16")
    return array.view(wanted) if array.dtype == "V1" and wanted.startswith("float8") else array
