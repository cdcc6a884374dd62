"""Assertions for your own patterns and rules. A failure says why, or shows what differs."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.ir.transform import Pass

from regraft.graph.operators import unknown_name
from regraft.graph.scope import Scope, dimensions
from regraft.matcher import Match, Pattern, Rule, find, is_op, why_not
from regraft.matcher.search import Program, as_module
from regraft.rewrites import Lower, Rewrite
from regraft.rewrites.report import recording

__all__ = [
    "assert_keeps_values",
    "assert_matches",
    "assert_no_match",
    "assert_rewrites",
    "module",
]

__tracebackhide__ = True  # pytest then shows the failing test, not this file.

_Rules: TypeAlias = Rule | Iterable[Rule] | Pass

_SYMBOLIC_SIZE = 5
_INDEXED = is_op(
    *("take", "gather_nd", "gather_elements", "index_tensor"),
    *("scatter_nd", "scatter_elements", "index_put"),
)


def module(body: Callable[..., Any], /, **params: Any) -> tvm.IRModule:
    """A module whose `main` returns `body(*params)`: `module(relax.op.exp, x=(2, "n"))`.

    A parameter is a float32 shape, a `(shape, dtype)` pair, or a type. A string in a shape is a
    symbolic size.
    """
    symbols: dict[str, relax.Var] = {}
    variables = [relax.Var(name, _type_of(spec, symbols)) for name, spec in params.items()]
    builder = relax.BlockBuilder()
    with builder.function("main", variables):
        with builder.dataflow():
            result = builder.emit_output(body(*variables))
        builder.emit_func_output(result)
    return builder.get()


def _type_of(spec: Any, symbols: dict[str, relax.Var]) -> relax.Type:
    if not isinstance(spec, Sequence):
        return spec
    shape, dtype = spec if spec and isinstance(spec[0], list | tuple) else (spec, "float32")
    for name in (size for size in shape if isinstance(size, str)):
        symbols.setdefault(name, tvm.tirx.Var(name, "int64"))
    return relax.TensorType([symbols.get(size, size) for size in shape], dtype)


def assert_matches(pattern: Pattern, program: Program, count: int | None = None) -> list[Match]:
    """Assert that `pattern` matches, just `count` times if that is given. Returns the matches."""
    matches = find(pattern, program)
    if not matches and count != 0:
        raise AssertionError(f"no match: {why_not(pattern, program)}")
    if count not in (None, len(matches)):
        roots = ", ".join(str(match.root) for match in matches)
        raise AssertionError(f"expected {count} matches, found {len(matches)}: {roots}")
    return matches


def assert_no_match(sought: Pattern | Rule, program: Program, because: str = "") -> None:
    """Assert that a pattern or rule finds nothing, for a reason that contains `because`."""
    reason = why_not(sought, program)
    if reason is None:
        pattern = sought.pattern if isinstance(sought, Rule) else sought
        roots = ", ".join(str(match.root) for match in find(pattern, program))
        raise AssertionError(f"expected no match, but the pattern matches {roots}")
    if because not in reason:
        raise AssertionError(f"no match, but not because of {because!r}: {reason}")


def assert_rewrites(rules: _Rules, before: Program, expected: Program) -> None:
    """Assert that rules, or a pass, give `expected`.

    The names of variables make no difference, and neither does a binding such as `a = b`.
    """
    rewrite = _Rewriting.of(rules, as_module(before))
    got, wanted = _without_aliases(rewrite.after), _without_aliases(as_module(expected))
    if not tvm_ffi.structural_equal(got, wanted):
        raise AssertionError(f"the result differs\n{_diff(wanted, got)}\n{rewrite.excuses()}")


def assert_keeps_values(
    rules: _Rules,
    program: Program,
    inputs: Mapping[str, Any] | None = None,
    *,
    function: str = "main",
    seed: int = 0,
    rtol: float = 0,
    atol: float = 0,
) -> None:
    """Assert that rules, or a pass, change `program` but not what it computes on this CPU.

    `inputs` gives parameters and symbolic sizes by name; the rest are drawn from `seed`. Without
    a tolerance, even the sign of a zero must stay.
    """
    mod = as_module(program)
    rewrite = _Rewriting.of(rules, mod)
    if tvm_ffi.structural_equal(rewrite.after, mod):
        raise AssertionError(f"nothing was rewritten\n{rewrite.excuses()}")
    arguments = _Inputs(mod[function], inputs or {}, seed).arguments()
    wanted, got = (_run(each, function, arguments) for each in (mod, rewrite.after))
    for at, pair in enumerate(zip(got, wanted, strict=True)):
        if problem := _difference(*pair, rtol, atol):
            raise AssertionError(f"output {at} {problem}\n{_diff(mod, rewrite.after, 'before')}")


@dataclass(frozen=True)
class _Rewriting:
    before: tvm.IRModule
    after: tvm.IRModule
    idle: list[Rule]

    @staticmethod
    def of(rules: _Rules, mod: tvm.IRModule) -> "_Rewriting":
        if isinstance(rules, Pass):
            return _Rewriting(mod, rules(mod), [])
        listed = [rules] if isinstance(rules, Rule) else list(rules)
        with recording() as journal:
            after = Rewrite(listed)(mod)
        return _Rewriting(mod, after, [rule for rule in listed if not journal.fired[rule.name]])

    def excuses(self) -> str:
        unsafe = "it matches, but its replacement is not safe there"
        return "\n".join(
            f"{rule.name} did not apply: {why_not(rule, self.before) or unsafe}"
            for rule in self.idle
        )


def _without_aliases(mod: tvm.IRModule) -> tvm.IRModule:
    return relax.transform.CanonicalizeBindings()(mod)


def _diff(old: tvm.IRModule, new: tvm.IRModule, label: str = "expected") -> str:
    texts = [each.script(show_meta=False).splitlines() for each in (old, new)]
    lines = difflib.unified_diff(texts[0], texts[1], label, "rewritten", lineterm="")
    return "\n".join(lines) or "(the text is the same; a constant tensor differs)"


class _Inputs:
    """Arguments for a function: those given, and seeded ones for the rest."""

    def __init__(self, function: relax.Function, given: Mapping[str, Any], seed: int) -> None:
        self._params, self._given = list(function.params), given
        self._random = np.random.default_rng(seed)
        self._sizes = {
            size: given.get(size.name, _SYMBOLIC_SIZE)
            for size in Scope(param.ty for param in self._params).sizes
        }
        names = [str(each.name) for each in (*self._params, *self._sizes)]
        for name in given.keys() - names:
            raise ValueError(unknown_name("parameter or size", name, names))
        for param in (param for param in self._params if param.name in given):
            pairs = zip(dimensions(param.ty) or (), np.shape(given[param.name]), strict=False)
            self._sizes |= {size: length for size, length in pairs if size in self._sizes}
        bases = (match.root.operands[0].ty for match in find(_INDEXED, function))
        lengths = [self._length(size) for ty in bases for size in dimensions(ty) or [1]]
        self._index_limit = min(lengths, default=None)

    def arguments(self) -> list[Any]:
        return [
            self._make(param.name, param.ty, self._given.get(param.name)) for param in self._params
        ]

    def _make(self, name: str, ty: relax.Type, given: Any = None) -> Any:
        if isinstance(ty, relax.TupleType):
            parts = [None] * len(ty.fields) if given is None else given
            return [self._make(name, *pair) for pair in zip(ty.fields, parts, strict=True)]
        dtype = str(getattr(ty, "dtype", None) or "")
        if given is None:
            if dimensions(ty) is None or (isinstance(ty, relax.TensorType) and not dtype):
                raise ValueError(f"cannot make up a {ty}; pass inputs={{{name!r}: ...}}")
            shape = [self._length(size) for size in dimensions(ty)]
            given = shape if isinstance(ty, relax.ShapeType) else self._draw(shape, dtype)
        if isinstance(ty, relax.TensorType):
            return np.asarray(given, dtype or None)
        return tvm_ffi.Shape(given) if isinstance(ty, relax.ShapeType) else given

    def _length(self, size: Any) -> int:
        analyzer = tvm.sym.Analyzer()
        for variable, length in self._sizes.items():
            analyzer.bind(variable, tvm.tirx.IntImm("int64", length))
        simple = analyzer.simplify(size) if not isinstance(size, int) else size
        return int(simple) if isinstance(simple, int | tvm.tirx.IntImm) else 1

    def _draw(self, shape: Sequence[int], dtype: str) -> Any:
        if dtype == "bool":
            return self._random.random(shape) < 0.5
        if "int" not in dtype:
            return self._random.standard_normal(shape)
        if self._index_limit is not None:
            return self._random.integers(0, max(self._index_limit, 1), shape)
        # No zeros: dividing by one would end the process.
        signs = 1 if dtype.startswith("u") else self._random.choice([-1, 1], shape)
        return signs * self._random.integers(1, 100, shape)


def _run(mod: tvm.IRModule, function: str, arguments: list[Any]) -> list[np.ndarray]:
    """Indexing goes through regraft's kernels, since TVM's neither check nor wrap an index.

    Plain "llvm" has no fused multiply-add, which would change the last bit in one module only.
    """
    executable = tvm.compile(Lower("llvm")(mod), "llvm")
    machine = relax.VirtualMachine(executable, tvm.cpu())
    return _flattened(machine[function](*_on_device(arguments)))


def _on_device(item: Any) -> Any:
    if isinstance(item, list):
        return [_on_device(part) for part in item]
    return tvm.runtime.tensor(item) if isinstance(item, np.ndarray) else item


def _flattened(result: Any) -> list[np.ndarray]:
    if isinstance(result, Sequence):
        return [array for part in result for array in _flattened(part)]
    return [result.numpy() if hasattr(result, "numpy") else np.asarray(result)]


def _difference(got: np.ndarray, wanted: np.ndarray, rtol: float, atol: float) -> str | None:
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return f"is {got.dtype}{list(got.shape)}, and was {wanted.dtype}{list(wanted.shape)}"
    if got.dtype.kind in "iub" and not (rtol or atol):
        is_kept = got == wanted
    else:
        new, old = got.astype("float64"), wanted.astype("float64")
        is_kept = np.isclose(new, old, rtol, atol, equal_nan=True)
        if not (rtol or atol):
            is_kept &= np.isnan(new) | (np.signbit(new) == np.signbit(old))
    if np.all(is_kept):
        return None
    wrong = np.argwhere(~np.asarray(is_kept))
    first = tuple(wrong[0])
    return (
        f"differs in {len(wrong)} of {got.size} elements: "
        f"at {wrong[0].tolist()} it is {got[first]!s}, and was {wanted[first]!s}"
    )
