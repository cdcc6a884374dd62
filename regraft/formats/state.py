"""What an imported function records about the tensors that its program mutates."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import tvm
from tvm import IRModule, relax
from tvm.runtime import Tensor

from regraft.formats.builder import Builder, Expr, constant, dtype_of

Result: TypeAlias = tuple[relax.Var | None, Expr]
"""A result of `main`, after the parameter whose new value it is, if any."""

_DONATE = "regraft.donate"
_INITIAL = "regraft.initial_state"
_VIEWS = ("relax.reshape", "relax.expand_dims", "relax.squeeze", "relax.permute_dims")


def with_state(
    function: relax.Function, mutated: Sequence[str], buffers: Mapping[str, relax.Expr]
) -> relax.Function:
    """Name the mutated parameters, and keep the constant that each buffer among them starts as."""
    if mutated:
        function = function.with_attr(_DONATE, list(mutated))
    if buffers:
        function = function.with_attr(_INITIAL, dict(buffers))
    return function


def separated(b: Builder, results: Sequence[Result]) -> list[Expr]:
    """Results among which each new state has memory of its own, for the next call to overwrite.

    Relax has no copy, and would return `buffer.copy_(x)` as the caller's own `x`.
    A `where` stands in for one.
    """
    state: dict[relax.Var, Expr] = {}
    taken: set[Expr] = set()
    for param, value in results:
        if param is not None and param not in state:
            source = _source(b, value)
            is_shared = source in taken or (source in b.params and not source.same_as(param))
            if is_shared or _is_constant(b, source):
                source = value = _copy(b, value, param)
            state[param] = value
            taken.add(source)

    def own(value: Expr) -> Expr:
        return (
            _copy(b, value, constant(0, dtype_of(value))) if _source(b, value) in taken else value
        )

    return [own(value) if param is None else state[param] for param, value in results]


def _copy(b: Builder, value: Expr, unused: Expr) -> Expr:
    return b.emit(relax.op.where(constant(True, "bool"), value, unused))


def _source(b: Builder, value: Expr) -> Expr:
    """The tensor of which `value` may become a view."""
    while isinstance(value, relax.Var):
        bound = b.bb.lookup_binding(value)
        if isinstance(bound, relax.Call) and getattr(bound.op, "name", None) in _VIEWS:
            bound = bound.args[0]
        if not isinstance(bound, relax.Var | tvm.ir.GenericConst):
            break
        value = bound
    return value


def _is_constant(b: Builder, value: Expr) -> bool:
    """Whether TVM may fold `value`, and return the same tensor from every call."""
    pending = [value]
    seen: set[relax.Var] = set()
    while pending:
        for var in set(relax.analysis.free_vars(pending.pop())) - seen:
            if (bound := b.bb.lookup_binding(var)) is None:
                return False
            seen.add(var)
            pending.append(bound)
    return True


def initial_state(mod: IRModule, device: tvm.runtime.Device | None = None) -> dict[str, Tensor]:
    """New copies of the first values of the buffers that `main` takes after the model's inputs.

    They come by parameter name, in the order of the parameters, on `device` (default: the CPU).
    """
    main = mod["main"]
    initial = main.attrs.get(_INITIAL, {})
    return {
        str(param.name): initial[param.name].value.copyto(device or tvm.cpu())
        for param in main.params
        if param.name in initial
    }
