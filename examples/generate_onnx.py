"""Generate text from a decoder in ONNX, whose caches regraft appends to in place.

    python examples/generate_onnx.py "The capital of France is"

The first run downloads the model from Hugging Face (270 MB), and has onnxruntime-genai's builder
write it as ONNX. The tokens are checked against ONNX Runtime's on the same file.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import transformers

import regraft


def build_onnx(name, precision, folder):
    """By default the builder lets ONNX Runtime round activations to int8, which changes tokens."""
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", name, "-e", "cpu"]
    places = ["-o", folder, "-c", Path(folder, "downloads")]
    options = ["--extra_options", "hf_token=false", "accuracy_level=1"]
    subprocess.run([*builder, "-p", precision, *places, *options], check=True, capture_output=True)
    return Path(folder, "model.onnx")


def generate(step, config, prompt, count):
    """The whole prompt in one call, and then a token at a time. Each call's caches go back in."""
    empty = (1, config.num_key_value_heads, 0, config.head_dim)
    pasts = [np.zeros(empty, "float32") for _ in range(2 * config.num_hidden_layers)]
    tokens, seen = list(prompt), 0
    for _ in range(count):
        mask = np.ones((1, len(tokens)), "int64")
        logits, *pasts = step(np.array([tokens[seen:]]), mask, *pasts)
        seen = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def in_onnx_runtime(path):
    session = onnxruntime.InferenceSession(path)
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["int4", "fp32"], default="int4")
    parser.add_argument("--tokens", type=int, default=24, help="how many to generate")
    args = parser.parse_args(argv)

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    config, prompt = (
        transformers.AutoConfig.from_pretrained(args.model),
        tokenizer.encode(args.prompt),
    )
    if not prompt or args.tokens < 1:
        parser.error("the prompt and --tokens must each give at least one token")
    print("Building and compiling ...", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        path = build_onnx(args.model, args.precision, folder)
        expected = generate(in_onnx_runtime(path), config, prompt, args.tokens)
        step = regraft.Model(path, donate=["past_key_values.*"])

    start = time.perf_counter()
    tokens = generate(step, config, prompt, args.tokens)
    seconds = (time.perf_counter() - start) / args.tokens

    print(f"\n{tokenizer.decode(prompt + tokens)}\n")
    print(f"{seconds * 1000:.0f} ms a token")
    print(f"{len(step.manifest.appending.caches)} caches were appended to in place.")
    print(f"The tokens {'equal' if tokens == expected else 'DIFFER FROM'} ONNX Runtime's.")
    return 0 if tokens == expected else 1


if __name__ == "__main__":
    sys.exit(main())
