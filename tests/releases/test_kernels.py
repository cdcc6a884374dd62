"""Each kind of kernel that a release stored runs, and its description means what it did."""

import gzip
import json
from pathlib import Path

import pytest
import torch
from tvm.target import Target

import regraft
from regraft.kernels import build_kernel
from regraft.kernels.recipe import recipes_in
from tests.releases.kernels import Kernels, arguments
from tests.runtime.test_libraries import ON_X86


def stored(pattern):
    paths = sorted(Path(__file__).parent.glob(f"*/{pattern}.gz"))
    return pytest.mark.parametrize("path", paths, ids=lambda x: f"{x.parent.name}/{x.stem}")


def unpacked(path, folder):
    (folder / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    return folder / path.stem


def assert_equals_eager(model):
    for count in (3, 21):
        with torch.no_grad():
            expected = Kernels()(*arguments(count))
        torch.testing.assert_close(list(model(*arguments(count))), list(expected))


@stored("*kernels.[jp]*")
def test_the_stored_kernels_run(path, tmp_path):
    assert_equals_eager(regraft.Model(unpacked(path, tmp_path), allow_code=True))


@stored("*kernels.json")
def test_kernels_built_again_from_their_descriptions_run(path, tmp_path):
    mod = regraft.load(unpacked(path, tmp_path))
    recipes = recipes_in(mod)
    assert len(recipes) >= 6
    for name, recipe in recipes.items():
        kernel = build_kernel(recipe.operation, Target(json.loads(recipe.target)), recipe.settings)
        mod[name] = recipe.attached_to(kernel)
    assert_equals_eager(regraft.Model(mod))


@stored("*kernels.json")
def test_a_stored_write_can_be_put_in_place(path, tmp_path):
    model = regraft.Model(unpacked(path, tmp_path), donate="table")
    assert_equals_eager(model)
    table, *others = arguments(3)
    assert model(table, *others)[-1].data_ptr() == table.data_ptr()


@stored("*kernels.json")
def test_a_report_reads_the_descriptions(path, tmp_path):
    report = regraft.explain(regraft.load(unpacked(path, tmp_path)))
    assert report.operations[-1].notation == "np.add.at(table, np.s_[ids[:, 2]], np.exp(x))"


@ON_X86
@stored("kernels.so")
def test_the_stored_library_runs(path, tmp_path):
    assert_equals_eager(regraft.Model(unpacked(path, tmp_path)))
