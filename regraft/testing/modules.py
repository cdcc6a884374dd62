"""A small module in one line."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import relax

_DTYPE = re.compile(r"bool|(u?int|b?float)\d+")


def module(body: Callable[..., Any], /, **params: Any) -> tvm.IRModule:
    """A module whose `main` returns `body(*params)`: `module(relax.op.exp, x=(2, "n"))`.

    A parameter is a float32 shape, a `(shape, dtype)` pair, or a type. A string in a shape is a
    symbolic size.
    """
    symbols: dict[str, relax.Var] = {}
    variables = [relax.Var(name, _type_of(spec, symbols)) for name, spec in params.items()]
    builder = relax.BlockBuilder()
    with builder.function("main", variables):
        with builder.dataflow():
            result = builder.emit_output(body(*variables))
        builder.emit_func_output(result)
    return builder.get()


def _type_of(spec: Any, symbols: dict[str, relax.Var]) -> relax.Type:
    if not isinstance(spec, Sequence):
        return spec
    shape, dtype = spec if spec and isinstance(spec[0], list | tuple) else (spec, "float32")
    if shape and _DTYPE.fullmatch(str(shape[-1])):
        raise ValueError(
            f"{shape[-1]!r} would be a size; write ({tuple(shape[:-1])}, {shape[-1]!r})"
        )
    for name in (size for size in shape if isinstance(size, str)):
        symbols.setdefault(name, tvm.tirx.Var(name, "int64"))
    return relax.TensorType([symbols.get(size, size) for size in shape], dtype)
