"""`dragonrt.torch.BDHLayer`."""

from collections.abc import Sequence

import torch

from dragonrt.ops.bdh.backward import BDH_BACKWARD
from dragonrt.ops.bdh.forward import BDH_FORWARD
from dragonrt.ops.bdh.layer import WEIGHTS, BDHResult
from dragonrt.ops.bdh.problem import (
    check_weights,
    checked_dropout,
    checked_position,
    checked_seed,
    checked_theta,
)
from dragonrt.torch.arguments import (
    autocast_type,
    cast,
    check_tensors,
    index_tensor,
    wants_gradients,
)
from dragonrt.torch.operators import recurrence

_forward = recurrence("bdh_layer", BDH_FORWARD, BDH_BACKWARD, "grad_output", "grad_rho")


class BDHLayer:
    """`dragonrt.BDHLayer` on tensors, with encoder and encoder_v [H,D,N], and decoder [H*N,D].

    It is no `torch.nn.Module`, and owns no parameter. Making one is cheap.
    """

    def __init__(
        self,
        encoder: torch.Tensor,
        encoder_v: torch.Tensor,
        decoder: torch.Tensor,
        *,
        theta: float = 65536.0,
    ) -> None:
        self.weights, self._theta = (encoder, encoder_v, decoder), checked_theta(theta)
        check_tensors(dict(zip(WEIGHTS, self.weights, strict=True)))
        check_weights(*[tuple(weight.shape) for weight in self.weights])

    def forward(
        self,
        x: torch.Tensor,
        *,
        rho: torch.Tensor | None = None,
        position: torch.Tensor | Sequence[int] | int | None = None,
        dropout: float = 0.0,
        seed: torch.Tensor | int | None = None,
        return_state: bool = True,
    ) -> BDHResult:
        """From x [B,T,D] and rho [B,H,N,D] to (output, rho), differentiable in all and the weights.

        Autocast casts x. Without a `seed`, a dropout draws one from PyTorch's generator.
        """
        check_tensors({"x": x}, rho=rho)
        (x,), dropout = cast(autocast_type(x), x), checked_dropout(dropout)
        if isinstance(position, (list, tuple, range)):
            position = index_tensor("position", position)
        elif position is not None and not isinstance(position, torch.Tensor):
            position = x.new_full((), checked_position("position", position), dtype=torch.int64)
        if seed is None:
            seed = torch.randint(2**62, (), device=x.device) if dropout else None
        elif not isinstance(seed, torch.Tensor):
            signed = (checked_seed("seed", seed) + 2**63) % 2**64 - 2**63
            seed = x.new_full((), signed, dtype=torch.int64)
        tensors = x, *self.weights, rho
        options = self._theta, dropout, bool(return_state), wants_gradients(*tensors)
        return BDHResult(*_forward.call(*tensors, position, seed, *options)[:2])
