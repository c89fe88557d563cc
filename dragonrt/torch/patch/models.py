"""What differs between the models that can be patched. Another model takes a line in `MODELS`."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch

Projected: TypeAlias = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


class Model(NamedTuple):
    layer: str  # the class of the delta-rule layer
    stack: str  # the class that holds the decoder layers, and makes their masks
    project: Callable[[Any, torch.Tensor], Projected]  # from hidden states to x, a, b and a flat z
    norm: str = "norm"  # the layer's gated norm
    output: str = "out_proj"  # its last projection
    options: Callable[[Any], dict[str, Any]] | None = None  # further keywords of its DeltaLayer
    by_channel: bool = False  # each key channel has a decay, whose weights lie in `forget_gate`
    ngram_layer: str | None = None  # the class of another layer that reads earlier tokens


def _separate(layer: Any, hidden: torch.Tensor) -> Projected:
    x, z = layer.in_proj_qkv(hidden), layer.in_proj_z(hidden)
    b, a = layer.in_proj_b(hidden), layer.in_proj_a(hidden)
    return x, a, b, z


def _interleaved(layer: Any, hidden: torch.Tensor) -> Projected:
    mixed = layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden)
    q, k, v, z, b, a = layer.fix_query_key_value_ordering(*mixed)
    return torch.cat([q.flatten(2), k.flatten(2), v.flatten(2)], 2), a, b, z.flatten(2)


def _joined(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    return torch.cat([layer.q_proj(hidden), layer.k_proj(hidden), layer.v_proj(hidden)], 2)


def _olmo(layer: Any, hidden: torch.Tensor) -> Projected:
    x = _joined(layer, hidden)
    b, a = layer.b_proj(hidden), layer.a_proj(hidden)
    return x, a, b, layer.g_proj(hidden)


def _olmo_options(layer: Any) -> dict[str, Any]:
    return {"beta_scale": 2.0 if layer.allow_neg_eigval else 1.0}


def _kimi(layer: Any, hidden: torch.Tensor) -> Projected:
    x, gate = _joined(layer, hidden), layer.forget_gate
    a = gate.f_b_proj(gate.f_a_proj(hidden)).unflatten(2, (layer.num_heads, -1))
    return x, a, layer.b_proj(hidden), layer.g_b_proj(layer.g_a_proj(hidden))


def _glm5_options(layer: Any) -> dict[str, Any]:
    return {"lower_bound": layer.forget_gate.safe_gate_lower_bound}


def _bailing(layer: Any, hidden: torch.Tensor) -> Projected:
    x = _joined(layer, hidden)
    a = layer.forget_gate.f_proj(hidden).unflatten(2, (layer.num_heads, -1))
    return x, a, layer.b_proj(hidden), layer.g_proj(hidden)


def _bailing_options(layer: Any) -> dict[str, Any]:
    return {"lower_bound": layer.forget_gate.lower_bound if layer.forget_gate.safe_gate else None}


def _kda(
    layer: str,
    stack: str,
    project: Callable[[Any, torch.Tensor], Projected],
    options: Callable[[Any], dict[str, Any]] | None = None,
) -> Model:
    return Model(layer, stack, project, "o_norm", "o_proj", options, by_channel=True)


def _qwen4(prefix: str) -> Model:
    names = f"{prefix}TextGatedDeltaNet", f"{prefix}TextModel"
    return Model(*names, _separate, ngram_layer=f"{prefix}TextPLELayer")


# By the name of the model's package in transformers.models.
MODELS = {
    "qwen3_next": Model("Qwen3NextGatedDeltaNet", "Qwen3NextModel", _interleaved),
    "qwen3_5": Model("Qwen3_5GatedDeltaNet", "Qwen3_5TextModel", _separate),
    "qwen3_5_moe": Model("Qwen3_5MoeGatedDeltaNet", "Qwen3_5MoeTextModel", _separate),
    "qwen4": _qwen4("Qwen4"),
    "qwen4_moe": _qwen4("Qwen4Moe"),
    "qwen4_exp": _qwen4("Qwen4Exp"),
    "lara_mini": Model("LaraMiniGatedDeltaNet", "LaraMiniModel", _separate),
    "olmo_hybrid": Model(
        "OlmoHybridGatedDeltaNet", "OlmoHybridModel", _olmo, "o_norm", "o_proj", _olmo_options
    ),
    "kimi_linear": _kda("KimiLinearDeltaAttention", "KimiLinearModel", _kimi),
    "glm5_next": _kda("Glm5NextTextLinearAttention", "Glm5NextTextModel", _kimi, _glm5_options),
    "bailing_hybrid": _kda(
        "BailingHybridDeltaAttention", "BailingHybridModel", _bailing, _bailing_options
    ),
}
