"""The forward pass of a patched delta-rule layer. Decoding runs it once a token, so it is short."""

from typing import Any

import torch

from dragonrt.runtime.private import ACCELERATE_HOOK
from dragonrt.torch.layer import DeltaLayer
from dragonrt.torch.patch import cache as cached
from dragonrt.torch.patch import documents
from dragonrt.torch.patch.models import Model, Projected

ACTIVATIONS = "silu", "swish"  # those that may follow the convolution


def forward(
    model: Model,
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
    batch, tokens, _ = hidden_states.shape
    offsets = documents.of_layer(keywords, hidden_states) if keywords else None
    x, a, b, z = model.project(module, hidden_states)
    heads, size = a.shape[2], module.head_v_dim
    inputs = x, a, b, z.reshape(batch, tokens, heads, size)
    cache = cache_params if cache is None else cache

    # These two modules only lend their weights, which accelerate loads when a module is called.
    conv, norm = module.conv1d, getattr(module, model.norm)
    hooked = [part for part in (conv, norm) if ACCELERATE_HOOK in part.__dict__]
    for part in hooked:
        getattr(part, ACCELERATE_HOOK).pre_forward(part)
    try:
        output = _between_projections(model, module, conv, norm, inputs, offsets, cache)
    finally:
        for part in hooked:
            getattr(part, ACCELERATE_HOOK).post_forward(part, ())
    return getattr(module, model.output)(output.view(batch, tokens, heads * size))


def _between_projections(
    model: Model,
    module: Any,
    conv: Any,
    norm: Any,
    inputs: Projected,
    offsets: torch.Tensor | None,
    cache: Any,
) -> torch.Tensor:
    # It is made anew, since sharding and offloading replace the weights between calls.
    layer = DeltaLayer(
        conv.weight.squeeze(1),
        module.A_log,
        module.dt_bias,
        norm.weight,
        key_heads=module.num_k_heads,
        conv_bias=conv.bias,
        gate="silu" if norm.activation == "swish" else norm.activation,
        eps=norm.variance_epsilon,
        **(model.options(module) if model.options else {}),
    )
    if cache is not None:
        return cached.run(layer, inputs, offsets, cache, module.layer_idx, module.conv_kernel_size)
    rows = inputs if offsets is None else documents.in_one_row(inputs)
    return layer.forward(*rows, cu_seqlens=offsets, return_state=False).output
