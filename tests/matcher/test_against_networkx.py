"""Random patterns on random graphs, against a matcher that shares no code or method with ours.

There, each way to lay one call of the pattern on one call of the graph is a vertex, two that
agree are joined, and a match is a clique with a vertex for every call.
"""

import itertools
import random
from dataclasses import dataclass

import networkx as nx
import pytest
from tvm import relax

from regraft.matcher import capture, find, is_op, together, why_not
from regraft.matcher.search import candidates, graphs_of, matches_at
from regraft.testing import module

RANK = 3
ARITY = {"add": 2, "multiply": 2, "subtract": 2, "exp": 1, "sum": 1, "permute_dims": 1}
ATTRIBUTE = {"sum": "axis", "permute_dims": "axes"}


def random_axes(rng, op):
    return tuple(rng.sample(range(RANK), RANK if op == "permute_dims" else rng.randint(1, RANK)))


def meaning(op, axes):
    return tuple(sorted(axes)) if op == "sum" else axes


def respelled(rng, op, axes):
    if axes == (2, 1, 0) and rng.random() < 0.5:
        return None
    axes = rng.sample(axes, len(axes)) if op == "sum" else axes
    return [axis - rng.choice([0, RANK]) for axis in axes]


def random_graph(rng):
    graph = nx.DiGraph()
    graph.add_nodes_from(["p", "q"], op=None)
    for at in range(rng.randint(4, 14)):
        op = rng.choice(list(ARITY))
        operands = rng.choices(list(graph)[-5:], k=ARITY[op])
        graph.add_node(f"v{at}", op=op, operands=operands, axes=random_axes(rng, op))
        graph.add_edges_from((operand, f"v{at}") for operand in operands)
    return graph


def as_relax(rng, graph):
    def body(p, q):
        values = {"p": p, "q": q}
        for name, node in list(graph.nodes.items())[2:]:
            op, attrs = node["op"], {"keepdims": True} if node["op"] == "sum" else {}
            attrs |= {ATTRIBUTE[op]: respelled(rng, op, node["axes"])} if op in ATTRIBUTE else {}
            call = getattr(relax.op, op)(*map(values.get, node["operands"]), **attrs)
            values[name] = relax.BlockBuilder.current().emit(call, name)
        return relax.Tuple([])

    return module(body, p=(2,) * RANK, q=(2,) * RANK)


@dataclass(eq=False)
class Node:
    """A variable if it has no `op`; a choice among its operands if that is "|"."""

    name: str
    op: str | None = None
    operands: tuple = ()
    axes: tuple | str | None = None
    users: int | None = None


class Sketcher:
    """Copies parts of a graph with mistakes, so that many patterns match and many nearly do."""

    def __init__(self, rng, graph):
        self.rng, self.graph, self.made, self.count = rng, graph, {}, itertools.count()

    def sketch(self, name, depth, is_root=False):
        rng, found = self.rng, self.graph.nodes[name]
        if not is_root and name in self.made and rng.random() < 0.8:
            return self.made[name]
        if not is_root and self.made and rng.random() < 0.07:
            return rng.choice(list(self.made.values()))
        node = Node(f"n{next(self.count)}")
        if found["op"] and depth and (is_root or rng.random() < 0.8):
            alike = [op for op, arity in ARITY.items() if arity == ARITY[found["op"]]]
            node.op = found["op"] if rng.random() < 0.8 else rng.choice(alike)
            operands = found["operands"][:: rng.choice([1, 1, -1])]
            node.operands = tuple(self.sketch(operand, depth - 1) for operand in operands)
            if node.op in ATTRIBUTE:
                copied = found["axes"] if node.op == found["op"] else None
                node.axes = rng.choice([None, copied, copied, node.op, random_axes(rng, node.op)])
            node.users = rng.choice([None] * 8 + [1, self.graph.out_degree(name)])
            if rng.random() < 0.15:
                other = self.sketch(rng.choice(list(self.graph)[2:]), 1, is_root)
                node = Node(f"n{next(self.count)}", "|", (other, node))
        self.made[name] = node
        return node


def as_pattern(rng, node, made):
    if node not in made:
        operands = [as_pattern(rng, operand, made) for operand in node.operands]
        if node.op is None:
            pattern = capture(node.name)
        elif node.op == "|":
            pattern = operands[0] | operands[1]
        else:
            pattern = is_op(node.op)(*operands)
        if node.axes is not None:
            is_named = isinstance(node.axes, str)
            axes = capture(node.axes) if is_named else respelled(rng, node.op, node.axes)
            pattern = pattern.has_attr({ATTRIBUTE[node.op]: axes})
        made[node] = pattern if node.users is None else pattern.has_users(node.users)
    return made[node]


def reachable(roots, chosen=None):
    found = list(dict.fromkeys(roots))
    for node in found:
        operands = [chosen[node]] if chosen and node in chosen else node.operands
        found += [each for each in dict.fromkeys(operands) if each not in found]
    return found


def placements(node, graph, resolve):
    """What follows from laying the call `node` on each call of `graph` that it fits."""
    for name, found in graph.nodes.items():
        if found["op"] != node.op or node.users not in (None, graph.out_degree(name)):
            continue
        axes = meaning(node.op, found["axes"])
        if isinstance(node.axes, tuple) and meaning(node.op, node.axes) != axes:
            continue
        for step in (1, -1) if node.op in ("add", "multiply") else (1,):
            facts = {
                (node.name, name),
                *([(node.axes, axes)] if isinstance(node.axes, str) else []),
            }
            pairs = zip(node.operands, found["operands"][::step], strict=True)
            facts |= {(resolve(operand).name, value) for operand, value in pairs}
            if is_consistent(facts):
                yield node, frozenset(facts)


def is_consistent(facts):
    return len(dict(facts)) == len(facts)


def reference(roots, graph):
    """Every match, as its roots and what it captures."""
    matches = set()
    choices = [node for node in reachable(roots) if node.op == "|"]
    for picks in itertools.product(*(node.operands for node in choices)):
        chosen = dict(zip(choices, picks, strict=True))

        def resolve(node, chosen=chosen):
            return resolve(chosen[node]) if node in chosen else node

        nodes = reachable(roots, chosen)
        calls = [node for node in nodes if node.op in ARITY]
        captured = {node.name if node.op is None else node.axes for node in nodes}
        agreement = nx.Graph()
        agreement.add_nodes_from(
            each for call in calls for each in placements(call, graph, resolve)
        )
        agreement.add_edges_from(
            (one, other)
            for one, other in itertools.combinations(list(agreement), 2)
            if one[0] is not other[0] and is_consistent(one[1] | other[1])
        )
        for clique in nx.find_cliques(agreement):
            if len(clique) == len(calls):
                facts = dict(fact for _, each in clique for fact in each)
                found = tuple(facts[resolve(root).name] for root in roots)
                if len(set(found)) == len(found):
                    kept = frozenset(fact for fact in facts.items() if fact[0] in captured)
                    matches.add((found, kept))
    return matches


def ours(pattern, graph):
    return {
        (
            tuple(root.name for root in match.roots),
            frozenset((key, getattr(item, "name", item)) for key, item in match.captures.items()),
        )
        for value in candidates(pattern, graph)
        for match in matches_at(pattern, value)
    }


def random_pattern(rng, graph):
    while True:
        sketcher, made = Sketcher(rng, graph), {}
        names = rng.sample(list(graph)[2:], rng.choice([1, 1, 2]))
        roots = [sketcher.sketch(name, rng.randint(1, 3), is_root=True) for name in names]
        patterns = [as_pattern(rng, root, made) for root in roots]
        try:
            return roots, together(*patterns) if patterns[1:] else patterns[0]
        except ValueError:  # The roots share nothing.
            continue


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 2000), marks=pytest.mark.slow)]
)
def test_every_match_and_capture_agrees(seeds):
    outcomes = []
    for seed in seeds:
        rng = random.Random(seed)
        graph = random_graph(rng)
        mod = as_relax(rng, graph)
        ((_, values),) = graphs_of(mod)
        for _ in range(12):
            roots, pattern = random_pattern(rng, graph)
            expected = reference(roots, graph)
            assert ours(pattern, values) == expected, f"seed {seed}: {pattern}\n{mod}"
            found = [frozenset(root.name for root in match.roots) for match in find(pattern, mod)]
            assert len(found) == len(set(found))
            assert set(found) == {frozenset(names) for names, _ in expected}
            assert (why_not(pattern, mod) is None) == bool(expected)
            outcomes.append(bool(expected))
    assert 0.25 < sum(outcomes) / len(outcomes) < 0.75
