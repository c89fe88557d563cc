"""The checks of the Dragon Hatchling layer."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from dragonrt.check.case import Check, Move, Pairs
from dragonrt.inputs.bdh import BDHInputs, Sizes, gradient_limit, output_limit
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.dtypes import BFLOAT16

_SIZES = Sizes(136, 1, 264)
_OPTIONS: dict[str, Any] = {"position": 1000, "dropout": 0.25, "seed": 3}


def checks(arch: Arch) -> Iterator[Check]:
    wgmma = arch.features["wgmma"]
    last, streamed = ("gate_decode", "streamed_wgmma, ") if wgmma else ("layer_norms", "")
    for kernels, tokens, states, method in (
        (f"rope_tables, products, {last}", 70, False, "forward"),
        (f"products, {streamed}layer_norms", 70, False, "backward"),
        ("products, apply_epilogue", 70, True, "backward"),
        ("token_recall, token_update, token_norm", 1, True, "forward"),
    ):
        case = f"BDHLayer.{method}, 3x{tokens}, bfloat16" + ", with a state" * states
        limit = (output_limit if method == "forward" else gradient_limit)(BFLOAT16)
        yield Check(kernels, case, limit, partial(_layer, tokens, states, method))


def _layer(tokens: int, states: bool, method: str, to_device: Move) -> Pairs:
    x = BDHInputs.random(np, _SIZES, 3, tokens, BFLOAT16, states)
    moved = BDHInputs(*(y if y is None else to_device(y) for y in x))
    exact = (x.expected if method == "forward" else x.expected_gradients)(**_OPTIONS)
    pairs = zip(getattr(moved, method)(**_OPTIONS), exact, strict=True)
    return [pair for pair in pairs if pair[0] is not None]
