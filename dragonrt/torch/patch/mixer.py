"""The forward pass of a patched delta-rule layer. Decoding runs it once a token, so it is short."""

from typing import Any

import torch

from dragonrt.ops.gdn.layer.problem import Options
from dragonrt.runtime.private import ACCELERATE_HOOK
from dragonrt.torch.layer import DeltaLayer
from dragonrt.torch.patch import cache as cached
from dragonrt.torch.patch import documents
from dragonrt.torch.patch.models import Model, Projected

ACTIVATIONS = "silu", "swish"  # those that may follow the convolution


def forward(
    model: Model,
    split_sequence: bool,
    module: Any,
    /,
    hidden_states: torch.Tensor,
    cache: Any = None,
    attention_mask: torch.Tensor | None = None,
    *,
    cache_params: Any = None,  # the name of `cache` before transformers 5.24
    **keywords: Any,
) -> torch.Tensor:
    if attention_mask is not None:  # padding adds nothing to the history or the state
        hidden_states = torch.where(attention_mask[:, :, None].bool(), hidden_states, 0)
    offsets = documents.of_layer(keywords, hidden_states) if keywords else None
    cache = cache_params if cache is None else cache

    # These modules lend their weights, which accelerate loads when a module is called.
    conv, norm = module.conv1d, getattr(module, model.norm)
    lenders = (conv, norm, module.forget_gate) if model.by_channel else (conv, norm)
    hooked = [part for part in lenders if ACCELERATE_HOOK in part.__dict__]
    for part in hooked:
        getattr(part, ACCELERATE_HOOK).pre_forward(part)
    try:
        inputs = model.project(module, hidden_states)
        output = _between_projections(
            model, module, conv, norm, inputs, offsets, cache, split_sequence
        )
    finally:
        for part in hooked:
            getattr(part, ACCELERATE_HOOK).post_forward(part, ())
    return getattr(module, model.output)(output)


def _between_projections(
    model: Model,
    module: Any,
    conv: Any,
    norm: Any,
    inputs: Projected,
    offsets: torch.Tensor | None,
    cache: Any,
    split_sequence: bool,
) -> torch.Tensor:
    """Returns [B,T,Hv*V]."""
    # These are read anew, since sharding and offloading replace the weights between calls.
    if model.by_channel:
        key_heads, gate = module.num_heads, module.forget_gate
        a_log, dt_bias = gate.A_log.flatten(), gate.dt_bias.view(key_heads, -1)
    else:
        key_heads, a_log, dt_bias = module.num_k_heads, module.A_log, module.dt_bias
    weight, bias, *others = weights = conv.weight, conv.bias, a_log, dt_bias, norm.weight
    options = {
        "key_heads": key_heads,
        "gate": "silu" if norm.activation == "swish" else norm.activation,
        "eps": norm.variance_epsilon,
        **(model.options(module) if model.options else {}),
    }
    if cache is not None and offsets is None:
        entry = cache.layers[module.layer_idx]
        if cached.can_decode(entry, inputs, weights):
            return cached.decode(entry, inputs, weights, Options(**options))

    layer = DeltaLayer(weight.squeeze(1), *others, conv_bias=bias, **options)
    x, a, b, z = inputs
    inputs = x, a, b, z.unflatten(2, (b.shape[2], -1))
    if cache is not None:
        index, taps = module.layer_idx, module.conv_kernel_size
        output = cached.run(layer, inputs, offsets, cache, index, taps, split_sequence)
    else:
        rows = inputs if offsets is None else documents.in_one_row(inputs)
        output = layer.forward(
            *rows, cu_seqlens=offsets, split_sequence=split_sequence, return_state=False
        ).output
    return output.view(z.shape)
