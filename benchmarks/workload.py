"""A piece of PyTorch code with its inputs. Every contender starts from one."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


class Model(torch.nn.Module):
    """A function, or a module, as the module that exporters ask for."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs)


@dataclass(frozen=True)
class Workload:
    function: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]
    moved_bytes: int = 0
    """What any implementation has to read plus what it has to write, each byte counted once."""
    varying: str = ""
    """For each input, a character for each axis: a dot if its length is the same in every call,
    else a letter that names it, or "?" to let the exporter find its range."""
    moves_rows: bool = True
    donates: int = 0
    """How many of its first inputs the function overwrites."""
    is_exact: bool = True
    """False if it has sums that may be reordered, or functions such as `exp`."""
    has_onnx: bool = True
    """False if PyTorch's ONNX exporter cannot express it but by a loop."""
    is_exportable: bool = True
    """False if torch.export cannot trace it, so that only the back end can run it."""
    by_hand: Callable[..., Tensor] | None = None
    """The same, as a specialist would spell it in PyTorch."""

    def suits(self, contender: str) -> bool:
        if "onnx" in contender:
            return self.has_onnx
        if contender == "by hand":
            return self.by_hand is not None
        return self.is_exportable or contender not in ("regraft-torch", "regraft-model")

    @property
    def model(self) -> Model:
        return Model(self.function).eval()
