"""Each of these fails once TVM is mended, and its file in `tvm_repairs` can then go."""

import numpy as np
import pytest
import tvm
from tvm import relax, tirx
from tvm.relax import op as R

from tests.support import call, compile_stock, const, module

NAN = np.array([np.nan, 1.003], "float32")


def fused_by_tvm(body):
    pipeline = relax.get_default_pipeline(tvm.target.Target("llvm"))
    return call(compile_stock(module(body, x=NAN), relax_pipeline=pipeline), NAN)


def test_arithmetic():
    assert fused_by_tvm(lambda x: x * const(0, "float32"))[0] == 0


def test_nans():
    assert fused_by_tvm(R.nn.relu)[0] == 0


def test_rounding():
    assert fused_by_tvm(lambda x: R.astype(R.astype(x, "bfloat16"), "float32"))[1] == NAN[1]


def test_empty_slices():
    mod = module(lambda x: R.strided_slice(x, [0], [4], [2]), x=(6,))
    assert int(mod["main"].ret_ty.shape[0]) == -2


def test_empty_axes():
    mod = module(R.prod, x=(tirx.Var("n", "int64"),))
    assert call(compile_stock(mod), NAN[:0]) != 1


def test_signs():
    with pytest.raises(tvm.error.InternalError, match="cannot make uint"):
        compile_stock(module(R.sign, x=((3,), "uint8")))


def test_size_checks():
    def body(x, y):
        builder = relax.BlockBuilder.current()
        return builder.match_cast(builder.match_cast(x, relax.TensorType(ndim=1)), y.ty)

    mod = module(body, x=(tvm.tirx.Var("n", "int64"),), y=(3,))
    with pytest.raises(RuntimeError, match=r"input_shape\[i\] == reg"):
        call(compile_stock(mod), NAN, np.zeros(3, "float32"))


@pytest.mark.parametrize(("size", "is_kept"), [(3, True), (tirx.Var("n", "int64"), False)])
def test_no_alias(size, is_kept):
    built = tvm.compile(module(lambda x: R.concat([x, x]), x=(size,)), "llvm")
    code = built.mod.imports[0].inspect_source("ll")
    assert ("@__tvm_ffi_concatenate(ptr noalias" in code) == is_kept


def test_unknown_shapes():
    with pytest.raises(tvm.error.InternalError, match="CodeGenVM cannot emit"):
        compile_stock(module(R.add, x=(tirx.Var("n", "int64"),), y=(tirx.Var("m", "int64"),)))
