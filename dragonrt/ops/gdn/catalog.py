"""The GDN kernels as `dragonrt compile` and `dragonrt arch` list them."""

from collections.abc import Iterator

from dragonrt.ops.gdn import configs
from dragonrt.ops.gdn.configs import Gather, NormGate, Problem, ZeroTail
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.device import KernelConfig
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32

_PROBLEMS = (
    Problem(BFLOAT16, FLOAT32, FLOAT32, BFLOAT16, 128, 128, normalize=False),
    Problem(FLOAT32, FLOAT32, FLOAT32, FLOAT32, 128, 128, normalize=False),
    Problem(FLOAT16, FLOAT32, FLOAT16, FLOAT16, 128, 128, normalize=True),
    Problem(BFLOAT16, FLOAT32, BFLOAT16, BFLOAT16, 256, 256, normalize=True),
)


def kernels(arch: Arch) -> Iterator[KernelConfig]:
    """Every kernel, in configurations that between them reach all of its code."""
    for algorithm in configs.ALGORITHMS:
        for x in _PROBLEMS:
            if not configs.obstacle(algorithm, arch, x.element, x.key_size, x.value_size, "fast"):
                yield configs.configure(algorithm, arch, x, tileable_output=True)
    yield Gather(FLOAT32, FLOAT16)
    yield Gather(BFLOAT16, BFLOAT16)
    yield NormGate(FLOAT32, FLOAT32, FLOAT32, 128, silu=False)
    yield NormGate(BFLOAT16, BFLOAT16, BFLOAT16, 128, silu=True)
    yield ZeroTail(BFLOAT16)


def choices(arch: Arch) -> dict[str, str]:
    """What "auto" picks."""
    calls = {
        "16-bit, head size 128": (BFLOAT16, 128, "highest"),
        'float32 "fast", head size 128': (FLOAT32, 128, "fast"),
        'float32 "highest"': (FLOAT32, 128, "highest"),
        "other head sizes": (BFLOAT16, 64, "highest"),
    }
    return {
        f"gated_delta_rule, gdn_recurrence: {call}": configs.resolve(
            "auto", arch, dtype, size, size, precision
        )
        for call, (dtype, size, precision) in calls.items()
    }
