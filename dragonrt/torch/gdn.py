"""`dragonrt.torch.gated_delta_rule`."""

from collections.abc import Sequence
from typing import Any

import torch

from dragonrt.ops.gdn import validate
from dragonrt.ops.gdn.delta_rule import DeltaRuleResult
from dragonrt.runtime import checks
from dragonrt.torch.arguments import autocast_type, cast, check_tensors, offsets_tensor
from dragonrt.torch.gdn_operators import RULE
from dragonrt.torch.ranks.rule import rule_on_ranks


def gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    *,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | Sequence[int] | None = None,
    normalize_qk: bool = False,
    head_map: str = "grouped",
    state_layout: str = "kv",
    precision: str = "highest",
    algorithm: str = "auto",
    split_sequence: bool = False,
    return_state: bool = True,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> DeltaRuleResult:
    """`dragonrt.gated_delta_rule` on tensors. Returns (output, final state).

    q, k are [B,T,Hk,K], v and the output [B,T,Hv,V], g, beta [B,T,Hv] and the states [N,Hv,K,V].
    For a decay by channel, g is [B,T,Hv,K].

    It is differentiable in q, k, v, g, beta and `initial_state`, through both results. Autocast
    casts q, k and v; gates and states keep their types.

    With a `group`, rank r passes the r-th consecutive piece of the tokens, and `cu_seqlens` has the
    offsets in the whole. There is then no initial state, and the final one is None.
    """

    def checked(cu_seqlens: object = None) -> tuple[Any, ...]:
        check_tensors({"q": q, "k": k, "v": v, "g": g, "beta": beta}, initial_state=initial_state)
        validate.options(head_map, precision, algorithm, state_layout)
        number = scale
        if scale is not None and not torch.compiler.is_compiling():  # where it may be a symbol
            number = checks.finite_number("scale", scale)
        return (
            *cast(autocast_type(q), q, k, v),
            *(g, beta, initial_state, offsets_tensor(cu_seqlens), number),
            *(head_map, state_layout, precision, algorithm),
            *(bool(normalize_qk), bool(split_sequence), bool(return_state)),
        )

    if group is not None:
        return DeltaRuleResult(rule_on_ranks(group, q, checked, cu_seqlens), None)
    return DeltaRuleResult(*RULE.call(*checked(cu_seqlens)))
