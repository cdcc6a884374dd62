"""The habits of the real process: its start, its streams and its signals."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import regraft
from regraft.matcher import RuleError

COMMAND = [sys.executable, "-m", "regraft"]
NOISY_RULES = """
import logging, os, sys, warnings
from regraft.matcher import capture, op, rule

os.write(2, b"native noise\\n")
warnings.warn("python noise")
logging.warning("logged noise")
print("torch" in sys.modules)

@rule(op.exp(capture("x")))
def never(x):
    return None
"""
FAILING_WORK = """
from regraft.cli import terminal

def work(progress):
    progress("Reading")
    raise ValueError("no model")

terminal.run(work, as_json=False, verbose=False)
"""


def on_a_terminal(**environment):
    """What a failing subcommand shows when both of its streams are a terminal."""
    screen, device = pty.openpty()
    env = {key: value for key, value in os.environ.items() if key != "NO_COLOR"}
    env |= {"TERM": "xterm", **environment}
    with subprocess.Popen(
        [sys.executable, "-c", FAILING_WORK], stdout=device, stderr=device, env=env
    ):
        os.close(device)
        shown = b""
        with contextlib.suppress(OSError):  # How Linux says that the other end is closed.
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    return shown.decode()


def test_help_and_version_import_nothing_heavy():
    for words in (["--version"], ["check", "--help"]):
        command = [sys.executable, "-X", "importtime", *COMMAND[1:], *words]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
        assert "click" in imported and not imported & {"tvm", "numpy", "onnx", "rich", "networkx"}
        assert done.stdout.startswith((f"regraft {regraft.__version__}\n", "Usage: regraft check"))


def test_noise_is_dropped_and_prints_go_to_stderr(cli):
    Path("noisy.py").write_text(NOISY_RULES)
    command = [*COMMAND, "rules", "--rules", "noisy.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("Your own\n") and "\x1b" not in done.stdout
    assert done.stderr == "False\n"


def test_a_terminal_gets_progress_and_colour_unless_it_declines():
    red = "\x1b[31m"
    shown = on_a_terminal()
    assert "Reading" in shown and red in shown
    plain = on_a_terminal(NO_COLOR="1")
    assert "Error: no model" in plain and not re.search(r"\x1b\[[\d;]*3\dm", plain)


def test_ctrl_c_is_silent_even_if_a_library_catches_it(cli):
    Path("stubborn.py").write_text(
        "import signal\ntry:\n    signal.raise_signal(signal.SIGINT)\n"
        "except KeyboardInterrupt:\n    raise RuntimeError('something else')"
    )
    handler = signal.getsignal(signal.SIGINT)
    result = cli("rewrite step.onnx -o out.json --rules stubborn.py", code=130)
    assert result.output == "" and not Path("out.json").exists()
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_failure_of_ours_has_its_own_code_and_a_traceback_on_request(cli, monkeypatch):
    monkeypatch.setattr("regraft.cli.actions.report_of", lambda rewriting: 1 / 0)
    assert cli("explain step.onnx", code=3).stderr == (
        "Error: ZeroDivisionError: division by zero (--verbose shows where)\n"
    )
    assert "Traceback" in cli("explain step.onnx --verbose", code=3).stderr


@pytest.mark.parametrize(
    "error", [ValueError("Check failed: a < b"), RuleError("rule lift_take raised\n  File ...")]
)
def test_a_fault_in_tvm_or_a_built_in_rule_is_not_blamed_on_the_input(cli, monkeypatch, error):
    def rewrite(mod, options):
        raise error

    monkeypatch.setattr("regraft.cli.preparing.rewrite", rewrite)
    shown = cli("explain step.onnx", code=3).stderr
    assert shown.endswith("(--verbose shows where)\n") and "File" not in shown
