"""The checks of recurrent attention and RWKV-8."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from dragonrt.check.case import Check, Move, Pairs
from dragonrt.inputs.dragon import ATTENTION, RWKV8, Recurrence, Shape
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.dtypes import BFLOAT16


def checks(arch: Arch) -> Iterator[Check]:
    sweep = "fused_chunk, finish" if arch.features["wgmma"] else "products, causal_mask, weigh"
    gram = "gram" if arch.features["wgmma"] else "products"
    scan = "state_scan, query_gradient" if arch.features["wgmma"] else "products"
    long = "long_sweep, long_finish" if arch.features["wgmma"] else "products"
    for kernels, recurrence, shape, backward in (
        ("one_token, finish", ATTENTION, Shape(1, 2, 1, 300, 72), False),
        (sweep, ATTENTION, Shape(1, 2, 150, 200, 136), False),
        ("products, causal_mask, weigh", ATTENTION, Shape(1, 2, 150, 72, 40, BFLOAT16), False),
        (f"{gram}, causal_mask", ATTENTION, Shape(1, 1, 470, 3456, 136, BFLOAT16), False),
        (long, ATTENTION, Shape(27, 4, 200, 264, 8, BFLOAT16), False),
        (
            "products, causal_mask, decay_grad, decay_grad_total",
            ATTENTION,
            Shape(1, 2, 70, 72, 40),
            True,
        ),
        (f"{scan}, decay_grad", ATTENTION, Shape(1, 2, 210, 264, 24, BFLOAT16), True),
        ("rwkv8_token, rwkv8_token_finish", RWKV8, Shape(1, 2, 1, 300, 72), False),
        ("rwkv8_forward, rwkv8_combine", RWKV8, Shape(1, 2, 150, 70, 128), False),
        ("rwkv8_recall, rwkv8_reverse", RWKV8, Shape(1, 2, 150, 70, 128), True),
    ):
        case = f"{recurrence.name(backward)}, {shape}"
        limit = min(recurrence.limits(shape.dtype, backward).values())
        yield Check(kernels, case, limit, partial(_recurrence, recurrence, shape, backward))


def _recurrence(recurrence: Recurrence, shape: Shape, backward: bool, to_device: Move) -> Pairs:
    x = recurrence.random(np, shape)
    results = recurrence.call({name: to_device(array) for name, array in x.items()}, backward)
    return list(zip(results.values(), recurrence.in_arrays(x, backward).values(), strict=True))
