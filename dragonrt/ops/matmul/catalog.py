"""The matrix-product kernels as `dragonrt compile` and `dragonrt arch` list them."""

from collections.abc import Iterator

from dragonrt.ops.matmul.plan import Options, dense_script
from dragonrt.runtime.arch import Target
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from dragonrt.runtime.script import Script


def script(
    target: Target, m: int, n: int, k: int, dtype: DType = BFLOAT16, output: DType = BFLOAT16
) -> Script:
    return dense_script(target, Options(m, n, k, dtype, output))


def scripts(target: Target) -> Iterator[Script]:
    yield script(target, 1, 4096, 4096)
    yield script(target, 16, 4096, 4096)
    yield script(target, 16, 100, 101, FLOAT16, FLOAT32)
    yield script(target, 4096, 4096, 4096)
    yield script(target, 64, 4096, 4096, FLOAT16, FLOAT32)
    yield script(target, 4096, 4096, 101, FLOAT16, FLOAT16)


def choices(target: Target) -> dict[str, str]:
    return {
        "MatmulPlan: m up to 16": script(target, 1, 64, 64).kernel_names,
        "MatmulPlan: larger m": script(target, 64, 64, 64).kernel_names,
        "MatmulPlan: larger m, unaligned rows": script(target, 64, 64, 63).kernel_names,
    }
