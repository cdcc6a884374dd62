"""Damages valid files at random, and loads each in a process with limited memory and time.

python -m tests.formats.damage COUNT [SEED]
"""

import collections
import json
import os
import random
import resource
import signal
import sys
import tempfile
from pathlib import Path

import onnx
import tvm
from google.protobuf.message import Message

import regraft
from tests.formats.samples import CACHE_WRITE, onnx_model

SECONDS = 10
SPARE_MEMORY = 2**31
NUMBERS = (0, 1, -1, 2, 3, -7, 64, 2**31, 2**40, 2**63 - 1, -(2**63))

SHAPES_AND_BRANCHES = """
    (float[n, 4] x, int64[2, 2] at, bool flag) => (float[?, ?] y, float[?] z)
    <int64[1] zero = {0}, int64[1] two = {2}, int64[2] wide = {-1, 2}, int64 first = {0}> {
        size = Shape(x)
        filled = ConstantOfShape(size)
        picked = GatherND(x, at)
        part = Slice(x, zero, two)
        chosen = Cast<to = 9>(part)
        places = NonZero(chosen)
        z = Gather(picked, places)
        joined = Concat<axis = 0>(x, filled)
        y = If(flag) <
            then_branch = yes () => (float[?, ?] a) { a = Reshape(joined, wide) },
            else_branch = no () => (float[?, ?] b) { b = Tile(part, size) }
        >
    }
"""
LAYERS = """
    (float[1, 1, 4, 4] x, float[2, 1, 3, 3] w) => (float[?, ?, ?, ?] y, int64[?, ?, ?, ?] at)
    <int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}, float[4] scales = {1, 1, 2, 2}, int64[1] k = {2}> {
        padded = Pad(x, pads)
        features = Conv<strides = [1, 1], group = 1, pads = [0, 0, 0, 0]>(padded, w)
        pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(features)
        large = Resize(pooled, "", scales)
        shares = Softmax<axis = 1>(large)
        y, at = TopK<axis = 3>(shares, k)
    }
"""


def originals():
    models = [onnx_model(graph) for graph in (CACHE_WRITE, SHAPES_AND_BRANCHES, LAYERS)]
    modules = [regraft.from_onnx(model) for model in models]
    modules.append(regraft.Lower("llvm")(modules[0]))
    return {
        "onnx": [model.SerializeToString() for model in models],
        "json": [tvm.ir.save_json(mod).encode() for mod in modules],
    }


def damaged_bytes(content, rng):
    at = rng.randrange(len(content))
    replacement = rng.choice([b"", rng.randbytes(1), b"%d" % rng.randrange(10)])
    return content[:at] + replacement + content[at + rng.choice([1, 1, 1, 8, len(content)]) :]


def damaged_json(content, rng):
    """Still JSON, with one entry of one node removed or replaced."""
    document = json.loads(content)
    nodes = document["nodes"]
    position = rng.randrange(len(nodes))
    holder, key = nodes[position], rng.choice(["type", *["data"] * 9])
    while isinstance(inner := _get(holder, key), dict | list) and inner and rng.random() < 0.9:
        holder, key = (
            inner,
            rng.choice(list(inner if isinstance(inner, dict) else range(len(inner)))),
        )
    earlier = [rng.randrange(position + 1) for _ in range(6)]
    choices = [*earlier, rng.choice(NUMBERS), None, "", [], rng.choice(nodes)["type"]]
    if rng.random() < 0.1 and _get(holder, key) is not None:
        del holder[key]
    else:
        holder[key] = rng.choice(choices)
    return json.dumps(document).encode()


def _get(holder, key):
    return holder.get(key) if isinstance(holder, dict) else holder[key]


def damaged_onnx(content, rng):
    """Still a Protocol Buffer, with one field removed or replaced."""
    model = onnx.ModelProto.FromString(content)
    fields = list(_fields(model))
    message, field, value = rng.choice(fields)
    words = [each for _, _, each in fields if isinstance(each, str)]
    new = rng.choice(words if field.type == field.TYPE_STRING else NUMBERS)
    try:
        if field.is_repeated and rng.random() < 0.3:
            del value[rng.randrange(len(value))]
        elif field.is_repeated:
            value[rng.randrange(len(value))] = new
        else:
            setattr(message, field.name, new)
    except (AttributeError, TypeError, ValueError):
        message.ClearField(field.name)
    return model.SerializeToString()


def _fields(message):
    for field, value in message.ListFields():
        yield message, field, value
        for item in value if field.is_repeated else [value]:
            if isinstance(item, Message):
                yield from _fields(item)


def damaged(kind, contents, number):
    rng = random.Random(number)
    content = rng.choice(contents)
    structural = {"onnx": damaged_onnx, "json": damaged_json}[kind]
    for _ in range(rng.choice([1, 1, 1, 3])):
        content = structural(content, rng) if number % 4 else damaged_bytes(content or b" ", rng)
    return content


def outcomes_of_loading(paths):
    """One process loads file after file. When it dies, another takes over at the next."""
    outcomes = []
    while len(outcomes) < len(paths):
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            _limit_memory()
            for path in paths[len(outcomes) :]:
                os.write(writer, f"{_outcome(path)}\n".encode())
            os._exit(0)
        os.close(writer)
        with open(reader) as lines:
            outcomes += lines.read().splitlines()
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            outcomes.append(signal.Signals(-status).name if status < 0 else f"exit {status}")
    return outcomes


def _limit_memory():
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + SPARE_MEMORY,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _outcome(path):
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        regraft.load(path)
    except regraft.ModelError as error:
        return "refused" if str(path) in str(error) and "\n" not in str(error) else "unclear"
    except BaseException as error:
        return type(error).__name__
    return "loaded"


def main(count, seed=0):
    """Print the outcomes as JSON. Files with a bad outcome are kept, and named on stderr."""
    folder, tally = Path(tempfile.mkdtemp()), {}
    for kind, contents in originals().items():
        paths = [folder / f"{number}.{kind}" for number in range(seed, seed + count)]
        for path in paths:
            path.write_bytes(damaged(kind, contents, int(path.stem)))
        outcomes = outcomes_of_loading(paths)
        tally[kind] = collections.Counter(outcomes)
        for path, outcome in zip(paths, outcomes, strict=True):
            if outcome in ("loaded", "refused"):
                path.unlink()
            else:
                print(f"{path}: {outcome}", file=sys.stderr)
    if not any(folder.iterdir()):
        folder.rmdir()
    print(json.dumps(tally))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
