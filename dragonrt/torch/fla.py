"""The gated delta rule and KDA with the parameters of fla-core 0.6."""

from typing import Any

import torch

from dragonrt.torch.arguments import check_tensors
from dragonrt.torch.fla_call import Result, run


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
    return run(
        False,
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
    return run(
        False,
        *("token_pipe", v, q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens),
        *(use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first),
        *(None, use_gate_in_kernel, A_log, dt_bias),
        **kwargs,
    )


def chunk_kda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_cpu: torch.Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Result:
    """FLA's function of this name: `chunk_gated_delta_rule` with g [B,T,Hv,K].

    Returns (output, final state or None). With `use_gate_in_kernel`, g holds logits, and the
    keywords `A_log` [Hv] and `dt_bias` [Hv*K] are optional; `lower_bound` then picks the bounded
    gate. `safe_gate` changes nothing, since any g <= 0 is safe here.
    """
    if cp_context is not None or return_intermediate_states:
        kwargs.update(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError("lower_bound: expected a number with safe_gate and use_gate_in_kernel")
    return run(
        True,
        *("auto", q, q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens),
        *(use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first),
        *(lower_bound, use_gate_in_kernel),
        **kwargs,
    )


def fused_recurrent_kda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    A_log: torch.Tensor | None = None,  # noqa: N803
    dt_bias: torch.Tensor | None = None,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """FLA's function of this name, for decoding: a token loop in float32, and differentiable.

    Returns (output, final state or None). g is [B,T,Hv,K], and the gate's options are those of
    `chunk_kda`. The output has v's type.
    """
    return run(
        True,
        *("token_pipe", v, q, k, v, g, beta, scale, initial_state, output_final_state, cu_seqlens),
        *(use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first),
        *(lower_bound, use_gate_in_kernel, A_log, dt_bias),
        **kwargs,
    )
