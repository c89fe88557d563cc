"""The layer's kernels as `dragonrt compile` and `dragonrt arch` list them."""

from collections.abc import Iterator
from typing import Any

from dragonrt.ops.gdn.layer import convolution, gated_norm
from dragonrt.ops.gdn.layer.backward import LAYER_BACKWARD
from dragonrt.ops.gdn.layer.forward import LAYER_FORWARD
from dragonrt.ops.gdn.layer.prefill import LAYER_PREFILL
from dragonrt.ops.gdn.layer.problem import Options
from dragonrt.ops.gdn.layer.step import LAYER_STEP
from dragonrt.ops.gdn.pool import either
from dragonrt.ops.gdn.pool.operations import REWIND
from dragonrt.ops.gdn.pool.operations import Options as PoolOptions
from dragonrt.reference.gdn_pool import DECAYS, LogFormat
from dragonrt.runtime.arch import Target
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, DType
from dragonrt.runtime.layout import Layout, dense
from dragonrt.runtime.script import Script

_HEADS, _TOKENS = 48, 64


def _arrays(
    element: DType, key_size: int = 128, value_size: int = 128, by_channel: bool = False
) -> dict[str, Layout]:
    channels, rows = _HEADS * (2 * key_size + value_size), (1, _TOKENS, _HEADS)
    shapes = {
        "x": (1, _TOKENS, channels),
        "conv_weight": (channels, 4),
        "history": (1, channels, 3),
        "gamma": (value_size,),
    }
    gates = (_HEADS, key_size) if by_channel else (_HEADS,)
    shapes |= {"a": (1, _TOKENS, *gates), "b": rows, "a_log": (_HEADS,), "dt_bias": gates}
    shapes |= dict.fromkeys(("z", "grad_output"), (*rows, value_size))
    return {name: dense(name, shape, element) for name, shape in shapes.items()}


def _passes(target: Target, element: DType, *sizes: Any, **options: Any) -> tuple[Script, Script]:
    given, arrays = Options(_HEADS, **options), _arrays(element, *sizes)
    forward = LAYER_FORWARD.script(target, given, **arrays)
    return forward, LAYER_BACKWARD.script(target, given, **arrays)


def scripts(target: Target) -> Iterator[Script]:
    yield from _passes(target, BFLOAT16)
    yield from _passes(target, FLOAT32, gate="sigmoid")
    yield from _passes(target, BFLOAT16, 96, 192)
    yield from _passes(target, FLOAT16, 45, 70)
    yield from _passes(target, BFLOAT16, 128, 128, True)
    yield from _passes(target, FLOAT16, 45, 70, True)
    yield from _serving(target, FLOAT32, True, 128, 128, True)
    yield from _serving(target, FLOAT16, True, 96, 192, True)
    yield from _serving(target, FLOAT32, True, 128, 128)
    yield from _serving(target, FLOAT16, True, 96, 192)
    yield from _serving(target, BFLOAT16, True, 128, 128)
    yield from _serving(target, BFLOAT16, False, 128, 128)

    x, weight = (_arrays(FLOAT16)[name] for name in ("x", "conv_weight"))
    rows, gamma = dense("x", (1, _TOKENS, 1, 512), BFLOAT16), dense("weight", (512,), FLOAT32)
    for operation in (convolution.CONVOLUTION, convolution.CONVOLUTION_BACKWARD):
        yield operation.script(
            target, convolution.Options(False), x=x, weight=weight, grad_output=x
        )
    arrays = {"x": rows, "g": rows, "weight": gamma, "grad_output": rows}
    for norm in (gated_norm.GATED_NORM, gated_norm.GATED_NORM_BACKWARD):
        yield norm.script(target, gated_norm.Options("silu", 1e-6), **arrays)


def _serving(target: Target, pool: DType, logged: bool, *sizes: Any) -> Iterator[Script]:
    arrays, slots = _arrays(BFLOAT16, *sizes), dense("slots", (1,), INT32)
    arrays |= {name: arrays[name].sliced(1, 0, 1) for name in "xabz"}
    given: dict[str, Any] = arrays | {
        "state": dense("state", (1, _HEADS, *sizes[:2]), pool),
        "slots": slots,
    }
    format = "kv"
    if logged:
        decay = DECAYS[len(arrays["a"].shape) == 4]
        log = LogFormat._make((_HEADS, _HEADS, *sizes[:2], 4, "grouped", pool.name, decay))
        memory, format = dense("state", (1, log.record.itemsize // 4), FLOAT32), either.as_text(log)
        given |= {"state": memory, "history": None}
        yield REWIND.script(target, PoolOptions(format), **given, tokens=slots)
    for operation in LAYER_PREFILL, LAYER_STEP:
        yield operation.script(target, Options(_HEADS, pool_format=format), **given)


def choices(target: Target) -> dict[str, str]:
    forward, backward = _passes(target, BFLOAT16)
    return {
        "DeltaLayer.forward: 16-bit, head size 128": forward.kernel_names,
        "DeltaLayer.backward: 16-bit, head size 128": backward.kernel_names,
    }
