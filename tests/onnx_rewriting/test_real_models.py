"""Exported and pretrained models, before and after under ONNX Runtime."""

import fnmatch

import numpy as np
import onnx
import pytest

from regraft.frontends.errors import ModelError
from tests.onnx_rewriting.support import SCATTERS, operators, rewritten
from tests.support import CORPUS

FILES = sorted(path.name for path in CORPUS.glob("*.onnx"))
STATIC_WRITES = ("box_columns*", "kv_static_slice*", "partial_rope*", "swin_*", "yolo_*")
DATA_DEPENDENT = "cannot be avoided: .*(computed from data|depends on the data)"


def loaded(file):
    records = (np.load(path) for path in CORPUS.glob(f"{file.split('.')[0]}.*npz"))
    calls = [
        [each[f"in{at}"] for at in range(sum("in" in key for key in each))] for each in records
    ]
    return onnx.load(CORPUS / file), *calls


@pytest.mark.corpus
@pytest.mark.parametrize("file", FILES)
def test_every_file_keeps_its_values(file):
    after = rewritten(*loaded(file))
    if fnmatch.fnmatch(file, "kv_*") or fnmatch.fnmatch(file, "yolo_*"):
        assert "Transpose" not in operators(after)


@pytest.mark.slow
@pytest.mark.corpus
@pytest.mark.parametrize("file", FILES)
def test_every_file_takes_the_options(file):
    rewritten(*loaded(file), opset=24)
    rewritten(*loaded(file), avoid=["ScatterND", "GatherND", "GatherElements"])
    try:
        rewritten(*loaded(file), avoid=[*SCATTERS, "NonZero"])
    except ModelError as error:
        assert not any(fnmatch.fnmatch(file, glob) for glob in STATIC_WRITES)
        assert pytest.RaisesExc(ModelError, match=DATA_DEPENDENT).matches(error)


def downloaded(repository, file):
    from huggingface_hub import hf_hub_download

    return onnx.load(hf_hub_download(repository, file))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"opset": 24}])
@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_a_sentence_encoder_goes_through(file, options):
    calls = [
        (ids, np.ones_like(ids), np.zeros_like(ids))
        for ids in (1000 + np.arange(14).reshape(2, 7), np.array([[101, 7592, 102]]))
    ]
    rewritten(downloaded("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), *calls, **options)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"avoid": ["ScatterND", "GatherND"]}])
def test_a_voice_with_random_operators_goes_through(options):
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    before = downloaded("rhasspy/piper-voices", voice)
    without_noise = np.array([0, 1, 0], "float32")
    calls = [(np.arange(1, n + 1)[None], [n], without_noise) for n in (3, 20)]
    after = rewritten(before, *calls, **options)
    assert operators(after)["RandomNormalLike"] == operators(before)["RandomNormalLike"] > 0
