"""The RWKV-8 kernels as `dragonrt compile` and `dragonrt arch` list them."""

from collections.abc import Iterator

from dragonrt.ops.recurrent.attention import BackwardOptions, Options
from dragonrt.ops.rwkv8.recurrence import RWKV8, RWKV8_BACKWARD
from dragonrt.runtime.arch import Target
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from dragonrt.runtime.layout import Layout, dense
from dragonrt.runtime.script import Script


def _arrays(element: DType, tokens: int, channels: int, columns: int) -> dict[str, Layout]:
    return {
        "query": dense("query", (1, 4, tokens, channels), element),
        "value": dense("value", (1, 4, tokens, columns), element),
        "decay": dense("decay", (4, channels), FLOAT32),
    }


def scripts(target: Target) -> Iterator[Script]:
    yield RWKV8.script(target, Options(), **_arrays(FLOAT32, 1, 64, 128))
    yield RWKV8.script(target, Options(), **_arrays(BFLOAT16, 1, 64, 127))
    for element, channels, columns in ((BFLOAT16, 64, 128), (FLOAT32, 64, 256), (FLOAT16, 63, 39)):
        x = _arrays(element, 64, channels, columns)
        yield RWKV8.script(target, Options(), **x)
        yield RWKV8_BACKWARD.script(target, BackwardOptions(), **x, grad_context=x["value"])


def choices(target: Target) -> dict[str, str]:
    unit = "tensor cores" if target.arch.features["mma"] else "multiply-adds"
    return {
        "rwkv8: one token": "rwkv8_token",
        "rwkv8": f"rwkv8_forward on {unit}",
        "rwkv8_backward": f"rwkv8_recall, rwkv8_reverse on {unit}",
    }
