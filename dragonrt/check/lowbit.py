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


def checks(arch: Arch) -> Iterator[Check]:
    random = np.random.default_rng(0)
    shapes = (2, 1, 70, 144), (2, 144, 2064), (2, 2, 70, 2064), (4128, 144)
    x, w, y, u = (lowbit.Quantized(random.integers(-128, 128, s, np.int8), 0.01) for s in shapes)
    down, up = (random.standard_normal(q.codes.shape, np.float32) for q in (x, y))
    words = lowbit.pack_i8x4(x.codes), lowbit.pack_i8x4(w.codes, 1)

    def check(
        kernels: str, limit: float, function: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Check:
        case = ", ".join([function.__name__, *options.values()])
        return Check(
            kernels, case, limit, partial(_against_numpy, partial(function, **options), arguments)
        )

    yield check("measure, settle, encode", 0, lowbit.quantize, up)
    yield check("pack_state", 0, lowbit.pack_state, up)
    yield check("decode", 0, lowbit.unpack_state, lowbit.pack_state(up))
    yield check("words", 0, lowbit.pack_i8x4, x.codes)
    yield check("raw_dp4a", 0, lowbit.lowrank_dp4a, *words, 0.1, 0.2)
    few_tokens = y._replace(codes=y.codes[:1, :, :2])
    integer, mixed = lowbit_catalog.choices(target_for(arch)).values()
    for kernel, algorithm in ((integer, "auto"), ("tiled_fma", "dp4a")):
        yield check(f"relayout, {kernel}", 0, lowbit.lowrank_projection, x, w, algorithm=algorithm)
        narrow = u._replace(codes=u.codes[:, :16])
        yield check(
            f"{kernel}, add_splits", 0, lowbit.decoder_tail, few_tokens, narrow, algorithm=algorithm
        )
    limit = gradient_error_limit("highest")
    yield check(mixed, limit, lowbit.lowrank_grad_input, up, w, 1)
    yield check(mixed, limit, lowbit.lowrank_grad_weight, x, up)
    yield check(mixed, limit, lowbit.decoder_tail_grad_input, down, u, 2)
    yield check(mixed, limit, lowbit.decoder_tail_grad_weight, y, down)
    if arch.features["wgmma"]:  # enough tiles to give each SM several
        many = random.standard_normal((1, 1, 3200, 16), np.float32)
        short = u._replace(codes=u.codes[:4096, :16].copy())
        yield check("mixed_strips", limit, lowbit.decoder_tail_grad_input, many, short, 1)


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
