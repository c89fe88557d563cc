"""The checks of the Dragon Hatchling layer."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from dragonrt.check.case import Check, Move, Pairs
from dragonrt.inputs.bdh import BDHInputs, Sizes, gradient_limit, output_limit
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.dtypes import BFLOAT16

_SIZES, _SPLIT = Sizes(136, 1, 264), Sizes(136, 1, 4096)
_OPTIONS: dict[str, Any] = {"position": 1000, "dropout": 0.25, "seed": 3}


def checks(arch: Arch) -> Iterator[Check]:
    wgmma = arch.features["wgmma"]
    last, streamed = (", gate_decode", ", streamed_wgmma") if wgmma else ("", "")
    for kernels, sizes, tokens, states, method in (
        (f"rope_tables, products{last}", _SIZES, 70, False, "forward"),
        (f"products{last}, add_split_rows", _SPLIT, 24, False, "forward"),
        (f"products{streamed}", _SIZES, 70, False, "backward"),
        (f"products{streamed}", _SIZES, 70, False, "backward_from_saved"),
        ("products, norm_alone, apply_epilogue", _SIZES, 70, True, "backward"),
        ("token_recall, token_update, token_norm", _SIZES, 1, True, "forward"),
    ):
        name, *words = method.split("_")
        case = " ".join([f"BDHLayer.{name}", *words]) + f", 3x{tokens}, bfloat16"
        limit = (output_limit if method == "forward" else gradient_limit)(BFLOAT16)
        run = partial(_layer, sizes, tokens, states, method)
        yield Check(kernels, case + ", with a state" * states, limit, run)


def _layer(sizes: Sizes, tokens: int, states: bool, method: str, to_device: Move) -> Pairs:
    x = BDHInputs.random(np, sizes, 3, tokens, BFLOAT16, states)
    moved = BDHInputs(*(y if y is None else to_device(y) for y in x))
    exact = (x.expected if method == "forward" else x.expected_gradients)(**_OPTIONS)
    pairs = zip(getattr(moved, method)(**_OPTIONS), exact, strict=True)
    return [pair for pair in pairs if pair[0] is not None]
