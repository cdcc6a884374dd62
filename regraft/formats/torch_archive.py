"""Reads a `.pt2` archive without running code from it.

`torch.export.load` unpickles the sample inputs and some weights, evaluates shape expressions,
imports the modules that a call signature names, and compiles Python out of the graph's names.
Here the parts that an import does not need are dropped, and the rest is checked beforehand.
"""

import ast
import importlib
import io
import json
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.utils import _pytree as pytree

from regraft.formats import limits
from regraft.formats.torch_calls import restore_call
from regraft.frontends.errors import ModelError, blaming, needs_code

_IDENTIFIER = r"\w*"
_PYTHON_OPERATORS = (
    "add sub mul floordiv truediv mod pow neg pos abs eq ne lt le gt ge and_ or_ xor"
)
_OPERATOR = (
    r"torch\.ops\.\w+\.(?!__\w+__$|from_file\b|save\b)\w+(\.[a-zA-Z]\w*|\._[a-z]\w*)?"
    r"|torch\._?sym_[a-z]+|math\.[a-z0-9]+"
    rf"|_operator\.(getitem|lshift|rshift|{'|'.join(_PYTHON_OPERATORS.split())})"
)
# What the strings under each key may be. Any other string has to look like the name of a weight.
_PATTERNS = {
    **dict.fromkeys(["name", "as_name", "user_input_name"], _IDENTIFIER),
    **dict.fromkeys(["target", "as_operator"], _OPERATOR),
    **dict.fromkeys(["as_string", "as_strings"], r"(?s).*"),
}
_WEIGHT_NAME = r"[\w./:<> +-]*"
_UNNEEDED = {"metadata": dict, "guards_code": list, "treespec_namedtuple_fields": dict}
_SHAPE_FUNCTIONS = re.compile(
    "Integer|Float|Rational|Add|Mul|Pow|Abs|Max|Min|Mod|PythonMod|ModularIndexing|Identity|Where"
    "|(Floor|Clean|Ceil|IntTrue|FloatTrue)Div|(Ceil|Floor|Trunc|Round)ToInt|(Trunc)?ToFloat"
    "|PowByNatural|FloatPow|RoundDecimal|[LR]Shift|floor|ceiling|OpaqueUnaryFn_[a-z0-9]+"
    "|And|Or|Not|Equality|Unequality|Eq|Ne|(Strict)?(Less|Greater)Than|Piecewise|ExprCondPair"
    "|IsNonOverlappingAndDenseIndicator|BitwiseFn_bitwise_[a-z]+|Symbol"
)


class _NeedsCodeError(ModelError):
    """The archive holds something that is more than data."""


def read_program(path: Path, allow_code: bool) -> torch.export.ExportedProgram:
    try:
        with zipfile.ZipFile(path) as archive:
            return _Archive(archive).program()
    except zipfile.BadZipFile as error:
        raise ModelError(f"the archive is truncated or damaged ({error})") from error
    except _NeedsCodeError as reason:
        if not allow_code:
            raise needs_code(str(reason)) from None
    with path.open("rb") as file:
        return torch.export.load(file)


class _Archive:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        # Every name starts with one folder, which is called after the file as it was first saved.
        self._entries = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        self._storages: dict[str, torch.Tensor] = {}
        total = sum(info.file_size for info in archive.infolist())
        limits.check_size("the unpacked archive", total, limits.ARCHIVE_BYTES)

    def program(self) -> torch.export.ExportedProgram:
        if "models/model.json" not in self._entries:
            raise ModelError(
                "this archive holds no program from a recent torch.export.save; "
                "export a checkpoint or a TorchScript model with torch.export first"
            )
        written = self._json("models/model.json")
        document = _sanitised(written, "", depth=0)
        if b"torch.ops.transformers." in self._read("models/model.json"):
            with blaming("the program uses operators that the transformers package defines"):
                importlib.import_module("transformers.integrations.moe")
        weights, constants = self._tensors("weights"), self._tensors("constants")
        with blaming(f"PyTorch {torch.__version__} cannot read the program"):
            _flatten_signature(document["graph_module"])
            document["verifiers"] = ["TRAINING"]
            fields = serialize._dict_to_dataclass(schema.ExportedProgram, document)
            reader = serialize.ExportedProgramDeserializer()
            program = reader.deserialize(fields, weights, constants)
            # PyTorch runs this text only in `program.module()`, which an import never calls.
            program._guards_code = written.get("guards_code", [])
        restore_call(program, written["graph_module"])
        return program

    def _read(self, name: str) -> bytes:
        if name not in self._entries:
            raise ModelError(f"the archive lacks {name}")
        return self._archive.read(self._entries[name])

    def _json(self, name: str) -> Any:
        if name in self._entries:
            limits.check_size(name, self._entries[name].file_size, limits.ARCHIVE_GRAPH_BYTES)
        with blaming(f"{name} is damaged"):
            return json.loads(self._read(name))

    def _tensors(self, kind: str) -> dict[str, Any]:
        if f"data/{kind}/model.pt" in self._entries:  # As PyTorch 2.8 wrote them.
            return dict(_unpickled(self._read(f"data/{kind}/model.pt"), kind))
        config = self._json(f"data/{kind}/model_{kind}_config.json")["config"]
        return {
            name: self._tensor(name, f"data/{kind}/{entry['path_name']}", entry)
            for name, entry in config.items()
        }

    def _tensor(self, name: str, record: str, entry: dict[str, Any]) -> Any:
        _check_string(name, "")
        if entry["use_pickle"]:
            return _unpickled(self._read(record), name)
        with blaming(f"the weights {name!r} are damaged"):
            meta = entry["tensor_meta"]
            if record not in self._storages:
                content = bytearray(self._read(record)) or bytearray(8 * _is_empty(meta))
                self._storages[record] = torch.frombuffer(content, dtype=torch.uint8)
            storage = self._storages[record].view(serialize.deserialize_scalar_type(meta["dtype"]))
            sizes, strides = ([n["as_int"] for n in meta[key]] for key in ("sizes", "strides"))
            tensor = storage.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
        return torch.nn.Parameter(tensor, requires_grad=False) if entry["is_param"] else tensor


def _is_empty(meta: dict[str, Any]) -> bool:
    return any(size["as_int"] == 0 for size in meta["sizes"])


def _unpickled(content: bytes, name: str) -> Any:
    try:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError):
        raise _NeedsCodeError(f"{name!r} is a pickled object") from None


def _sanitised(item: Any, key: str, depth: int) -> Any:
    """The program's JSON without what is not needed, on the CPU, with every string checked."""
    if depth > limits.ARCHIVE_NESTING:
        raise ModelError(f"the program nests deeper than the limit of {limits.ARCHIVE_NESTING}")
    if key in _UNNEEDED:
        return _UNNEEDED[key]()
    if key in ("device", "as_device"):
        return {"type": "cpu", "index": None}
    if key in ("module_call_graph", "torch_version"):
        return [] if key == "module_call_graph" else ""
    if isinstance(item, dict) and key.endswith("_values"):
        # These are keyed by the names of nodes, and an input may be called `device` or `metadata`.
        return {name: _sanitised(value, "", depth + 1) for name, value in item.items()}
    if isinstance(item, dict):
        return {name: _sanitised(value, name, depth + 1) for name, value in item.items()}
    if isinstance(item, list):
        return [_sanitised(value, key, depth + 1) for value in item]
    if isinstance(item, str):
        _check_string(item, key)
    return item


def _check_string(text: str, key: str) -> None:
    if key == "expr_str":
        if not _is_arithmetic(text):
            raise _NeedsCodeError(f"the size {text[:60]!r} is not plain arithmetic")
    elif not re.fullmatch(_PATTERNS.get(key, _WEIGHT_NAME), text):
        raise _NeedsCodeError(f"{text[:60]!r} is not a plain {key or 'name'}")


def _is_arithmetic(text: str) -> bool:
    """Whether SymPy, which calls `eval` on it and on strings within it, will only do arithmetic."""
    try:
        return _is_term(ast.parse(text, mode="eval").body)
    except (SyntaxError, RecursionError):
        return False


def _is_term(node: ast.expr) -> bool:
    match node:
        case ast.Constant(int() | float()):
            return True
        case ast.Name(name):
            return bool(re.fullmatch(r"[a-z]{1,3}\d+|true|false|(int_)?oo", name))
        case ast.UnaryOp(operand=operand):
            return _is_term(operand)
        case ast.Call(ast.Name("Symbol" | "Float"), [ast.Constant(str(text))], flags):
            is_plain = re.fullmatch(r"[a-z]{1,3}\d+|[\d.e+-]+", text)
            return bool(is_plain) and all(_is_term(flag.value) for flag in flags)
        case ast.Call(ast.Name(name), arguments, []):
            return bool(_SHAPE_FUNCTIONS.fullmatch(name)) and all(map(_is_term, arguments))
    return False


def _flatten_signature(module: dict[str, Any]) -> None:
    """Make the program take and return flat tuples, so that no class of its author's is needed."""

    def count(specs: list[dict[str, Any]], *kinds: str) -> tuple[int, ...]:
        return tuple(0 for spec in specs for kind in kinds if kind in spec)

    inputs = count(module["signature"]["input_specs"], "user_input", "constant_input")
    outputs = count(module["signature"]["output_specs"], "user_output")
    signature = {
        "inputs": [],
        "outputs": [],
        "in_spec": pytree.treespec_dumps(pytree.tree_structure((inputs, {}))),
        "out_spec": pytree.treespec_dumps(pytree.tree_structure(outputs)),
        "forward_arg_names": None,
    }
    module["module_call_graph"] = [{"fqn": "", "signature": signature}]
