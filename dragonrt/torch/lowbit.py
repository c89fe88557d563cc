"""The low-bit products for quantisation-aware training: floats in, straight-through gradients.

A forward operator also returns its operands' codes and scales, and those are all that is saved.
"""

from collections.abc import Sequence
from typing import Any

import torch

from dragonrt.ops.lowbit import gradients, training
from dragonrt.torch.arguments import autocast_type, check_tensors
from dragonrt.torch.operators import Derivative, Operator

_TYPE_NAMES = {getattr(torch, name): name for name in ("float16", "bfloat16", "float32", "float64")}


def lowrank_projection(
    x: torch.Tensor,
    weight: torch.Tensor,
    *,
    weight_format: str = "ternary",
    calibration: str = "max",
    precision: str = "highest",
) -> torch.Tensor:
    """x [B,1 or H,T,E] in int8 times `weight` [H,E,L] in `weight_format`, as [B,H,T,L].

    Both are float tensors, quantised by `dragonrt.lowbit.quantize` with `calibration`: x with a
    scale for each token, and the weight with one. Gradients pass straight through the quantisers,
    with `precision`. The result has x's type, or autocast's.
    """
    return _product(_lowrank, "x", x, weight, weight_format, calibration, precision)


def decoder_tail(
    y: torch.Tensor,
    weight: torch.Tensor,
    *,
    weight_format: str = "ternary",
    calibration: str = "max",
    precision: str = "highest",
) -> torch.Tensor:
    """y [B,H,T,L] times `weight` [H*L,D], as [B,1,T,D]. The rest is as in `lowrank_projection`."""
    return _product(_decoder, "y", y, weight, weight_format, calibration, precision)


def _product(
    operator: Operator,
    name: str,
    x: torch.Tensor,
    weight: torch.Tensor,
    weight_format: str,
    calibration: str,
    precision: str,
) -> torch.Tensor:
    check_tensors({name: x, "weight": weight})
    training.check_options(weight_format, calibration, precision)
    dtype = autocast_type(x)
    if dtype is None or x.dtype == torch.float64:
        dtype = x.dtype
    out_dtype = _TYPE_NAMES.get(dtype, "float32")  # the operator refuses an x of any other type
    return operator.call(x, weight, weight_format, calibration, precision, out_dtype)[0]


def _straight_through(
    name: str, grad_input: gradients.Gradient, grad_weight: gradients.Gradient
) -> Derivative:
    of_input = Operator(f"{name}_grad_input", grad_input)
    of_weight = Operator(f"{name}_grad_weight", grad_weight)

    def remember(ctx: Any, arguments: Sequence[Any], results: Any) -> None:
        ctx.mark_non_differentiable(*results[1:])
        ctx.save_for_backward(*results[1:])
        ctx.precision = training.Options(*arguments[2:]).precision

    def backward(ctx: Any, grad: torch.Tensor, *_: Any) -> tuple[Any, Any]:
        x, x_scale, w, w_scale = ctx.saved_tensors
        wanted, options = ctx.needs_input_grad, gradients.Options(ctx.precision, heads=x.shape[1])
        return (
            of_input.call(grad, w, w_scale, *options) if wanted[0] else None,
            of_weight.call(grad, x, x_scale, *options) if wanted[1] else None,
        )

    return Derivative(remember, backward)


_lowrank = Operator(
    "lowrank_projection",
    training.LOWRANK,
    _straight_through("lowrank", gradients.LOWRANK_INPUT, gradients.LOWRANK_WEIGHT),
)
_decoder = Operator(
    "decoder_tail",
    training.DECODER,
    _straight_through("decoder_tail", gradients.DECODER_INPUT, gradients.DECODER_WEIGHT),
)
