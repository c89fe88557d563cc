"""`DeltaLayer.forward` with a group."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from dragonrt.ops.gdn import delta_rule
from dragonrt.ops.gdn.layer.gated_norm import GATED_NORM_BACKWARD
from dragonrt.ops.gdn.layer.problem import Options
from dragonrt.ops.gdn.layer.rule_inputs import RULE_INPUTS
from dragonrt.torch.gdn_operators import LAYER
from dragonrt.torch.operators import Operator, never_compiled
from dragonrt.torch.ranks.header import agree
from dragonrt.torch.ranks.history import ShareHistory
from dragonrt.torch.ranks.piece import Piece
from dragonrt.torch.ranks.states import JoinBackward, Rule, initial_states

_rule_inputs = Operator("delta_layer_rule_inputs", RULE_INPUTS)
_norm_backward = Operator("delta_layer_norm_backward", GATED_NORM_BACKWARD)


class _Inputs(NamedTuple):
    x: torch.Tensor
    a: torch.Tensor
    b: torch.Tensor
    z: torch.Tensor
    conv_weight: torch.Tensor
    conv_bias: torch.Tensor | None
    a_log: torch.Tensor
    dt_bias: torch.Tensor
    gamma: torch.Tensor
    history: torch.Tensor | None

    def key_size(self, options: Options) -> int:
        return int(self.x.shape[2] - math.prod(self.z.shape[2:])) // (2 * options.key_heads)

    def of_sequence(self, piece: Piece, sequence: range) -> "_Inputs":
        """`sequence` is the piece's incoming or outgoing one."""
        x, a, b, z = (y[:, piece.tokens_of(sequence)] for y in self[:4])
        history = None
        if self.history is not None and sequence == piece.incoming:
            history = self.history[: len(x)]
        return self._replace(x=x, a=a, b=b, z=z, history=history)

    def rule(self, options: Options) -> Rule:
        h, g, beta = _rule_inputs.untracked(*self, *options)
        keys = 2, options.key_heads, self.key_size(options)
        qk, v = h.tensor_split([math.prod(keys)], 2)
        q, k = qk.unflatten(2, keys).unbind(2)
        rule_options = delta_rule.Options(
            head_map=options.head_map,
            precision=options.precision,
            algorithm=options.algorithm,
            split_sequence=options.split_sequence,
        )
        return Rule(q, k, v.unflatten(2, self.z.shape[2:]), g, beta, None, rule_options)


@never_compiled
def layer_on_ranks(
    group: Any, x: object, checked: Callable[[], Sequence[Any]], cu_seqlens: object
) -> torch.Tensor:
    """The output of this rank's piece. `checked` is that of `agree`."""
    piece, arguments = agree(group, x, LAYER, checked, cu_seqlens)
    inputs = _Inputs(*arguments[: len(_Inputs._fields)])
    options = Options(*arguments[-len(Options._fields) :])
    # The final states are needed only to take their gradients.
    options = options._replace(return_state=options.save and bool(piece.outgoing))
    key_size = inputs.key_size(options)

    def outgoing() -> Rule:
        return inputs.of_sequence(piece, piece.outgoing).rule(options)

    def recompute(saved: Sequence[Any], grad_output: torch.Tensor) -> tuple[Rule, torch.Tensor]:
        own = _Inputs(*saved[:-1]).of_sequence(piece, piece.incoming)
        o, grad = (y[:, piece.tokens_of(piece.incoming)] for y in (saved[-1], grad_output))
        grad_o = _norm_backward.untracked(o, own.z, own.gamma, grad, options.gate, options.eps)[0]
        return own.rule(options), grad_o

    x, history = ShareHistory.apply(inputs.x, piece, inputs.conv_weight.shape[1] - 1)
    inputs = inputs._replace(x=x, history=history)
    states = initial_states(piece, outgoing, inputs.z, key_size)
    output, _, final_states, o, _ = LAYER.call(*inputs, states, piece.cu_seqlens, *options)
    if not options.save:
        return output
    return JoinBackward.apply(output, final_states, piece, key_size, recompute, *inputs, o)
