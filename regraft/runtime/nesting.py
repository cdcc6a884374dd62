"""From a call in the source model's own terms to a flat list of inputs, and back for results."""

import functools
from collections import namedtuple
from collections.abc import Mapping, Sequence
from typing import Any

from regraft.tvm_helpers.defaults import FIXED_INPUT
from regraft.tvm_helpers.manifest import SPARSE_COMPONENTS, Manifest, Tree

_MISSING = object()
_MOST_NAMES = 12


def flattened(
    arguments: Mapping[str, Tree],
    manifest: Manifest,
    positional: Sequence[Any],
    named: Mapping[str, Any],
    defaults: Mapping[int, Any] | None = None,
) -> tuple[Any, ...]:
    """A value for each input. A name is that of an argument, or of one input within it."""
    if len(positional) > len(arguments):
        raise TypeError(f"the model takes {_listed(list(arguments))}, but got {len(positional)}")
    flat = _Flat(manifest)
    for (name, tree), value in zip(arguments.items(), positional, strict=False):
        flat.fill(tree, value, name)
    for name, value in named.items():
        flat.fill(arguments[name] if name in arguments else flat.find(name, arguments), value, name)
    if defaults:
        flat.values = [
            defaults.get(at, x) if x is _MISSING else x for at, x in enumerate(flat.values)
        ]
    pairs = zip(manifest.inputs, flat.values, strict=True)
    if missing := [x.name for x, value in pairs if value is _MISSING]:
        raise TypeError(f"the call lacks {_listed(missing, 'input')}")
    return tuple(flat.values)


class _Flat:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self.values: list[Any] = [_MISSING] * len(manifest.inputs)

    def find(self, name: str, arguments: Mapping[str, Tree]) -> int:
        for at, each in enumerate(self._manifest.inputs):
            if each.name == name:
                return at
        if name in self._manifest.fixed_inputs:
            raise TypeError(FIXED_INPUT.format(name=name))
        raise TypeError(f"the model has no input `{name}`; it takes {_listed(list(arguments))}")

    def fill(self, tree: Tree, value: Any, path: str) -> None:
        match tree:
            case int(at) | {"number": at}:
                if self.values[at] is not _MISSING:
                    raise TypeError(f"`{path}` is given twice")
                self.values[at] = value
            case {"constant": constant}:
                if not _equals(value, constant):
                    raise ValueError(f"`{path}` was fixed at {constant!r} when it was exported")
            case {"tuple": parts} | {"list": parts}:
                if not isinstance(value, tuple | list) or len(value) != len(parts):
                    wanted = f"a tuple or list of {len(parts)}"
                    raise TypeError(f"`{path}` must be {wanted}, not {_described(value)}")
                for at, part in enumerate(parts):
                    self.fill(part, value[at], f"{path}[{at}]")
            case {"dict": parts} | {"record": parts}:
                keys = _keys(tree, parts)
                fields = _fields(value, keys, path)
                for key, part, field in zip(keys, parts.values(), fields, strict=True):
                    self.fill(part, field, f"{path}[{key!r}]")
            case {"sparse": parts, "layout": layout, "shape": shape}:
                self.fill({"tuple": parts}, _components(value, layout, shape, path), path)


def _components(value: Any, layout: str, shape: list[int], path: str) -> Sequence[Any]:
    """Those of a sparse matrix, which may also be given as a tuple of them."""
    if isinstance(value, tuple):
        return value
    if str(getattr(value, "layout", None)) != f"torch.{layout}":
        raise TypeError(f"`{path}` must be a PyTorch tensor with the layout {layout}")
    if list(value.shape) != shape:
        raise ValueError(f"`{path}` must have the shape {shape}, not {list(value.shape)}")
    return [getattr(value, name)() for name in SPARSE_COMPONENTS[layout]]


def _keys(tree: Any, parts: Mapping[str, Tree]) -> list[Any]:
    return list(tree.get("keys", parts))


def _equals(value: Any, constant: Any) -> bool:
    if not isinstance(value, int | float | str | None):
        return False
    return bool(value == constant or (value != value and constant != constant))


def _fields(value: Any, keys: list[Any], path: str) -> list[Any]:
    if isinstance(value, Mapping):
        if value.keys() == set(keys):
            return [value[key] for key in keys]
    elif all(hasattr(value, str(key)) for key in keys):
        return [getattr(value, key) for key in keys]
    elif isinstance(value, tuple) and len(value) == len(keys):
        return list(value)
    raise TypeError(f"`{path}` must have the keys {keys}, and is {_described(value)}")


def _described(value: Any) -> str:
    kind = f"a {type(value).__name__}"
    if isinstance(value, Mapping):
        return f"{kind} with {list(value)}"
    return f"{kind} of {len(value)}" if isinstance(value, tuple | list) else kind


def _listed(names: list[str], noun: str = "argument") -> str:
    shown = ", ".join(names[:_MOST_NAMES]) + (", ..." if len(names) > _MOST_NAMES else "")
    return f"{len(names)} {noun}{'' if len(names) == 1 else 's'} ({shown})"


def nested(tree: Tree, values: Mapping[int, Any]) -> Any:
    if isinstance(tree, int):
        return values[tree]
    match tree:
        case {"tuple": parts} | {"sparse": parts}:
            return tuple([nested(part, values) for part in parts])
        case {"list": parts}:
            return [nested(part, values) for part in parts]
        case {"dict": parts}:
            keyed = zip(_keys(tree, parts), parts.values(), strict=True)
            return {key: nested(part, values) for key, part in keyed}
        case {"record": parts}:
            return _record_type(tuple(parts))(*[nested(part, values) for part in parts.values()])
        case {"number": at}:
            return (values[at] if hasattr(values[at], "item") else values[at].numpy()).item()
    return tree["constant"]


@functools.cache
def _record_type(fields: tuple[str, ...]) -> Any:
    """A named tuple that also takes a name as a key, since not every name is an identifier."""

    def item(self: tuple[Any, ...], key: Any) -> Any:
        if isinstance(key, str) and key not in fields:
            raise KeyError(key)
        return tuple.__getitem__(self, fields.index(key) if isinstance(key, str) else key)

    base = namedtuple("Outputs", fields, rename=True)  # type: ignore[misc]
    return type("Outputs", (base,), {"__getitem__": item, "__slots__": ()})
