"""Runs a layer on its entry in a cache of transformers, and leaves the entry up to date.

An entry holds the state, and the convolution's last W inputs, [B,C,W]. No tap reaches the oldest
of them, so the others are the layer's history, and only they are kept current.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import pad

from dragonrt.ops.gdn.layer.cached_step import CACHED_STEP
from dragonrt.ops.gdn.layer.problem import Options
from dragonrt.torch.arguments import wants_gradients
from dragonrt.torch.layer import DeltaLayer
from dragonrt.torch.operators import Operator
from dragonrt.torch.patch import documents
from dragonrt.torch.patch.models import Projected
from dragonrt.torch.pool import StatePool

# Where an entry counts its tokens, from transformers 5.25 on.
_COUNT = "cumulative_length_linear"

_step = Operator("delta_layer_cached_step", CACHED_STEP)


def can_decode(entry: Any, inputs: Projected, weights: Sequence[torch.Tensor | None]) -> bool:
    """Whether the call is one token that may update its entry in place."""
    if inputs[0].shape[1] != 1 or not entry.has_previous_state[0] or entry.record_past:
        return False
    return not wants_gradients(*inputs, *weights, entry.conv_states[0], entry.recurrent_states[0])


def decode(
    entry: Any, inputs: Projected, weights: Sequence[torch.Tensor | None], options: Options
) -> torch.Tensor:
    pool = entry.recurrent_states[0], entry.conv_states[0]
    output = _step.untracked(*inputs, *weights, *pool, None, None, *options)
    _count(entry, 1)
    return output


def run(
    layer: DeltaLayer,
    inputs: Projected,
    offsets: torch.Tensor | None,
    cache: Any,
    index: int,
    taps: int,
    split_sequence: bool,
) -> torch.Tensor:
    x, entry = inputs[0], cache.layers[index]
    tokens, history, state = x.shape[1], None, None
    if entry.has_previous_state[0]:
        before, state = entry.conv_states[0], entry.recurrent_states[0]
        tracked = wants_gradients(*inputs, *layer.weights, before, state)
        # An entry that records the past may hold more inputs, or fewer. Both tensors are copies
        # where the backward pass reads them, since the entry's own are overwritten below.
        history = pad(before, (taps - 1 - before.shape[2], 0))
        state = state.to(torch.promote_types(state.dtype, torch.float32), copy=tracked)

    if entry.record_past:
        if offsets is not None:
            raise ValueError(
                "a cache that records its past for a rollback takes no packed documents"
            )
        kept = min(tokens, getattr(entry, "recurrent_states_to_keep", 0))
        output, state = _keeping_states(layer, inputs, history, state, kept, split_sequence)
        latest = x.mT
    elif offsets is None:
        output, _, state = layer.forward(
            *inputs, history=history, initial_state=state, split_sequence=split_sequence
        )
        latest = x[:, -taps:].mT  # the cache would copy all that it is given
    else:
        output, history, state = _packed(layer, inputs, offsets, history, state, split_sequence)
        latest = pad(history, (1, 0))
    cache.update_conv_state(latest, index, conv_kernel_size=taps)
    cache.update_recurrent_state(state, index)
    if tokens != latest.shape[2]:
        _count(entry, tokens - latest.shape[2])
    return output


def _count(entry: Any, tokens: int) -> None:
    if (count := getattr(entry, _COUNT, None)) is not None:
        count.add_(tokens)


def _keeping_states(
    layer: DeltaLayer,
    inputs: Projected,
    history: torch.Tensor | None,
    state: torch.Tensor | None,
    kept: int,
    split_sequence: bool,
) -> tuple[torch.Tensor, torch.Tensor | list[torch.Tensor]]:
    """The output, and the states that a rollback of up to `kept` tokens may return to."""
    first = inputs[0].shape[1] - kept
    outputs, states = [], []
    pieces = [slice(first)] if first or not kept else []
    for piece in pieces + [slice(t, t + 1) for t in range(first, first + kept)]:
        x, a, b, z = (y[:, piece] for y in inputs)
        if (
            state is None
            or x.shape[1] != 1
            or wants_gradients(x, a, b, z, history, state, *layer.weights)
        ):
            output, history, state = layer.forward(
                x, a, b, z, history=history, initial_state=state, split_sequence=split_sequence
            )
        else:
            state = state.clone()
            output = layer.step(x, a, b, z, StatePool(history, state))
        outputs.append(output)
        states.append(state)
    return (outputs[0], state) if len(states) == 1 else (torch.cat(outputs, 1), states)


def _packed(
    layer: DeltaLayer,
    inputs: Projected,
    offsets: torch.Tensor,
    history: torch.Tensor | None,
    state: torch.Tensor | None,
    split_sequence: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A row's first document continues its entry, and its last one is left there."""
    batch, tokens = inputs[0].shape[:2]
    starts = torch.arange(batch, device=inputs[0].device) * tokens
    if history is not None and state is not None:
        first = documents.containing(offsets, starts)
        history, state = (
            y.new_zeros(offsets.shape[0] - 1, *y.shape[1:]).index_copy_(0, first, y)
            for y in (history, state)
        )
    output, history, state = layer.forward(
        *documents.in_one_row(inputs),
        cu_seqlens=offsets,
        history=history,
        initial_state=state,
        split_sequence=split_sequence,
    )
    last = documents.containing(offsets, starts + tokens - 1)
    return output, history[last], state[last]
