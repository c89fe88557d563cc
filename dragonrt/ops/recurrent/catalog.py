"""The recurrent-attention kernels as `dragonrt compile` and `dragonrt arch` list them."""

from collections.abc import Iterator

from dragonrt.ops.recurrent.attention import ATTENTION, ATTENTION_BACKWARD, BackwardOptions, Options
from dragonrt.runtime.arch import Target
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from dragonrt.runtime.layout import dense
from dragonrt.runtime.script import Script


def script(
    target: Target,
    element: DType,
    tokens: int,
    gradients: bool = False,
    columns: int = 256,
    states: bool = True,
    batch: int = 8,
    heads: int = 4,
) -> Script:
    """For BDH's sizes, with a state carried in place unless `states` is false."""
    query, value = (
        dense("rows", (batch, heads, tokens, size), element) for size in (8192, columns)
    )
    rho = dense("rho", (batch, heads, 8192, columns), FLOAT32) if states else None
    x = {"query": query, "value": value, "decay": dense("decay", (heads,), FLOAT32), "rho": rho}
    if gradients:
        return ATTENTION_BACKWARD.script(
            target, BackwardOptions(), **x, grad_context=value, grad_rho=rho
        )
    return ATTENTION.script(target, Options(return_state=states), **x, rho_out=rho)


def scripts(target: Target) -> Iterator[Script]:
    yield script(target, FLOAT32, 1)
    yield script(target, FLOAT16, 1, columns=255)
    yield script(target, FLOAT32, 128)
    yield script(target, BFLOAT16, 128)
    yield script(target, BFLOAT16, 512, gradients=True)
    if target.arch.features["wgmma"]:
        yield script(target, BFLOAT16, 2048)
        # With too few heads for the long sweep, the forward pass scans.
        yield script(target, BFLOAT16, 20480, batch=1, heads=1)
        yield script(target, BFLOAT16, 2048, gradients=True)
        # On other cards the forward pass has already shown float32's products.
        yield script(target, FLOAT32, 512, gradients=True)


def choices(target: Target) -> dict[str, str]:
    calls = {
        "recurrent_attention: one token": script(target, FLOAT32, 1),
        "recurrent_attention: float32": script(target, FLOAT32, 512),
        "recurrent_attention: bfloat16": script(target, BFLOAT16, 512),
        "recurrent_attention_backward: float32": script(target, FLOAT32, 512, gradients=True),
        "recurrent_attention_backward: bfloat16": script(target, BFLOAT16, 512, gradients=True),
    }
    return {call: steps.configs[0].name for call, steps in calls.items()}
