"""External weights behind a symbolic link."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import regraft
from regraft.cli import main
from tests.support import assert_same, floats

WEIGHTS = floats(300)


def save_model(path, location):
    proto = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 18]>'
        "g (float[300] x) => (float[300] y) {y = Add(x, w)}"
    )
    proto.graph.initializer.append(weights := onnx.numpy_helper.from_array(WEIGHTS, "w"))
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], location)
    proto.graph.initializer[0].ClearField("raw_data")
    path.write_bytes(proto.SerializeToString())
    return weights.raw_data


@pytest.fixture
def folders(tmp_path):
    made = [tmp_path / name for name in ("snapshot", "blobs", "private", "out")]
    for folder in made:
        folder.mkdir()
    return made


def rewrite(model, output):
    return CliRunner().invoke(main, ["rewrite", str(model), "-o", str(output)])


def test_a_hubs_cache_is_read(folders):
    snapshot, blobs, _, out = folders
    (blobs / "b2").write_bytes(save_model(blobs / "a1", "w.bin"))
    (snapshot / "model.onnx").symlink_to("../blobs/a1")
    (snapshot / "w.bin").symlink_to("../blobs/b2")
    assert rewrite(snapshot / "model.onnx", out / "new.onnx").exit_code == 0
    for path in (snapshot / "model.onnx", out / "new.onnx"):
        assert_same(regraft.Model(path)(np.zeros(300, "float32")), WEIGHTS)


def test_a_folder_that_is_itself_behind_a_link_is_read(folders):
    snapshot, blobs, *_ = folders
    (blobs / "data").mkdir()
    (blobs / "data" / "w.bin").write_bytes(save_model(blobs / "model.onnx", "data/w.bin"))
    (snapshot / "latest").symlink_to(blobs)
    assert regraft.load(snapshot / "latest" / "model.onnx")


@pytest.mark.parametrize(
    ("location", "link", "end"), [("w.bin", "w.bin", "secret"), ("data/secret", "data", "")]
)
def test_a_link_that_ends_elsewhere_is_refused(folders, location, link, end):
    snapshot, _, private, out = folders
    (private / "secret").write_bytes(save_model(snapshot / "model.onnx", location))
    (snapshot / link).symlink_to(private / end)
    (snapshot / "decoy.onnx").symlink_to(private / "secret")
    with pytest.raises(regraft.ModelError, match="behind a symbolic link"):
        regraft.load(snapshot / "model.onnx")
    result = rewrite(snapshot / "model.onnx", out / "new.onnx")
    assert "behind a symbolic link" in result.stderr and not list(out.iterdir())
