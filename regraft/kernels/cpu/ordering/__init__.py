"""Sorting, selecting the k best and grouping on a CPU. All take time linear in the keys."""

from dataclasses import replace

from regraft.indexing.operations import as_scatter
from regraft.indexing.ordering import Group, Ordering, Sort
from regraft.kernels.addressing import Signature
from regraft.kernels.bodies import computing_indices
from regraft.kernels.cpu import checks
from regraft.kernels.cpu.evaluation.instructions import Instructions
from regraft.kernels.cpu.evaluation.vectors import Vectors
from regraft.kernels.cpu.machine import Machine
from regraft.kernels.cpu.ordering.grouping import emit_group
from regraft.kernels.cpu.ordering.sorting import emit_sort
from regraft.kernels.cpu.scratch import Array
from regraft.kernels.cpu.stack import StackCode
from regraft.kernels.cpu.support import with_support, wrapping_sum
from regraft.kernels.settings import Kernel, Settings


def build_ordering(ordering: Ordering, settings: Settings, machine: Machine) -> Kernel:
    signature, code = Signature(ordering, settings, any_alignment=True), StackCode()
    arithmetic, nest = Instructions(code), as_scatter(ordering)
    scope = computing_indices(replace(signature.scope, wrapping_sum=wrapping_sum), arithmetic)
    if settings.bounds == "error" and checks.strict_guards(nest):
        checks.check_first(code, scope, nest, machine)
        ordering = replace(ordering, body=checks.once_checked(nest).body)
    start, result = Vectors(arithmetic, scope, machine=machine), Array(code, signature.result)
    if isinstance(ordering, Sort):
        strategy = emit_sort(ordering, start, result)
    else:
        assert isinstance(ordering, Group)
        strategy = emit_group(ordering, start, result)
    return Kernel(signature.function(with_support(code.finish())), strategy)
