"""Models from torch-geometric and transformers, called as their users call them.

The weights are random. A transformer has two layers of width 256. `scale` multiplies the nodes,
the tokens or the samples, and leaves an image as it is.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn, rand, randint, randn

from benchmarks.workload import Workload

_NODES, _DEGREE, _FEATURES = 10_000, 10, 64
_WORDS, _WIDTH, _HEADS, _LAYERS = 4096, 256, 4, 2
_SIZES = {
    "hidden_size": _WIDTH,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": _HEADS,
    "intermediate_size": 4 * _WIDTH,
}
_DECODER = _SIZES | {"vocab_size": _WORDS, "num_key_value_heads": 2, "use_cache": False}
_SPECIAL = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 1)
_ENCODER_DECODER = {
    "d_model": _WIDTH,
    **dict.fromkeys(["encoder_layers", "decoder_layers"], _LAYERS),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], _HEADS),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 4 * _WIDTH),
}
_RESNET = {
    "model_type": "resnet",
    "embedding_size": 32,
    "hidden_sizes": [32, 64, 128, 256],
    "depths": [1, 1, 1, 1],
    "layer_type": "basic",
}


def _workload(module: nn.Module, *inputs: Tensor, varying: str, **options: bool) -> Workload:
    module.eval().requires_grad_(False)
    return Workload(module, inputs, varying=varying, is_exact=False, **options)


def _mlp(inputs: int, outputs: int = _FEATURES) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, _FEATURES), nn.ReLU(), nn.Linear(_FEATURES, outputs))


def _graph_layer(make: Callable[..., nn.Module], edge_features: int = 0) -> Callable[..., Workload]:
    def workload(scale: float = 1) -> Workload:
        import torch_geometric.nn

        nodes = int(_NODES * scale)
        inputs = [randn(nodes, _FEATURES), randint(nodes, (2, _DEGREE * nodes))]
        inputs += [rand(_DEGREE * nodes, edge_features)] if edge_features else []
        varying = "n. .e e." if edge_features else "n. .e"
        return _workload(make(torch_geometric.nn), *inputs, varying=varying)

    return workload


def _pna(layers: object) -> nn.Module:
    aggregators, scalers = ["mean", "min", "max", "std"], ["identity", "amplification"]
    degrees = torch.poisson(torch.full((_NODES,), float(_DEGREE))).long().bincount()
    return layers.PNAConv(_FEATURES, _FEATURES, aggregators, scalers, degrees)


class FirstResult(nn.Module):
    """One of transformers' models, with positional inputs and its first result alone."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def _transformer(name: str, config: dict, varying: str, **inputs: Tensor) -> Workload:
    """PyTorch cannot export the experts' products by group to ONNX."""
    import transformers

    kind = getattr(transformers, name)
    model = FirstResult(kind(kind.config_class(**config)), list(inputs))
    has_onnx = not any("experts" in part for part, _ in model.named_modules())
    return _workload(model, *inputs.values(), varying=varying, has_onnx=has_onnx)


def _tokens(length: float) -> Tensor:
    return randint(3, _WORDS, (2, max(int(length), 2)))


def _text(name: str, config: dict, scale: float = 1) -> Workload:
    """A batch of two, of which one is padded."""
    mask = torch.ones_like(ids := _tokens(64 * scale))
    mask[1, -ids.shape[1] // 4 :] = 0
    return _transformer(name, config, ".? .?", input_ids=ids, attention_mask=mask)


def _image(name: str, config: dict, scale: float = 1) -> Workload:
    return _transformer(name, config, "?...", pixel_values=randn(2, 3, 224, 224))


def _detector(name: str, stages: list[int], config: dict) -> Callable[..., Workload]:
    backbone = {"backbone_config": _RESNET | {"out_indices": stages}}
    return partial(_image, name, _ENCODER_DECODER | backbone | config)


def t5(scale: float = 1) -> Workload:
    sizes = {"d_model": _WIDTH, "d_ff": 4 * _WIDTH, "num_layers": _LAYERS, "num_heads": _HEADS}
    config = sizes | {"vocab_size": _WORDS, "use_cache": False}
    inputs = {"input_ids": _tokens(64 * scale), "decoder_input_ids": _tokens(32 * scale)}
    return _transformer("T5ForConditionalGeneration", config, ".? .?", **inputs)


def whisper(scale: float = 1) -> Workload:
    config = _ENCODER_DECODER | _SPECIAL | {"vocab_size": _WORDS, "max_source_positions": 250}
    inputs = {"input_features": randn(2, 80, 500), "decoder_input_ids": _tokens(32 * scale)}
    return _transformer(
        "WhisperForConditionalGeneration", config | {"use_cache": False}, "... .?", **inputs
    )


def wav2vec2(scale: float = 1) -> Workload:
    config, samples = _SIZES | {"conv_dim": [128] * 7}, max(int(32_000 * scale), 2000)
    return _transformer("Wav2Vec2ForCTC", config, ".?", input_values=randn(2, samples))


_HEAD = {"head_dim": _WIDTH // _HEADS}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": _WIDTH // 2}
PUBLISHED: dict[str, Callable[..., Workload]] = {
    "GCNConv": _graph_layer(lambda layers: layers.GCNConv(_FEATURES, _FEATURES)),
    "GATConv": _graph_layer(lambda layers: layers.GATConv(_FEATURES, 16, heads=4)),
    "GINEConv": _graph_layer(lambda layers: layers.GINEConv(_mlp(_FEATURES), edge_dim=8), 8),
    "EdgeConv": _graph_layer(lambda layers: layers.EdgeConv(_mlp(2 * _FEATURES))),
    "TransformerConv": _graph_layer(lambda layers: layers.TransformerConv(_FEATURES, 16, heads=4)),
    "PNAConv": _graph_layer(_pna),
    "APPNP": _graph_layer(lambda layers: layers.APPNP(K=4, alpha=0.1)),
    "Llama": partial(_text, "LlamaForCausalLM", _DECODER),
    "Gemma2": partial(_text, "Gemma2ForCausalLM", _DECODER | _HEAD | {"sliding_window": 16}),
    "GPT2": partial(_text, "GPT2LMHeadModel", _DECODER | _SPECIAL),
    "Mixtral": partial(_text, "MixtralForCausalLM", _DECODER),
    "Qwen3Moe": partial(_text, "Qwen3MoeForCausalLM", _DECODER | _EXPERTS),
    "BERT": partial(_text, "BertModel", _SIZES | {"vocab_size": _WORDS}),
    "DeBERTa": partial(
        _text,
        "DebertaV2Model",
        _SIZES | {"vocab_size": _WORDS, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
    ),
    "T5": t5,
    "ViT": partial(_image, "ViTModel", _SIZES),
    "Swin": partial(_image, "SwinModel", {"embed_dim": 48, "depths": [2, 2], "num_heads": [3, 6]}),
    "ConvNeXt": partial(
        _image, "ConvNextModel", {"hidden_sizes": [32, 64, 128, 256], "depths": [1] * 4}
    ),
    "DETR": _detector("DetrForObjectDetection", [4], {}),
    "DeformableDETR": _detector(
        "DeformableDetrForObjectDetection", [2, 3, 4], {"num_queries": 100}
    ),
    "Whisper": whisper,
    "Wav2Vec2": wav2vec2,
}
