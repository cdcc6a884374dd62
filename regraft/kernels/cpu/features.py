"""The instruction sets that code for a target may use, and those that this CPU has."""

import functools
import platform
import re
from collections.abc import Iterable

import tvm
from tvm.target import Target, codegen

# LLVM also lists tuning hints, and system instructions that no kernel uses and hypervisors hide.
# formats/linking/check_cpu.cc tests for the same ones.
_USED_BY_KERNELS = re.compile(
    r"s?sse[\d.]*a?|avx.*|fma4?|f16c|bmi2?|lzcnt|popcnt|movbe|gfni|xop|tbm|egpr|ndd"
    r"|neon|sve2?|dotprod|i8mm|bf16|fullfp16|fp16fml|lse|rdm|rcpc|sha3"
)
_SYNONYMS = {"amd64": "x86_64", "arm64": "aarch64"}


def this_cpu() -> Target:
    """This CPU's model, for tuning, with the features that it really has.

    A hypervisor may hide some that the name stands for, or give an old name to a new CPU.
    """
    triple, name = codegen.llvm_get_system_triple(), codegen.llvm_get_system_cpu()
    model = {"kind": "llvm", "mtriple": triple, "mcpu": name}
    implied = set(map(str, codegen.llvm_get_cpu_features(Target(model))))
    present = {name for name, is_present in _tested_features().items() if is_present}
    changes = [f"+{name}" for name in sorted(present - implied) if _USED_BY_KERNELS.fullmatch(name)]
    changes += [f"-{name}" for name in sorted(implied & absent_features())]
    return Target(model | {"mattr": changes} if changes else model)


def llvm_host(target: Target) -> Target:
    """The CPU on which code for `target` runs."""
    host = target.host or target
    return host if host.kind.name == "llvm" else Target("llvm")


def architecture_of(target: Target) -> str:
    triple = str(target.attrs.get("mtriple") or codegen.llvm_get_system_triple())
    name = triple.partition("-")[0]
    return _SYNONYMS.get(name, name)


def this_architecture() -> str:
    name = platform.machine().lower()
    return _SYNONYMS.get(name, name)


def features_of(target: Target) -> list[str]:
    """By LLVM's names, for an LLVM target."""
    return sorted(filter(_USED_BY_KERNELS.fullmatch, codegen.llvm_get_cpu_features(target)))


def missing_features(wanted: Iterable[str]) -> list[str]:
    return sorted(absent_features().intersection(wanted))


def absent_features() -> set[str]:
    return {name for name, is_present in _tested_features().items() if not is_present}


@functools.cache
def _tested_features() -> dict[str, bool]:
    """Those that LLVM can test for, and whether it finds each here."""
    found = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    return {str(name): bool(is_present.value) for name, is_present in found.items()}
