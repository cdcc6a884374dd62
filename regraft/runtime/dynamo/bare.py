"""Calls a traced graph without AOTAutograd, where that adds next to nothing to the graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Function = Callable[..., Any]


def is_bare(facts: Any, input_count: int) -> bool:
    """Whether the graph takes the arguments, and gives the results, just as the caller has them.

    `facts` is AOTAutograd's `ViewAndMutationMeta`.
    """
    aliases = facts.num_outputs_aliased + facts.num_intermediate_bases
    effects = facts.tokens or facts.grad_enabled_mutation is not None
    epilogue = aliases or effects or facts.mutated_inp_runtime_indices or facts.dynamic_outputs
    return len(facts.input_info) == input_count and not epilogue


def without_autograd(function: Function, mutated: Sequence[int]) -> Function:
    """`function` takes one list. Autograd is told of a change to each `mutated` argument."""

    def run(*args: Any) -> Any:
        torch.autograd.graph.increment_version([args[at] for at in mutated])
        with torch.no_grad():
            return function(list(args))

    return run
