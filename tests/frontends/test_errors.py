"""Where the source framework raises, so does regraft. Elsewhere it gives the source's value."""

import numpy as np
import pytest
import torch
import tvm
from torch.nn import functional
from tvm import relax, tirx

import regraft
from tests.frontends import samples
from tests.frontends.programs import check, exported, tensors
from tests.frontends.samples import compiled, in_onnxruntime, onnx_model, slow
from tests.support import floats, ints, module

X, NAN = floats(4, 3), np.nan
LEAST = np.iinfo("int64").min


def raises_like_eager(function, good, bad, match, dynamic=False):
    ours = compiled(check(function, good, dynamic=dynamic))
    with pytest.raises((IndexError, RuntimeError, ZeroDivisionError)):
        function(*tensors(bad))
    with pytest.raises((IndexError, RuntimeError), match=match):
        ours(*bad)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: functional.embedding(i, x),
        lambda x, i: functional.cross_entropy(x[:2], i),
        lambda x, i: x.index_add(0, i, x[:2], alpha=2),
        lambda x, i: x.scatter(1, i[None], 1.0),
        slow(lambda x, i: x.index_select(1, i.int())),
        slow(lambda x, i: x.gather(0, i[:, None].expand(2, 3))),
        slow(lambda x, i: x.index_copy(0, i, x[:2])),
        slow(lambda x, i: x.scatter_add(0, i[:, None].expand(2, 3), x)),
        slow(lambda x, i: functional.embedding_bag(i[None], x)),
        slow(lambda x, i: functional.max_unpool1d(x[:1, :2], i[None], 2)),
        slow(lambda x, i: torch.bincount(i)),
    ],
)
def test_a_negative_index_is_out_of_range_where_it_is_in_eager(function):
    raises_like_eager(function, (X, ints(1, 2)), (X, ints(1, -1)), "index -1 is out of bounds")


def test_a_negative_index_counts_from_the_end_where_it_does_in_eager():
    def function(x, i):
        return x[i], x.take(i), x.index_fill(0, i, 2), x.put(i, x[0, :2])

    check(function, (X, ints(1, -1)))


def test_simplify_keeps_a_negative_index_out_of_range():
    mod = regraft.from_torch(exported(lambda x, i: functional.embedding(i, x), X, ints(1, 2)))
    with pytest.raises(IndexError, match="index -1"):
        compiled(regraft.Simplify()(mod))(X, ints(1, -1))


def masked_write(x, mask, values):
    x = x.clone()
    x[mask] = values
    return x


def test_a_masked_write_takes_one_value_for_each_position_or_one_for_all():
    x, mask = floats(5), np.array([1, 0, 0, 1, 0], bool)
    ours = compiled(check(masked_write, *((x, mask, floats(n)) for n in (2, 1)), dynamic=True))
    for count in (0, 3):
        with pytest.raises(RuntimeError, match="positions_in_mask = 2"):
            ours(x, mask, floats(count))


def test_the_builder_of_a_masked_write_drops_no_value():
    x, mask, values = floats(5), np.array([1, 0, 0, 1, 0], bool), floats(3)
    mod = module(lambda x, mask, v: regraft.ops.setitem(x, mask, v), x=x, mask=mask, v=values)
    with pytest.raises(IndexError):
        compiled(mod)(x, mask, values)


@pytest.mark.parametrize("function", [lambda x: x.argmax(0), lambda x: x.amin(0), slow(torch.max)])
def test_the_extreme_of_an_empty_axis(function):
    raises_like_eager(function, (X,), (floats(0, 3),), "= 0", dynamic=True)


def test_circular_padding_wraps_round_once_at_most():
    def padded(x):
        return functional.pad(x, (3, 1), mode="circular")

    raises_like_eager(padded, (floats(2, 5),), (floats(2, 2),), ">= 3|3 <=", dynamic=True)


@pytest.mark.parametrize(
    ("function", "traced", "empty"),
    [
        (functional.conv1d, [(4, 5), (2, 4, 3)], [(0, 5), (2, 0, 3)]),
        (functional.cross_entropy, [(2, 3), (2, 3)], [(2, 0), (2, 0)]),
        (torch.addmv, [(1,), (2, 3), (3,)], [(1,), (2, 0), (0,)]),
    ],
)
def test_an_empty_axis_is_refused_where_eager_takes_another_path(function, traced, empty):
    ours = compiled(check(function, tuple(floats(*shape) for shape in traced), dynamic=True))
    with pytest.raises(RuntimeError, match=r">= 1|1 <="):
        ours(*(floats(*shape) for shape in empty))


def test_a_negative_index_among_many_symbolic_axes():
    x, good = floats(2, 3, 4, 5, 6), np.zeros((7, 3, 4, 5, 6), "int64")
    raises_like_eager(lambda x, i: x.gather(0, i), (x, good), (x, good - 1), "-1", dynamic=True)


def test_a_squeeze_of_a_symbolic_axis_refuses_a_length_of_one():
    ours = compiled(check(lambda x: x.squeeze(0).sum(0), (X,), dynamic=True))
    with pytest.raises(RuntimeError, match="!= 1"):
        ours(floats(1, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x // y,
        lambda x, y: x.double()[x % y],
        slow(torch.fmod),
        slow(lambda x, y: x.div(y, rounding_mode="trunc")),
        slow(lambda x, y: x.int() // y.int()),
    ],
)
def test_integer_division_by_zero(function):
    x = ints(8, 5)
    raises_like_eager(function, (x, ints(2, 2)), (x, ints(2, 0)), "zero_divisors = 1")


@pytest.mark.parametrize(
    "function", [lambda x, y: x[x // y.shape[0]], lambda x, y: x + x.shape[0] % y.shape[0]]
)
def test_division_by_a_size_of_zero(function):
    x = ints(1, 0, 2)
    raises_like_eager(function, (x, ints(1, 1)), (x, ints()), "= 0", dynamic=True)


def test_the_least_integer_over_minus_one():
    check(lambda x, y: (x // y, x // -1), (ints(LEAST, 7), ints(-1, -1)))


@pytest.mark.parametrize(
    ("operator", "meaning"), [(relax.op.floor_divide, np.floor_divide), (relax.op.mod, np.fmod)]
)
def test_no_division_in_relax_kills_the_process(operator, meaning):
    x, y = ints(8, LEAST, -7), ints(0, -1, 2)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(compiled(module(operator, x1=x, x2=y))(x, y), [meaning(x, y)])


@pytest.mark.parametrize("dtype", [slow("int64"), "int16", slow("uint8")])
def test_an_integer_power_wraps_round(dtype):
    x = np.array([3, 3, 2, 1, 0, 5, -7, -1, 6, 11]).astype(dtype)
    y = np.array([64, 65, 64, -3, 0, -1, 2**40 + 12345, -5, 3, 2**63 - 1]).astype(dtype)
    check(lambda x, y: (x**y, x**64, x**101), (x, y))


def test_a_long_scan_does_not_drift():
    check(lambda x: x.cumsum(0)[-1], (np.full(10**6, 0.1, "float32"),))


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16)])
def test_a_python_number_is_rounded_by_the_operators_that_round_it_in_eager(dtype):
    def function(x):
        x = x.to(dtype)
        results = [
            x % 0.7,
            x.fmod(0.7),
            x + 0.7,
            0.7 - x,
            x * 0.7,
            x / 0.7,
            x // 0.7,
            x.abs() ** 0.7,
        ]
        return torch.stack(results).float()

    x = np.array([0.7, 100, *floats(50) * 20], "float32")
    (got,) = compiled(regraft.from_torch(exported(function, x)))(x)
    np.testing.assert_array_equal(got, function(torch.tensor(x)))


def test_a_search_in_a_sequence_that_holds_a_nan():
    def function(edges, x):
        return torch.searchsorted(edges, x), torch.bucketize(x, edges[0], right=True)

    edges = np.array([[1, 2, NAN, NAN, NAN], [0, NAN, 2, 3, 4]], "float32")
    check(function, (edges, np.array([[0, 1, 1.5, 9, NAN]] * 2, "float32")))


@pytest.mark.parametrize("drop", [functional.dropout, slow(functional.alpha_dropout)])
def test_a_dropout_that_drops_nothing_is_an_alias(drop):
    def function(x):
        h = x - 2
        y = drop(h, 0.1, False)
        y += 1
        return h * y

    check(function, (X,))


@pytest.mark.parametrize(
    ("function", "bad", "match"),
    [
        (lambda x, i: x[:2].repeat_interleave(i, 0), ints(3, -1), "negative_repeats = 1"),
        slow(lambda x, i: x[:2].repeat_interleave(i, 0, output_size=2), ints(1, 2), "length = 3"),
        slow(lambda x, i: torch.segment_reduce(x[:2], "sum", lengths=i), ints(1, 0), "sum_of"),
        slow(lambda x, i: functional.embedding_bag(i * 0, x, i - 1), ints(2, 2), "offsets"),
        slow(lambda x, i: functional.one_hot(i, 3), ints(1, 3), "failed_assertions"),
        slow(lambda x, i: functional.binary_cross_entropy(i / 2, i / 4), ints(1, 3), "between"),
    ],
)
def test_values_that_eager_refuses(function, bad, match):
    raises_like_eager(function, (X, ints(1, 1)), (X, bad), match)


def test_a_nan_in_an_image_does_not_reach_the_padding():
    image = floats(1, 1, 3, 3)
    image[0, 0, 0, 0] = NAN
    grid = np.array([[[[2, 2], [0.9, 0.9]]]], "float32")
    check(lambda x, at: functional.grid_sample(x, at, align_corners=False), (image, grid))


@pytest.mark.parametrize("operator", ["Div", "Mod"])
def test_onnx_division_by_zero(operator):
    graph = f"(int64[2] x, int64[2] y) => (int64[2] z) {{ z = {operator}(x, y) }}"
    samples.check(graph, (ints(8, -5), ints(3, 2)))
    with pytest.raises(RuntimeError, match="zero_divisors = 1"):
        compiled(regraft.from_onnx(onnx_model(graph)))(ints(8, 5), ints(2, 0))


@pytest.mark.parametrize(
    "graph",
    [
        "(float[5, 3] x) => (float[5, 3] y) { y = Hardmax(x) }",
        "(float[5, 3] x) => (int64[5, 1] y) { y = ArgMax<axis = 1>(x) }",
        slow(
            "(float[5, 3] x) => (int64[5, 1] y) { y = ArgMin<axis = 1, select_last_index = 1>(x) }"
        ),
    ],
)
def test_a_nan_is_no_extreme_in_onnx(graph):
    rows = [[NAN, 1, 2], [0, NAN, 2], [3, 3, NAN], [NAN] * 3, [-np.inf, NAN, -np.inf]]
    samples.check(graph, (np.array(rows, "float32"),))


def test_a_split_has_to_cover_its_axis():
    graph = """(float[{}] x) => (float[2] a, float[2] b) <int64[2] n = {{2, 2}}> {{
        a, b = Split(x, n) }}"""
    with pytest.raises(regraft.ModelError, match="check on its sizes fails"):
        regraft.from_onnx(onnx_model(graph.format(6)))
    with pytest.raises(RuntimeError, match="m = 6"):
        compiled(regraft.from_onnx(onnx_model(graph.format("m"))))(floats(6))


def test_a_write_to_the_end_of_a_symbolic_axis():
    graph = """(float[n] x, float[2] v) => (float[n] y)
        <int64 zero = {0}, int64 one = {1}, int64[1] start = {-2}, int64[1] last = {-1},
         int64[1] end = {9223372036854775807}> {
        count = Size(x)
        all = Range(zero, count, one)
        part = Slice(all, start, end)
        at = Unsqueeze(part, last)
        y = ScatterND(x, at, v)
    }"""
    samples.check(graph, (floats(5), floats(2)), (floats(2), floats(2, seed=1)))


def test_a_masked_write_from_onnx_drops_no_value():
    model = onnx_model("""(float[4] x, bool[4] mask, float[3] v) => (float[4] y) {
        found = NonZero(mask)
        at = Transpose(found)
        y = ScatterND(x, at, v)
    }""")
    inputs = floats(4), np.array([1, 0, 1, 0], bool), floats(3)
    with pytest.raises(Exception, match="ScatterND"):
        in_onnxruntime(model, *inputs)
    with pytest.raises(RuntimeError, match="positions_in_mask = 2"):
        compiled(regraft.from_onnx(model))(*inputs)


def test_nested_loops_share_the_limit():
    graph = """(float x) => (float y) <int64 n = {1000}, bool yes = {1}> {
        y = Loop(n, yes, x) <body = outer (int64 i, bool c, float a) => (bool c, float b) {
            b = Loop(n, yes, a) <body = inner (int64 j, bool d, float e) => (bool d, float f) {
                f = Identity(e)
            }>
        }>
    }"""
    with pytest.raises(regraft.ModelError, match="limit of 4096 times, counting nested loops"):
        regraft.from_onnx(onnx_model(graph))


def test_a_product_that_overflows_is_not_simplified_in_tvms_kernels():
    x, y = ints(2**62 + 1, 5), ints(7, 3)
    mod = module(lambda x, y: relax.op.floor_mod(x * y, y), x=x, y=y)
    main = relax.VirtualMachine(regraft.compile(mod, dense=False), tvm.cpu())["main"]
    np.testing.assert_array_equal(main(*map(tvm.runtime.tensor, (x, y))).numpy(), x * y % y)


def test_a_write_into_a_broadcast_is_refused():
    def function(x):
        x = x.clone()
        x[:1].expand(5, 3).fill_(1)
        return x

    with pytest.raises(regraft.ModelError, match="writes into a tensor that is broadcast"):
        regraft.from_torch(exported(function, X))


def test_chunks_of_a_symbolic_axis():
    check(lambda x: x.chunk(5, 1), (floats(5, 5),), (floats(3, 5),), dynamic=True)


def test_a_size_is_not_divided_by_zero_before_its_check():
    ours = compiled(check(lambda x: x.view(25, 5), (floats(5, 5, 5),), dynamic=True))
    with pytest.raises(RuntimeError, match="size mismatch"):
        ours(floats(0, 0, 5))


def test_a_convolution_needs_room_for_its_kernel():
    def function(x):
        return functional.conv1d(x, torch.ones(1, 2, 2))

    raises_like_eager(function, (floats(3, 2, 5),), (floats(3, 2, 1),), "= 1", dynamic=True)


def test_a_long_falling_range():
    samples.check(
        """(int64 x) => (int64[300] y) <int64 a = {600}, int64 b = {0}, int64 step = {-2}> {
            falling = Range(a, b, step)
            y = Add(falling, x)
        }""",
        (np.array(1),),
    )


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_bounds_that_cross_give_the_upper_one(dtype):
    x = np.zeros(2, dtype)
    mod = module(lambda x: relax.op.clip(x, 3, 1), x=x)
    main = relax.VirtualMachine(regraft.compile(mod, dense=False), tvm.cpu())["main"]
    np.testing.assert_array_equal(main(tvm.runtime.tensor(x)).numpy(), np.clip(x, 3, 1))


def test_a_take_from_an_empty_axis_that_gives_nan():
    mod = module(
        lambda x, i: relax.op.take(x, i, 0, mode="nan"), x=(tirx.Var("k", "int64"),), i=ints(0)
    )
    np.testing.assert_array_equal(compiled(mod)(floats(0), ints(0)), [[NAN]])


@pytest.mark.slow
def test_the_labels_of_a_margin_loss_end_at_the_first_minus_one():
    labels = ints(2, -1, 1, -1, 0, 0, 0, 1, 2, 1, 0, -1).reshape(4, 3)
    check(lambda x, y: functional.multilabel_margin_loss(x, y, reduction="none"), (X, labels))


@pytest.mark.parametrize("rank", [2, slow(3)])
@pytest.mark.parametrize("padding", ["border", slow("reflection"), slow("zeros")])
def test_a_sample_far_outside_the_image(padding, rank):
    grid = np.full((1, *[1] * (rank - 1), 6, rank), 0.2, "float32")
    grid[..., 0] = [NAN, np.inf, -np.inf, 1e9, -1e9, 5.7]
    inputs = floats(1, 2, *[4] * rank), grid
    check(lambda x, at: functional.grid_sample(x, at, "bilinear", padding, False), inputs)


def test_a_write_through_windows_is_refused_or_left_to_pytorch():
    def function(x):
        x.unfold(0, 2, 3).fill_(1)
        return x * 2

    with pytest.raises(regraft.ModelError, match="into the windows"):
        regraft.from_torch(exported(function, floats(8)))
    result = torch.compile(function, backend="regraft")(torch.arange(8.0))
    assert result.tolist() == [2, 2, 4, 2, 2, 10, 2, 2]


@pytest.mark.parametrize("function", [lambda x: x[0], lambda x: x.select_scatter(x.sum(0), 0, -1)])
def test_no_row_is_selected_from_none_even_if_rows_are_empty(function):
    raises_like_eager(function, (X,), (floats(0, 0),), "size mismatch", dynamic=True)
    assert compiled(check(function, (X,), dynamic=True))(floats(1, 0))[0].size == 0
