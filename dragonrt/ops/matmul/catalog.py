"""The matrix-product kernels as `dragonrt compile` and `dragonrt arch` list them."""

from collections.abc import Iterator

from dragonrt.ops.matmul import choose
from dragonrt.ops.matmul.configs import Types
from dragonrt.ops.matmul.plan import EPILOGUE, as_operands
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.arrays import dense_layout
from dragonrt.runtime.device import KernelConfig
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType

MULTIPROCESSORS = 132  # of the card that the listed tiles would be chosen for


def kernel_for(
    arch: Arch, m: int, n: int, k: int, dtype: DType = BFLOAT16, output: DType = BFLOAT16
) -> KernelConfig:
    a, b = (dense_layout(None, (rows, k), dtype) for rows in (m, n))
    types = Types(dtype, dtype, output, EPILOGUE)
    return choose.matmul_kernel(choose.Target(arch, MULTIPROCESSORS), types, as_operands(a, b))


def kernels(arch: Arch) -> Iterator[KernelConfig]:
    yield kernel_for(arch, 1, 4096, 4096)
    yield kernel_for(arch, 16, 4096, 4096)
    yield kernel_for(arch, 16, 100, 101, FLOAT16, FLOAT32)
    yield kernel_for(arch, 4096, 4096, 4096)
    yield kernel_for(arch, 64, 4096, 4096, FLOAT16, FLOAT32)
    yield kernel_for(arch, 4096, 4096, 101, FLOAT16, FLOAT16)


def choices(arch: Arch) -> dict[str, str]:
    return {
        "MatmulPlan: m up to 16": kernel_for(arch, 1, 64, 64).name,
        "MatmulPlan: larger m": kernel_for(arch, 64, 64, 64).name,
        "MatmulPlan: larger m, unaligned rows": kernel_for(arch, 64, 64, 63).name,
    }
