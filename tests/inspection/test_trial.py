import numpy as np
import pytest
import tvm
from tvm.relax import op

from regraft.inspection.rewriting import rewrite
from regraft.inspection.verify.baseline import Baseline
from regraft.inspection.verify.trial import trials
from regraft.rewrites.options import Options
from tests.support import const, floats, ints, module

TAKE = module(lambda x, i: op.take(x, i, 0), x=(5, 2), i=((3,), "int32"))


def trial_of(mod, npz=None, **options):
    rewriting = rewrite(mod, tvm.target.Target("llvm"), Options(**options))
    return next(trials(rewriting, Baseline(mod), npz, seed=0))


def test_each_column_of_indices_covers_its_own_axis():
    _, points = trial_of(module(op.gather_nd, x=(2, 50), i=((400, 2), "int64"))).inputs
    assert (points.min(0).tolist(), points.max(0).tolist()) == ([0, 0], [1, 49])


def test_an_assignment_gets_no_index_twice():
    trial = trial_of(module(op.scatter_nd, x=(40,), i=((40, 1), "int64"), v=(40,)), distinct=True)
    assert sorted(trial.inputs[1].flat) == list(range(40))


def test_indices_shrink_until_what_is_computed_from_them_fits():
    mod = module(lambda x, i: op.take(x, i + const(90), 0), x=(100,), i=((50,), "int64"))
    assert 0 < trial_of(mod).inputs[1].max() < 10


def test_inputs_that_cannot_be_guessed_are_asked_for():
    mod = module(lambda x, i: op.take(x, i - const(1000), 0), x=(4,), i=((2,), "int64"))
    with pytest.raises(ValueError, match=r"out of bounds.*give them with --inputs"):
        trial_of(mod)


def test_given_inputs_settle_the_sizes_of_the_others(tmp_path):
    n = tvm.tirx.Var("n", "int64")
    mod = module(op.scatter_nd, x=(9,), i=((n, 1), "int64"), v=(n,))
    np.savez(tmp_path / "in.npz", i=ints([1], [-2], [4]))
    trial = trial_of(mod, tmp_path / "in.npz")
    assert (trial.shapes(), trial.generated) == ({"x": [9], "i": [3, 1], "v": [3]}, ["x", "v"])


def test_a_name_may_be_spelled_as_in_the_source_file(tmp_path):
    np.savez(tmp_path / "in.npz", **{"ids.0": ints(2)})
    trial = trial_of(module(op.take, x=(3,), ids_0=((1,), "int64")), tmp_path / "in.npz")
    assert (trial.inputs[1].tolist(), trial.generated) == ([2], ["x"])


def test_unnamed_inputs_are_taken_in_order_and_converted(tmp_path):
    x = floats(5, 2)
    np.savez(tmp_path / "in.npz", x.astype("float64"), ints(4, -1, 0))
    np.testing.assert_array_equal(trial_of(TAKE, tmp_path / "in.npz").outputs[0], x[[4, -1, 0]])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"i": ints(0, 1)}, r"`i` is int64 \(2,\), but the input `i` is int32 \(3,\)"),
        ({"i": ints(0, 1, 2**40)}, "but the input `i` is int32"),
        ({"i": np.array([0, 1, 0.5])}, "`i` is float64"),
        ({"x": floats(5, 2), "i": ints(0, 1, 5)}, "does not accept these inputs: index 5"),
        ({"x": floats(5, 2), "j": ints(0, 1, 2)}, "no input is named 'j'"),
    ],
)
def test_inputs_that_do_not_fit(tmp_path, arrays, message):
    np.savez(tmp_path / "in.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        trial_of(TAKE, tmp_path / "in.npz")
