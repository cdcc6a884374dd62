"""A random program is a few lines of Python, which run in NumPy and also translate to Relax.

    settings(path="pipeline", donate=["x0"], sizes=[2, 1, 3])
    x0 = data((n, 3), "float32", seed=0)
    x1 = given((2,), "int64", [0, -1], [0, 0], [2, 1])
    v2 = take(x0, x1, axis=0)
    result = (v2, x0)

`data` and `given` declare parameters. The program is called once for each of `sizes`, with `n` at
that size. Operators are those of `relax.op`, and `ops` is `regraft.ops`.
"""

import ast
from dataclasses import dataclass, field, fields

PARAMETERS = ("data", "given")


@dataclass
class Settings:
    path: str = "pipeline"
    donate: list[str] = field(default_factory=list)
    sizes: list[int] = field(default_factory=lambda: [2, 1, 3])
    drop: bool = False
    """Compile with `bounds="drop"`."""
    strays: bool = False
    """Indices may be out of range although they are not dropped, which has to be reported."""
    distinct: bool = False
    deterministic: bool = False
    eager: bool = False
    """Give CPU kernels, however small, the strategies and the threads of large ones."""
    grouped: bool = False
    """Group the index of every scatter that allows it, whatever that costs."""
    finite: bool = False
    """Compile with `assume_finite`."""
    dataflow: bool = True
    cse: bool = False
    """Run `EliminateCommonSubexpr` on what regraft's passes return."""
    optimise: bool = False
    """Let LLVM optimise, which is slower."""

    @property
    def on_gpu(self):
        return self.path in ("opencl", "cuda")

    def __str__(self):
        default = Settings()
        names = [each.name for each in fields(self)]
        changed = [name for name in names[1:] if getattr(self, name) != getattr(default, name)]
        listed = ", ".join(f"{name}={getattr(self, name)!r}" for name in ["path", *changed])
        return f"settings({listed})"


@dataclass
class Program:
    settings: Settings
    parameters: list[ast.stmt]
    body: list[ast.stmt]

    @classmethod
    def parse(cls, text):
        first, *rest = ast.parse(text).body
        options = {each.arg: ast.literal_eval(each.value) for each in first.value.keywords}
        parameters = [each for each in rest if called(each) in PARAMETERS]
        return cls(Settings(**options), parameters, [s for s in rest if s not in parameters])

    @property
    def parameter_names(self):
        return [assigned(each) for each in self.parameters]

    def __str__(self):
        return "\n".join([str(self.settings), *map(ast.unparse, self.parameters + self.body), ""])


def called(statement):
    call = getattr(statement, "value", None)
    return getattr(call.func, "id", None) if isinstance(call, ast.Call) else None


def assigned(statement):
    """Both arms of an `if` end by assigning the same name."""
    if isinstance(statement, ast.If):
        return assigned(statement.body[-1])
    return statement.targets[0].id if isinstance(statement, ast.Assign) else None


def names_read(*statements):
    nodes = (node for statement in statements for node in ast.walk(statement))
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
