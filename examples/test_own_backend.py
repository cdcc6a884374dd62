import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op as R

import regraft
from examples.own_backend import NUMPY, NumpyBackend
from regraft.kernels import Backend, register_backend
from regraft.testing import module

STEP = module(
    lambda x, i, v: R.scatter_nd(x, R.expand_dims(i, 1), R.exp(R.take(v, i, 0))),
    x=("n", 2),
    i=((2,), "int64"),
    v=(4, 2),
)


@pytest.mark.parametrize("donate", [[], ["x"]])
def test_the_back_end_computes_what_numpy_does(donate):
    x, i, v = np.zeros((5, 2), "float32"), np.array([3, -1]), np.eye(4, 2, -2, "float32")
    main = relax.VirtualMachine(regraft.compile(STEP, NUMPY, donate=donate), tvm.cpu())["main"]
    tensors = list(map(tvm.runtime.tensor, (x, i, v)))
    result = main(*tensors).numpy()
    x[i] = np.exp(v[i])
    np.testing.assert_allclose(result, x, rtol=1e-6)
    assert tensors[0].numpy().any() == bool(donate)


def test_it_serves_only_its_own_target():
    assert "a call of NumPy" in str(regraft.explain(STEP, target=NUMPY))
    assert "a call of NumPy" not in str(regraft.explain(STEP, target="llvm"))


def test_an_unfinished_back_end_is_refused():
    with pytest.raises(TypeError, match="with `accepts` and `kernel`"):
        register_backend(type("Idle", (Backend,), {}))


def test_an_operation_that_a_back_end_declines_goes_to_the_next(monkeypatch):
    monkeypatch.setattr(NumpyBackend, "kernel", lambda self, operation, settings: None)
    lookup = module(lambda x, i: relax.op.take(x, i, 0), x=(3, 2), i=((1,), "int64"))
    table = np.arange(6, dtype="float32").reshape(3, 2)
    np.testing.assert_array_equal(regraft.Model(lookup, NUMPY)(table, np.array([-1])), table[[-1]])
