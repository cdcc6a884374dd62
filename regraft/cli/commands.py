"""The subcommands and their help. Each calls a function of its own name in another module."""

import dataclasses
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import click
from click.core import ParameterSource

from regraft import __version__
from regraft._versions import require_supported_tvm
from regraft.cli import options, supervisor, terminal
from regraft.cli.options import ONNX, RELAX, Request

_NEED_KERNELS = {
    ONNX: ("donate", "bounds", "deterministic", "no_dense"),
    RELAX: ("donate", "bounds", "distinct", "deterministic", "no_dense"),
}


class _Command(click.Group):
    def __call__(self, args: Sequence[str] | None = None, **settings: Any) -> Any:
        if args is None:  # This is the process's own command line, not a call from a program.
            supervisor.continue_in_child()
        return self.main(args, **settings)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_Command,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit codes: 0 done, 1 a mismatch or no match, 2 bad input, 3 a failure, 130 Ctrl-C.",
)
@click.version_option(__version__, prog_name="regraft", message="%(prog)s %(version)s")
def main() -> None:
    """Turn a model's indexed reads and writes into fast, in-place kernels.

    IN is an ONNX file, a torch.export archive (.pt2), Relax JSON or TVMScript.

    \b
      regraft rewrite model.onnx -o faster.onnx
      regraft explain model.onnx
      regraft check model.onnx --donate cache
      regraft rewrite model.onnx --donate cache -o model.so
    """


@main.command()
@options.output("ONNX (.onnx), Relax JSON (.json), TVMScript (.py) or a library (.so).")
@options.rewriting(default_target=None)
@options.printing
def rewrite(**given: Any) -> None:
    """Rewrite a model and save it.

    An ONNX file keeps all but the nodes that are rewritten. Any other OUT holds the kernels for
    --target, by default this CPU. With --target relax it is plain Relax, which checks no index.
    """
    suffix, target = _suffix_of(given["output"], (".onnx", ".json", ".py", ".so")), given["target"]
    if suffix == ".onnx" and target not in (None, ONNX):
        raise click.UsageError(f"an ONNX file holds no kernels for --target {target}")
    if suffix != ".onnx" and (target == ONNX or _asks_for_onnx(given)):
        raise click.UsageError("--target onnx, --opset and --avoid need an OUT that ends in .onnx")
    if suffix == ".so" and target == RELAX:
        raise click.UsageError("--target relax needs an OUT that ends in .json or .py")
    _run_for_target(given | {"target": target or (ONNX if suffix == ".onnx" else "cpu")})


@main.command()
@options.rewriting()
@options.printing
def explain(**given: Any) -> None:
    """Say what happens to each indexed read and write, and why."""
    _run_for_target(given)


@main.command()
@options.running
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    metavar="T",
    help="The relative error allowed.  [default: by dtype, 1e-4 for float32]",
)
@options.rewriting()
@options.printing
def check(**given: Any) -> None:
    """Run a model before and after, and compare the results.

    Before, NumPy evaluates the indexed operators. ONNX Runtime or PyTorch also runs the file, if
    it is installed. With --target onnx, ONNX Runtime runs both models.
    """
    _run_for_target(given)


@main.command()
@options.running
@click.option(
    "--seconds",
    type=click.FloatRange(min=0),
    default=2.0,
    show_default=True,
    metavar="S",
    help="How long to measure.",
)
@options.rewriting()
@options.printing
def bench(**given: Any) -> None:
    """Time a model before and after, and list where the time goes.

    Before is stock TVM, and the file's own runtime if that is installed. With --target onnx, ONNX
    Runtime runs both models.
    """
    _run_for_target(given)


@main.command()
@options.output("A picture (.svg), or its graph (.dot, .graphml).")
@click.option("--whole", is_flag=True, help="Draw all of a large graph, not only what changes.")
@options.rewriting()
@options.printing
def draw(**given: Any) -> None:
    """Draw a model before and after, side by side."""
    _suffix_of(given["output"], (".svg", ".dot", ".graphml"))
    _run_for_target(given)


@main.command()
@options.reading
@click.argument("pattern")
@click.option("--at", metavar="NAME", help="Try only this variable as the root.")
@options.printing
def match(**given: Any) -> None:
    """List where a pattern matches, or say why it does not.

    PATTERN is a Python expression in the pattern language, in which any new name is a capture.
    It can also name a pattern or a rule from a --rules file.

    \b
      regraft match model.onnx "op.scatter_nd(op.permute_dims(x), i, v)"
    """
    _run("matching", **given)


@main.command()
@click.argument("file", metavar="RULES.py", type=options.EXISTING_FILE)
@click.argument("names", metavar="[RULE]...", nargs=-1)
@click.option(
    "--assume",
    multiple=True,
    metavar="NAME",
    help="finite, in_range, distinct, non_negative, non_empty or no_overflow.",
)
@click.option("--exact", is_flag=True, help="Let rounding and the sign of a zero refute a rule.")
@click.option(
    "--example",
    "examples",
    type=options.EXISTING_FILE,
    multiple=True,
    metavar="IN",
    help="A small model to vary, besides the graphs that are made from the pattern.",
)
@click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N", help="For the search.")
@click.option(
    "--effort",
    type=click.FloatRange(min=0, min_open=True),
    default=1.0,
    metavar="X",
    help="Search this many times as long.",
)
@options.allow_code
@options.printing
def verify(**given: Any) -> None:
    """Search for a graph and inputs on which a rule changes a result.

    It tries every rule of the file, or those that are named, and prints each counterexample as
    Python. A rule that never fires fails too.
    """
    _run("verify", **given)


@main.command()
@click.argument("model", metavar="FILE", type=options.EXISTING_FILE)
@options.allow_code
@options.printing
def info(**given: Any) -> None:
    """List the inputs, outputs and state of a model or a library, and what a library needs."""
    _run("info", **given)


@main.command()
@options.rule_files
@options.printing
def rules(**given: Any) -> None:
    """List the rules, in the order in which they run."""
    _run("actions", **given)


def _suffix_of(output: Path, suffixes: tuple[str, ...]) -> str:
    """Checks the output's name now, so that a long rewrite does not fail at its end."""
    if output.suffix.lower() not in suffixes:
        endings = f"{', '.join(suffixes[:-1])} or {suffixes[-1]}"
        raise click.BadParameter(f"the name must end in {endings}", param_hint="--output")
    if not output.parent.is_dir():
        raise click.BadParameter(f"there is no folder {output.parent}", param_hint="--output")
    return output.suffix.lower()


def _asks_for_onnx(given: dict[str, Any]) -> bool:
    return given["opset"] is not None or bool(given["avoid"])


def _run_for_target(given: dict[str, Any]) -> NoReturn:
    """Takes --opset and --avoid to imply --target onnx, and refuses what a target cannot do."""
    context, target = click.get_current_context(), given["target"]
    if _asks_for_onnx(given) and target != ONNX:
        if context.get_parameter_source("target") is not ParameterSource.DEFAULT:
            raise click.UsageError("--opset and --avoid apply only to --target onnx")
        target = given["target"] = ONNX
    for name in _NEED_KERNELS.get(target, ()):
        if given[name]:
            flag = name.replace("_", "-")
            raise click.UsageError(f"--{flag} applies to kernels, and -t {target} has none")
    if context.command.name in ("check", "bench") and target == RELAX:
        raise click.UsageError(
            f"`{context.command.name}` runs kernels, and --target relax has none"
        )
    _run("onnx_actions" if target == ONNX else "actions", **given)


def _run(module: str, as_json: bool, verbose: bool, **given: Any) -> NoReturn:
    """Calls this subcommand's function in `module`. The options for a model go in a `Request`."""
    name = str(click.get_current_context().command.name)
    models = [given["model"]] if "model" in given else given.get("examples", ())
    if "model" in given:
        fields = given.keys() & {field.name for field in dataclasses.fields(Request)}
        given["request"] = Request(**{field: given.pop(field) for field in fields})

    def work(progress: terminal.Progress) -> Any:
        _import_tvm(with_torch=any(map(_is_archive, models)))
        action = getattr(importlib.import_module(f"regraft.cli.{module}"), name)
        return action(progress=progress, **given)

    terminal.run(work, as_json, verbose)


def _is_archive(path: Path) -> bool:
    import zipfile

    return path.is_file() and zipfile.is_zipfile(path)


def _import_tvm(with_torch: bool) -> None:
    """Imports TVM, and hides torch from it unless needed: torch takes seconds to import."""
    require_supported_tvm()
    is_hidden = not with_torch and "torch" not in sys.modules
    if is_hidden:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import tvm.relax  # noqa: F401
    finally:
        if is_hidden:
            del sys.modules["torch"]
