"""A build logs its stages, and shows a long one on a terminal."""

import io
import logging
import re
import sys
import time

import pytest
from tvm import relax

import regraft
from regraft.tvm_helpers import progress
from tests.support import module


def test_stages_are_logged_with_their_times(caplog):
    with caplog.at_level(logging.INFO, "regraft"):
        regraft.Model(module(relax.op.exp, x=(2,)))
    names = [re.fullmatch(r" *(.*) took \d+\.\d\d s", each)[1] for each in caplog.messages]
    assert names == ["Importing", "Rewriting", "Lowering", "Generating code", "Building"]


@pytest.mark.parametrize(
    ("is_terminal", "quiet_seconds", "level", "is_shown"),
    [(True, 0, 0, True), (False, 0, 0, False), (True, 99, 0, False), (True, 0, 40, False)],
)
def test_only_a_long_build_on_a_terminal_is_shown(
    monkeypatch, caplog, is_terminal, quiet_seconds, level, is_shown
):
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    monkeypatch.setattr(screen, "isatty", lambda: is_terminal, raising=False)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
    monkeypatch.setenv("TERM", "xterm")
    caplog.set_level(level, "regraft")
    with progress.stage("building"), progress.stage("rewriting"):
        for _ in range(500 if is_shown else 10):
            if "rewriting" not in screen.getvalue():
                time.sleep(0.01)
    assert ("regraft: building, rewriting (" in screen.getvalue()) == is_shown
    assert screen.getvalue().endswith("\x1b[2K") if is_shown else not screen.getvalue()
