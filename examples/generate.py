"""Generate text with a pretrained language model whose caches regraft updates in place.

    python examples/generate.py "The capital of France is"

The first run downloads the model from Hugging Face (270 MB). The tokens are checked against
PyTorch's own greedy decoding.
"""

import argparse
import sys
import time

import numpy as np
import torch
import transformers
import tvm
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import regraft


def export_decode_step(model, cache_length):
    """One token and its position in, logits out. The caches are buffers that the step mutates."""
    model.generation_config.use_cache = True
    model.generation_config.cache_implementation = "static"
    step = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=cache_length)
    example = {"input_ids": torch.tensor([[0]]), "cache_position": torch.tensor([0])}
    with torch.no_grad():
        return torch.export.export(step, (), example)


class Decoder:
    def __init__(self, program):
        mod = regraft.from_torch(program)
        self.main = tvm.relax.VirtualMachine(regraft.compile(mod), tvm.cpu())["main"]
        self.state = list(regraft.initial_state(mod).values())
        self.position = 0

    def feed(self, token):
        """Take in one token, and return the likeliest next one."""
        inputs = (np.array([[token]], "int64"), np.array([self.position], "int64"))
        logits, *self.state = self.main(*map(tvm.runtime.tensor, inputs), *self.state)
        self.position += 1
        return int(logits.numpy().argmax())

    def cache_addresses(self):
        return [np.from_dlpack(each).ctypes.data for each in self.state if len(each.shape) > 1]


def generate(decoder, prompt, count):
    for token in prompt[:-1]:
        decoder.feed(token)
    tokens = [prompt[-1]]
    for _ in range(count):
        tokens.append(decoder.feed(tokens[-1]))
    return tokens[1:]


@torch.no_grad()
def generate_in_pytorch(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        logits = model(torch.tensor([tokens]), use_cache=False).logits
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=24, help="how many to generate")
    args = parser.parse_args(argv)

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    prompt = tokenizer.encode(args.prompt)
    if not prompt or args.tokens < 1:
        parser.error("the prompt and --tokens must each give at least one token")
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    expected = generate_in_pytorch(model.eval(), prompt, args.tokens)

    print("Exporting and compiling ...", flush=True)
    decoder = Decoder(export_decode_step(model, len(prompt) + args.tokens))
    caches, start = decoder.cache_addresses(), time.perf_counter()
    tokens = generate(decoder, prompt, args.tokens)
    seconds = (time.perf_counter() - start) / decoder.position
    in_place = decoder.cache_addresses() == caches

    print(f"\n{tokenizer.decode(prompt + tokens)}\n")
    print(f"{seconds * 1000:.0f} ms a token")
    print(f"The {len(caches)} caches were {'updated in place' if in_place else 'COPIED'}.")
    print(f"The tokens {'equal' if tokens == expected else 'DIFFER FROM'} PyTorch's.")
    return 0 if in_place and tokens == expected else 1


if __name__ == "__main__":
    sys.exit(main())
