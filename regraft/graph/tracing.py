"""Makes a module by calling a Python function on Relax variables."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
from tvm import relax

from regraft.graph.formulas import Formula
from regraft.graph.sizes import SizeContext, as_type, to_expr

_DTYPE = re.compile(r"bool|(u?int|b?float)\d+")


def trace(body: Callable[..., Any], params: Mapping[str, Any]) -> tvm.IRModule:
    """A module whose `main` returns `body(*params)`. Parameters are as for `testing.module`."""
    types = _types(list(params.values()))
    variables = [relax.Var(name, ty) for name, ty in zip(params, types, strict=True)]
    builder = relax.BlockBuilder()
    with builder.function("main", variables):
        with builder.dataflow():
            result = builder.emit_output(body(*variables))
        builder.emit_func_output(result)
    return builder.get()


def _types(specs: Sequence[Any]) -> list[relax.Type]:
    tensors = {
        at: shape_and_dtype(spec) for at, spec in enumerate(specs) if isinstance(spec, Sequence)
    }
    written = [size for shape, _ in tensors.values() for size in shape if isinstance(size, str)]
    symbols = {name: tvm.tirx.Var(name, "int64") for name in written if name.isidentifier()}
    scope = SizeContext([relax.ShapeType(list(symbols.values()))])
    sizes = {name: scope.index(symbol) for name, symbol in symbols.items()}

    def size_of(text: str) -> tvm.tirx.Expr:
        formula = Formula(text)
        if undefined := sorted(formula.names - sizes.keys()):
            raise ValueError(f"{text!r} needs a parameter with an axis of length {undefined[0]!r}")
        return to_expr(formula.evaluate(sizes))

    def tensor_type(shape: Sequence[Any], dtype: str) -> relax.Type:
        return relax.TensorType([size_of(n) if isinstance(n, str) else n for n in shape], dtype)

    return [
        tensor_type(*tensors[at]) if at in tensors else as_type(s) for at, s in enumerate(specs)
    ]


def shape_and_dtype(spec: Sequence[Any]) -> tuple[Sequence[Any], str]:
    shape, dtype = spec if spec and isinstance(spec[0], list | tuple) else (spec, "float32")
    if shape and _DTYPE.fullmatch(str(shape[-1])):
        raise ValueError(
            f"{shape[-1]!r} would be a size; write ({tuple(shape[:-1])}, {shape[-1]!r})"
        )
    return shape, dtype
