"""Removes each condition of the rules and the planner in turn, to see whether a test notices.

A condition is what `require` or `expect` is given, the test of an `if` that gives up, or any test
in the alias analysis. Each operand of an `and` or `or` counts on its own: there, in a predicate's
result, and in a flag. One run of the tests records which of them each condition stops; only those
are run again without it. A line marked "Only saves time" is left alone.
"""

import argparse
import ast
import importlib.machinery
import json
import os
import signal
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pytest
import tvm.relax  # noqa: F401  (slow to import, so once, before forking)

ROOT = Path(__file__).parents[1]
SOURCES = sorted(
    path
    for glob in (
        *("patterns/*.py", "describing/*.py"),
        *("rewrites/rules/**/*.py", "rewrites/in_place/planner.py"),
        *(f"rewrites/{x}.py" for x in ("aliasing", "driver/replacing", "tvm_repairs/simplifier")),
        *("describing/dense/*.py", "rewrites/masked_keys.py", "rewrites/checks/shape_checks.py"),
        *("rewrites/in_place/results.py", "indexing/fusion/indices.py"),
        "rewrites/appends/growth.py",
    )
    for path in (ROOT / "regraft").glob(glob)
)
TESTS = [
    "tests/dense",
    "tests/patterns",
    "tests/rewrites/rules",
    *(f"tests/rewrites/test_{x}.py" for x in ("planner", "donation", "results", "driver")),
]
TESTS += [f"tests/rewrites/test_{x}.py" for x in ("tvm_arithmetic", "growth")]
TESTS += [f"tests/rewrites/test_{x}_checks.py" for x in ("shape", "bounds")]
TESTS += ["tests/matcher/test_onnx.py"]
TESTS += ["tests/rewrites/test_pipeline.py::test_bad_options_are_refused_at_once"]
FLAGS = ("is_", "has_", "cannot_", "covers", "computes")
OWN_TESTS = {"aliasing": "planner", "replacing": "driver", "arithmetic": "tvm_arithmetic"}
CPU_SECONDS = 30


@dataclass(frozen=True)
class Condition:
    place: str
    text: str
    passes: bool
    """The value with which the code goes on."""


class Run:
    """One process's view of the conditions; also a pytest plugin."""

    def __init__(self, removed: str | None = None) -> None:
        self.removed, self.test = removed, ""
        self.stopped: dict[str, list[str]] = defaultdict(list)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self.test = item.nodeid
        if self.removed:  # The rules may no longer come to an end.
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)

    def decide(self, place: str, passes: bool, value: object) -> object:
        if bool(value) == passes:
            return value
        if self.test not in self.stopped[place]:
            self.stopped[place].append(self.test)
        return passes if place == self.removed else value


class Instrumenter(ast.NodeTransformer):
    def __init__(self, path: Path) -> None:
        self.name = str(path.relative_to(ROOT))
        self.conditions: list[Condition] = []
        self.lines = path.read_text().splitlines()
        self.is_analysis = path.stem == "aliasing"

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        last = node.body[-1]
        if isinstance(last, ast.Return) and getattr(node.returns, "id", None) == "bool":
            self.wrap_operands(last.value)
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if getattr(node.targets[0], "id", "").startswith(FLAGS):
            self.wrap_operands(node.value)
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Name) and node.func.id in ("require", "expect"):
            node.args[0] = self.wrap(node.args[0], passes=True)
        return self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.AST:
        if gives_up(node.body[0]) or self.is_analysis:
            node.test = self.wrap(node.test, passes=False)
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if is_none(node.body) != is_none(node.orelse):
            node.test = self.wrap(node.test, passes=is_none(node.orelse))
        return self.generic_visit(node)

    def wrap_operands(self, test: ast.expr | None) -> None:
        if isinstance(test, ast.BoolOp):
            self.wrap(test, passes=isinstance(test.op, ast.And))

    def wrap(self, test: ast.expr, passes: bool) -> ast.expr:
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == passes:
            test.values = [self.wrap(each, passes) for each in test.values]
            return test
        if isinstance(test, ast.Compare) and is_none(test.comparators[0]):
            return test  # This only passes on another function's refusal.
        if "# Only saves time" in self.lines[test.lineno - 1]:
            return test
        place = f"{self.name}:{test.lineno}:{test.col_offset}"
        self.conditions.append(Condition(place, ast.unparse(test), passes))
        arguments = [ast.Constant(place), ast.Constant(passes), test]
        return ast.Call(ast.Name("_decide", ast.Load()), arguments, [])


def is_none(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def gives_up(statement: ast.stmt) -> bool:
    is_refusal = isinstance(statement, ast.Return) and is_none(statement.value)
    return is_refusal or isinstance(statement, ast.Raise | ast.Break)


def instrumented(path: Path) -> tuple[ast.Module, list[Condition]]:
    instrumenter = Instrumenter(path)
    tree = ast.fix_missing_locations(instrumenter.visit(ast.parse(path.read_text())))
    return tree, instrumenter.conditions


def install(run: Run) -> None:
    """Make this process import the instrumented sources."""
    loader = importlib.machinery.SourceFileLoader
    load = loader.exec_module

    def exec_module(self, module):
        if Path(self.path) not in SOURCES:
            return load(self, module)
        module._decide = run.decide
        return exec(compile(instrumented(Path(self.path))[0], self.path, "exec"), vars(module))

    loader.exec_module = exec_module


def passes_in_a_child(run: Run, tests: list[str], record: Path | None = None) -> bool:
    if (child := os.fork()) == 0:
        if record is None:
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        install(run)
        status = pytest.main(["-xq", "-p", "no:cacheprovider", *tests], plugins=[run])
        if record:
            record.write_text(json.dumps(run.stopped))
        sys.stdout.flush()
        os._exit(status)
    return os.waitpid(child, 0)[1] == 0


def likeliest_first(tests: list[str], source: Path) -> list[str]:
    own = f"test_{OWN_TESTS.get(source.stem, source.stem)}"
    return sorted(tests, key=lambda test: not ("tests/patterns" in test or own in test))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", default=[""], help="parts of places, such as planner.py")
    parser.add_argument("--tests", nargs="+", default=TESTS, help="run only these")
    options = parser.parse_args()
    os.chdir(ROOT)
    with tempfile.NamedTemporaryFile() as record:
        if not passes_in_a_child(Run(), options.tests, Path(record.name)):
            sys.exit("the tests fail before anything is removed")
        stopped = json.load(record)
    conditions = [each for path in SOURCES for each in instrumented(path)[1]]
    conditions = [each for each in conditions if any(x in each.place for x in options.only)]
    missed = 0
    for each in conditions:
        tests = likeliest_first(stopped.get(each.place, []), Path(each.place.split(":")[0]))
        if not tests or passes_in_a_child(Run(each.place), tests):
            missed += 1
            print(
                f"{each.place}: {'unnoticed' if tests else 'never stops'}: {each.text}", flush=True
            )
    print(f"the tests notice the removal of {len(conditions) - missed} of {len(conditions)}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
