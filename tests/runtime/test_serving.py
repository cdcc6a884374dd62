"""Forks, a thread for each request, and the pool that the calls share."""

import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm
from tvm import tirx
from tvm.relax import op

import regraft
from regraft.kernels.code import int64
from regraft.kernels.cpu import threads
from regraft.kernels.cpu.loops import workers
from regraft.kernels.cpu.stack import StackCode
from regraft.kernels.cpu.support import raise_error, with_support
from regraft.kernels.cpu.threads import pool
from tests.runtime.models import exported
from tests.support import assert_same, floats, machine, module

X = floats(512, 512)
"""Large enough for threads."""

pytestmark = [
    pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="counts threads in /proc"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning"),
]


def negation():
    return module(op.negative, x=X.shape)


@pytest.fixture(scope="module")
def model():
    return regraft.Model(negation())


@pytest.fixture(scope="module")
def function():
    main = machine(regraft.compile(negation()))
    return lambda x: main(tvm.runtime.tensor(x)).numpy()


def in_child(check):
    """A hang is a failure."""
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0


def on_a_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as caller:
        return caller.submit(function, *arguments).result()


def living_threads():
    return set(os.listdir("/proc/self/task"))


def kernel_of(emit):
    """Runs `emit(code, worker, notes)` in each task, where `notes` is the kernel's argument."""
    code, notes = StackCode(), tirx.decl_buffer([int64(8)], "int64", "notes", layout=None)
    with workers(code) as worker:
        emit(code, worker, notes)
    attrs = {"global_symbol": "kernel", "s_tir": True}
    function = tirx.PrimFunc([notes], with_support(code.finish())).with_attr(attrs)
    return tvm.tirx.build(function, "llvm")["kernel"]


@pytest.fixture(scope="module")
def threads_of_tasks():
    """Each task waits for a while, so that its worker gets to begin it."""

    def note_thread(code, worker, notes):
        code.store(notes, worker.number, tirx.call_extern("int64", "pthread_self"))
        code.run(tirx.call_extern("int32", "usleep", 20_000))

    kernel = kernel_of(note_thread)

    def run(count):
        pool.resize(count)
        kernel(notes := tvm.runtime.tensor(np.zeros(8, "int64")))
        return set(notes.numpy()[:count])

    return run


def uses_three_threads(threads_of_tasks):
    return any(len(threads_of_tasks(3)) == 3 for _ in range(100))


def test_a_child_runs_old_and_new_models_and_functions_on_threads(
    model, function, threads_of_tasks
):
    def check(generations=1):
        assert_same([model(X), function(X)], [-X, -X])
        assert uses_three_threads(threads_of_tasks)
        if generations:
            assert_same(regraft.Model(negation())(X), -X)
            in_child(lambda: check(generations - 1))

    check(0)
    in_child(check)
    check(0)


def test_a_child_copies_pytorchs_tensors_without_pytorchs_threads():
    x = torch.ones(512, 1024)[:, ::2] * 2  # That starts them.
    model, strided = regraft.Model(exported(lambda x: x.add_(1), x)), torch.ones(512, 1024)[:, ::2]

    def check():
        model(strided)
        assert (strided.numpy() == 2).all() and strided._version == 1
        model(torch._neg_view(strided))
        assert (strided.numpy() == 1).all()

    in_child(check)


def test_a_fork_while_other_threads_call_and_compile(model):
    is_done = threading.Event()

    def repeat(step):
        while not is_done.is_set():
            step()

    def check():
        assert_same([model(X), regraft.Model(negation())(X)], [-X, -X])

    with ThreadPoolExecutor(2) as others:
        busy = [others.submit(repeat, lambda: model(X)), others.submit(regraft.Model, negation())]
        try:
            for _ in range(2):
                in_child(check)
        finally:
            is_done.set()
    assert [each.exception() for each in busy] == [None, None]


def test_workers_do_not_grow_with_callers_and_sleep_when_idle(model, function):
    def check():
        for _ in range(50):
            assert_same([on_a_new_thread(call, X) for call in (model, function)], [-X, -X])
        time.sleep(0.1)  # A thread that has been joined takes a moment to go.
        helpers = living_threads() - {str(os.getpid())}
        assert len(helpers) == threads.thread_count(None) - 1
        deadline = time.monotonic() + 60
        while any(") S " not in Path(f"/proc/self/task/{x}/stat").read_text() for x in helpers):
            assert time.monotonic() < deadline
            time.sleep(0.01)

    in_child(check)


def test_callers_at_once_share_the_workers():
    executable = regraft.compile(negation())

    def call(seed):
        pool.resize(1 + seed % 4)
        main, x = machine(executable), tvm.runtime.tensor(X + seed)
        return all(np.array_equal(main(x).numpy(), -(X + seed)) for _ in range(40))

    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(call, range(6)))


def test_an_error_in_any_task_keeps_its_kind_and_the_first_one_wins():
    def fail(code, worker, notes):
        with code.when(notes[worker.number] != 0):
            raise_error(code, "ZeroDivisionError", "task %lld of %lld", worker.number, worker.count)

    kernel = kernel_of(fail)
    pool.resize(4)
    for first in [0, 1, 2, 3] * 100:
        with pytest.raises(ZeroDivisionError, match=f"task {first} of 4"):
            kernel(tvm.runtime.tensor((np.arange(8) >= first).astype("int64")))
        kernel(tvm.runtime.tensor(np.zeros(8, "int64")))


def test_a_barrier_of_tvms_holds_every_task():
    code, notes = StackCode(), tirx.decl_buffer([int64(8)], "int64", "notes", layout=None)
    with code.attribute("pragma_parallel_launch_point", 1):
        with (
            code.attribute("pragma_parallel_barrier_when_finish", 1),
            code.loop("at", 4, tirx.ForKind.PARALLEL) as at,
        ):
            code.store(notes, at, at + 1)
        with code.loop("at", 4, tirx.ForKind.PARALLEL) as at:
            code.store(notes, at + 4, notes[3 - at])
    function = tirx.PrimFunc([notes], code.finish()).with_attr("global_symbol", "kernel")
    pool.resize(4)
    tvm.tirx.build(function, "llvm")["kernel"](tensor := tvm.runtime.tensor(np.zeros(8, "int64")))
    assert tensor.numpy().tolist() == [1, 2, 3, 4, 4, 3, 2, 1]


def test_a_thread_gets_every_core_unless_told_otherwise(monkeypatch):
    def count_after(call):
        call(floats(4))
        return tvm.get_global_func(threads.THREAD_COUNT)(), os.sched_getaffinity(0)

    for name in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(threads.count, "_QUOTAS", ())
    mod, cores = module(op.exp, x=(4,)), os.sched_getaffinity(0)
    calls = [len, regraft.Model(mod, threads=1), regraft.Model(mod)]
    with ThreadPoolExecutor(1) as caller:
        found = list(caller.map(count_after, calls))
    assert found == [(len(cores), cores), (1, cores), (len(cores), cores)]
    with pytest.raises(ValueError, match="threads must be"):
        regraft.Model(mod, threads=0)


@pytest.mark.parametrize(
    ("quota", "setting", "count"),
    [("max 100000", "", 8), ("250000 100000", "", 3), ("max 100000", "2", 2), ("", "99", 8)],
)
def test_the_default_number_of_threads(monkeypatch, tmp_path, quota, setting, count):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(threads.count, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("TVM_NUM_THREADS", setting)
    assert threads.thread_count(None) == count
