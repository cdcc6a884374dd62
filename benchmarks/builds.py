"""The time to a first result, in a first process and in a second: python -m benchmarks.builds

The clock starts once the libraries are imported and the model is in memory or in its file.
With `--against FOLDER`, first processes of this checkout and of that one take turns instead.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

from benchmarks import pages
from benchmarks.markdown import duration, table, times
from benchmarks.pretrained import CACHE, LANGUAGE_MODEL
from regraft import Model
from regraft.runtime.dynamo import backend

Call = Callable[[], object]

_ROUNDS = 3
# regraft comes from the working directory, and the benchmark from this checkout.
_ONE_BUILD = """
import sys, regraft
sys.path.insert(0, sys.argv[3])
from benchmarks.builds import seconds
print(seconds(*sys.argv[1:3]))
"""


def _bert() -> tuple[torch.nn.Module, dict]:
    config = transformers.BertConfig(
        hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=512
    )
    return transformers.BertModel(config).eval(), {"input_ids": torch.randint(1000, (2, 32))}


def _language_model() -> tuple[torch.nn.Module, dict]:
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    model.generation_config.use_cache, model.generation_config.cache_implementation = True, "static"
    step = TorchExportableModuleWithStaticCache(model.eval(), batch_size=1, max_cache_len=CACHE)
    return step, {"input_ids": torch.tensor([[0]]), "cache_position": torch.tensor([5])}


def _exported(make: Callable[[], tuple[torch.nn.Module, dict]]) -> Call:
    module, inputs = make()
    program = torch.export.export(module, (), inputs)
    return lambda: Model(program)(**inputs)


def _traced(make: Callable[[], tuple[torch.nn.Module, dict]]) -> Call:
    module, inputs = make()
    return lambda: torch.compile(module, backend=backend)(**inputs)


def _sentence_encoder(file: str) -> Call:
    path, ids = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), np.ones((2, 29), int)
    return lambda: Model(path)(input_ids=ids, attention_mask=ids, token_type_ids=ids * 0)


BUILDS: dict[str, Callable[[], Call]] = {
    "bert": partial(_exported, _bert),
    "bert-backend": partial(_traced, _bert),
    "minilm": partial(_sentence_encoder, "model.onnx"),
    "minilm-int8": partial(_sentence_encoder, "model_quantized.onnx"),
    "smollm2": partial(_exported, _language_model),
    "smollm2-backend": partial(_traced, _language_model),
}


@torch.no_grad()
def seconds(name: str, cache: str) -> float:
    os.environ.update(XDG_CACHE_HOME=cache, REGRAFT_CACHE="1")
    torch.manual_seed(0)
    first_result, start = BUILDS[name](), time.perf_counter()
    first_result()
    return time.perf_counter() - start


def _alone(name: str, cache: str, checkout: Path = pages.ROOT) -> float:
    command = [sys.executable, "-c", _ONE_BUILD, name, cache, str(pages.ROOT)]
    return float(subprocess.check_output(command, cwd=checkout).split()[-1])


def _twice(name: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as cache:
        return _alone(name, cache), _alone(name, cache)


def _beside(other: Path, name: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as theirs, tempfile.TemporaryDirectory() as ours:
        return _alone(name, theirs, other), _alone(name, ours)


def _row(name: str, pairs: Sequence[tuple[float, float]]) -> list[str]:
    slower, faster = map(statistics.median, zip(*pairs, strict=True))
    return [name, duration(slower), duration(faster), f"**{times(slower / faster)}**"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.builds", description=__doc__)
    parser.add_argument("--names", nargs="+", choices=list(BUILDS), default=list(BUILDS))
    parser.add_argument("--against", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    if other := options.against:
        pair, columns, rounds = partial(_beside, other.resolve()), [other.name, "This"], _ROUNDS
    else:
        pair, columns, rounds = partial(_twice), ["First process", "Second process"], 1
    rows = [_row(name, [pair(name) for _ in range(rounds)]) for name in options.names]
    print(text := table(["Model", *columns, "Speed-up"], rows))
    if options.names == list(BUILDS) and not other:
        pages.rewrite({"builds": text}, pages.ROOT / "docs" / "building.md")


if __name__ == "__main__":
    main()
