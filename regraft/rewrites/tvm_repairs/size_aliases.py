"""Removes the casts that only rename known sizes, since they hide a tensor from the rules."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import tvm_ffi
from tvm import relax, tirx

from regraft.graph.sizes import dimensions, size_variables
from regraft.tvm_helpers.expressions import bindings_of, casts_in, with_bindings_replaced

Definition = tuple[tirx.Var, tirx.Expr | None]
"""A size variable, and the known size that it stands for, if there is one."""


def without_size_aliases(function: relax.Function) -> relax.Function:
    """`function` with such sizes under their old names, and no cast that then checks nothing."""
    if not casts_in(function):
        return function
    while renamed := _aliases(function):
        function = function.bind_symbolic_vars(renamed)
    idle = [c for c in casts_in(function) if tvm_ffi.structural_equal(c.ty, c.value.ty)]
    aliases = {cast.var: [relax.VarBinding(cast.var, cast.value)] for cast in idle}
    return with_bindings_replaced(function, aliases)


def _aliases(function: relax.Function) -> dict[tirx.Var, tirx.Expr]:
    """The size that each alias stands for. One that two branches define is left out."""
    meanings = defaultdict(list)
    for variable, size in _definitions(function, ()):
        meanings[variable].append(size)
    only = {name: sizes[0] for name, sizes in meanings.items() if len(sizes) == 1}
    found = {name: size for name, size in only.items() if size is not None}
    # An alias of an alias waits for the next round.
    return {
        name: size
        for name, size in found.items()
        if not any(each in found for each in relax.analysis.free_vars(size))
    }


def _definitions(expr: relax.Expr, outer: Iterable[tirx.Var]) -> Iterator[Definition]:
    defined = set(outer)
    if isinstance(expr, relax.If):
        for branch in (expr.true_branch, expr.false_branch):
            yield from _definitions(branch, defined)
    elif isinstance(expr, relax.Function):
        given = [size for each in expr.params for size in (each, *size_variables(each.ty))]
        yield from ((size, None) for size in given if size not in defined)
        yield from _definitions(expr.body, defined.union(given))
    elif isinstance(expr, relax.SeqExpr):
        for binding in bindings_of(expr):
            if isinstance(binding.value, relax.If | relax.Function):
                yield from _definitions(binding.value, defined)
            for variable, size in _named_by(binding):
                if variable not in defined:
                    defined.add(variable)
                    yield variable, size


def _named_by(binding: relax.Binding) -> list[Definition]:
    if not isinstance(binding, relax.MatchCast):
        return [(binding.var, None)]
    new, old = dimensions(binding.ty), dimensions(binding.value.ty)
    if new is None or old is None or len(new) != len(old):
        return [(size, None) for size in size_variables(binding.ty)]
    return [pair for pair in zip(new, old, strict=True) if isinstance(pair[0], tirx.Var)]
