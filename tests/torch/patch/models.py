"""Small models with random weights. The unpatched ones are what the patched are held to."""

import copy
import functools
import itertools

import pytest
import torch
import transformers

from tests.torch.cases import Calls, error

VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))
CACHE = "cache" if VERSION >= (5, 24) else "past_key_values"

_DENSE = {"intermediate_size": 48}
_EXPERTS = {
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "num_experts": 2,
    "num_experts_per_tok": 2,  # all of them, so that no rounding changes a token's route
}
_QWEN4 = {
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 128,  # all tokens, likewise
    "indexer_compress_ratio": 4,
}
_NGRAMS = {"ple_layer_ids": [3], "ngram_vocab_size_base": 50, "heads_per_ngram": 2}
_KDA = _DENSE | {
    "mlp_layer_types": ["dense"] * 3,
    "bos_token_id": None,
    "num_key_value_heads": 2,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "linear_num_heads": 2,
    "linear_head_dim": 32,
}
_GLM5 = {
    "q_lora_rank": 16,
    "qk_rope_head_dim": 0,
    "hc_mult": 2,
    "hc_sinkhorn_iters": 2,
    "index_n_heads": 2,
    "index_head_dim": 16,
    "index_topk": 128,  # all tokens
    "index_kpool": 4,
}
_GLM5_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 1,
    "out_hidden_size": 32,
}
MODELS = {
    "qwen3_next": ("Qwen3Next", _DENSE | _EXPERTS),
    "qwen3_5": ("Qwen3_5", _DENSE),
    "qwen3_5_moe": ("Qwen3_5Moe", _EXPERTS),
    "qwen4": ("Qwen4", _DENSE | _QWEN4),
    "qwen4_moe": ("Qwen4Moe", _EXPERTS | _QWEN4 | _NGRAMS),
    "qwen4_exp": ("Qwen4Exp", _EXPERTS | _QWEN4 | _NGRAMS | {"output_gate_type": "sigmoid"}),
    "lara_mini": ("LaraMini", _EXPERTS),
    "olmo_hybrid": ("OlmoHybrid", _DENSE),
    "kimi_linear": ("KimiLinear", _KDA),
    "glm5_next": ("Glm5Next", _KDA | _GLM5),
    "bailing_hybrid": ("BailingHybrid", _KDA),
}
PRESENT = [name for name, (kind, _) in MODELS.items() if f"{kind}Config" in dir(transformers)]
each_model = pytest.mark.parametrize("name", PRESENT)


def new_model(name="qwen3_5", **changes):
    prefix, own = MODELS[name]
    settings = {
        "vocab_size": 64,
        "pad_token_id": None,
        "eos_token_id": 63,
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 48,
        "initializer_range": 0.1,
        "rms_norm_eps": 1e-4,  # or a head whose output is nearly zero would dominate every error
    }
    settings |= own | changes
    if name == "glm5_next":  # it comes only with a vision tower
        model_class = transformers.Glm5NextForConditionalGeneration
        settings = {"text_config": settings, "vision_config": _GLM5_VISION}
    else:
        model_class = getattr(transformers, f"{prefix}ForCausalLM")
    config = model_class.config_class(**settings)
    torch.manual_seed(0)
    model = model_class(config).eval()
    model.generation_config.eos_token_id = None
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):  # as initialised, a state is gone within a token
            torch.nn.init.uniform_(parameter, -4, -1)
        elif key.endswith(("dt_bias", "attn.norm.weight", "o_norm.weight")):
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
        elif key.endswith("conv1d.weight"):
            torch.nn.init.normal_(parameter, std=0.5)
    return model


@functools.cache
def small_model(name="qwen3_5", place="cpu", dtype=torch.float32):
    """Shared between tests, which leave it as it is."""
    return new_model(name).to(place, dtype)


def own_model(name="qwen3_5", place="cpu"):
    return copy.deepcopy(small_model(name, place))


def prompt(place="cpu", tokens=70, rows=2):
    return torch.randint(63, (rows, tokens), generator=torch.Generator().manual_seed(0)).to(place)


def packing(rows, place, *kinds):
    """Keywords that describe rows of documents of these lengths."""
    lengths = [length for row in rows for length in row]
    keywords = {
        "cu_seq_lens_q": [0, *itertools.accumulate(lengths)],
        "seq_idx": [[i for i, length in enumerate(row) for _ in range(length)] for row in rows],
        "position_ids": [[t for length in row for t in range(length)] for row in rows],
    }
    types = {"cu_seq_lens_q": torch.int32, "seq_idx": torch.int32, "position_ids": torch.int64}
    return {kind: torch.tensor(keywords[kind], dtype=types[kind], device=place) for kind in kinds}


def logits_of(model, tokens, **keywords):
    return model(tokens, **{"use_cache": False} | keywords).logits


def logits_apart(model, tokens, rows):
    """Of each document alone."""
    pieces = tokens.flatten().split([length for row in rows for length in row])
    return torch.cat([logits_of(model, x[None])[0] for x in pieces]).unflatten(0, tokens.shape)


def loss_of(logits):
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1))
    return (logits.float() * weights.to(logits.device)).mean()


def with_gradients(model, logits, scale=1.0):
    """The logits, and the gradient of each parameter that has one."""
    model.zero_grad()
    (scale * loss_of(logits)).backward()
    gradients = {key: x.grad for key, x in model.named_parameters() if x.grad is not None}
    model.zero_grad()
    return {"logits": logits.detach()} | {key: x / scale for key, x in gradients.items()}


def assert_agree(found, expected):
    assert found.keys() == expected.keys()
    for key, x in expected.items():
        if x.any() or found[key].any():
            assert error(found[key], x) < (2e-5 if key == "logits" else 5e-4), key


def assert_as_near(found, unpatched, exact):
    """In a 16-bit type, the patched model is about as near to float32 as the unpatched one."""
    keys = [key for key, x in exact.items() if x.any()]
    ours, theirs = (torch.tensor([error(x[k], exact[k]) for k in keys]) for x in (found, unpatched))
    assert ours[0] < 1.5 * theirs[0]
    assert ours.mean() < 1.5 * theirs.mean()


def operators_of(function):
    with Calls() as calls:
        function()
    return names_of(calls.ours())


def names_of(calls):
    return [operator.__name__.removesuffix(".default") for operator, _ in calls]
