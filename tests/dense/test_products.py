"""Matrix products: each form, each kind of CPU, and what happens to weights."""

import numpy as np
import pytest
import tvm
from tvm import relax, tirx
from tvm.relax import op as R

import regraft
from regraft.indexing.fusion.products import products_in
from regraft.kernels.recipe import recipes_in
from regraft.tvm_helpers.expressions import parts_of
from tests.dense.support import agrees, kernels_of
from tests.support import assert_same, const, emit, floats, ints, module, run


def constants_in(mod):
    lowered = regraft.Lower("cpu", dense=True)(mod)["main"]
    return [each.value for each in set(parts_of(lowered, tvm.ir.GenericConst))]


@pytest.mark.parametrize(
    ("rows", "is_transposed", "form"),
    [(1, False, "where it lies"), (3, True, "dot products"), (301, True, "panel by panel")],
)
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_each_form(rows, is_transposed, form, is_symbolic):
    x, y = floats(2, rows, 45), floats(2, *(139, 45)[:: 1 if is_transposed else -1])
    m, k, n = (tirx.Var(name, "int64") for name in "mkn")
    types = {"x": (2, m, k), "y": (2, n, k) if is_transposed else (2, k, n)}
    mod = agrees(
        lambda x, y: R.nn.relu(R.matmul(x, R.permute_dims(y, [0, 2, 1]) if is_transposed else y)),
        lambda x, y: (x @ (y.mT if is_transposed else y)).relu(),
        types if is_symbolic else None,
        x=x,
        y=y,
    )
    [(_, strategy)] = kernels_of(mod)
    assert is_symbolic or form in strategy


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8"])
def test_weights_are_packed_at_their_stored_width(dtype):
    w = (floats(100, 70) * 9).round().astype(dtype)
    mod = agrees(
        lambda x: R.matmul(
            x, R.permute_dims(R.astype(relax.const(tvm.runtime.tensor(w)), "float32"))
        ),
        lambda x: x @ x.new_tensor(w.astype("float64")).T,
        x=floats(13, 70),
    )
    [panels] = constants_in(mod)
    assert (str(panels.dtype), panels.shape[-2]) == (dtype, 70)


def test_tied_weights_are_stored_once():
    table = const(floats(300, 48), "float32")

    def body(ids):
        return R.matmul(R.nn.gelu(R.take(table, ids, 0)), R.permute_dims(table))

    assert [each.shape for each in constants_in(module(body, ids=ints(*range(40))))] == [(300, 48)]


@pytest.mark.parametrize("cpu", ["haswell", "skylake-avx512"])
def test_scaled_weights_stay_narrow_for_any_number_of_rows(cpu):
    words, scales = const(floats(96, 32, 1) * 1e6, "int32"), const(floats(96, 8, 1), "float32")

    def body(x):
        fields = R.left_shift(words, const(np.arange(28, -1, -4), "int32"))
        levels = R.astype(R.right_shift(fields, const(28, "int32")), "float32")
        weights = R.reshape(R.reshape(levels, (96, 8, 32)) * scales, (96, 256))
        return R.matmul(x, R.permute_dims(weights))

    target = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": cpu}
    lowered = regraft.Lower(target, dense=True)(module(body, x=(tirx.Var("n", "int64"), 256)))
    [name] = recipes_in(lowered)
    for_many, for_one = lowered[name].attrs["regraft.strategy"].split(";")
    assert "panel by panel" in for_many and "tiles of 1 x" in for_one


@pytest.mark.parametrize(("size", "scale"), [(1, 0.5), (1, np.inf), (1e37, 1e-30)])
def test_one_row_scales_the_sum_of_each_block_where_that_is_finite(size, scale):
    levels, x = (floats(8, 32, 48) * 50).astype("int8"), floats(1, 256) * np.float32(size)
    scales = np.full((8, 1, 48), scale, "float32")

    def body(x, scales):
        weights = R.astype(const(levels, "int8"), "float32") * scales
        return R.matmul(x, R.reshape(weights, (256, 48)))

    def meaning(x, scales):
        return x @ (x.new_tensor(levels) * scales).reshape(256, 48)

    [(operation, _)] = kernels_of(agrees(body, meaning, x=x, scales=scales))
    assert any(each.quantised for each in products_in(operation))


@pytest.mark.parametrize(("cut", "count"), [(128, 2), (192, 1)])
def test_parts_of_weights_are_packed_unless_they_overlap(cut, count):
    array = floats(256, 64)
    weights = const(array, "float32")

    def body(x):
        ranges = ([0], [cut]), ([256 - cut], [256])
        parts = (R.permute_dims(R.strided_slice(weights, [0], *each)) for each in ranges)
        return R.multiply(*(R.matmul(x, part) for part in parts))

    def meaning(x):
        return (x @ x.new_tensor(array[:cut]).T) * (x @ x.new_tensor(array[-cut:]).T)

    constants = constants_in(agrees(body, meaning, x=floats(50, 64)))
    assert (len(constants), sum(each.numel() for each in constants)) == (count, array.size)


def test_equal_layers_share_a_kernel():
    def body(x):
        for seed in range(3):
            x = emit(R.tanh(R.matmul(x, const(floats(64, 64, seed=seed), "float32"))))
        return x

    assert len(kernels_of(module(body, x=(50, 64)))) == 1


@pytest.mark.parametrize(
    ("body", "meaning", "table"),
    [
        (
            lambda x, w, i: R.matmul(x, R.take(w, i, 0)),
            lambda x, w, i: x @ w[i],
            (8, 64, 80),
        ),
        (
            lambda x, w, i: R.matmul(x, R.permute_dims(R.reshape(R.take(w, i, 0), (48, 64)))),
            lambda x, w, i: x @ w[i].flatten(0, 1).T,
            (8, 16, 64),
        ),
    ],
    ids=["experts", "pages"],
)
def test_an_indexed_operand_is_not_copied(body, meaning, table):
    mod = agrees(body, meaning, x=floats(3, 2, 64), w=floats(*table), i=ints(5, -1, 0))
    assert len(kernels_of(mod)) == 1
    with pytest.raises(IndexError, match="index 8 is out of bounds for axis 0"):
        run(mod, floats(3, 2, 64), floats(*table), ints(5, 8, 0))


def test_integers_are_exact():
    x, y = (
        np.random.default_rng(0).integers(-128, 128, s, "int8") for s in [(9, 2000), (2000, 33)]
    )
    mod = module(lambda x, y: R.matmul(x, y, "int32"), x=x, y=y)
    assert_same(run(mod, x, y), x.astype("int32") @ y)
    assert "in pairs" in kernels_of(mod)[0][1]


@pytest.mark.parametrize(
    ("target", "tile", "instruction"),
    [
        ({"mtriple": "x86_64-linux-gnu", "mcpu": "skylake-avx512"}, "6 x 64", "zmm"),
        ({"mtriple": "x86_64-linux-gnu", "mcpu": "haswell"}, "6 x 16", "vfmadd231ps"),
        ({"mtriple": "aarch64-linux-gnu"}, "6 x 16", "fmla"),
    ],
    ids=["AVX-512", "AVX2", "NEON"],
)
def test_the_tile_suits_the_target(target, tile, instruction):
    target = tvm.target.Target({"kind": "llvm", **target})
    mod = module(lambda x: R.exp(R.matmul(x, const(floats(40, 128), "float32"))), x=(60, 40))
    kernel = regraft.Lower(target, dense=True)(mod)["regraft_dense"]
    assert tile in kernel.attrs["regraft.strategy"]
    built = tvm.tirx.build(kernel.with_attr("global_symbol", "kernel"), target)
    assert instruction in built.inspect_source("asm")


def test_a_last_column_on_its_own_leaves_the_next_row_alone():
    x, w = floats(24, 9).round(), floats(9, 65).round()
    mod = module(lambda x: R.astype(R.matmul(x, const(w, "float32")), "int16"), x=x)
    assert_same(run(mod, x), (x @ w).astype("int16"))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_weighted_sum_stays_accurate(axis):
    x, w = (np.moveaxis(np.full((200_000, n), 0.1, "float32"), 0, axis).copy() for n in (16, 1))
    agrees(lambda x, w: R.sum(x * w, axis), lambda x, w: (x * w).sum(axis), x=x, w=w)


def test_a_product_is_not_computed_twice_when_a_view_of_its_operand_is_shared():
    def body(x, w):
        flipped = emit(R.flip(x, 0))
        product = emit(R.matmul(flipped, w))
        return relax.Tuple([product + flipped, R.cumsum(product, 0)])

    lowered = regraft.Lower("cpu", dense=True)(module(body, x=(99, 64), w=(64, 64)))
    recipes = recipes_in(lowered).values()
    assert sum("multiply" in str(each.operation) for each in recipes) == 1


@pytest.mark.parametrize("cpu", ["haswell", "skylake-avx512"])
@pytest.mark.parametrize("columns", [48, 96, 256])
@pytest.mark.parametrize("rows", [58, 256])
def test_packed_weights_are_read_where_they_lie_however_narrow_the_panels(cpu, columns, rows):
    target = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": cpu}
    weights = const(floats(512, columns), "float32")
    mod = module(lambda x: R.matmul(x, weights), x=(rows, 512))
    kernel = regraft.Lower(target, dense=True)(mod)["regraft_dense"]
    assert "where it lies" in kernel.attrs["regraft.strategy"]


def test_a_product_of_bytes_is_summed_in_pairs_and_not_again():
    target = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell"}
    x, w = (floats(*shape).clip(-3, 3) * 40 for shape in ((24, 64), (64, 32)))
    x, w = x.astype("int16"), w.astype("int8")
    mod = module(lambda x: R.matmul(R.astype(x, "int32"), R.astype(const(w, "int8"), "int32")), x=x)
    assembly = regraft.compile(mod, target).mod.imports[0].inspect_source("asm")
    assert "vpmaddwd" in assembly
    assert "vpmulld" not in assembly
    assert_same(run(mod, x), x.astype("int32") @ w.astype("int32"))
