"""Turns the arguments of FLA's delta-rule functions into a call of the operator."""

import math
import warnings
from typing import Any, TypeAlias

import torch
from torch.nn.functional import softplus

from dragonrt.runtime import checks
from dragonrt.torch.arguments import check_others, check_tensors, offsets_tensor, promoted
from dragonrt.torch.gdn_operators import RULE

Result: TypeAlias = tuple[torch.Tensor, torch.Tensor | None]

_HALVES = torch.float16, torch.bfloat16
# In FLA's words, by which programs filter the warning.
_RENAMED = "`transpose_state_layout` is deprecated and renamed to `state_v_first`."

# Options that would change the result, and what to do in their place.
_REFUSED = {
    "cp_context": "pass a group to dragonrt.torch.gated_delta_rule",
    "return_intermediate_states": "call it on pieces of the sequence",
    "head_first": "transpose the inputs to [B,T,H,...]",
    "gk": "fused_recurrent_kda takes a decay for each key channel",
    "gv": "decays are by head or by key channel",
    "out": "copy the output",
    "inplace_final_state": "dragonrt.gated_delta_rule_step updates a state in place",
    "ssm_state_indices": "dragonrt.gated_delta_rule_step works on a pool of states",
    "num_accepted_tokens": "dragonrt.gated_delta_rule_step works on a pool of states",
}
# Options that steer FLA's kernels and leave its result as it is.
_HINTS = (
    "chunk_size",
    "cu_seqlens_cpu",
    "chunk_indices",
    "disable_recompute",
    "use_graph",
    "max_num_seqs",
)


def run(
    by_channel: bool,
    algorithm: str,
    like_output: torch.Tensor,  # the argument whose type the output has
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None,
    initial_state: torch.Tensor | None,
    output_final_state: bool,
    cu_seqlens: torch.Tensor | None,
    normalize_qk: bool,
    beta_is_logit: bool,
    allow_neg_eigval: bool,
    state_v_first: bool,
    lower_bound: float | None = None,
    /,
    use_gate_in_kernel: bool = False,
    A_log: torch.Tensor | None = None,  # noqa: N803
    dt_bias: torch.Tensor | None = None,
    transpose_state_layout: bool | None = None,  # the former name of state_v_first
    **others: Any,
) -> Result:
    """Calls the operator itself, which autocast leaves alone: FLA casts nothing either.

    A decoding step takes less time on the card than here, so the usual call skips every helper
    that it can.
    """
    if others:
        check_others(others, "the gated delta rule", _REFUSED, _HINTS, stacklevel=4)
    check_tensors({"q": q, "k": k, "v": v, "g": g, "beta": beta}, initial_state=initial_state)
    if transpose_state_layout is not None:
        if state_v_first:
            raise ValueError("transpose_state_layout: expected it or state_v_first, got both")
        if not torch.compiler.is_compiling():
            warnings.warn(_RENAMED, DeprecationWarning, stacklevel=3)
    if allow_neg_eigval and not beta_is_logit:
        raise ValueError("allow_neg_eigval: expected use_beta_sigmoid_in_kernel=True beside it")
    if g.ndim != 3 + by_channel:
        axes, other = ("B,T,Hv,K", "gated_delta_rule") if by_channel else ("B,T,Hv", "kda")
        raise ValueError(
            f"g: expected shape [{axes}], got {list(g.shape)}. The functions named *_{other} take "
            "the other kind of decay"
        )
    if use_gate_in_kernel:
        g = _log_decay(g, A_log, dt_bias, lower_bound)
    if beta_is_logit:
        beta = beta.to(_summed_type(beta)).sigmoid()
        beta = 2 * beta if allow_neg_eigval else beta
    if initial_state is not None and initial_state.dtype in _HALVES:
        initial_state = initial_state.float()
    if cu_seqlens is not None:
        cu_seqlens = offsets_tensor(cu_seqlens)
    if scale is not None and not torch.compiler.is_compiling():  # where it may be a symbol
        scale = checks.finite_number("scale", scale)
    mixed = not q.dtype == k.dtype == v.dtype
    if mixed:
        q, k, v = promoted(q, k, v)
    layout = "vk" if state_v_first or transpose_state_layout else "kv"
    output, state = RULE.call(
        *(q, k, v, g, beta, initial_state, cu_seqlens, scale, "grouped", layout, "highest"),
        *(algorithm, bool(normalize_qk), False, bool(output_final_state)),
    )
    return output.to(like_output.dtype) if mixed else output, state


def _log_decay(
    logits: torch.Tensor,
    a_log: torch.Tensor | None,
    dt_bias: torch.Tensor | None,
    lower_bound: float | None,
) -> torch.Tensor:
    """With a decay by channel, A_log may be missing, and only the weights' sizes matter."""
    heads, gates = logits.shape[2], logits.shape[2:]
    by_channel, dtype = len(gates) == 2, _summed_type(logits)
    check_tensors({} if by_channel else {"A_log": a_log}, A_log=a_log, dt_bias=dt_bias)
    bias_axes = "Hv*K" if by_channel else "Hv"
    expected = ("A_log", a_log, "Hv", heads), ("dt_bias", dt_bias, bias_axes, math.prod(gates))
    for name, x, axes, size in expected:
        if x is not None and (x.numel() != size or (x.ndim != 1 and not by_channel)):
            raise ValueError(f"{name}: expected shape [{axes}] = [{size}], got {list(x.shape)}")
    logits = logits.to(dtype) if dt_bias is None else logits.to(dtype) + dt_bias.reshape(gates)
    rate = 1.0 if a_log is None else a_log.to(dtype).exp().reshape(heads, *[1] * by_channel)
    if lower_bound is None:
        return -rate * softplus(logits)
    if not lower_bound <= 0:
        raise ValueError(f"lower_bound: expected None or a number of at most 0, got {lower_bound}")
    return lower_bound * (rate * logits).sigmoid()


def _summed_type(x: torch.Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32
