"""The layer's kernels as `dragonrt compile` and `dragonrt arch` list them."""

from collections.abc import Iterator

from dragonrt.ops.bdh.backward import BDH_BACKWARD
from dragonrt.ops.bdh.forward import BDH_FORWARD
from dragonrt.ops.bdh.problem import Options
from dragonrt.runtime.arch import Target
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from dragonrt.runtime.layout import Scalar, dense
from dragonrt.runtime.script import Script


def script(
    target: Target,
    element: DType,
    batch: int,
    tokens: int,
    *,
    gradients: bool = False,
    state: bool = False,
    save: bool = False,
    width: int = 256,
    dropout: float = 0.0,
) -> Script:
    x, encoder = dense("x", (batch, tokens, width), element), dense("e", (4, width, 8192), element)
    decoder = dense("decoder", (4 * 8192, width), element)
    rho = dense("rho", (batch, 4, 8192, width), FLOAT32) if state else None
    given = {"x": x, "encoder": encoder, "encoder_v": encoder, "decoder": decoder, "rho": rho}
    numbers = {name: Scalar(name) for name in ("position", "seed")}
    options = Options(dropout=dropout, return_state=state, save=save)
    if gradients:
        return BDH_BACKWARD.script(target, options, **given, **numbers, grad_output=x)
    return BDH_FORWARD.script(target, options, **given, **numbers)


def scripts(target: Target) -> Iterator[Script]:
    yield script(target, BFLOAT16, 32, 512, save=True, dropout=0.1)  # with its backward pass
    yield script(target, BFLOAT16, 32, 512)
    yield script(target, BFLOAT16, 32, 512, width=512)
    yield script(target, BFLOAT16, 32, 512, width=1032, save=True)
    yield script(target, BFLOAT16, 32, 512, gradients=True, dropout=0.1)
    yield script(target, BFLOAT16, 8, 512, gradients=True, state=True, dropout=0.1)
    yield script(target, BFLOAT16, 1, 1, state=True)
    yield script(target, BFLOAT16, 8, 1, state=True)
    yield script(target, FLOAT16, 8, 1, state=True, width=1023)
    if target.arch.features["wgmma"]:
        yield script(target, BFLOAT16, 1, 512, dropout=0.1)
        yield script(target, BFLOAT16, 1, 512, gradients=True, dropout=0.1)
        yield script(target, FLOAT32, 8, 512, gradients=True, dropout=0.1)


def choices(target: Target) -> dict[str, str]:
    calls = {
        "BDHLayer.forward: one token": script(target, BFLOAT16, 1, 1, state=True),
        "BDHLayer.forward: bfloat16": script(target, BFLOAT16, 32, 512),
        "BDHLayer.forward: float32": script(target, FLOAT32, 32, 512),
    }
    return {call: steps.kernel_names for call, steps in calls.items()}
