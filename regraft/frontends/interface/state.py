"""What an imported function records about the tensors that its program mutates."""

from collections.abc import Mapping

import tvm
from tvm import IRModule, relax
from tvm.runtime import Tensor

from regraft.tvm_helpers.donation import DONATED, UPDATES
from regraft.tvm_helpers.manifest import INITIAL_STATE


def with_state(
    function: relax.Function, updates: Mapping[str, int], buffers: Mapping[str, relax.Expr]
) -> relax.Function:
    """Record which result replaces each mutated parameter, and what each buffer starts as."""
    if updates:
        function = function.with_attr({DONATED: list(updates), UPDATES: dict(updates)})
    return function.with_attr(INITIAL_STATE, dict(buffers)) if buffers else function


def initial_state(mod: IRModule, device: tvm.runtime.Device | None = None) -> dict[str, Tensor]:
    """New copies of the first values of the buffers that `main` takes after the model's inputs.

    They come by parameter name, in the order of the parameters, on `device` (default: the CPU).
    """
    main = mod["main"]
    initial = main.attrs.get(INITIAL_STATE, {})
    return {
        str(param.name): initial[param.name].value.copyto(device or tvm.cpu())
        for param in main.params
        if param.name in initial
    }
