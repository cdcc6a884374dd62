"""What an imported function records about the tensors that its program mutates."""

from collections.abc import Mapping, Sequence

import tvm
from tvm import IRModule, relax
from tvm.runtime import Tensor

_DONATE = "regraft.donate"
_INITIAL = "regraft.initial_state"


def with_state(
    function: relax.Function, mutated: Sequence[str], buffers: Mapping[str, relax.Expr]
) -> relax.Function:
    """Name the mutated parameters, and keep the constant that each buffer among them starts as."""
    if mutated:
        function = function.with_attr(_DONATE, list(mutated))
    if buffers:
        function = function.with_attr(_INITIAL, dict(buffers))
    return function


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
