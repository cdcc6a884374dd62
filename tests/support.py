"""Small Relax programs for tests, and running them."""

import os
from pathlib import Path

import numpy as np
import tvm
from tvm import relax

import regraft
from regraft.rewrites.tvm_repairs.passes.empty_library import with_placeholder_kernel

CORPUS = Path(os.environ.get("REGRAFT_CORPUS", Path(__file__).parents[2] / "shared" / "corpus"))


def const(data, dtype="int64"):
    return relax.const(np.asarray(data), dtype)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


def ints(*values, dtype="int64"):
    return np.array(values, dtype)


def tensor_type(spec):
    """A type from an array, a `(shape, dtype)` pair, a float32 shape, or a type."""
    if isinstance(spec, np.ndarray):
        return relax.TensorType(spec.shape, str(spec.dtype))
    if isinstance(spec, tuple):
        has_dtype = spec and isinstance(spec[-1], str)
        return relax.TensorType(*spec) if has_dtype else relax.TensorType(spec, "float32")
    return spec


def module(body, dataflow=True, **params):
    """A module whose `main` takes `params`, by name, and returns `body(*params)`."""
    builder = relax.BlockBuilder()
    variables = [relax.Var(name, tensor_type(spec)) for name, spec in params.items()]
    with builder.function("main", variables):
        if dataflow:
            with builder.dataflow():
                result = builder.emit_output(body(*variables))
        else:
            result = builder.emit(body(*variables))
        builder.emit_func_output(result)
    return builder.get()


def emit(expr):
    return relax.BlockBuilder.current().emit(expr)


def branch(make):
    """An arm of an `if`, with what `make` emits and returns."""
    builder = relax.BlockBuilder.current()
    builder._begin_binding_block()
    result = make()
    return relax.SeqExpr([builder._end_block()], result)


def stated(expr, ty):
    """A call whose type is taken on trust, as it is in a graph from a file."""
    variable = relax.DataflowVar("stated", ty)
    call = relax.Call(expr.op, expr.args, expr.attrs, expr.ty_args, None, ty)
    relax.BlockBuilder.current().emit_normalized(relax.VarBinding(variable, call))
    return variable


def to_numpy(result):
    return result.numpy() if hasattr(result, "numpy") else [to_numpy(each) for each in result]


def machine(executable):
    return relax.VirtualMachine(executable, tvm.cpu())["main"]


def call(executable, *arrays):
    return to_numpy(machine(executable)(*map(tvm.runtime.tensor, arrays)))


def compile_stock(mod, target="llvm", **options):
    return tvm.compile(with_placeholder_kernel(mod), target, **options)


def run_stock(mod, *arrays):
    return call(compile_stock(mod), *arrays)


def run(mod, *arrays, **options):
    return call(regraft.compile(mod, **options), *arrays)


def assert_same(got, expected):
    """Equal shapes, dtypes and values, with NaN equal to NaN."""
    if isinstance(expected, list | tuple):
        assert len(got) == len(expected)
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(got, expected, strict=True)
