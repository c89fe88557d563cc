"""The convolution and the gated norm around the delta rule, with the parameters of fla-core 0.6."""

from typing import Any

import torch
from torch.nn.functional import silu

from dragonrt.ops.gdn.layer.convolution import CONVOLUTION, CONVOLUTION_BACKWARD
from dragonrt.ops.gdn.layer.gated_norm import GATED_NORM, GATED_NORM_BACKWARD
from dragonrt.ops.gdn.stages.norm import MAX_ROW_SIZE
from dragonrt.torch.arguments import check_others, check_tensors, offsets_tensor
from dragonrt.torch.operators import recurrence

_convolution = recurrence("causal_conv1d", CONVOLUTION, CONVOLUTION_BACKWARD, "grad_output")
_gated_norm = recurrence("rms_norm_gated", GATED_NORM, GATED_NORM_BACKWARD, "grad_output")

# Options that would change the result, and what to do in their place.
_REFUSED = {
    "cp_context": "pass a group to dragonrt.torch.DeltaLayer.forward",
    "seq_idx": "pass the sequences' offsets as cu_seqlens",
}


def causal_conv1d(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_cpu: torch.Tensor | None = None,
    chunk_indices: torch.Tensor | None = None,
    cp_context: object = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """FLA's function of this name. Returns (activation(conv(x) + bias) + residual, state or None).

    x, `residual` and the output are [B,T,C], `weight` [C,W] and `bias` [C]. The states are [N,C,W]:
    the last W inputs of each sequence, oldest first. `cp_context` and `seq_idx` raise
    NotImplementedError.
    """
    optional = {"bias": bias, "residual": residual, "initial_state": initial_state}
    check_tensors({"x": x, "weight": weight}, **optional)
    assert weight is not None
    _check_choice("activation", activation, None, "silu", "swish")
    _check_choice("backend", backend, "triton", "cuda", "mix")
    check_others({"cp_context": cp_context, **kwargs}, "the convolution", _REFUSED)
    _check_shape("residual", residual, "B,T,C", *x.shape)
    offsets, history = offsets_tensor(cu_seqlens), None
    if initial_state is not None and x.ndim == 3 and weight.ndim == 2:
        count = x.shape[0] if offsets is None else offsets.numel() - 1
        _check_shape("initial_state", initial_state, "N,C,W", count, x.shape[2], weight.shape[1])
        history = initial_state[..., 1:]  # no tap reaches the oldest input
    output = _convolution.call(x, weight, bias, history, offsets, activation is not None)
    if residual is not None:
        output = (output + residual).to(x.dtype)
    if not output_final_state:
        return output, None
    return output, _last_inputs(x, initial_state, offsets, weight.shape[1])


def _last_inputs(
    x: torch.Tensor, before: torch.Tensor | None, offsets: torch.Tensor | None, taps: int
) -> torch.Tensor:
    batch, tokens, channels = x.shape
    count = batch if offsets is None else offsets.shape[0] - 1
    before = x.new_zeros(count, channels, taps) if before is None else before.to(x.dtype)
    if offsets is None or tokens == 0:
        last = x[:, -taps:].mT.expand(count, -1, -1)
        return torch.cat([before[..., last.shape[2] :], last], 2)
    # Offsets count as their running maximum within the tokens, as they do in the kernels.
    offsets = offsets.to(x.device, torch.int64).clamp(0, tokens).cummax(0).values[:, None]
    # Each column's place among the W inputs before its sequence, followed by the sequence.
    places = offsets[1:] - offsets[:-1] + torch.arange(taps, device=x.device)
    own = x[0, (offsets[:-1] + places - taps).clamp(min=0)].mT
    earlier = before.gather(2, places.clamp(max=taps - 1)[:, None].expand_as(before))
    return torch.where(places[:, None] < taps, earlier, own).contiguous()


def rms_norm_gated(
    x: torch.Tensor,
    g: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    activation: str = "swish",
    residual: torch.Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """FLA's function of this name: (s rsqrt(mean(s^2) + eps) weight + bias) activation(g).

    s is x + residual. x, g, `residual` and the output are [...,D]; `weight` and `bias` are [D] or
    None. With `prenorm` it returns (output, s), s in the type of `residual`, or without one in x's,
    or in float32 with `residual_in_fp32`.
    """
    check_tensors({"x": x, "g": g}, weight=weight, bias=bias, residual=residual)
    _check_choice("activation", activation, "swish", "silu", "sigmoid")
    if not x.is_floating_point():
        raise TypeError(f"x: expected a float type, got {x.dtype}")
    if x.ndim == 0:
        raise ValueError("x: expected shape [...,D], got []")
    if not eps >= 0:
        raise ValueError(f"eps: expected a number of at least 0, got {eps}")
    size, wide = x.shape[-1], torch.promote_types(x.dtype, torch.float32)
    if g.shape[-1:] == (size,) and g.numel() == x.numel() and g.shape != x.shape:
        g = g.reshape(x.shape)  # FLA takes the rows of both in order
    _check_shape("g", g, "...,D", *x.shape)
    _check_shape("residual", residual, "...,D", *x.shape)
    _check_shape("weight", weight, "D", size)
    _check_shape("bias", bias, "D", size)

    summed = x if residual is None else x.to(wide) + residual.to(wide)
    weight = x.new_ones(size) if weight is None else weight
    gate = "sigmoid" if activation == "sigmoid" else "silu"
    if bias is None and 1 <= size <= MAX_ROW_SIZE:
        output = _gated_norm.call(_as_heads(summed), _as_heads(g), weight, gate, eps).view(x.shape)
    else:
        rows, g = summed.to(wide), g.to(wide)
        rows = rows * (rows.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
        output = (rows if bias is None else rows + bias) * (
            silu(g) if gate == "silu" else g.sigmoid()
        )
    if not prenorm:
        return output.to(x.dtype)
    kept = residual.dtype if residual is not None else wide if residual_in_fp32 else x.dtype
    return output.to(x.dtype), summed.to(kept)


def _as_heads(x: torch.Tensor) -> torch.Tensor:
    """As [B,T,H,D]. Up to four axes, that is a view whatever the strides."""
    if x.ndim >= 4:
        return x.flatten(0, -4)
    return x[(None,) * (3 - x.ndim)].unsqueeze(2)


def _check_choice(name: str, value: object, *choices: str | None) -> None:
    if value not in choices:
        raise ValueError(f"{name}: expected one of {', '.join(map(repr, choices))}, got {value!r}")


def _check_shape(name: str, x: torch.Tensor | None, axes: str, *shape: int) -> None:
    if x is not None and x.shape != shape:
        raise ValueError(f"{name}: expected shape [{axes}] = {list(shape)}, got {list(x.shape)}")
