"""Applies the repairs of single operators to whatever is left for TVM's kernels."""

from collections.abc import Callable
from functools import partial

import tvm
from tvm import relax

from regraft.graph.graph import Graph
from regraft.graph.kernels import adding_kernels
from regraft.graph.value import Value
from regraft.graph.writing import edit_function, everywhere, schedule
from regraft.rewrites.driver import replacing
from regraft.rewrites.tvm_repairs.divisions import with_division_guarded
from regraft.rewrites.tvm_repairs.empty_axes import with_empty_axis_handled
from regraft.rewrites.tvm_repairs.nans import (
    with_nans_kept,
    with_nans_kept_in_layers,
    with_position_searched,
)
from regraft.rewrites.tvm_repairs.norms import with_layer_norm_of_any_float
from regraft.rewrites.tvm_repairs.signs import with_unsigned_signs_respelt
from regraft.rewrites.tvm_repairs.simplifier import shielded, with_negation_hidden
from regraft.rewrites.tvm_repairs.sorts import with_integer_keys
from regraft.tvm_helpers.modules import map_functions, module_pass


def with_arithmetic_repaired(function: relax.Function) -> relax.Function:
    """`function` with its arithmetic rewritten so that stock TVM gives NumPy's results."""
    return edit_function(function, everywhere(_repair_arithmetic))


def with_numbers_shielded(function: relax.Function) -> relax.Function:
    """`function` without what TVM would simplify wrongly. Its other operators stay as they are."""
    return edit_function(function, everywhere(_shield))


def RepairOperators() -> tvm.transform.Pass:
    """Repairs what `Lower` and `Simplify` do, and also divisions, negations, sorts and layers."""

    def repair(graph: Graph) -> None:
        _replace_each(graph, with_integer_keys)
        _replace_each(graph, with_layer_norm_of_any_float)
        _replace_each(graph, with_nans_kept_in_layers)
        _replace_each(graph, with_division_guarded)
        _repair_arithmetic(graph)
        _replace_each(graph, with_negation_hidden)

    def repair_function(name: str, function: relax.Function) -> relax.Function:
        return edit_function(function, everywhere(repair))

    change = adding_kernels(lambda mod: map_functions(mod, repair_function))
    return module_pass("regraft.RepairOperators", change)


def _repair_arithmetic(graph: Graph) -> None:
    _replace_each(graph, with_unsigned_signs_respelt)
    _replace_each(graph, with_position_searched)  # It adds a reduction, for the next two to repair.
    _replace_each(graph, with_empty_axis_handled)
    _replace_each(graph, with_nans_kept)
    _shield(graph)


def _shield(graph: Graph) -> None:
    _replace_each(graph, partial(shielded, scales={}))


def _replace_each(graph: Graph, repair: Callable[[Value], Value | None]) -> None:
    for value in schedule(graph):
        if value.is_live and (new := repair(value)):
            replacing.apply(graph, {value: new}, replacing.fresh_values({value: new}))
