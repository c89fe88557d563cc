"""The two forward products, on codes and on packed words."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dragonrt.ops import checks
from dragonrt.ops.host import deliver
from dragonrt.ops.lowbit import contraction
from dragonrt.ops.lowbit.contraction import LONGEST_INTEGER_SUM, Contraction, Method
from dragonrt.ops.lowbit.operands import Quantized, Scale, take_quantized
from dragonrt.ops.lowbit.weights import (
    PreparedWeight,
    TermsDense,
    Weight,
    split_heads,
    take_decoder_weight,
    take_lowrank_weight,
)
from dragonrt.ops.matmul.product import MAX_SIZE, SplitProduct
from dragonrt.reference import lowbit as reference
from dragonrt.runtime.arrays import Array, Layout, Tensor, as_tensor, dense_layout
from dragonrt.runtime.device import Stream, cached_plan
from dragonrt.runtime.dtypes import FLOAT32, FLOAT64, GPU_FLOATS, INT32, DType

ALGORITHMS = ("auto", "dp4a", "mma")


class Forward(NamedTuple):
    names: tuple[str, str]
    axes: Contraction
    reference: Callable[[Array, Array], Array]


LOWRANK = Forward(("x", "w"), Contraction("bhte", "hel", "bhtl", "bh_tle"), reference.lowrank)
DECODER = Forward(("y", "u"), Contraction("bhtl", "hld", "b_td", "b_htdl"), reference.decoder_tail)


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
    `algorithm` is "auto", "dp4a" or "mma"; all give the same bits. The result is float32 unless
    `out` or `out_dtype` says otherwise.
    """
    checks.one_of("algorithm", algorithm, ALGORITHMS)
    if relu_threshold is not None:
        relu_threshold = checks.finite_number("relu_threshold", relu_threshold)
    operands = take_quantized("x", x), take_lowrank_weight(w)
    return _run(LOWRANK, *operands, algorithm, out, out_dtype, stream, relu_threshold)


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
    left = take_quantized("y", y)
    heads = checks.integer("y's heads", checks.rank("y", left[0].layout, "B,H,T,L")[1], 1, MAX_SIZE)
    weight = take_decoder_weight(u, heads)
    return _run(DECODER, left, weight, algorithm, out, out_dtype, stream)


def lowrank_dp4a(
    x_words: Array, w_words: Array, sa: Any, sw: Any, *, out: Array = None, stream: Stream = None
) -> Array:
    """`lowrank_projection` with a thread for each output, as a baseline.

    The words are `pack_i8x4` along E: [B,1 or H,T,ceil(E/4)] and [H,ceil(E/4),L]. `sa` and `sw`
    are their scales, and the result is float32 [B,H,T,L].
    """
    left, weight = (
        _take_words("x_words", x_words, "sa", sa),
        _take_words("w_words", w_words, "sw", sw),
    )
    checks.rank("w_words", weight.codes.layout, "H,E/4,L")
    return _run(
        LOWRANK._replace(names=("x_words", "w_words")), left, weight, "raw", out, FLOAT32, stream
    )


def decoder_tail_dp4a(
    y_words: Array, u_words: Array, sa: Any, sw: Any, *, out: Array = None, stream: Stream = None
) -> Array:
    """`decoder_tail` with a thread for each output, as a baseline.

    The words are `pack_i8x4` along each head's L: [B,H,T,ceil(L/4)] and [H*ceil(L/4),D]. `sa`
    and `sw` are their scales, and the result is float32 [B,1,T,D].
    """
    left, (words, scale) = (
        _take_words("y_words", y_words, "sa", sa),
        _take_words("u_words", u_words, "sw", sw),
    )
    heads = checks.rank("y_words", left.codes.layout, "B,H,T,L/4")[1]
    weight = Weight(split_heads("u_words", words, max(heads, 1)), scale)
    return _run(
        DECODER._replace(names=("y_words", "u_words")), left, weight, "raw", out, FLOAT32, stream
    )


def _take_words(name: str, words: Array, scale_name: str, scale: Any) -> Weight:
    tensor = as_tensor(name, words)
    checks.dtype(name, tensor.layout, INT32)
    return Weight(tensor, Scale.of(scale_name, scale, name, tensor.layout))


def _run(
    kind: Forward,
    left: tuple[Tensor, Scale],
    weight: Weight,
    algorithm: str,
    out: Array,
    out_dtype: Any,
    stream: Stream,
    relu_threshold: float | None = None,
) -> Array:
    (a, a_scale), (b, b_scale) = left, weight
    result = None if out is None else as_tensor("out", out)
    if out_dtype is not None:
        floats = (*GPU_FLOATS, *([] if a.layout.device else [FLOAT64]))
        out_dtype = checks.dtype_argument("out_dtype", out_dtype, *floats)
    method = Method(algorithm, "Forward" if relu_threshold is None else "ForwardRelu")
    layout, copier, product = _plan(
        kind, a.layout, b.layout, result and result.layout, out_dtype, method
    )
    if result is not None:
        left_name, right_name = kind.names
        scales = {f"{left_name}'s scale": a_scale.tensor, f"{right_name}'s scale": b_scale.tensor}
        arrays = {name: x for name, x in scales.items() if x}
        checks.apart({left_name: a, right_name: b, **arrays, "out": result}, {"out": None})

    if layout.device is None or product is None:
        checks.writeable("out", result)
        codes = [a.array, b.array]
        if algorithm == "raw":
            codes = [
                reference.unpack_i8x4(x, 4 * x.shape[i], i)
                for x, i in zip(codes, (3, 1), strict=True)
            ]
        sums = kind.reference(*(x.astype(np.float64) for x in codes))
        scaled = reference.rescale(sums, a_scale.on_host(), b_scale.on_host(), relu_threshold)
        return deliver(scaled, result, layout.dtype)
    with layout.device.on(stream) as handle:
        result = result or layout.device.empty(layout)
        b = copier.enqueue(handle, b.address) if copier else b
        epilogue = contraction.epilogue(a_scale, b_scale, relu_threshold)
        product.enqueue(handle, a.address, b.address, result.address, epilogue)
    return result.array


@cached_plan
def _plan(
    kind: Forward, a: Layout, b: Layout, out: Layout | None, out_dtype: DType | None, method: Method
) -> tuple[Layout, TermsDense | None, SplitProduct | None]:
    left, right = kind.names
    device = checks.common_device({left: a, right: b, "out": out})
    sums_heads, (heads, terms, columns) = kind.axes == DECODER.axes, b.shape
    batch, own_heads, tokens, own_terms = checks.rank(
        left, a, "B,H,T,L" if sums_heads else "B,Hi,T,E"
    )
    if own_terms != terms or own_heads not in (1, heads):
        raise ValueError(
            f"{left}: expected {'' if sums_heads else '1 or '}{heads} heads and a last axis of "
            f"{terms} to match {right}, got shape {list(a.shape)}"
        )
    length = 4 * terms * (heads if sums_heads else 1)
    if method.algorithm == "raw" and length > LONGEST_INTEGER_SUM:
        raise ValueError(
            f"{left}: expected a sum of at most {LONGEST_INTEGER_SUM} terms, which int32 can hold, "
            f"got {length}"
        )
    shape = batch, 1 if sums_heads else heads, tokens, columns
    out = out or dense_layout(device, shape, out_dtype or FLOAT32)
    checks.floating("out", out)
    checks.output("out", out, out_dtype or out.dtype, "B,1,T,D" if sums_heads else "B,H,T,L", shape)
    if device is None:
        return out, None, None
    laid_out = method.algorithm == "raw" or b.transposed().tileable
    copier = None if laid_out else TermsDense(device, b)
    return (
        out,
        copier,
        contraction.plan(device, kind.axes, (a, copier.layout if copier else b, out), method),
    )
