"""`regraft info`: how a model is called, and what its library needs."""

import textwrap
from collections.abc import Iterator, Sequence

from regraft.cli.options import Request
from regraft.cli.preparing import loaded
from regraft.cli.terminal import Outcome, Progress
from regraft.formats import library
from regraft.frontends.errors import ModelError, blaming
from regraft.inspection.text import printable, rows
from regraft.kernels.cpu import features
from regraft.rewrites.manifests import manifest_of
from regraft.tvm_helpers.manifest import ZEROS, Buffer, Build, Input, Manifest, Output, Port

_TEXT_WIDTH = 90


def info(request: Request, progress: Progress) -> Outcome:
    if library.is_library(request.model):
        with blaming(request.model):
            if (manifest := library.read_manifest(request.model)) is None:
                raise ModelError("the library has no manifest; build it again with regraft")
    else:
        manifest = manifest_of(loaded(request, progress))
    lines = (printable(line.rstrip()) for section in _sections(manifest) for line in rows(*section))
    return Outcome(manifest.to_dict(), "\n".join(lines))


def _sections(manifest: Manifest) -> Iterator[tuple[str, Sequence[str]]]:
    if manifest.function != "main":
        yield "Function", [manifest.function]
    yield "Inputs", _table(manifest.inputs) or ["none"]
    if general := manifest.overriding:
        yield "Optional", _table(general.inputs[len(manifest.inputs) :])
    yield "State", _table(manifest.state)
    yield "Outputs", _table(manifest.outputs or ())
    if appending := manifest.appending:
        grown = (f"{manifest.inputs[x.input].name} along axis {x.axis}" for x in appending.caches)
        yield "Appends", [f"through {appending.function}, to", *grown]
    if build := manifest.build:
        yield "Target", [_target(build)]
        yield "Needs", textwrap.wrap(" ".join(build.cpu_features), _TEXT_WIDTH)
        yield "This CPU", [_verdict(build)]
        yield "Built by", [", ".join(map(" ".join, build.versions.items()))]


def _table(ports: Sequence[Port]) -> list[str]:
    names = max((len(each.name) for each in ports), default=0)
    types = max((len(each.type) for each in ports), default=0)
    return [f"{each.name:<{names}}  {each.type:<{types}}  {_remark(each)}" for each in ports]


def _remark(port: Port) -> str:
    match port:
        case Input(access="donated" | "mutated" as access):
            return access
        case Buffer(initial=initial):
            return "starts as zeros" if initial == ZEROS else "starts from a stored value"
        case Output(replaces=str(name), in_place=in_place):
            return f"replaces {name}{', in place' if in_place else ''}"
    return ""


def _target(build: Build) -> str:
    words = (build.target.get(key) for key in ("kind", "mcpu", "arch", "model"))
    return f"{' '.join(filter(None, words))}, on {build.architecture}"


def _verdict(build: Build) -> str:
    if build.architecture != features.this_architecture():
        return f"cannot run it: it is {features.this_architecture()}"
    missing = features.missing_features(build.cpu_features)
    return f"cannot run it: it lacks {' '.join(missing)}" if missing else "can run it"
