"""The checks of the low-bit operations."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from dragonrt import lowbit
from dragonrt.check.case import Check, Move, Pairs
from dragonrt.ops.catalog import target_for
from dragonrt.ops.lowbit import catalog as lowbit_catalog
from dragonrt.reference.accuracy import gradient_error_limit
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.dtypes import BFLOAT16


def checks(arch: Arch) -> Iterator[Check]:
    random = np.random.default_rng(0)
    shapes = (2, 1, 70, 144), (2, 144, 2064), (2, 2, 70, 2064), (4128, 144)
    x, w, y, u = (lowbit.Quantized(random.integers(-128, 128, s, np.int8), 0.01) for s in shapes)
    down, up = (random.standard_normal(q.codes.shape, np.float32) for q in (x, y))
    words = lowbit.pack_i8x4(x.codes), lowbit.pack_i8x4(w.codes, 1)

    def check(
        kernels: str, limit: float, function: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Check:
        case = ", ".join([function.__name__, *_labels(arguments, options)])
        return Check(
            kernels, case, limit, partial(_against_numpy, partial(function, **options), arguments)
        )

    yield check("measure, settle, encode", 0, lowbit.quantize, up)
    for floats in (down, up):  # a warp holds a token of the first, and a team of warps the second
        yield check("encode_tokens", 0, lowbit.quantize, floats, per_token=True)
    x_by_token, y_by_token = (lowbit.quantize(floats, per_token=True) for floats in (down, up))
    yield check("decode", 0, lowbit.dequantize, x_by_token)
    yield check("pack_state", 0, lowbit.pack_state, up)
    yield check("decode", 0, lowbit.unpack_state, lowbit.pack_state(up))
    yield check("words", 0, lowbit.pack_i8x4, x.codes)
    yield check("raw_dp4a", 0, lowbit.lowrank_dp4a, *words, 0.1, 0.2)
    yield check("raw_dp4a", 0, lowbit.lowrank_dp4a, *words, x_by_token.scale, 0.2)
    few_tokens = y._replace(codes=y.codes[:1, :, :2])
    few_by_token = lowbit.quantize(up[:1, :, :2], per_token=True)
    narrow = u._replace(codes=u.codes[:, :16])
    integer, mixed = lowbit_catalog.choices(target_for(arch)).values()
    for kernel, algorithm in ((integer, "auto"), ("tiled_fma", "dp4a")):
        exact = partial(check, algorithm=algorithm)
        for many, few in ((x, few_tokens), (x_by_token, few_by_token)):
            yield exact(f"relayout, {kernel}", 0, lowbit.lowrank_projection, many, w)
            yield exact(f"{kernel}, add_splits", 0, lowbit.decoder_tail, few, narrow)
    limit = gradient_error_limit("highest")
    yield check(mixed, limit, lowbit.lowrank_grad_input, up, w, 1)
    yield check(mixed, limit, lowbit.lowrank_grad_weight, x, up)
    yield check(mixed, limit, lowbit.decoder_tail_grad_input, down, u, 2)
    yield check(mixed, limit, lowbit.decoder_tail_grad_weight, y, down)
    yield check(mixed, limit, lowbit.lowrank_grad_weight, x_by_token, up)
    yield check(mixed, limit, lowbit.decoder_tail_grad_weight, y_by_token, down.astype(BFLOAT16))
    yield check("tiled_fma", limit, lowbit.lowrank_grad_weight, x_by_token, up, algorithm="fma")
    if arch.features["wgmma"]:  # enough tiles to give each SM several
        grad = random.standard_normal((1, 1, 3200, 16), np.float32)
        short = u._replace(codes=u.codes[:4096, :16].copy())
        yield check("mixed_strips", limit, lowbit.decoder_tail_grad_input, grad, short, 1)
        wide = lowbit.quantize(random.standard_normal((1, 1, 16, 4096), np.float32), per_token=True)
        grad = random.standard_normal((1, 1, 16, 3200), np.float32)
        yield check("mixed_strips", limit, lowbit.lowrank_grad_weight, wide, grad)


def _labels(arguments: tuple[Any, ...], options: dict[str, Any]) -> list[str]:
    """What tells a case from the others of its function."""
    labels = [value for value in options.values() if isinstance(value, str)]
    # The products on words take their scales as arguments of their own.
    scales = [x.scale if isinstance(x, lowbit.Quantized) else x for x in arguments]
    per_token = any(isinstance(x, np.ndarray) and x.shape[3:] == (1,) for x in scales)
    return [*labels, "per token"] if per_token or "per_token" in options else labels


def _against_numpy(
    function: Callable[..., Any], arguments: tuple[Any, ...], to_device: Move
) -> Pairs:
    """For the operations whose NumPy implementation sums exactly or in float64."""

    def moved(value: Any) -> Any:
        if isinstance(value, lowbit.Quantized | lowbit.PackedState):
            return type(value)(*map(moved, value))
        return to_device(value) if isinstance(value, np.ndarray) else value

    result, exact = function(*map(moved, arguments)), function(*arguments)
    return (
        list(zip(result[:2], exact[:2], strict=True))
        if isinstance(exact, tuple)
        else [(result, exact)]
    )
