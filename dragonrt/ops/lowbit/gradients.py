"""The straight-through gradients of the two products: a float gradient times int8 codes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from dragonrt.ops import checks
from dragonrt.ops.host import deliver, working_type
from dragonrt.ops.lowbit import contraction
from dragonrt.ops.lowbit.contraction import Contraction, Method
from dragonrt.ops.lowbit.operands import Quantized, Scale, take_quantized
from dragonrt.ops.lowbit.weights import PreparedWeight, take_decoder_weight, take_lowrank_weight
from dragonrt.ops.matmul.product import MAX_SIZE, SplitProduct
from dragonrt.reference import lowbit as reference
from dragonrt.runtime.arrays import Array, Layout, Shape, Tensor, as_tensor, dense_layout
from dragonrt.runtime.device import Stream, cached_plan
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32

ALGORITHMS = ("auto", "fma", "mma")
# The gradient is always operand a.
LOWRANK_INPUT = Contraction("bhtl", "hel", "bhte", "bh_tel")
LOWRANK_SHARED_INPUT = Contraction("bhtl", "hel", "b_te", "b_htel")
LOWRANK_WEIGHT = Contraction("bhtl", "bhte", "hel", "_hblet")
DECODER_INPUT = Contraction("b_td", "hld", "bhtl", "bh_tld")
DECODER_WEIGHT = Contraction("b_td", "bhtl", "hld", "_hbdlt")


class _Options(NamedTuple):
    precision: str
    algorithm: str
    stream: Stream


def lowrank_grad_input(
    grad: Array,
    w: Quantized | PreparedWeight,
    input_heads: int,
    *,
    precision: str = "highest",
    algorithm: str = "auto",
    stream: Stream = None,
) -> Array:
    """w.scale * sum_l grad w as float32 [B,input_heads,T,E], summed over heads if that is 1.

    grad is [B,H,T,L] and w [H,E,L]. `precision="fast"` rounds a float32 gradient to 16 bits of
    mantissa, with bfloat16's range. `algorithm` is "auto", "fma" or "mma".
    """
    gradient, (codes, scale) = _take_gradient(grad, "B,H,T,L"), take_lowrank_weight(w)
    (batch, _, tokens, _), (heads, size, latent) = gradient.layout.shape, codes.layout.shape
    checks.shape("grad", gradient.layout, "B,H,T,L", (batch, heads, tokens, latent))
    if checks.integer("input_heads", input_heads, 1, MAX_SIZE) not in (1, heads):
        raise ValueError(f"input_heads: expected 1 or {heads}, got {input_heads}")
    axes = LOWRANK_SHARED_INPUT if input_heads == 1 else LOWRANK_INPUT
    on_host = partial(reference.lowrank_grad_input, input_heads=input_heads)
    shape, options = (batch, int(input_heads), tokens, size), _Options(precision, algorithm, stream)
    return _run(axes, gradient, "w", codes, scale, shape, on_host, options)


def lowrank_grad_weight(
    x: Quantized,
    grad: Array,
    *,
    precision: str = "highest",
    algorithm: str = "auto",
    stream: Stream = None,
) -> Array:
    """x.scale * sum_{b,t} x grad as float32 [H,E,L], for x [B,1 or H,T,E] and grad [B,H,T,L]."""
    gradient, (codes, scale) = _take_gradient(grad, "B,H,T,L"), take_quantized("x", x)
    batch, heads, tokens, latent = gradient.layout.shape
    _, own_heads, _, size = checks.rank("x", codes.layout, "B,Hi,T,E")
    checks.shape(
        "x", codes.layout, "B,1 or H,T,E", (batch, 1 if own_heads == 1 else heads, tokens, size)
    )
    shape, options = (heads, size, latent), _Options(precision, algorithm, stream)
    return _run(LOWRANK_WEIGHT, gradient, "x", codes, scale, shape, _grad_weight, options)


def decoder_tail_grad_input(
    grad: Array,
    u: Quantized | PreparedWeight,
    heads: int,
    *,
    precision: str = "highest",
    algorithm: str = "auto",
    stream: Stream = None,
) -> Array:
    """u.scale * sum_d grad u as float32 [B,H,T,L], for grad [B,1,T,D] and u [H*L,D]."""
    gradient, (codes, scale) = _take_gradient(grad, "B,1,T,D"), take_decoder_weight(u, heads)
    (batch, _, tokens, _), (heads, latent, size) = gradient.layout.shape, codes.layout.shape
    checks.shape("grad", gradient.layout, "B,1,T,D", (batch, 1, tokens, size))
    shape, options = (batch, heads, tokens, latent), _Options(precision, algorithm, stream)
    return _run(
        DECODER_INPUT,
        gradient,
        "u",
        codes,
        scale,
        shape,
        reference.decoder_tail_grad_input,
        options,
    )


def decoder_tail_grad_weight(
    y: Quantized,
    grad: Array,
    *,
    precision: str = "highest",
    algorithm: str = "auto",
    stream: Stream = None,
) -> Array:
    """y.scale * sum_{b,t} y grad as float32 [H*L,D], for y [B,H,T,L] and grad [B,1,T,D]."""
    gradient, (codes, scale) = _take_gradient(grad, "B,1,T,D"), take_quantized("y", y)
    batch, heads, tokens, latent = checks.rank("y", codes.layout, "B,H,T,L")
    size = gradient.layout.shape[3]
    checks.shape("grad", gradient.layout, "B,1,T,D", (batch, 1, tokens, size))
    shape, options = (heads, latent, size), _Options(precision, algorithm, stream)
    by_head = _run(DECODER_WEIGHT, gradient, "y", codes, scale, shape, _grad_weight, options)
    return by_head.reshape(heads * latent, size)


def limbs_for(gradient: Layout, precision: str) -> int:
    """The bfloat16 numbers that each element becomes on tensor cores."""
    exact = {BFLOAT16: 1, FLOAT16: 2, FLOAT32: 3}[gradient.dtype]
    return min(exact, 2) if precision == "fast" else exact


def _grad_weight(grad: Array, codes: Array) -> Array:
    """With the gradient first, as `_run` passes it."""
    return reference.grad_weight(codes, grad)


def _take_gradient(grad: Array, axes: str) -> Tensor:
    tensor = as_tensor("grad", grad)
    checks.floating("grad", tensor.layout)
    checks.rank("grad", tensor.layout, axes)
    return tensor


def _run(
    axes: Contraction,
    gradient: Tensor,
    name: str,
    codes: Tensor,
    scale: Scale,
    shape: Shape,
    on_host: Callable[[Array, Array], Array],
    options: _Options,
) -> Array:
    checks.one_of("precision", options.precision, checks.PRECISIONS)
    checks.one_of("algorithm", options.algorithm, ALGORITHMS)
    device = checks.common_device({"grad": gradient.layout, name: codes.layout})
    if device is None:
        sums = on_host(gradient.array.astype(np.float64), codes.array.astype(np.float64))
        with np.errstate(invalid="ignore"):
            sums = sums * scale.on_host()
        return deliver(sums, None, working_type(gradient.layout))
    layout = dense_layout(device, shape, FLOAT32)
    product = _plan(axes, gradient.layout, codes.layout, layout, *options[:2])
    with device.on(options.stream) as handle:
        result = device.empty(layout)
        addresses = gradient.address, codes.address, result.address
        product.enqueue(handle, *addresses, contraction.epilogue(scale))
    return result.array


@cached_plan
def _plan(
    axes: Contraction, a: Layout, b: Layout, c: Layout, precision: str, algorithm: str
) -> SplitProduct:
    assert c.device is not None
    return contraction.plan(
        c.device, axes, (a, b, c), Method(algorithm, "Gradient", limbs_for(a, precision))
    )
