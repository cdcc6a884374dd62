"""The user's choice of values for symbolic sizes."""

from collections.abc import Mapping, Sequence
from numbers import Integral

import tvm
from tvm import IRModule, relax

from regraft.frontends.errors import ModelError

Sizes = Mapping[str, int | Sequence[int]]
# The shape of each input, with a symbolic size given by its name.
Signature = Mapping[str, Sequence[int | str]]


def chosen_sizes(signature: Signature, sizes: Sizes) -> dict[str, int]:
    """The value of each symbol that `sizes` fixes, by name or through an input's shape."""
    symbols = sorted({n for shape in signature.values() for n in shape if isinstance(n, str)})
    chosen: dict[str, int] = {}
    for name, given in sizes.items():
        values = list(given) if isinstance(given, Sequence) else [given]
        if not all(isinstance(value, Integral) and value >= 0 for value in values):
            raise ModelError(f"the size of {name!r} must be whole and not negative, got {given}")
        if name in symbols and len(values) == 1:
            shape: Sequence[int | str] = [name]
        elif name in signature:
            shape = signature[name]
        else:
            raise ModelError(
                f"no input or symbolic size is called {name!r}; the inputs are "
                + ", ".join(f"{key}{_shown(shape)}" for key, shape in signature.items())
            )
        known = [
            chosen.setdefault(size, int(value)) if isinstance(size, str) else size
            for size, value in zip(shape, values, strict=False)
        ]
        if len(values) != len(shape) or known != values:
            wanted = [*known, *shape[len(known) :]]
            raise ModelError(f"{name!r} cannot be {_shown(values)}: it is {_shown(wanted)}")
    return chosen


def fix_sizes(mod: IRModule, sizes: Sizes) -> IRModule:
    """The module with the chosen sizes substituted in `main`."""
    if not sizes:
        return mod
    signature = {
        str(param.name): [_described(size) for size in param.ty.shape]
        for param in mod["main"].params
        if isinstance(param.ty, relax.TensorType) and isinstance(param.ty.shape, relax.ShapeExpr)
    }
    return relax.transform.BindSymbolicVars(chosen_sizes(signature, sizes), "main")(mod)


def _described(size: tvm.ir.Expr) -> int | str:
    if isinstance(size, tvm.tirx.IntImm):
        return int(size)
    return str(size.name if isinstance(size, tvm.ir.Var) else size)


def _shown(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"
