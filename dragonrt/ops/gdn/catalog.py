"""The GDN kernels as `dragonrt compile` and `dragonrt arch` list them."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from dragonrt.ops.gdn import configs
from dragonrt.ops.gdn.backward.gradients import write_script
from dragonrt.ops.gdn.backward.steps import Arrays, Options
from dragonrt.ops.gdn.configs import (
    ChunkMma,
    ChunkMmaScan,
    Gather,
    JoinPieces,
    NormGate,
    Problem,
    ZeroTail,
)
from dragonrt.ops.gdn.planes import PlanesScan
from dragonrt.ops.gdn.serving.configs import Conv, Gates, Step
from dragonrt.ops.script import refs
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.arrays import dense_layout
from dragonrt.runtime.device import KernelConfig
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType

_PROBLEMS = (
    Problem(BFLOAT16, FLOAT32, FLOAT32, BFLOAT16, 128, 128, normalize=False),
    Problem(FLOAT32, FLOAT32, FLOAT32, FLOAT32, 128, 128, normalize=False),
    Problem(FLOAT16, FLOAT32, FLOAT16, FLOAT16, 128, 128, normalize=True),
    Problem(BFLOAT16, FLOAT32, BFLOAT16, BFLOAT16, 256, 256, normalize=True),
)
_OTHER_HEAD_SIZES = (64, 64), (96, 192), (45, 70)
_BACKWARD_CALLS = (BFLOAT16, 128, 128), (FLOAT32, 128, 128), (FLOAT16, 45, 70), (FLOAT32, 256, 256)


def _configure(
    algorithm: str, arch: Arch, x: Problem, precision: str = "fast"
) -> list[KernelConfig]:
    sizes, out = (x.key_size, x.value_size), dense_layout(None, (1, x.value_size), x.output)
    if configs.obstacle(algorithm, arch, x.element, precision, sizes):
        return []
    config = configs.configure(algorithm, arch, x, out)
    if configs.on_planes(algorithm, arch, x.element, sizes):
        config = PlanesScan.of(x, precision, out, None)
    return (
        [config.preparation, config] if isinstance(config, ChunkMmaScan | PlanesScan) else [config]
    )


def _on_planes(arch: Arch) -> Iterator[KernelConfig]:
    """Beyond "fast" without the layer, which is among the algorithms."""
    x = _PROBLEMS[1]
    if configs.on_planes("chunk_mma", arch, x.element, (x.key_size, x.value_size)):
        yield from _configure("chunk_mma", arch, dataclasses.replace(x, normalize=True), "highest")
        yield PlanesScan(**vars(x), limbs=1, vectorized=True, layer=True)
        yield PlanesScan(
            **vars(x), limbs=2, vectorized=False, layer=True, gamma=BFLOAT16, silu=True
        )


def _steps() -> Iterator[Step]:
    for x, state, keys_dense, whole, fused in (
        (_PROBLEMS[0], FLOAT32, False, True, False),
        (_PROBLEMS[2], BFLOAT16, True, True, True),
        (_PROBLEMS[3], FLOAT32, False, True, True),
        (_PROBLEMS[1], BFLOAT16, False, False, False),
    ):
        flags: dict[str, Any] = {
            "keys_dense": keys_dense,
            "vectorized_pool": whole,
            "vectorized_keys": whole,
        }
        flags |= dict.fromkeys(("logits", "gated", "silu"), fused)
        yield Step(**(vars(x) | flags), state=state)


def _backward(
    arch: Arch, element: DType, key_size: int, value_size: int, algorithm: str = "auto"
) -> list[KernelConfig]:
    """With `normalize_qk` for float16 alone."""
    keys, values = (dense_layout(None, (1, 1, 1, n), element) for n in (key_size, value_size))
    gates = dense_layout(None, (1, 1, 1), FLOAT32)
    inputs = {"q": keys, "k": keys, "v": values, "g": gates, "beta": gates}
    x = refs(
        inputs | {f"{name}_gradient": y for name, y in inputs.items()} | {"grad_output": values}
    )
    options = Options(1.0, element == FLOAT16, False, "highest", algorithm)
    return list(
        write_script(arch, 2, Arrays._make(x[name] for name in Arrays._fields), options).configs
    )


def kernels(arch: Arch) -> Iterator[KernelConfig]:
    """Every kernel, in configurations that between them reach all of its code."""
    for algorithm in configs.ALGORITHMS:
        for x in _PROBLEMS:
            yield from _configure(algorithm, arch, x)
    for key_size, value_size in _OTHER_HEAD_SIZES:
        x = dataclasses.replace(_PROBLEMS[0], key_size=key_size, value_size=value_size)
        yield from _configure("chunk_mma", arch, x)
    for call in _BACKWARD_CALLS:
        yield from _backward(arch, *call)
    if arch.features["mma"]:
        yield from _backward(arch, FLOAT32, 128, 128, "chunk_fma")
    if arch.features["wgmma"]:
        yield from _backward(arch, FLOAT16, 128, 128)
        yield ChunkMma(**vars(_PROBLEMS[0]), tiled_output=False, scan_pass="Transitions")
        yield JoinPieces()
        for x in (_PROBLEMS[0], _PROBLEMS[2]):
            yield ChunkMma(**vars(x), tiled_output=True, has_producer_block=True)
    yield from _on_planes(arch)
    yield from _steps()
    yield Conv(
        BFLOAT16, BFLOAT16, BFLOAT16, taps=4, head_size=128, vectorized=True, dense_history=True
    )
    yield Conv(
        FLOAT32, FLOAT32, FLOAT32, taps=4, head_size=256, vectorized=True, dense_history=False
    )
    yield Conv(
        FLOAT16, FLOAT32, FLOAT32, taps=3, head_size=45, vectorized=False, dense_history=False
    )
    yield Gates(BFLOAT16, BFLOAT16, dense=False)
    yield Gates(FLOAT32, FLOAT32, dense=True)
    yield Gather(FLOAT32, FLOAT16)
    yield Gather(FLOAT32, FLOAT32)
    yield Gather(BFLOAT16, BFLOAT16)
    yield NormGate(FLOAT32, FLOAT32, FLOAT32, 128, silu=False)
    yield NormGate(BFLOAT16, BFLOAT16, BFLOAT16, 128, silu=True)
    yield ZeroTail(BFLOAT16)


def _automatic(arch: Arch, dtype: DType, size: int, precision: str) -> str:
    algorithm = configs.resolve("auto", arch, dtype, (size, size), precision)
    problem = Problem(dtype, FLOAT32, FLOAT32, dtype, size, size, normalize=False)
    return ", ".join(config.name for config in _configure(algorithm, arch, problem, precision))


def backward_kernels(arch: Arch, dtype: DType, key_size: int, value_size: int) -> str:
    """The names of those that "auto" picks."""
    return ", ".join(dict.fromkeys(x.name for x in _backward(arch, dtype, key_size, value_size)))


def choices(arch: Arch) -> dict[str, str]:
    """What "auto" picks."""
    calls = {
        "16-bit, head size 128": (BFLOAT16, 128, "highest"),
        "16-bit, other head sizes": (BFLOAT16, 64, "highest"),
        'float32 "fast", head size 128': (FLOAT32, 128, "fast"),
        'float32 "highest", head size 128': (FLOAT32, 128, "highest"),
        'float32 "highest", other head sizes': (FLOAT32, 64, "highest"),
    }
    return {
        **{f"gated_delta_rule, gdn_recurrence: {x}": _automatic(arch, *calls[x]) for x in calls},
        **{
            f"gated_delta_rule_backward: {name}": backward_kernels(arch, dtype, size, size)
            for name, (dtype, size, precision) in calls.items()
            if precision == "highest"
        },
        "gated_delta_rule_step": "step",
        "gdn_conv": "conv",
        "gdn_gates": "gates",
    }
