"""Oclgrind simulates the OpenCL kernels, and reports races and accesses outside a buffer."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests import needs

pytestmark = [pytest.mark.slow, needs.OCLGRIND]

EVERY_STRATEGY = """
from tests.kernels.gpu.harness import Batch
from tests.kernels.gpu.trials import TRIALS
batch = Batch("opencl", TRIALS)
for name in TRIALS:
    batch.check(name)
"""

SCAN_AND_CHECKS = """
import numpy as np
import regraft
from tests import support
from tests.kernels.gpu import pocl
x, mask = support.floats(2100), np.arange(2100) % 3 == 0
pocl.run(support.module(regraft.ops.masked_scatter, x=x, mask=mask, new=x), x, mask, x)
"""

FALSE_PROMISE = """
from dataclasses import replace
from tests.kernels.cases import VALID
from tests.kernels.gpu.harness import Batch, Trial
case = VALID["set_rows"]
case = replace(case, operation=replace(case.operation, distinct=True))
Batch("opencl", {"set": Trial(case)}).run("set", case)
"""


def findings(script: str, log: Path) -> str:
    command = ["oclgrind", "--data-races", "--log", log, sys.executable, "-c", script]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)
    return log.read_text()


def test_no_strategy_races_or_strays(tmp_path):
    assert findings(EVERY_STRATEGY, tmp_path / "log") == ""


def test_a_write_through_a_mask_does_not_race(tmp_path):
    assert findings(SCAN_AND_CHECKS, tmp_path / "log") == ""


def test_a_race_would_be_noticed(tmp_path):
    assert "Write-write data race" in findings(FALSE_PROMISE, tmp_path / "log")
