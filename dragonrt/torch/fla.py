"""The gated delta rule with the parameters of fla-core 0.6."""

import warnings
from typing import Any, TypeAlias

import torch
from torch.nn.functional import softplus

from dragonrt.runtime import checks
from dragonrt.torch.arguments import check_others, check_tensors, offsets_tensor, promoted
from dragonrt.torch.gdn import OPERATOR

Result: TypeAlias = tuple[torch.Tensor, torch.Tensor | None]

_HALVES = torch.float16, torch.bfloat16
# In FLA's words, by which programs filter the warning.
_RENAMED = "`transpose_state_layout` is deprecated and renamed to `state_v_first`."

# Options that would change the result, and what to do in their place.
_REFUSED = {
    "cp_context": "hand the state from rank to rank, as docs/pytorch.md shows",
    "return_intermediate_states": "call it on pieces of the sequence",
    "head_first": "transpose the inputs to [B,T,H,...]",
    "gk": "decays are one to a head, in g",
    "gv": "decays are one to a head, in g",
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


def chunk_gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_cpu: torch.Tensor | None = None,
    chunk_indices: torch.Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Result:
    """FLA's function of this name, for training and prefill. Returns (output, final state or None).

    q, k are [B,T,Hk,K], v and the output [B,T,Hv,V], and g, beta [B,T,Hv]. The states are
    [N,Hv,K,V], or [N,Hv,V,K] with `state_v_first`. `use_gate_in_kernel`, `A_log` [Hv] and `dt_bias`
    [Hv] are keywords, as in FLA. `cp_context` and `return_intermediate_states` raise
    NotImplementedError. q, k and v may differ in type; the output has q's, also under autocast.
    """
    if cp_context is not None or return_intermediate_states:
        kwargs.update(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    return _run(
        *("auto", q, q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens),
        *(use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first),
        **kwargs,
    )


def fused_recurrent_gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor | None = None,
    gk: torch.Tensor | None = None,
    gv: torch.Tensor | None = None,
    beta: torch.Tensor | None = None,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: torch.Tensor | None = None,  # noqa: N803
    dt_bias: torch.Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """FLA's function of this name, for decoding: a token loop in float32, and differentiable.

    Returns (output [B,T,Hv,V], final state or None). Shapes are those of `chunk_gated_delta_rule`.
    Without g there is no decay, and beta is 1 by default. `gk` and `gv` raise NotImplementedError.
    q, k and v may differ in type; the output has v's, also under autocast.
    """
    if gk is not None or gv is not None:
        kwargs.update(gk=gk, gv=gv)
    if g is None or beta is None:
        check_tensors({"v": v})
    if g is None and not use_gate_in_kernel:
        g = v.new_zeros(v.shape[:3])
    if beta is None:
        beta = v.new_ones(v.shape[:3])
    # On one token this kernel is about as fast as gated_delta_rule_step, which would need a copy
    # of the state to work on.
    return _run(
        *("token_pipe", v, q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens),
        *(use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first),
        *(use_gate_in_kernel, A_log, dt_bias),
        **kwargs,
    )


def _run(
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
    if use_gate_in_kernel:
        g = _log_decay(g, A_log, dt_bias)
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
    output, state = OPERATOR.call(
        *(q, k, v, g, beta, initial_state, cu_seqlens, scale, "grouped", layout, "highest"),
        *(algorithm, bool(normalize_qk), False, bool(output_final_state)),
    )
    return output.to(like_output.dtype) if mixed else output, state


def _log_decay(
    logits: torch.Tensor, a_log: torch.Tensor, dt_bias: torch.Tensor | None
) -> torch.Tensor:
    check_tensors({"A_log": a_log}, dt_bias=dt_bias)
    for name, x in (("A_log", a_log), ("dt_bias", dt_bias)):
        if x is not None and x.shape != logits.shape[-1:]:
            raise ValueError(
                f"{name}: expected shape [Hv] = {list(logits.shape[-1:])}, got {list(x.shape)}"
            )
    dtype = _summed_type(logits)
    logits = logits.to(dtype) if dt_bias is None else logits.to(dtype) + dt_bias
    return -a_log.to(dtype).exp() * softplus(logits)


def _summed_type(x: torch.Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32
