import json
import shlex

import onnx
import pytest
from click.testing import CliRunner

from regraft.cli import main

STEP = """
<ir_version: 10, opset_import: ["" : 18]>
step (float[2, length, 4] cache, int64[1] pos, float[2, 1, 4] k) => (float[2, length, 4] out) {
    rows = Transpose <perm = [1, 0, 2]> (cache)
    row = Transpose <perm = [1, 0, 2]> (k)
    last = Constant <value_ints = [-1]> ()
    points = Unsqueeze (pos, last)
    written = ScatterND (rows, points, row)
    out = Transpose <perm = [1, 0, 2]> (written)
}
"""


class Command:
    """Calls `regraft` in this process."""

    def __call__(self, line, *words, code=0):
        result = CliRunner().invoke(main, [*shlex.split(line), *words], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    def json(self, line, *words, code=0):
        return json.loads(self(line, *words, "--json", code=code).stdout)

    def error(self, line, *words):
        result = self(line, *words, code=2)
        assert result.stdout == "" and "Traceback" not in result.stderr
        return result.stderr


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """The command, in a folder that holds step.onnx: `cache[:, pos] = k`."""
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(STEP), "step.onnx")
    return Command()
