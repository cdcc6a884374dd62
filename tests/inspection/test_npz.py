"""The file that `--inputs` names."""

import ml_dtypes
import numpy as np
import pytest
import torch

from regraft.inspection.verify.npz import read_inputs
from regraft.testing.parameters import Parameter
from tests.support import assert_same, floats

PARAMETERS = [Parameter(name, (3,), "float32") for name in ("query", "memory", "counts")]


@pytest.fixture
def read(tmp_path):
    def read(*arrays, parameters=PARAMETERS, **named):
        np.savez(tmp_path / "in.npz", *arrays, **named)
        return read_inputs(tmp_path / "in.npz", parameters, unnamed=min(2, len(parameters)))

    return read


@pytest.mark.parametrize("keys", ["memroy", "z", "query memroy", "query memory conuts"])
def test_a_misspelt_name_is_refused(read, keys):
    with pytest.raises(ValueError, match=rf"in\.npz: .*{keys.split()[-1]}"):
        read(**dict.fromkeys(keys.split(), floats(3)))


def test_arrays_go_in_order_if_they_have_no_names_or_none_is_missing(read):
    one, two = floats(3), floats(3, seed=1)
    assert list(read(one)) == ["query"]
    assert_same(read(in0=one, in1=two, out0=one)["memory"], two)
    assert list(read(memory=one, query=two, out0=one)) == ["query", "memory"]


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [("bfloat16", "bfloat16"), ("bfloat16", "float16"), ("float8_e4m3fn", "float8_e4m3fn")],
)
def test_types_that_numpy_saves_as_bytes(read, stored, wanted):
    x = np.array([1.5, -2, np.nan], getattr(ml_dtypes, stored))
    found = read(x, parameters=[Parameter("x", (3,), wanted)])["x"]
    assert found.dtype == wanted
    np.testing.assert_array_equal(found.astype("float32"), [1.5, -2, np.nan])


def test_a_file_from_torch_save_is_named_as_such(tmp_path):
    torch.save({"query": torch.ones(3)}, tmp_path / "in.pt")
    with pytest.raises(ValueError, match=r"in\.pt: torch\.save wrote this file"):
        read_inputs(tmp_path / "in.pt", PARAMETERS, 2)
