"""A small module in one line."""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import relax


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
    for name in (size for size in shape if isinstance(size, str)):
        symbols.setdefault(name, tvm.tirx.Var(name, "int64"))
    return relax.TensorType([symbols.get(size, size) for size in shape], dtype)
