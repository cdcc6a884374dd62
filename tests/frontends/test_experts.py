"""The mixture-of-experts layers of transformers, against eager."""

import pytest
import torch
from torch.export import Dim

import regraft
from regraft.runtime.dynamo import backend

pytestmark = pytest.mark.slow

_BLOCKS = {
    "mixtral": ("MixtralSparseMoeBlock", {"intermediate_size": 48, "num_local_experts": 6}),
    "qwen3_moe": ("Qwen3MoeSparseMoeBlock", {"moe_intermediate_size": 24, "num_experts": 12}),
    "gpt_oss": ("GptOssMLP", {"intermediate_size": 40, "num_local_experts": 6}),
}


def experts(family, implementation):
    import transformers

    torch.manual_seed(0)
    block, sizes = _BLOCKS[family]
    config = transformers.AutoConfig.for_model(family, hidden_size=32, **sizes)
    config._experts_implementation = implementation
    modeling = getattr(getattr(transformers.models, family), f"modeling_{family}")
    layer = getattr(modeling, block)(config)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    return layer.eval().requires_grad_(False)


def agrees(model, layer, *counts):
    for x in (torch.randn(1, count, 32) for count in counts):
        torch.testing.assert_close(model(x), layer(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize("family", _BLOCKS)
def test_any_number_of_tokens_is_multiplied_by_group(family, implementation):
    layer = experts(family, implementation)
    program = torch.export.export(layer, (torch.randn(1, 9, 32),), dynamic_shapes=[{1: Dim.AUTO}])
    agrees(regraft.Model(program), layer, 1, 3, 300)
    kernels = [
        each.kernel or "" for each in regraft.explain(regraft.from_torch(program)).operations
    ]
    assert sum("grouped by their matrix" in each for each in kernels) >= 2


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "eager"])
def test_through_the_back_end(implementation):
    torch.compiler.reset()
    layer = experts("gpt_oss", implementation)
    agrees(torch.compile(layer, backend=backend), layer, 20, 1)
