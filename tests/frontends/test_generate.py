"""The examples that download a pretrained model."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
def test_greedy_tokens_equal_pytorchs_and_caches_stay_in_place(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate.py"))
    assert example["main"](["The capital of France is", "--tokens", "6"]) == 0
    assert "Paris" in capsys.readouterr().out


@pytest.mark.slow
def test_greedy_tokens_from_four_bits_equal_onnx_runtimes(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate_onnx.py"))
    assert example["main"](["The capital of France is", "--tokens", "6"]) == 0
    assert "60 caches were appended to in place" in capsys.readouterr().out
