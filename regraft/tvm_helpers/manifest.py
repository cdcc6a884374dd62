"""What an executable says about itself: how to call it, and what it needs in order to run."""

import json
import re
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeAlias

from regraft.tvm_helpers.caches import Cache

FUNCTION = "regraft_manifest"
"""A function of the virtual machine, which returns the manifest as JSON."""

FORMAT = 1
OPENING = f'{{"{FUNCTION}": '
"""How the JSON begins, so that it can be found in a library without loading that."""

NESTING = "regraft.nesting"
"""A function attribute: a `Nesting`, as JSON."""

INITIAL_STATE = "regraft.initial_state"
"""A function attribute: the first value of each parameter that is state."""

ZEROS = "zeros"

Tree: TypeAlias = int | dict[str, Any]
"""A position among the inputs or outputs, or one of these:

{"tuple": [tree, ...]}    {"dict": {key: tree}}       {"number": position}
{"list": [tree, ...]}     {"record": {field: tree}}   {"constant": value}

A sparse matrix is {"sparse": [position, ...], "layout": name, "shape": [rows, columns]}.
"""

SPARSE_COMPONENTS = {
    "sparse_coo": ("_indices", "_values"),
    "sparse_csr": ("crow_indices", "col_indices", "values"),
    "sparse_csc": ("ccol_indices", "row_indices", "values"),
}
"""For each layout, PyTorch's methods that give the inputs which a sparse matrix becomes."""


def positions_in(tree: Tree) -> list[int]:
    match tree:
        case int(at) | {"number": at}:
            return [at]
        case {"tuple": parts} | {"list": parts} | {"sparse": parts}:
            return [at for part in parts for at in positions_in(part)]
        case {"dict": parts} | {"record": parts}:
            return [at for part in parts.values() for at in positions_in(part)]
    return []


@dataclass(frozen=True)
class Nesting:
    """How the source model arranges the inputs and the outputs, which Relax has flat."""

    arguments: dict[str, Tree]
    result: Tree

    def to_json(self) -> str:
        return json.dumps(asdict(self))


@dataclass(frozen=True)
class Port:
    """A parameter or a result. Whatever is not known is None, and a symbolic size is text."""

    name: str
    kind: Literal["tensor", "shape", "tuple", "other"] = "tensor"
    dtype: str | None = None
    shape: tuple[int | str | None, ...] | None = None

    @property
    def type(self) -> str:
        """Such as `float32[batch, 128]`."""
        name = self.dtype or self.kind
        if self.shape is None:
            return name
        return f"{name}[{', '.join('?' if size is None else str(size) for size in self.shape)}]"

    @property
    def is_static(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)


def size_from_script(text: str) -> int | str:
    """A size as a `Port` has it, from its text in TVMScript."""
    text = re.sub(r"T\.int64\((-?\d+)\)", r"\1", text.strip().splitlines()[-1])
    return int(text) if text.isdecimal() else text


@dataclass(frozen=True)
class Input(Port):
    access: Literal["read", "donated", "mutated"] | None = "read"
    """A donated input may be overwritten. A mutated one is, since the source model does so."""


@dataclass(frozen=True)
class Buffer(Port):
    """A parameter whose first value is stored: state, or an input's default."""

    initial: str = ZEROS
    """`ZEROS`, or the function of the virtual machine that returns the first value."""


@dataclass(frozen=True)
class Output(Port):
    replaces: str | None = None
    """The input or buffer whose new value this is, or whose memory it takes over."""
    in_place: bool = False
    """Whether it is sure to lie in the memory of what it replaces."""


@dataclass(frozen=True)
class Build:
    """What the code was compiled by, and for."""

    versions: dict[str, str]
    target: dict[str, Any]
    architecture: str
    cpu_features: list[str]
    alignment: int
    """What a tensor's address must be a multiple of, besides the size of its elements."""


@dataclass(frozen=True)
class Appending:
    """The names of the two functions that `caches.py` describes, and their caches."""

    function: str
    room: str
    caches: tuple[Cache, ...]


@dataclass(frozen=True)
class Manifest:
    function: str
    inputs: tuple[Input, ...]
    state: tuple[Buffer, ...]
    outputs: tuple[Output, ...] | None
    returns_tuple: bool | None
    nesting: Nesting | None
    sizes_depend_on_data: bool = False
    build: Build | None = None
    overriding: "Manifest | None" = None
    """The function that takes the same inputs, and then those that have defaults."""
    defaults: tuple[Buffer, ...] = ()
    """The defaults of the last inputs, in the manifest of that function."""
    fixed_inputs: tuple[str, ...] = ()
    """Inputs of the source model that always have their defaults."""
    appending: Appending | None = None

    def to_dict(self) -> dict[str, Any]:
        return {FUNCTION: FORMAT, **asdict(self)}

    @staticmethod
    def from_json(text: str | bytes) -> "Manifest":
        fields = json.loads(text)
        if (found := fields.pop(FUNCTION)) != FORMAT:
            raise ValueError(f"its manifest has the format {found}, which needs a later regraft")
        return _manifest_from(fields)


def _manifest_from(fields: dict[str, Any]) -> Manifest:
    kinds = {"inputs": Input, "state": Buffer, "defaults": Buffer, "outputs": Output}
    parts: dict[str, Any] = {
        name: tuple(
            kind(**port | {"shape": None if port["shape"] is None else tuple(port["shape"])})
            for port in fields.get(name, ())
        )
        for name, kind in kinds.items()
    }
    parts["nesting"] = Nesting(**fields["nesting"])
    parts["build"] = fields["build"] and Build(**fields["build"])
    parts["overriding"] = fields.get("overriding") and _manifest_from(fields["overriding"])
    parts["fixed_inputs"] = tuple(fields.get("fixed_inputs", ()))
    if appending := fields.get("appending"):
        caches = tuple(Cache(**each) for each in appending["caches"])
        parts["appending"] = Appending(**appending | {"caches": caches})
    return Manifest(**fields | parts)
