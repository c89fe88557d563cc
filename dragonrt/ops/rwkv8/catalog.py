"""The RWKV-8 kernels as `dragonrt compile` and `dragonrt arch` list them."""

from collections.abc import Iterator

from dragonrt.ops.rwkv8.configs import (
    Combine,
    Forward,
    Recall,
    Reverse,
    Token,
    TokenFinish,
    configure,
)
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.device import KernelConfig
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32


def kernels(arch: Arch) -> Iterator[KernelConfig]:
    yield from (
        Token(FLOAT32, vectorized=True),
        Token(BFLOAT16, vectorized=False),
        TokenFinish(FLOAT32),
    )
    whole, ragged = (True, True), (False, False)
    for problem in ((BFLOAT16, 128, whole), (FLOAT32, 256, whole, True), (FLOAT16, 40, ragged)):
        for kind in (Forward, Recall, Reverse):
            config = configure(kind, arch, *problem)
            yield from (config, Combine(config.element, config.part))


def choices(arch: Arch) -> dict[str, str]:
    unit = "tensor cores" if arch.features["mma"] else "multiply-adds"
    return {
        "rwkv8: one token": "rwkv8_token",
        "rwkv8": f"rwkv8_forward on {unit}",
        "rwkv8_backward": f"rwkv8_recall, rwkv8_reverse on {unit}",
    }
