"""SmolLM2 in ONNX, whose caches grow, against ONNX Runtime on the same file."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import regraft
from benchmarks import timing
from benchmarks.markdown import duration, table, times
from benchmarks.pretrained import LANGUAGE_MODEL

FILES = Path(__file__).parent / ".cache"
LAYERS, GROUPS, WIDTH = 30, 3, 64
PASTS = [f"past_key_values.{at}.{kind}" for at in range(LAYERS) for kind in ("key", "value")]
STEPS = 32
"""A loop takes this many tokens, and then rolls back to where it began."""


def table_of(rounds: int) -> str:
    with torch.no_grad():
        rows = [*_concatenating(rounds), *_four_bits(rounds)]
    return table(["Model", "Position", "regraft", "Peer", "Peer's time", "Speed-up"], rows)


class Loop:
    """Decodes one token in each call, as a user's loop does."""

    def __init__(self, step: Callable, names: list[str], position: int) -> None:
        rng = np.random.default_rng(0)
        self._step, self._names, self._first = step, names, position
        self._order = [name for name in names if name in PASTS]
        self._pasts = [rng.normal(0, 0.1, (1, GROUPS, position, WIDTH)).astype("f4") for _ in PASTS]

    def __call__(self) -> np.ndarray:
        if self._pasts[0].shape[2] == self._first + STEPS:
            self._pasts = [each[:, :, : self._first] for each in self._pasts]
        position = self._pasts[0].shape[2]
        inputs = dict(zip(self._order, self._pasts, strict=True)) | {
            "input_ids": np.array([[position % 1000]]),
            "attention_mask": np.ones((1, position + 1), "int64"),
            "position_ids": np.array([[position]]),
        }
        logits, *self._pasts = self._step(*map(inputs.get, self._names))
        return logits


def _loops(path: Path, positions: list[int], error: float) -> Iterator[dict[str, Loop]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in session.get_inputs()]
    steps = {
        "ours": regraft.Model(path, threads=threads, donate=["past_key_values.*"]),
        "onnxruntime": lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True))),
    }
    for position in positions:
        loops = {name: Loop(step, names, position) for name, step in steps.items()}
        ours, theirs = (loop() for loop in loops.values())
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=error * np.abs(theirs).max())
        yield loops


def _rows(name: str, position: int, calls: dict[str, Callable], rounds: int) -> Iterator[list[str]]:
    seconds = timing.medians(calls, rounds)
    ours = seconds.pop("ours")
    for peer, theirs in seconds.items():
        ratio = f"**{times(theirs / ours)}**"
        yield [name, f"{position:,}", duration(ours), peer, duration(theirs), ratio]


def _concatenating(rounds: int) -> Iterator[list[str]]:
    position = 3000
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    [calls] = _loops(_exported(model.eval()), [position], 1e-4)
    static = _with_static_cache(model, position + STEPS // 2)
    yield from _rows("float32, `Concat`", position, calls | {"our static cache": static}, rounds)


def _with_static_cache(model: torch.nn.Module, length: int) -> Callable:
    model.generation_config.use_cache, model.generation_config.cache_implementation = True, "static"
    step = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=length)
    inputs = {"input_ids": torch.tensor([[7]]), "cache_position": torch.tensor([length - 1])}
    compiled = regraft.Model(torch.export.export(step, (), inputs), threads=torch.get_num_threads())
    for buffer in compiled.state.values():  # Pages that were never written cost nothing to read.
        array = np.from_dlpack(buffer)
        array[...] = 0.1 if array.dtype == np.float32 else array
    return partial(compiled, **inputs)


class _Step(torch.nn.Module):
    """The inputs and outputs that optimum's exporter gives a decoder."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids, mask, positions, pasts):
        cache = transformers.DynamicCache(list(zip(pasts[::2], pasts[1::2], strict=True)))
        logits = self.model(ids, mask, positions, past_key_values=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def _exported(model: torch.nn.Module) -> Path:
    if not (path := FILES / "concat" / "model.onnx").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        ids, pasts = torch.tensor([[3, 4]]), [torch.ones(1, GROUPS, 5, WIDTH) for _ in PASTS]
        inputs = ids, torch.ones(1, 7, dtype=torch.int64), ids + 2, pasts
        torch.onnx.export(
            _Step(model).eval(),
            inputs,
            path,
            input_names=["input_ids", "attention_mask", "position_ids", *PASTS],
            dynamic_shapes=({1: "new"}, {1: "total"}, {1: "new"}, [{2: "past"}] * len(PASTS)),
            verbose=False,
        )
    return path


def _four_bits(rounds: int) -> Iterator[list[str]]:
    """With the builder's defaults, ONNX Runtime rounds activations to int8. So values differ."""
    if not (path := FILES / "int4" / "model.onnx").exists():
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", LANGUAGE_MODEL]
        places = ["-o", path.parent, "-c", FILES / "downloads"]
        options = ["-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false"]
        subprocess.run([*builder, *places, *options], check=True, capture_output=True)
    positions = [100, 3000]
    for position, calls in zip(positions, _loops(path, positions, 0.25), strict=True):
        yield from _rows("4 bits, onnxruntime-genai's builder", position, calls, rounds)
