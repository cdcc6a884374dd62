"""Applies a user's rules on ONNX's operators, before a model is rewritten or imported."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from regraft.frontends.errors import ModelError
from regraft.frontends.interface.sizes import Sizes, chosen_sizes
from regraft.frontends.onnx.importer import declared_sizes
from regraft.frontends.onnx.weights import read_bytes
from regraft.graph.onnx.types import WeightReader
from regraft.indexing.reference import Array
from regraft.matcher import Rule
from regraft.matcher.explain import why_not_in
from regraft.matcher.search import Graphs, graphs_to_search
from regraft.rewrites.journal import Refusal
from regraft.rewrites.own.onnx_rules import Applied, apply_rules
from regraft.rewrites.own.relax_rules import why_not_among


@dataclass(frozen=True)
class OwnRewrite:
    before: onnx.ModelProto
    after: onnx.ModelProto
    rules: Sequence[Rule]
    applied: Sequence[Applied]
    refusals: Sequence[Refusal]
    home: Path | None

    def near_misses(self) -> Iterator[Refusal]:
        """Where a rule declined, and for each that never fired or declined, why not."""
        yield from self.refusals
        reported = {each.rule for each in self.applied} | {each.rule for each in self.refusals}
        idle = [rule for rule in self.rules if rule.name not in reported]
        graphs = self._graphs() if idle else ()
        for rule in idle:
            # The second runs the rules, and so needs graphs of its own.
            reason = why_not_in(rule, graphs) or why_not_among(
                rule, self._graphs(), None, self.rules
            )
            if reason:
                yield Refusal(None, None, rule.name, reason)

    def _graphs(self) -> Graphs:
        return graphs_to_search(self.rules[0].pattern, self.before, weight_reader(self.home))


def with_own_rules(
    model: onnx.ModelProto, rules: Sequence[Rule], home: Path | None = None
) -> OwnRewrite:
    """Applies those of `rules` that are for ONNX. `home` is where the external weights are."""
    if not (own := [rule for rule in rules if rule.is_onnx]):
        return OwnRewrite(model, model, (), (), (), home)
    outcome = apply_rules(model, own, weight_reader(home))
    return OwnRewrite(model, outcome.model, own, outcome.applied, outcome.refusals, home)


def weight_reader(home: Path | None) -> WeightReader | None:
    def read(tensor: onnx.TensorProto) -> Array:
        assert home is not None
        info = onnx.external_data_helper.ExternalDataInfo(tensor)
        content = read_bytes(home, info.location, info.offset or 0, info.length)
        loaded = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=content)
        try:
            return onnx.numpy_helper.to_array(loaded)
        except ValueError as error:
            raise ModelError(f"the external weights of {tensor.name!r} do not fit it") from error

    return None if home is None else read


def fix_sizes(model: onnx.ModelProto, sizes: Sizes) -> None:
    """Puts the chosen numbers in place of symbolic sizes."""
    graph = model.graph
    signature = {each.name: declared_sizes(each) for each in graph.input}
    chosen = chosen_sizes(signature, sizes)
    for info in (*graph.input, *graph.output, *graph.value_info) if chosen else ():
        for dim, size in zip(info.type.tensor_type.shape.dim, declared_sizes(info), strict=True):
            if isinstance(size, str) and size in chosen:
                dim.dim_value = chosen[size]
