"""`dragonrt.torch.recurrent_attention` and `rwkv8`."""

import torch

from dragonrt.ops.recurrent.attention import ATTENTION, ATTENTION_BACKWARD, AttentionResult
from dragonrt.ops.rwkv8.recurrence import RWKV8, RWKV8_BACKWARD, Rwkv8Result
from dragonrt.runtime import checks
from dragonrt.torch.arguments import autocast_type, cast, check_tensors
from dragonrt.torch.operators import recurrence

_attention = recurrence(
    "recurrent_attention", ATTENTION, ATTENTION_BACKWARD, "grad_context", "grad_rho"
)
_rwkv8 = recurrence("rwkv8", RWKV8, RWKV8_BACKWARD, "grad_context", "grad_rho", "grad_rho_norm")


def recurrent_attention(
    query: torch.Tensor,
    value: torch.Tensor,
    *,
    decay: torch.Tensor | None = None,
    rho: torch.Tensor | None = None,
    precision: str = "highest",
    return_state: bool = True,
) -> AttentionResult:
    """`dragonrt.recurrent_attention` on tensors, differentiable in all. Returns (context, rho).

    query is [B,H,T,L], value [B,1 or H,T,E], decay [H], rho [B,H,L,E] and the context [B,H,T,E].
    Autocast casts the query and the value: to bfloat16, or to float32 where it asks for float16,
    whose range ordinary contexts exceed.
    """
    check_tensors({"query": query, "value": value}, decay=decay, rho=rho)
    checks.one_of("precision", precision, checks.PRECISIONS)
    dtype = autocast_type(query)
    query, value = cast(torch.float32 if dtype == torch.float16 else dtype, query, value)
    return AttentionResult(
        *_attention.call(query, value, decay, rho, precision, bool(return_state))
    )


def rwkv8(
    query: torch.Tensor,
    value: torch.Tensor,
    decay: torch.Tensor,
    *,
    rho: torch.Tensor | None = None,
    rho_norm: torch.Tensor | None = None,
    precision: str = "highest",
    return_state: bool = True,
) -> Rwkv8Result:
    """`dragonrt.rwkv8` on tensors, differentiable in all. Returns (context, rho, rho_norm).

    query is [B,H,T,L], value [B,1 or H,T,E], decay [H,L] or [1,H,L], rho [B,H,L,E], rho_norm
    [B,H,L] and the context [B,H,T,E]. Give both states or neither. Autocast casts the query and
    the value.
    """
    check_tensors({"query": query, "value": value, "decay": decay}, rho=rho, rho_norm=rho_norm)
    checks.one_of("precision", precision, checks.PRECISIONS)
    query, value = cast(autocast_type(query), query, value)
    options = precision, bool(return_state)
    return Rwkv8Result(*_rwkv8.call(query, value, decay, rho, rho_norm, *options))
