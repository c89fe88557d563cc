"""Keeps packed documents apart in Qwen4's per-layer embedding (PLE), which is no delta rule.

It reads earlier tokens through n-grams and a dilated convolution. Both take padding for the start
of a text, so the layer's own code runs on the documents with padding put between them.
"""

from collections.abc import Callable
from typing import Any

import torch

from dragonrt.torch.patch import documents


def forward(
    original: Callable[..., torch.Tensor],
    module: Any,
    /,
    hidden_states: torch.Tensor,
    input_ids: torch.Tensor,
    cache: Any = None,
    conv_mask: torch.Tensor | None = None,
    **keywords: Any,
) -> torch.Tensor:
    cache = keywords.pop("past_key_values", cache)
    offsets = documents.of_layer(keywords, hidden_states)
    if offsets is None:
        return original(module, hidden_states, input_ids, cache, conv_mask, **keywords)
    batch, tokens = input_ids.shape
    if batch > 1 and cache is not None and cache.has_previous_state(module.layer_idx, 1):
        raise ValueError(
            f"{type(module).__name__}: packed documents continue a cache in one row, got {batch}"
        )
    gap = max(module.short_conv_state_len, module.ple_embedding.context_len)
    flat = torch.arange(batch * tokens, device=hidden_states.device)
    document = documents.containing(offsets, flat).view(batch, tokens)
    # A cache continues at a row's start and keeps its end, so the spare padding goes after the
    # row's first document. A row with no other is moved to the end, after padding.
    length = tokens + gap * (offsets.shape[0] - 2)
    later = document[:, -1:] - document
    places = flat.view(batch, tokens) % tokens
    moved = (document > document[:, :1]) | (later[:, :1] == 0)
    places = places + moved * (length - tokens - gap * later)
    rows = torch.arange(batch, device=places.device)[:, None]

    def spread(x: torch.Tensor, filler: int) -> torch.Tensor:
        return x.new_full((batch, length, *x.shape[2:]), filler).index_put((rows, places), x)

    real = torch.ones_like(input_ids) if conv_mask is None else conv_mask
    ids = spread(input_ids, module.ple_embedding.eos_token_id)
    return original(module, spread(hidden_states, 0), ids, cache, spread(real, 0))[rows, places]
