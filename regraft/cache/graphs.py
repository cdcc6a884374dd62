"""Keeps a module as the rewriting stages leave it.

Those stages are regraft's alone, so their result follows from the key. The later ones run in every
build, since a program may change them by registering its own lowering of an operator with TVM.
"""

import warnings
from collections.abc import Callable, Container
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm.ir.transform import Sequential
from tvm.target import Target
from tvm_ffi.serialization import from_json_graph_str, to_json_graph_str

from regraft import kernels
from regraft.cache import sources
from regraft.cache.digests import digest_of, has_default_passes, toolchain
from regraft.cache.sources import Source
from regraft.cache.store import Entry, Store, log
from regraft.cache.weights import Packings, Stripped, Weights, restored, stripped
from regraft.frontends.interface.sizes import Sizes
from regraft.kernels.cpu.packing.relayout import observing
from regraft.rewrites.options import Options
from regraft.rewrites.pipeline import rewriting_stages
from regraft.tvm_helpers.progress import stage

# Of constants that were computed while compiling. More may well be the weights in another form.
_MOST_STORED_BYTES = 2**20
_GRAPH, _PACKINGS = "graph.json", "packings.json"


def rewritten(
    read: Callable[[], Any],
    imported: Callable[[Any], tvm.IRModule],
    sizes: Sizes,
    target: Target,
    options: Options,
) -> tvm.IRModule:
    """What the rewriting stages make of `imported(read())`, which fixes these `sizes`.

    Where the model has no digest, or its import computes large constants, the key is that of the
    imported module. In the second case an empty entry under the model's own key says so.
    """
    if (store := Store.open()) is None or not _is_all_known(options):
        return _rewrite(imported(read()), target, options)
    settings = [getattr(options, each.name) for each in fields(options)]
    search = _Search(store, toolchain(), str(target), repr(settings))
    if (found := search.find(sources.of_model, model := read(), repr(sizes))) is not None:
        return found
    mod = imported(model)
    del model  # Its weights need not stay in memory.
    if not search.has_missed and (found := search.find(sources.of_module, mod)) is not None:
        return found
    return _rewrite_and_store(mod, target, options, search)


def _is_all_known(options: Options) -> bool:
    """A user's rule or back end is any Python, and may read anything."""
    is_own = all(each.__module__.startswith("regraft.") for each in kernels._BACKENDS)
    return is_own and not options.rules and has_default_passes()


def _rewrite(mod: tvm.IRModule, target: Target, options: Options) -> tvm.IRModule:
    with stage("rewriting"), target:
        return Sequential(rewriting_stages(target, options))(mod)


def _rewrite_and_store(
    mod: tvm.IRModule, target: Target, options: Options, search: "_Search"
) -> tvm.IRModule:
    packings, caught = Packings(), list[warnings.WarningMessage]()
    try:
        recording = warnings.catch_warnings(record=True, action="always")
        with recording as caught, observing(packings.note):
            result = _rewrite(mod, target, options)
    finally:
        for each in caught:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    # A later build would lose the warning.
    if not any(each.category.__module__.startswith("regraft.") for each in caught):
        with stage("storing in the cache"):
            search.store(mod, result, packings)
    return result


class _Search:
    """The look-ups of one build. `context` is the part of a key that is not the model."""

    def __init__(self, store: Store, *context: str) -> None:
        self._store, self._context = store, context
        self._missed: tuple[str, set[str]] | None = None
        """A key that has no entry, and the digests of the weights that its source has."""

    @property
    def has_missed(self) -> bool:
        return self._missed is not None

    def find(
        self, describe: Callable[[Any], Source | None], model: Any, *more: str
    ) -> tvm.IRModule | None:
        with stage("looking in the cache"):
            if (source := describe(model)) is None:
                return None
            if (files := self._store.read(key := self._key(source, *more))) is None:
                self._missed = key, set(source.weights)
            return _read(files, source.weights) if files else None

    def store(self, imported: tvm.IRModule, result: tvm.IRModule, packings: Packings) -> None:
        """Under the key that was missed, or else under that of `imported`."""
        if self._missed is None:
            return
        light, (key, weights) = stripped(result), self._missed
        self._store.write(key, entry := _entry(light, weights, packings))
        if not entry and (source := sources.of_module(imported)):
            self._store.write(self._key(source), _entry(light, source.weights, packings))

    def _key(self, source: Source, *more: str) -> str:
        return digest_of("graph", source.digest, *self._context, *more)


def _entry(light: Stripped, weights: Container[str], packings: Packings) -> Entry:
    """Empty unless these `weights` account for the constants that were taken out of `light`."""
    new = {d: x for d, x in light.taken.items() if not packings.can_make(weights, d)}
    if (size := sum(each.nbytes for each in new.values())) > _MOST_STORED_BYTES:
        log.info("One key is of no use: the graph has %d bytes of new constants", size)
        return {}
    texts = {_GRAPH: to_json_graph_str(light.module), _PACKINGS: packings.to_json()}
    files = {name: text.encode() for name, text in texts.items()}
    return files | {digest: x.tobytes() for digest, x in new.items()}


def _read(files: Entry, weights: Weights) -> tvm.IRModule:
    log.info("Found the rewritten graph in the cache")
    stored = {name: np.frombuffer(each, np.uint8).view for name, each in files.items()}
    fill = partial(Packings.from_json(files[_PACKINGS]).fill, {**stored, **weights})
    return restored(from_json_graph_str(files[_GRAPH].decode()), fill)
