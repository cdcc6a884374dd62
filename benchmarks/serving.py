"""What a server sees of `Model`, beside ONNX Runtime: python -m benchmarks.serving

Each way of calling gets a product of two matrices, which is large enough for threads.
"""

import argparse
import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable

import numpy as np
import onnx
import onnxruntime

import regraft

Call = Callable[[], object]

_PAUSE = 0.05
_GRAPH = """<ir_version: 10, opset_import: ["" : 18]>
product (float[256, 512] x) => (float[256, 512] y) { y = MatMul(x, w) }"""


def contenders() -> dict[str, Call]:
    random = np.random.default_rng(0)
    x, weights = (random.standard_normal((rows, 512), "float32") for rows in (256, 512))
    proto = onnx.parser.parse_model(_GRAPH)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    model, session = regraft.Model(proto), onnxruntime.InferenceSession(proto.SerializeToString())
    return {"regraft": lambda: model(x), "ONNX Runtime": lambda: session.run(None, {"x": x})}


def in_a_loop(call: Call, count: int, pause: float = 0) -> float:
    """The median time of a call."""
    times = []
    for _ in range(count):
        if pause:
            time.sleep(pause)
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def after_a_pause(call: Call, count: int) -> float:
    return in_a_loop(call, max(count // 20, 1), _PAUSE)


def each_on_a_new_thread(call: Call, count: int) -> float:
    def request() -> None:
        (thread := threading.Thread(target=call)).start()
        thread.join()

    return in_a_loop(request, count)


def after_a_fork(call: Call, count: int) -> float:
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    (child := context.Process(target=lambda: results.put(in_a_loop(call, count)))).start()
    child.join()
    return results.get()


def cpu_time_while_idle(call: Call, count: int) -> float:
    """In the second after a call."""
    call()
    start = time.process_time()
    time.sleep(1)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=1000)
    count, calls = parser.parse_args().calls, contenders()
    print(f"| Milliseconds | {' | '.join(calls)} |\n|---|{'---|' * len(calls)}")
    for way in (in_a_loop, after_a_pause, each_on_a_new_thread, after_a_fork, cpu_time_while_idle):
        cells = []
        for call in calls.values():
            time.sleep(1)  # The other's workers go to sleep.
            cells.append(f"{way(call, count) * 1e3:.2f}")
        print(f"| {way.__name__.replace('_', ' ').capitalize()} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
