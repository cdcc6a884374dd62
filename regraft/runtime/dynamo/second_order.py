"""Makes `backward(create_graph=True)` work, by running that call again in PyTorch.

AOTAutograd's backward graph cannot be differentiated. A hook on its node replaces its results by
PyTorch's own whenever they have to be.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd.graph import Node

Function = Callable[..., Any]

# Running statistics are copied in every call, in case it has to be repeated. A cache is not.
_MOST_COPIED = 2**16


def twice_differentiable(
    compiled: Function, eager: Function, mutated: Collection[int], is_random: bool
) -> Function:
    """`mutated` has the positions of the arguments that a call writes to."""

    def run(*args: Any) -> Any:
        repeat = _Repeat(eager, args, mutated, is_random)
        results = compiled(*args)
        repeat.attach(args, results)
        return results

    return run


class _Repeat:
    """All that it takes to make one call again."""

    def __init__(
        self, eager: Function, args: Sequence[Any], mutated: Collection[int], is_random: bool
    ) -> None:
        self._eager, self._args, self._mutated = eager, list(map(_held, args)), mutated
        self._obstacle = ""
        for at in mutated:
            if args[at].requires_grad or args[at].numel() > _MOST_COPIED:
                self._obstacle = "it mutates a large input, or one that needs a gradient"
            else:
                self._args[at] = args[at].clone()
        tensors = ((at, x) for at, x in enumerate(args) if isinstance(x, torch.Tensor))
        self._watched = [self._args[at] if at in mutated else _watch(x) for at, x in tensors]
        self._versions = _versions(self._watched)
        self._random = torch.get_rng_state() if is_random else None
        self._autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        self._slots: dict[int, int] = {}
        """The position of each of the node's outputs among the call's results."""

    def attach(self, args: Sequence[Any], results: Sequence[Any]) -> None:
        given = {id(x.grad_fn) for x in args if isinstance(x, torch.Tensor)}
        node: Node | None = None
        for at, result in enumerate(results):
            whole = result if getattr(result, "_base", None) is None else result._base
            maker = getattr(whole, "grad_fn", None)
            if type(maker).__name__ == "CompiledFunctionBackward" and id(maker) not in given:
                node = maker
                if result.grad_fn is maker:
                    self._slots[result.output_nr] = at
        if node is not None:
            node.register_hook(self._replace)

    def _replace(self, ours: Sequence[Any], incoming: Sequence[Any]) -> tuple[Any, ...] | None:
        gradients = self._gradients(ours, incoming) if torch.is_grad_enabled() else None
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self._args, self._watched = [], []
        return gradients

    def _gradients(self, ours: Sequence[Any], incoming: Sequence[Any]) -> tuple[Any, ...]:
        flowing = {slot: each for slot, each in enumerate(incoming) if each is not None}
        if reason := self._why_not(ours, flowing):
            raise RuntimeError(f"regraft cannot use create_graph=True on this call: {reason}")
        # Views of their own, in case one argument was computed from another.
        args = [x.view_as(x) if getattr(x, "requires_grad", False) else x for x in self._args]
        args = [x.clone() if at in self._mutated else x for at, x in enumerate(args)]
        results = self._repeated(args)
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        wanted = [x for x, own in zip(tensors, ours, strict=True) if own is not None]
        found = torch.autograd.grad(
            [results[self._slots[slot]] for slot in flowing],
            wanted,
            list(flowing.values()),
            create_graph=True,
            materialize_grads=True,
        )
        remaining = iter(found)
        return tuple(None if own is None else next(remaining) for own in ours)

    def _why_not(self, ours: Sequence[Any], flowing: Collection[int]) -> str:
        if _versions(self._watched) != self._versions:
            return "one of its inputs has been changed in place since"
        if len(ours) != len(self._versions) or not self._slots.keys() >= set(flowing):
            return "its results are views of each other"
        return self._obstacle

    def _repeated(self, args: Sequence[Any]) -> Any:
        with ExitStack() as state:
            state.enter_context(torch.autocast("cpu", *self._autocast))
            if self._random is not None:
                state.enter_context(torch.random.fork_rng(devices=[]))
                torch.set_rng_state(self._random)
            return self._eager(*args)


def _held(x: Any) -> Any:
    """`x` with its history so far. After `x += result`, holding `x` itself would close a cycle."""
    if not isinstance(x, torch.Tensor) or x.is_leaf:
        return _watch(x) if isinstance(x, torch.Tensor) else x
    return torch.ops.aten._unsafe_view(x, x.shape)


def _watch(x: torch.Tensor) -> torch.Tensor:
    """A tensor with the version counter of `x`, which gains no history. A weight never does."""
    return x if x.is_leaf and x.requires_grad else x.detach()


def _versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [0 if each.is_inference() else each._version for each in tensors]
