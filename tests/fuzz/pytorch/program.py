"""A PyTorch program as data: its tensors, its steps as source text, and how it is to be run."""

import re
import zlib
from dataclasses import dataclass, fields

import torch

FLOATS = ("float16", "bfloat16", "float32", "float64")


def _call(record):
    """The expression that makes `record`, without the fields that have their default."""
    values = ((field, getattr(record, field.name)) for field in fields(record))
    given = (f"{field.name}={value!r}" for field, value in values if value != field.default)
    return f"{type(record).__name__}({', '.join(given)})"


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple
    """Numbers, and the symbols "n" and "m"."""
    dtype: str = "float32"
    is_weight: bool = False
    below: int | str | None = None
    """For indices, the length of the axis that they index."""
    is_sorted: bool = False
    """Whether its indices rise, as offsets do."""
    scale: float = 1
    has_specials: bool = False
    """Whether a few elements are NaN or infinite."""

    def made(self, sizes, call=0):
        """Random values, which depend only on the name, the sizes and the number of the call."""
        rng = torch.Generator().manual_seed(zlib.crc32(f"{self.name} {call}".encode()))
        shape, dtype = [sizes.get(n, n) for n in self.shape], getattr(torch, self.dtype)
        if self.below is not None:
            x = torch.randint(max(sizes.get(self.below, self.below), 1), shape, generator=rng)
            return x.sort().values if self.is_sorted else x
        if self.dtype not in FLOATS:
            low, high = (0, 2) if self.dtype == "bool" else (-128, 128)
            return torch.randint(low, high, shape, generator=rng).to(dtype)
        x = torch.randn(shape, generator=rng) * self.scale
        if self.has_specials and x.numel():
            special = (torch.nan, torch.inf, -torch.inf)[call % 3]
            x.view(-1)[torch.randint(x.numel(), (2,), generator=rng)] = special
        return x.to(dtype)


@dataclass(frozen=True)
class Settings:
    route: str = "export"
    """Into regraft: "export", "onnx", "legacy_onnx", "torch.compile", or that with "gradients"."""
    way: str = "model"
    """Out of it: "model", "cache", "library", "compile" or "opencl"."""
    target: str = "host"
    threads: int = 1
    bounds: str = "error"
    assume_finite: bool = False
    grouped: bool = False
    """Whether every scatter that can be grouped is, whatever that costs."""
    symbols: str | None = None
    """How sizes are exported: None as numbers, "named" or "auto" as symbols."""
    calls: tuple = ({"n": 5, "m": 3},)
    """The sizes in each call. The first is the example."""
    donate: tuple = ()
    """Inputs that are donated, and get a fitting result of the call before."""

    @property
    def is_traced(self):
        """Whether the program runs through the back end."""
        return self.route in ("torch.compile", "gradients")


@dataclass(frozen=True)
class Program:
    settings: Settings
    tensors: tuple
    steps: tuple
    """Pairs of a name and an expression."""
    results: tuple

    @property
    def inputs(self):
        return [each for each in self.tensors if not each.is_weight]

    def __str__(self):
        """A script that checks the program."""
        lines = [
            "from tests.fuzz.pytorch.checking import check",
            "from tests.fuzz.pytorch.program import Program, Settings, Tensor",
            "",
            "program = Program(",
            f"    {_call(self.settings)},",
            "    tensors=(",
            *(f"        {_call(each)}," for each in self.tensors),
            "    ),",
            "    steps=(",
            *(f"        {step!r}," for step in self.steps),
            "    ),",
            f"    results={self.results!r},",
            ")",
            'if __name__ == "__main__":',
            "    check(program)",
        ]
        return "\n".join(lines)

    @staticmethod
    def parse(text):
        scope = {"__name__": "program"}
        exec(text, scope)
        return scope["program"]

    def module(self, is_wide=False):
        """The program as a module. If `is_wide`, each of its floats is a float64."""
        lines = [
            f"def forward({', '.join(['self', *(x.name for x in self.inputs)])}):",
            *(f"    {x.name} = self.{x.name}" for x in self.tensors if x.is_weight),
            *(f"    {name} = {expression}" for name, expression in self.steps),
            f"    return ({', '.join(self.results)},)",
        ]
        scope = vocabulary(is_wide)
        exec("\n".join(lines), scope)
        module = type("Random", (torch.nn.Module,), {"forward": scope["forward"]})()
        for each in self.tensors:
            if each.is_weight:
                module.register_buffer(each.name, each.made({}))
        return (module.double() if is_wide else module).eval()


def vocabulary(is_wide=False):
    """The names that steps may use, besides those of tensors."""
    floats = {name: torch.float64 if is_wide else getattr(torch, name) for name in FLOATS}
    others = {name: getattr(torch, name) for name in ("int8", "uint8", "int32", "int64", "bool")}
    return {"__name__": __name__, "torch": torch, "F": torch.nn.functional, **floats, **others}


def names_in(expression):
    return re.findall(r"\b[vwx]\d+\b", expression)
