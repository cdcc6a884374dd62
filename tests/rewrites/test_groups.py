"""A `Group` that a rule has put in a graph: its meaning, its fusion, its folding and its report."""

from unittest import mock

import numpy as np
import pytest
from tvm import relax

import regraft
from regraft.describing.indexed import Indexed
from regraft.indexing.access import Access, loops_over
from regraft.indexing.ordering import Group
from regraft.matcher import capture, op, rule
from regraft.rewrites import rules
from tests import needs, support
from tests.kernels.gpu import pocl
from tests.rewrites.checks import Case, operators

COUNT = 6
KEYS = np.random.default_rng(0).integers(-1, COUNT + 1, 50)


def grouped(keys):
    groups = [np.flatnonzero(keys == each) for each in range(COUNT)]
    rest = np.flatnonzero((keys < 0) | (keys >= COUNT))
    return np.concatenate([np.cumsum([0, *map(len, groups)]), *groups, rest])


def group(keys):
    """Stands for a grouping, which Relax has no operator for."""
    return relax.op.cumprod(relax.op.nn.pad(keys, [COUNT + 1, 0]))


@pytest.fixture(autouse=True)
def _grouping():
    @rule(op.cumprod(op.nn.pad(capture("keys")).ignoring()).ignoring())
    def make_group(keys):
        loops = loops_over(keys.shape)
        return Indexed(Group.of(loops, Access.at(keys, loops), COUNT))

    first = rules.Stage("", (make_group,))
    with mock.patch.object(rules, "SPELLINGS", first):
        yield


def test_keys_are_computed_where_they_are_grouped():
    case = Case(lambda i: group(i + i), lambda i: grouped(i + i), {"i": KEYS})
    case.compiled()
    assert case.lowered() == case.lowered(dense=True) == ["call_tir"]


def test_padding_is_a_key_like_any_other():
    Case(
        lambda i: group(relax.op.nn.pad(i, [2, 3])),
        lambda i: grouped(np.pad(i, [2, 3])),
        {"i": KEYS},
    ).compiled()


def test_constant_keys_are_grouped_while_compiling():
    edges = np.tile(KEYS, (2, 8000))

    def body(x):
        return group(relax.op.take(support.const(edges), relax.const(1), 0)) + x

    case = Case(body, lambda x: grouped(edges[1]) + x, {"x": np.ones(1, "int64")})
    case.compiled()
    assert operators(regraft.Lower("llvm")(case.module)) == ["add"]


def test_explain_shows_it():
    report = regraft.explain(support.module(group, i=KEYS))
    [operation] = report.operations
    assert (operation.kind, operation.notation.partition(" = ")[2]) == ("ordering", "group(i, 6)")
    assert "0 writes, 1 ordering" in str(report)


@needs.OPENCL
def test_on_a_gpu():
    mod = support.module(lambda i: group(i + i), i=KEYS)
    support.assert_same(pocl.run(mod, KEYS), grouped(KEYS + KEYS))
