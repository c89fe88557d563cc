"""The state that enters a piece, and the gradient of the state that leaves it.

A piece turns its incoming state S into A S + B. It turns the gradient G of its outgoing state into
A^T G + D, where D is what its own outputs add. So both passes gather every rank's two matrices, and
chain those of the ranks that share the sequence. No other sequence's are touched, NaN or not.

    B    the final state from zeros
    A    the final state from the identity, with v = 0
    D    the sum over the tokens of that call's output, which is do/dS, (x) the gradient of o
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.autograd.function import once_differentiable

from dragonrt.ops.gdn.delta_rule import Options
from dragonrt.ops.gdn.transitions import CHAIN, OUTER_SUM
from dragonrt.torch.gdn_operators import RULE
from dragonrt.torch.operators import Operator
from dragonrt.torch.ranks.piece import Piece

_chain, _outer_sum = Operator("chain_transitions", CHAIN), Operator("outer_sum", OUTER_SUM)


class Rule(NamedTuple):
    """The delta rule on some tokens of one sequence in each row, with the states as "kv"."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    g: torch.Tensor
    beta: torch.Tensor
    scale: float | None
    options: Options

    def from_zeros(self) -> torch.Tensor:
        return self._run(self.v, None)[1]

    def from_identity(self) -> tuple[torch.Tensor, torch.Tensor]:
        """do/dS at the default scale, which keeps it within q's range, and A."""
        (batch, tokens, heads, _), size = self.v.shape, self.q.shape[3]
        identity = torch.eye(size, dtype=_state_type(self.q), device=self.q.device)
        # Rows that overlap stay in L2. The kernels would copy a broadcast row to full size.
        zeros = self.v.new_zeros(batch + tokens + heads, size)
        v = zeros.as_strided((batch, tokens, heads, size), (size, size, size, 1))
        return self._run(v, identity.repeat(batch, heads, 1, 1))

    def _run(
        self, v: torch.Tensor, state: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        arguments = self.q, self.k, v, self.g, self.beta, state, None, None
        output, state = RULE.untracked(*arguments, *self.options._replace(return_state=True))
        return output, state


# From the saved tensors and the output's gradient to the rule on `piece.incoming`, and the gradient
# of its o.
Recompute: TypeAlias = Callable[[Sequence[Any], torch.Tensor], tuple[Rule, torch.Tensor]]


def initial_states(
    piece: Piece, outgoing: Callable[[], Rule], v: torch.Tensor, key_size: int
) -> torch.Tensor | None:
    """Of the piece's sequences; None for zeros. `v` [B,T,Hv,V] gives only its sizes and type."""
    own = _no_transition(v, key_size)
    if piece.outgoing:
        rule = outgoing()
        own[..., key_size:] = rule.from_zeros()
        if piece.passes_on:
            own[..., :key_size] = rule.from_identity()[1]
    transitions = piece.group.gather(own)
    if not piece.incoming:
        return None
    return piece.for_sequences(_chained(transitions, piece.earlier_ranks, reverse=False))


class JoinBackward(torch.autograd.Function):  # type: ignore[misc]
    """Passes the output on. Its backward pass adds the final states' gradients, from later ranks.

    Every rank takes the same steps in the same order, whatever it needs of them. That includes
    reading the saved tensors, which under checkpointing repeats the forward pass's exchanges.
    """

    @staticmethod
    def forward(
        ctx: Any,
        output: torch.Tensor,
        final_states: torch.Tensor | None,
        piece: Piece,
        key_size: int,
        recompute: Recompute,
        *saved: torch.Tensor | None,
    ) -> torch.Tensor:
        ctx.piece, ctx.key_size, ctx.recompute = piece, key_size, recompute
        ctx.save_for_backward(*saved)
        return output.detach()  # the same tensor would become a view that may not be modified

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved, piece, size = ctx.saved_tensors, ctx.piece, ctx.key_size
        own = _no_transition(grad_output, size)
        if piece.incoming:
            rule, grad_o = ctx.recompute(saved, grad_output)
            o_by_state, linear = rule.from_identity()
            factor = 1 if rule.scale is None else rule.scale * size**0.5
            own[..., :size] = linear.mT
            if grad_o.numel():
                own[..., size:] = factor * _outer_sum.untracked(o_by_state, grad_o)
        transitions, grad_states = piece.group.gather(own), None
        if piece.outgoing:
            gradient = _chained(transitions, piece.later_ranks, reverse=True)
            grad_states = piece.for_sequences(gradient, last=True)
        return grad_output, grad_states, *[None] * (3 + len(saved))


def _state_type(x: torch.Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _no_transition(v: torch.Tensor, key_size: int) -> torch.Tensor:
    """Zeros for A, and beside it B."""
    batch, _, heads, value_size = v.shape
    return v.new_zeros(batch, heads, key_size, key_size + value_size, dtype=_state_type(v))


def _chained(transitions: torch.Tensor, ranks: range, reverse: bool) -> torch.Tensor:
    chosen = transitions[ranks.start : ranks.stop]
    _chain.untracked(chosen, reverse)
    return chosen[0 if reverse else -1, ..., chosen.shape[3] :]
