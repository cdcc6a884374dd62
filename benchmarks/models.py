"""Whole models under `regraft.pipeline` and under TVM's fusing pipeline, from the same module.

Each has the widths of a small published model, two layers, and random weights.
"""

import sys
import time
from functools import partial

import numpy as np
import torch
import transformers
import tvm
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache
from tvm import relax

import regraft
from benchmarks import contenders, timing
from benchmarks.markdown import duration, table, times
from regraft.kernels.targets import resolve_target

LAYERS = 2


class Outputs(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.model(inputs)[0]


def decode_step(config, cache_length: int):
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.generation_config.cache_implementation = "static"
    step = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=cache_length)
    return step, {"input_ids": torch.tensor([[7]]), "cache_position": torch.tensor([0])}


def forward(config, inputs: torch.Tensor):
    return Outputs(transformers.AutoModel.from_config(config)).eval(), {"inputs": inputs}


def llama_decode():
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=LAYERS,
        num_attention_heads=9,
        num_key_value_heads=3,
    )
    return decode_step(config, 4096)


def gpt2_decode():
    return decode_step(transformers.GPT2Config(n_layer=LAYERS), 1024)


def mamba():
    config = transformers.MambaConfig(num_hidden_layers=LAYERS, use_cache=False)
    return forward(config, torch.randint(1000, (1, 4)))


def mixtral():
    config = transformers.MixtralConfig(
        hidden_size=512,
        intermediate_size=1792,
        num_hidden_layers=LAYERS,
        num_attention_heads=8,
        num_key_value_heads=2,
        use_cache=False,
        experts_implementation="batched_mm",
    )
    return forward(config, torch.randint(1000, (1, 4)))


def swin():
    config = transformers.SwinConfig(depths=[LAYERS], num_heads=[3])
    return forward(config, torch.randn(1, 3, 224, 224))


MODELS = (llama_decode, gpt2_decode, mamba, mixtral, swin)


def table_of(rounds: int) -> str:
    header = ["Model", "TVM", "regraft", "Speed-up", "Build, TVM", "Build, regraft"]
    return table(header, (_row(make, rounds) for make in MODELS))


@torch.no_grad()
def _row(make, rounds: int) -> list[str]:
    print(make.__name__, file=sys.stderr)
    torch.manual_seed(0)
    model, inputs = make()
    module = regraft.from_torch(torch.export.export(model, (), inputs))
    expected, target = model(**inputs).numpy(), resolve_target("cpu")
    calls, builds = {}, []
    for name, pipeline in [("tvm", relax.get_default_pipeline), ("regraft", regraft.pipeline)]:
        start = time.perf_counter()
        executable = tvm.compile(module, target, relax_pipeline=pipeline(target))
        main = relax.VirtualMachine(executable, tvm.cpu())["main"]
        arguments = [tvm.runtime.tensor(each.numpy()) for each in inputs.values()]
        calls[name] = partial(main, *arguments, *regraft.initial_state(module).values())
        builds.append(f"{time.perf_counter() - start:.1f} s")
        np.testing.assert_allclose(contenders.first_output(calls[name]()), expected, atol=1e-3)
    stock, ours = timing.medians(calls, rounds).values()
    return [make.__name__, duration(stock), duration(ours), times(stock / ours), *builds]
