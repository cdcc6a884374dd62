"""The options that several subcommands share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import click

Decorator = Callable[[Any], Any]

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

ONNX = "onnx"
"""The target that stays in ONNX."""
RELAX = "relax"
"""The target that is plain Relax, with no kernels."""
AVOIDABLE = ("ScatterND", "ScatterElements", "GatherND", "GatherElements", "NonZero")
"""A copy of the list in `onnx_rewriting`, which is too slow to import for `--help`."""

Size = tuple[str, tuple[int, ...]]


@dataclass(frozen=True)
class Request:
    """A model, how to rewrite it, and on what inputs to run it."""

    model: Path
    sizes: tuple[Size, ...] = ()
    allow_code: bool = False
    rule_files: tuple[Path, ...] = ()
    target: str | None = None
    donate: tuple[str, ...] = ()
    bounds: Literal["error", "drop"] | None = None
    distinct: bool = False
    deterministic: bool = False
    assume_finite: bool = False
    no_dense: bool = False
    enable: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    opset: int | None = None
    avoid: tuple[str, ...] = ()
    inputs: Path | None = None
    seed: int = 0


def _parse_size(text: str) -> Size:
    name, _, value = text.rpartition("=")
    lengths = value.replace("x", ",").split(",")
    if not name or not all(length.isdecimal() for length in lengths):
        raise ValueError(f"{text!r} is not like batch=1 or tokens=1x128")
    return name, tuple(map(int, lengths))


def _together(*decorators: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


rule_files = click.option(
    "--rules",
    "rule_files",
    type=EXISTING_FILE,
    multiple=True,
    metavar="FILE.py",
    help="Run this Python file, and use the rules that it defines.",
)

allow_code = click.option(
    "--allow-code", is_flag=True, help="Accept TVMScript and pickles, which can run any code."
)

reading = _together(
    click.argument("model", metavar="IN", type=EXISTING_FILE),
    click.option(
        "--size",
        "sizes",
        type=_parse_size,
        multiple=True,
        metavar="NAME=N",
        help="Fix a symbolic size (batch=1) or the shape of an input (tokens=1x128).",
    ),
    allow_code,
    rule_files,
)


def output(formats: str) -> Decorator:
    new_file = click.Path(dir_okay=False, path_type=Path)
    return click.option("--output", "-o", type=new_file, required=True, metavar="OUT", help=formats)


def rewriting(default_target: str | None = "cpu") -> Decorator:
    return _together(
        click.option(
            "--target",
            "-t",
            default=default_target,
            show_default=True,
            metavar="TARGET",
            help="cpu (this one), gpu, npu, onnx, relax, or a TVM target for a CPU or a GPU.",
        ),
        click.option(
            "--donate",
            "-d",
            multiple=True,
            metavar="INPUT",
            help="Let the model overwrite this input: a position, a name, or a name with *.",
        ),
        click.option(
            "--bounds",
            type=click.Choice(["error", "drop"]),
            help="What an index out of range does.  [default: error]",
        ),
        click.option(
            "--distinct", is_flag=True, help="Promise that no assignment names an element twice."
        ),
        click.option(
            "--deterministic", is_flag=True, help="Make reductions on a GPU repeat bit for bit."
        ),
        click.option(
            "--assume-finite", is_flag=True, help="Enable every rule that needs finite numbers."
        ),
        click.option(
            "--no-dense", is_flag=True, help="On a CPU, leave all but the indexed work to TVM."
        ),
        click.option(
            "--enable", multiple=True, metavar="RULE", help="Enable a rule that is off by default."
        ),
        click.option("--skip", multiple=True, metavar="RULE", help="Leave a rule out."),
        click.option("--opset", type=int, metavar="N", help="Raise the opset of an ONNX result."),
        click.option(
            "--avoid",
            type=click.Choice(AVOIDABLE),
            multiple=True,
            metavar="OP",
            help=f"Keep an operator out of an ONNX result: {', '.join(AVOIDABLE)}.",
        ),
        reading,
    )


running = _together(
    click.option(
        "--inputs",
        type=EXISTING_FILE,
        metavar="FILE.npz",
        help="Inputs by name or in order. Those that are missing are generated.",
    ),
    click.option(
        "--seed", type=click.IntRange(min=0), default=0, metavar="N", help="For generated inputs."
    ),
)

printing = _together(
    click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
    click.option("--verbose", "-v", is_flag=True, help="Show TVM's warnings, and tracebacks."),
)
