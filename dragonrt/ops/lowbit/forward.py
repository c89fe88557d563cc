"""The two forward products, on codes and on packed words."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops.lowbit import configs, weights
from dragonrt.ops.lowbit.contraction import (
    LONGEST_INTEGER_SUM,
    Contraction,
    Method,
    contract,
    token_scales,
)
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
from dragonrt.ops.matmul.product import MAX_SIZE
from dragonrt.reference import lowbit as reference
from dragonrt.runtime import checks
from dragonrt.runtime.declaration import Result
from dragonrt.runtime.dtypes import FLOAT32, GPU_FLOATS, HOST_FLOATS, INT8, INT32, DType
from dragonrt.runtime.layout import Array, Layout, Scalar, Shape
from dragonrt.runtime.operation import Operation
from dragonrt.runtime.params import Packed, Struct
from dragonrt.runtime.script import Script
from dragonrt.runtime.streams import Stream

ALGORITHMS = ("auto", "dp4a", "mma")
_LOWRANK_AXES = Contraction("bhte", "hel", "bhtl", "bh_tle")
_DECODER_AXES = Contraction("bhtl", "hld", "b_td", "b_htdl")


def lowrank_projection(
    x: Quantized,
    w: Quantized | PreparedWeight,
    *,
    relu_threshold: float | None = None,
    algorithm: str = "auto",
    out: Array = None,
    out_dtype: Any = None,
    stream: Stream = None,
) -> Array:
    """(float32(sum_e x w) * x.scale) * w.scale as [B,H,T,L], the sum exact.

    x is [B,1 or H,T,E] and w [H,E,L]. `relu_threshold` gives max(result - threshold, 0).
    x may have a scale for each token. `algorithm` is "auto", "dp4a" or "mma"; all give the same
    bits. The result is float32 unless `out` or `out_dtype` says otherwise.
    """
    checks.one_of("algorithm", algorithm, ALGORITHMS)
    codes, scale, _ = weights.opened("w", w, "lowrank")
    arguments = *codes_and_scale("x", x), codes, scale, relu_threshold, out
    return LOWRANK.run(arguments, (algorithm, _out_dtype(out_dtype)), stream)[0]


def decoder_tail(
    y: Quantized,
    u: Quantized | PreparedWeight,
    *,
    algorithm: str = "auto",
    out: Array = None,
    out_dtype: Any = None,
    stream: Stream = None,
) -> Array:
    """(float32(sum_h sum_l y u) * y.scale) * u.scale as [B,1,T,D], the sum exact.

    y is [B,H,T,L] and u [H*L,D]. The keywords are those of `lowrank_projection`.
    """
    checks.one_of("algorithm", algorithm, ALGORITHMS)
    codes, scale, prepared = weights.opened("u", u, "decoder")
    arguments = *codes_and_scale("y", y), codes, scale, None, out
    return DECODER.run(arguments, (algorithm, _out_dtype(out_dtype), prepared), stream)[0]


def lowrank_dp4a(
    x_words: Array, w_words: Array, sa: Any, sw: Any, *, out: Array = None, stream: Stream = None
) -> Array:
    """`lowrank_projection` with a thread for each output, as a baseline.

    The words are `pack_i8x4` along E: [B,1 or H,T,ceil(E/4)] and [H,ceil(E/4),L]. `sa` and `sw`
    are their scales, and the result is float32 [B,H,T,L].
    """
    return LOWRANK_WORDS.run((x_words, sa, w_words, sw, None, out), ("raw", FLOAT32), stream)[0]


def decoder_tail_dp4a(
    y_words: Array, u_words: Array, sa: Any, sw: Any, *, out: Array = None, stream: Stream = None
) -> Array:
    """`decoder_tail` with a thread for each output, as a baseline.

    The words are `pack_i8x4` along each head's L: [B,H,T,ceil(L/4)] and [H*ceil(L/4),D]. `sa`
    and `sw` are their scales, and the result is float32 [B,1,T,D].
    """
    return DECODER_WORDS.run((y_words, sa, u_words, sw, None, out), ("raw", FLOAT32), stream)[0]


def _out_dtype(dtype: Any) -> DType | None:
    return None if dtype is None else checks.dtype_argument("out_dtype", dtype, *HOST_FLOATS)


class Arguments(NamedTuple):
    a: Layout
    a_scale: Scale
    b: Layout
    b_scale: Scale
    relu_threshold: Scalar | None
    out: Layout


class Options(NamedTuple):
    algorithm: str = "auto"  # or "raw", on words
    out_dtype: DType | None = None
    prepared: bool = False


def _epilogue(x: Arguments) -> tuple[Struct, Packed]:
    threshold, of_weight = x.relu_threshold, scale_param(x.b_scale)
    if is_per_token(x.a_scale):
        kind = configs.FORWARD_RELU_BY_TOKEN if threshold else configs.FORWARD_BY_TOKEN
        rest = configs.FORWARD(first=of_weight, second=None, threshold=threshold)
        return kind, kind(row_scales=token_scales(x.a_scale), rest=rest)
    kind = configs.FORWARD_RELU if threshold else configs.FORWARD
    return kind, kind(first=scale_param(x.a_scale), second=of_weight, threshold=threshold)


class Product(Operation[Arguments, Options]):
    """The decoder's product sums over the heads, and the low-rank one keeps them."""

    arguments, options = Arguments, Options
    results = ("out",)
    number_checks = {"a_scale": scale_number, "b_scale": scale_number}

    def __init__(self, *, sums_heads: bool, **names: str) -> None:
        super().__init__(**names)
        self.sums_heads = sums_heads

    def shapes(self, x: Arguments, options: Options) -> Sequence[Result]:
        batch, _, tokens, _ = checks.rank(x.a, "B,H,T,L" if self.sums_heads else "B,Hi,T,E")
        dtype = options.out_dtype or (x.out.dtype if x.out else FLOAT32)
        if self.sums_heads:
            columns = weights.weight_shape(x.b, 1, options.prepared)[2]
            return [Result("B,1,T,D", (batch, 1, tokens, columns), dtype)]
        heads, _, columns = checks.rank(x.b, "H,E,L")
        return [Result("B,H,T,L", (batch, heads, tokens, columns), dtype)]

    def check(self, x: Arguments, options: Options) -> None:
        raw = options.algorithm == "raw"
        for codes in (x.a, x.b):
            checks.dtype(codes, INT32 if raw else INT8)
        check_scale(x.a_scale, x.a)
        check_scale(x.b_scale)
        if options.out_dtype and not x.a.on_host:
            checks.dtype_argument("out_dtype", options.out_dtype, *GPU_FLOATS)
        if x.out:
            checks.floating(x.out)
        heads, terms, _ = self._checked_weight(x, options.prepared)
        if x.a.shape[3] != terms or x.a.shape[1] not in (1, heads):
            raise ValueError(
                f"{x.a.name}: expected {'' if self.sums_heads else '1 or '}{heads} heads and a "
                f"last axis of {terms} to match {x.b.name}, got shape {list(x.a.shape)}"
            )
        length = 4 * terms * (heads if self.sums_heads else 1)
        if raw and length > LONGEST_INTEGER_SUM:
            raise ValueError(
                f"{x.a.name}: expected a sum of at most {LONGEST_INTEGER_SUM} terms, which int32 "
                f"can hold, got {length}"
            )

    def launches(self, script: Script, x: Arguments, options: Options) -> None:
        weight = weights.by_head(x.b, x.a.shape[1])
        if options.algorithm != "raw" and not weight.transposed().tileable:
            padded = script.scratch(INT8, *weights.padded_shape(*weight.shape))
            weight = weights.relayout(script, weight, padded)
        axes = _DECODER_AXES if self.sums_heads else _LOWRANK_AXES
        kind, epilogue = _epilogue(x)
        contract(script, axes, (x.a, weight, x.out), Method(options.algorithm, kind), epilogue)

    def on_host(self, x: Any, options: Options) -> Sequence[Array]:
        a, b = x.a, weights.host_by_head(x.b, x.a.shape[1])
        if options.algorithm == "raw":
            a = reference.unpack_i8x4(a, 4 * a.shape[3], 3)
            b = reference.unpack_i8x4(b, 4 * b.shape[1], 1)
        product = reference.decoder_tail if self.sums_heads else reference.lowrank
        sums = product(a.astype(np.float64), b.astype(np.float64))
        scales = host_scale(x.a_scale), host_scale(x.b_scale)
        return [reference.rescale(sums, *scales, x.relu_threshold)]

    def _checked_weight(self, x: Arguments, prepared: bool) -> Shape:
        if not self.sums_heads:
            return x.b.shape
        heads = checks.integer(f"{x.a.name}'s heads", x.a.shape[1], 1, MAX_SIZE)
        weights.check_weight(x.b, heads, prepared)
        return weights.weight_shape(x.b, heads, prepared)


LOWRANK = Product(sums_heads=False, a="x.codes", a_scale="x.scale", b="w.codes", b_scale="w.scale")
DECODER = Product(sums_heads=True, a="y.codes", a_scale="y.scale", b="u.codes", b_scale="u.scale")
LOWRANK_WORDS = Product(sums_heads=False, a="x_words", a_scale="sa", b="w_words", b_scale="sw")
DECODER_WORDS = Product(sums_heads=True, a="y_words", a_scale="sa", b="u_words", b_scale="sw")
