"""Damages valid files at random, and gives each to `regraft.load` and to the command.

Every trial has a process of its own, with limited memory and time.

python -m tests.formats.damage COUNT [SEED]
"""

# ruff: noqa: E402

import collections
import functools
import json
import os
import random
import re
import resource
import signal
import sys
import tempfile
import traceback
from pathlib import Path

# As in the command. TVM would import it, which makes the start and every fork slower.
sys.modules["torch"] = None

import atexit

import onnx
import tvm
from google.protobuf.message import Message

import regraft
import regraft.cli.actions  # Once, and not again in each trial.
from tests.frontends.samples import CACHE_WRITE, onnx_model

SECONDS = 10
SPARE_MEMORY = 2**31
NUMBERS = (0, 1, -1, 2, 3, -7, 64, 2**31, 2**40, 2**63 - 1, -(2**63))

GOOD_OUTCOMES = {"done", "refused", "failed", "crashed"}
"""The last two are exit code 3, after an exception or a crash in TVM, and have a message too."""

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


def altered_json(content, rng):
    """With another number, or a reference to another node of the same type, so it may load."""
    document = json.loads(content)
    nodes = document["nodes"]
    position, holder, key = rng.choice(list(_integers(nodes)))
    if nodes[position]["type"] in ("int", "ir.IntImm") and key in ("data", "value"):
        holder[key] = rng.choice(NUMBERS)
    elif 0 <= holder[key] < position:
        wanted = nodes[holder[key]]["type"]
        holder[key] = rng.choice([at for at in range(position) if nodes[at]["type"] == wanted])
    return json.dumps(document).encode()


def _integers(nodes):
    """The position of the node, the list or dict, and the key of each integer."""
    for position, node in enumerate(nodes):
        holder = node["data"] if isinstance(node.get("data"), dict | list) else node
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            if type(holder[key]) is int:
                yield position, holder, key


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


def altered_onnx(content, rng):
    """With another number in a shape, a constant or an attribute. Many of these still load."""
    model = onnx.ModelProto.FromString(content)
    numbers = [each for each in _fields(model.graph) if each[1].type == each[1].TYPE_INT64]
    message, field, value = rng.choice(numbers)
    if field.is_repeated:
        value[rng.randrange(len(value))] = rng.choice(NUMBERS)
    else:
        setattr(message, field.name, rng.choice(NUMBERS))
    return model.SerializeToString()


DAMAGES = {
    "onnx": (damaged_bytes, damaged_onnx, altered_onnx, altered_onnx),
    "json": (damaged_bytes, damaged_json, altered_json, altered_json),
}


def damaged(kind, contents, number):
    rng = random.Random(number)
    content, damage = rng.choice(contents), DAMAGES[kind][number % 4]
    for _ in range(rng.choice([1, 1, 1, 3])):
        content = damage(content or b" ", rng)
    return content


def load(path):
    """`regraft.load`, with the streams and exit codes of the command."""
    sys.stderr = os.fdopen(os.dup(2), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # TVM's own warnings.
    try:
        regraft.load(path)
    except regraft.ModelError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if str(path) in str(error) else 1)
    print("Loaded")


def command(line, path):
    sys.argv = ["regraft", *(word.format(path=path) for word in line.split())]
    regraft.cli.main()


TRIALS = {
    "load": load,
    "rewrite -t relax": functools.partial(command, "rewrite {path} -o {path}.out.json -t relax"),
    "rewrite -t cpu": functools.partial(command, "rewrite {path} -o {path}.out.json -t cpu"),
    "explain": functools.partial(command, "explain {path}"),
}


def run_limited(trial, path):
    """The exit code, stdout and stderr of a copy of this process, which has TVM loaded."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        if (child := os.fork()) == 0:
            os.dup2(out.fileno(), 1)
            os.dup2(err.fileno(), 2)
            _limit_resources()
            code = _exit_code(trial, path)
            atexit._run_exitfuncs()  # By these the command tells that it ended in Python.
            os._exit(code)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        out.seek(0)
        err.seek(0)
        return code, out.read(), err.read()


def _limit_resources():
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + SPARE_MEMORY,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS + 1))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _exit_code(trial, path):
    """As the interpreter would end."""
    try:
        trial(path)
    except SystemExit as ending:
        return ending.code
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


def outcome(code, out, err):
    if code < 0:
        return signal.Signals(-code).name
    if "Traceback" in err:
        return "traceback"
    if signal.strsignal(signal.SIGXCPU) in err or "killed" in err:
        return "out of time"
    if code == 0:
        return "done" if out else "silent"
    if out or code not in (2, 3) or not re.fullmatch(r"Error: \S.{10,999}\n", err):
        return "unclear"
    return "refused" if code == 2 else "crashed" if "crashed:" in err else "failed"


def try_file(path):
    """The outcome of each trial. The command's messages about a file that loads go to stderr."""
    outcomes = {}
    for name, trial in TRIALS.items():
        code, out, err = run_limited(trial, path)
        outcomes[name] = outcome(code, out, err)
        if outcomes[name] not in ("done", "refused") or outcomes[name] != outcomes["load"]:
            print(f"{path}: {name}: {outcomes[name]}: {err[-300:].strip()}", file=sys.stderr)
    return outcomes


def main(count, seed=0):
    """Print the outcomes as JSON. The files with a bad outcome are kept."""
    folder = Path(tempfile.mkdtemp())
    tally = collections.defaultdict(collections.Counter)
    for kind, contents in originals().items():
        for number in range(seed, seed + count):
            path = folder / f"{number}.{kind}"
            path.write_bytes(damaged(kind, contents, number))
            outcomes = try_file(path)
            for name, each in outcomes.items():
                tally[f"{kind}: {name}"][each] += 1
            if set(outcomes.values()) <= GOOD_OUTCOMES:
                for file in folder.glob(f"{path.name}*"):
                    file.unlink()
    if not any(folder.iterdir()):
        folder.rmdir()
    print(json.dumps(tally))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
