"""What the user docs let a program rely on, as data. At a release, run this and keep the output:

python -m tests.releases.interface > tests/releases/COMMIT/interface.json
"""

import importlib
import inspect
import json
import re
import tempfile
from pathlib import Path

import click.testing

import regraft
from regraft.cli import main

ROOT = Path(__file__).parents[2]
MODEL = ROOT / "examples" / "decode.onnx"
# The docs use these words for something else.
NOT_SHOWN = ("Value.hidden",)
INNER = ("architecture.md", "ir.md")
PATTERN = "op.scatter_nd(x, i, v)"
RULES = """
from regraft.matcher import build, capture, op, rule

@rule(op.scatter_nd(capture("x"), capture("i"), capture("v"), reduction="update"))
def add_instead(x, i, v):
    return build.scatter_nd(x, i, v, reduction="add")

@rule(op.sin(capture("x")))
def never(x):
    return x
"""
COMMANDS = {
    "rewrite": ["-t", "cpu", "-o", "{folder}/out.json"],
    "explain": ["--rules", "{folder}/own.py"],
    "check": ["--rules", "{folder}/own.py"],
    "bench": ["--seconds", "0"],
    "draw": ["-o", "{folder}/out.dot"],
    "match": [PATTERN],
}


def exports():
    """Each name that a package exports, and each public member of a class among them."""
    root = Path(regraft.__path__[0])
    for file in sorted(root.rglob("__init__.py")):
        package = importlib.import_module(".".join(file.parent.relative_to(root.parent).parts))
        for name in getattr(package, "__all__", ()):
            path, item = f"{package.__name__}:{name}", getattr(package, name)
            yield path, item
            if inspect.isclass(item):
                members = (each for each in vars(item).items() if not each[0].startswith("_"))
                yield from ((f"{path}.{key}", getattr(item, key)) for key, _ in members)


def parameters(item):
    """The kind and the default of each parameter, if `item` is a function or class of ours."""
    is_ours = inspect.isfunction(item) or (inspect.isclass(item) and "__init__" in vars(item))
    listed = inspect.signature(item).parameters.values() if is_ours else ()
    return {each.name: [each.kind.name, _literal(each.default)] for each in listed}


def _literal(default):
    if default is inspect.Parameter.empty:
        return None
    return repr(default) if isinstance(default, int | float | str | tuple | None) else "..."


def shown_code():
    """The examples, and all that the pages for users set as code."""
    pages = {ROOT / "README.md", *ROOT.glob("docs/*.md")} - {ROOT / "docs" / name for name in INNER}
    spans = (re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL) for page in pages)
    examples = [path.read_text() for path in ROOT.glob("examples/*.py")]
    return "\n".join([*(span for each in spans for span in each), *examples])


def documented(names):
    """The names that the docs show, with their positional parameters and the keywords shown.

    A class that the docs never call has None for its parameters.
    """
    code = shown_code()
    words, kept = set(re.findall(r"\w+", code)), {}
    for path, listed in names.items():
        package, name = path.split(":")
        owner, _, member = name.partition(".")
        is_shown = owner in words and re.search(rf"(`|(?<!self)\.){member}\b", code)
        if package not in code or not is_shown or name in NOT_SHOWN:
            continue
        is_only_returned = owner[0].isupper() and not member and f"{owner}(" not in code
        shown = {key: x for key, x in listed.items() if x[0] != "KEYWORD_ONLY" or key in words}
        kept[path] = None if is_only_returned else shown
    return kept


def flags():
    commands = main.commands.items()
    return {name: sorted(f for p in each.params for f in p.opts) for name, each in commands}


def printed(*arguments):
    return json.loads(click.testing.CliRunner().invoke(main, [*arguments, "--json"]).stdout)


def json_keys():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "own.py").write_text(RULES)
        results = {
            name: printed(name, str(MODEL), *(each.format(folder=folder) for each in arguments))
            for name, arguments in COMMANDS.items()
        }
    return sorted(set(_keys(results | {"rules": printed("rules")}, "")))


def _keys(item, path):
    if isinstance(item, list):
        for each in item:
            yield from _keys(each, path)
    elif isinstance(item, dict) and not path.endswith("rules_fired"):
        for key, each in item.items():
            yield from [f"{path}/{key}", *_keys(each, f"{path}/{key}")]


def rule_names():
    return [each["name"] for each in printed("rules")["rules"]]


def as_text(found):
    """JSON with a line for each entry, so that it can be read and compared."""

    def section(entries):
        if isinstance(entries, list):
            return "[\n " + ",\n ".join(map(json.dumps, entries)) + "\n]"
        return "{\n " + ",\n ".join(json.dumps({k: v})[1:-1] for k, v in entries.items()) + "\n}"

    return "{\n" + ",\n".join(f'"{key}": {section(x)}' for key, x in found.items()) + "\n}"


if __name__ == "__main__":
    names = documented({path: parameters(item) for path, item in exports()})
    found = {"names": names, "flags": flags(), "json_keys": json_keys(), "rules": rule_names()}
    print(as_text(found))
