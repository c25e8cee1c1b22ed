"""transformers architectures at sizes that run in a moment."""

import torch
import transformers

import explorer
from explorer.capture.hf.tasks import build_model, example_inputs, task_of

CORE = """
    llama mistral qwen2 qwen3 gemma2 phi3 gpt2 gpt_neox opt bloom falcon bert modernbert t5 bart vit dinov2 resnet
    whisper
""".split()
MORE = """
    albert beit biogpt codegen cohere convnext convnextv2 deberta-v2 deit distilbert electra gemma gemma3_text glm
    gpt_bigcode gpt_neo gptj granite jamba mamba marian mbart mixtral mobilenet_v2 mpnet mpt mt5 olmo olmo2 pegasus
    phi qwen3_moe regnet roberta segformer smollm3 stablelm starcoder2 swin xglm xlm-roberta
""".split()

_SMALL = {
    101: "vocab_size decoder_vocab_size",
    32: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim image_size pooler_hidden_size",
    48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim ffn_hidden_size"
    " moe_intermediate_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads"
    " attention_heads num_experts num_local_experts rotary_dim",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers"
    " num_key_value_heads num_experts_per_tok",
    8: "head_dim d_kv patch_size num_mel_bins max_source_positions",
    64: "max_position_embeddings n_positions max_target_positions",
    6: "sliding_window local_attention",
    1: "pad_token_id bos_token_id eos_token_id cls_token_id sep_token_id decoder_start_token_id",
}
_OWN = {
    "resnet": {"hidden_sizes": [8, 16], "depths": [1, 2], "embedding_size": 8, "image_size": 32},
    "regnet": {"hidden_sizes": [8, 16], "depths": [1, 2], "embedding_size": 8, "groups_width": 4, "image_size": 32},
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 2], "num_stages": 2, "patch_size": 4},
    "convnextv2": {"hidden_sizes": [8, 16], "depths": [1, 2], "num_stages": 2, "patch_size": 4},
    "swin": {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 2, "patch_size": 4},
    "mobilenet_v2": {"depth_multiplier": 0.25, "image_size": 64},
    "segformer": {
        "hidden_sizes": [8, 16],
        "depths": [1, 1],
        "num_encoder_blocks": 2,
        "num_attention_heads": [1, 2],
        "image_size": 64,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "whisper": {"begin_suppress_tokens": None},
    "deit": {"architectures": ["DeiTForImageClassification"]},
    "t5": {"decoder_start_token_id": 1},
    "mt5": {"decoder_start_token_id": 1},
}


def small_config(model_type, **overrides):
    defaults = transformers.CONFIG_MAPPING[model_type]().to_dict()
    fields = {name: size for size, names in _SMALL.items() for name in names.split() if name in defaults}
    fields = {
        name: size for name, size in fields.items() if not isinstance(defaults[name], list | tuple) or "token" in name
    }
    fields |= {name: 0.0 for name, value in defaults.items() if "drop" in name and isinstance(value, float)}
    return transformers.CONFIG_MAPPING[model_type](**fields | _OWN.get(model_type, {}) | overrides)


def small_call(model_type, batch=8, padded=False, **overrides):
    """A model with real weights, and the arguments of one training step."""
    torch.manual_seed(0)
    config = small_config(model_type, **overrides)
    task = task_of(config)
    model = build_model(config, task, torch.float32, False).train()
    kwargs = example_inputs(model, task, batch, 12, padded, True)
    for name, meta in kwargs.items():
        if name.endswith("mask"):
            kwargs[name] = (torch.arange(12) < torch.randint(7, 13, (batch, 1))).long()
        elif isinstance(meta, torch.Tensor):
            low, high = (2, 101) if meta.ndim == 2 else (0, 2)
            kwargs[name] = torch.randn(meta.shape) if meta.is_floating_point() else torch.randint(low, high, meta.shape)
    return model, (), kwargs


def sharded_plan(model_type):
    """A padded batch on a 2×2 mesh, at a budget that replicated weights do not fit."""
    graph, cluster = (
        explorer.capture(*small_call(model_type, padded=True)),
        explorer.Cluster("h100", {"dp": 2, "tp": 2}),
    )
    replicated = explorer.solve(graph, cluster, recipe="ddp", recompute="full").peak_memory
    try:
        return explorer.solve(graph, cluster, memory_budget=0.8 * replicated)
    except explorer.InfeasibleError as error:
        return explorer.solve(graph, cluster, memory_budget=error.min_memory)
