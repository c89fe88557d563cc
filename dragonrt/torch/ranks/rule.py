"""`gated_delta_rule` with a group."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from dragonrt.ops.gdn.delta_rule import Options
from dragonrt.torch.arguments import wants_gradients
from dragonrt.torch.gdn_operators import RULE
from dragonrt.torch.operators import never_compiled
from dragonrt.torch.ranks.header import agree
from dragonrt.torch.ranks.states import JoinBackward, Rule, initial_states


@never_compiled
def rule_on_ranks(
    group: Any, q: object, checked: Callable[[], Sequence[Any]], cu_seqlens: object
) -> torch.Tensor:
    """The output of this rank's piece. `checked` is that of `agree`."""
    piece, arguments = agree(group, q, RULE, checked, cu_seqlens)
    inputs, (scale, *given) = arguments[:5], arguments[7:]
    tracked, key_size = wants_gradients(*inputs), inputs[0].shape[3]
    # The final states are needed only to take their gradients.
    options = Options(*given)._replace(
        state_layout="kv", return_state=tracked and bool(piece.outgoing)
    )

    def rule_on(sequence: range, inputs: Sequence[torch.Tensor]) -> Rule:
        q, k, v, g, beta = (x[:, piece.tokens_of(sequence)] for x in inputs)
        return Rule(q, k, v, g, beta, scale, options)

    def recompute(saved: Sequence[Any], grad_output: torch.Tensor) -> tuple[Rule, torch.Tensor]:
        return rule_on(piece.incoming, saved), grad_output[:, piece.tokens_of(piece.incoming)]

    states = initial_states(piece, lambda: rule_on(piece.outgoing, inputs), inputs[2], key_size)
    output, final_states = RULE.call(*inputs, states, piece.cu_seqlens, scale, *options)
    if not tracked:
        return output
    return JoinBackward.apply(output, final_states, piece, key_size, recompute, *inputs)
