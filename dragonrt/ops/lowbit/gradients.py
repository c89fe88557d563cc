"""The straight-through gradients of the two products: a float gradient times int8 codes."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.lowbit import configs, weights
from dragonrt.ops.lowbit.contraction import Contraction, Method, contract, token_scales
from dragonrt.ops.lowbit.operands import (
    Quantized,
    Scale,
    check_scale,
    codes_and_scale,
    host_scale,
    is_per_token,
    scale_number,
    scale_param,
)
from dragonrt.ops.lowbit.weights import PreparedWeight
from dragonrt.ops.matmul.params import SCALE_TERMS
from dragonrt.ops.matmul.product import MAX_SIZE
from dragonrt.reference import lowbit as reference
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8
from dragonrt.runtime.layout import Array, Layout, Shape, working_type
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.script import Script
from dragonrt.runtime.streams import Stream

ALGORITHMS = ("auto", "fma", "mma")
_EXACT_LIMBS = {BFLOAT16: 1, FLOAT16: 2, FLOAT32: 3}  # the bfloat16 numbers that hold an element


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
    heads = checks.integer("input_heads", input_heads, 1, MAX_SIZE)
    codes, scale, _ = weights.opened("w", w, "lowrank")
    return LOWRANK_INPUT.run((grad, codes, scale), (precision, algorithm, heads), stream)[0]


def lowrank_grad_weight(
    x: Quantized,
    grad: Array,
    *,
    precision: str = "highest",
    algorithm: str = "auto",
    stream: Stream = None,
) -> Array:
    """sum_{b,t} x.scale x grad as float32 [H,E,L], for x [B,1 or H,T,E] and grad [B,H,T,L]."""
    return LOWRANK_WEIGHT.run((grad, *codes_and_scale("x", x)), (precision, algorithm), stream)[0]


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
    heads = checks.integer("heads", heads, 1, MAX_SIZE)
    codes, scale, prepared = weights.opened("u", u, "decoder")
    options = precision, algorithm, heads, prepared
    return DECODER_INPUT.run((grad, codes, scale), options, stream)[0]


def decoder_tail_grad_weight(
    y: Quantized,
    grad: Array,
    *,
    precision: str = "highest",
    algorithm: str = "auto",
    stream: Stream = None,
) -> Array:
    """sum_{b,t} y.scale y grad as float32 [H*L,D], for y [B,H,T,L] and grad [B,1,T,D]."""
    return DECODER_WEIGHT.run((grad, *codes_and_scale("y", y)), (precision, algorithm), stream)[0]


class Arguments(NamedTuple):
    grad: Layout
    codes: Layout
    scale: Scale
    out: Layout


class Options(NamedTuple):
    precision: str = "highest"
    algorithm: str = "auto"
    heads: int = 1  # of the product's input, for that input's gradient
    prepared: bool = False


class Gradient(Operation[Arguments, Options]):
    arguments, options = Arguments, Options
    results = ("out",)
    number_checks = {"scale": scale_number}
    of_weight = False  # the codes are then an activation's

    @abstractmethod
    def shape(self, x: Arguments, options: Options) -> Shape:
        """The result's."""

    @abstractmethod
    def check_shapes(self, x: Arguments, options: Options) -> None: ...

    @abstractmethod
    def operands(self, x: Arguments, options: Options) -> tuple[Contraction, Layout, Layout]:
        """The axes, in which the gradient is operand a, and the codes and the result to match."""

    @abstractmethod
    def sums(self, grad: Array, codes: Array, options: Options) -> Array:
        """On the host."""

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result]:
        return [Result("...", self.shape(x, options), working_type(x.grad))]

    def check(self, x: Arguments, options: Options) -> None:
        checks.one_of("precision", options.precision, checks.PRECISIONS)
        checks.one_of("algorithm", options.algorithm, ALGORITHMS)
        checks.floating(x.grad)
        checks.dtype(x.codes, INT8)
        self.check_shapes(x, options)
        check_scale(x.scale, x.codes if self.of_weight else None)

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        axes, codes, out = self.operands(x, options)
        limbs = min(_EXACT_LIMBS[x.grad.dtype], 2 if options.precision == "fast" else 3)
        if is_per_token(x.scale):
            # The sum runs over the tokens, so their scales go into the gradient. One limb would
            # round that product to 8 bits.
            method = Method(options.algorithm, SCALE_TERMS, max(limbs, 2))
            epilogue = SCALE_TERMS(term_scales=token_scales(x.scale))
        else:
            method = Method(options.algorithm, configs.GRADIENT, limbs)
            epilogue = configs.GRADIENT(first=scale_param(x.scale), second=None, threshold=None)
        contract(script, axes, (x.grad, codes, out), method, epilogue)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        grad, codes = x.grad.astype(np.float64), x.codes.astype(np.float64)
        scale = host_scale(x.scale)
        with np.errstate(invalid="ignore"):
            if scale.ndim:
                return [self.sums(grad * scale, codes, options)]
            return [self.sums(grad, codes, options) * scale]


class _LowrankInput(Gradient):
    def shape(self, x: Arguments, options: Options) -> Shape:
        batch, _, tokens, _ = checks.rank(x.grad, "B,H,T,L")
        return batch, options.heads, tokens, checks.rank(x.codes, "H,E,L")[1]

    def check_shapes(self, x: Arguments, options: Options) -> None:
        (batch, _, tokens, _), (heads, _, latent) = x.grad.shape, x.codes.shape
        checks.shape(x.grad, "B,H,T,L", (batch, heads, tokens, latent))
        if options.heads not in (1, heads):
            raise ValueError(f"input_heads: expected 1 or {heads}, got {options.heads}")

    def operands(self, x: Arguments, options: Options) -> tuple[Contraction, Layout, Layout]:
        if options.heads == 1:
            return Contraction("bhtl", "hel", "b_te", "b_htel"), x.codes, x.out
        return Contraction("bhtl", "hel", "bhte", "bh_tel"), x.codes, x.out

    def sums(self, grad: Array, codes: Array, options: Options) -> Array:
        return reference.lowrank_grad_input(grad, codes, options.heads)


class _LowrankWeight(Gradient):
    of_weight = True

    def shape(self, x: Arguments, options: Options) -> Shape:
        _, heads, _, latent = checks.rank(x.grad, "B,H,T,L")
        return heads, checks.rank(x.codes, "B,Hi,T,E")[3], latent

    def check_shapes(self, x: Arguments, options: Options) -> None:
        (batch, heads, tokens, _), (_, own_heads, _, size) = x.grad.shape, x.codes.shape
        checks.shape(x.codes, "B,1 or H,T,E", (batch, 1 if own_heads == 1 else heads, tokens, size))

    def operands(self, x: Arguments, options: Options) -> tuple[Contraction, Layout, Layout]:
        return Contraction("bhtl", "bhte", "hel", "_hblet"), x.codes, x.out

    def sums(self, grad: Array, codes: Array, options: Options) -> Array:
        return reference.grad_weight(codes, grad)


class _DecoderInput(Gradient):
    def shape(self, x: Arguments, options: Options) -> Shape:
        batch, _, tokens, _ = checks.rank(x.grad, "B,1,T,D")
        heads, latent, _ = weights.weight_shape(x.codes, options.heads, options.prepared)
        return batch, heads, tokens, latent

    def check_shapes(self, x: Arguments, options: Options) -> None:
        weights.check_weight(x.codes, options.heads, options.prepared)
        batch, _, tokens, _ = x.grad.shape
        checks.shape(x.grad, "B,1,T,D", (batch, 1, tokens, x.codes.shape[-1]))

    def operands(self, x: Arguments, options: Options) -> tuple[Contraction, Layout, Layout]:
        codes = weights.by_head(x.codes, options.heads)
        return Contraction("b_td", "hld", "bhtl", "bh_tld"), codes, x.out

    def sums(self, grad: Array, codes: Array, options: Options) -> Array:
        return reference.decoder_tail_grad_input(grad, weights.host_by_head(codes, options.heads))


class _DecoderWeight(Gradient):
    of_weight = True

    def shape(self, x: Arguments, options: Options) -> Shape:
        size = checks.rank(x.grad, "B,1,T,D")[3]
        _, heads, _, latent = checks.rank(x.codes, "B,H,T,L")
        return heads * latent, size

    def check_shapes(self, x: Arguments, options: Options) -> None:
        batch, _, tokens, _ = x.codes.shape
        checks.shape(x.grad, "B,1,T,D", (batch, 1, tokens, x.grad.shape[3]))

    def operands(self, x: Arguments, options: Options) -> tuple[Contraction, Layout, Layout]:
        (_, heads, _, latent), (by_row, by_column) = x.codes.shape, x.out.strides
        out = x.out.view((heads, latent, x.out.shape[1]), (latent * by_row, by_row, by_column))
        return Contraction("b_td", "bhtl", "hld", "_hbdlt"), x.codes, out

    def sums(self, grad: Array, codes: Array, options: Options) -> Array:
        return reference.grad_weight(codes, grad)


LOWRANK_INPUT = _LowrankInput(codes="w.codes", scale="w.scale")
LOWRANK_WEIGHT = _LowrankWeight(codes="x.codes", scale="x.scale")
DECODER_INPUT = _DecoderInput(codes="u.codes", scale="u.scale")
DECODER_WEIGHT = _DecoderWeight(codes="y.codes", scale="y.scale")
