"""The low-bit kernels as `dragonrt compile` and `dragonrt arch` list them."""

from collections.abc import Iterator

from dragonrt.ops.lowbit import configs, contraction, gradients
from dragonrt.ops.lowbit.forward import DECODER, LOWRANK
from dragonrt.ops.matmul.catalog import MULTIPROCESSORS
from dragonrt.ops.matmul.choose import Target
from dragonrt.ops.matmul.product import split_kernels
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.arrays import dense_layout
from dragonrt.runtime.device import KernelConfig
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32, INT8

_COMPACT = {"b": 8, "h": 4, "t": 128, "e": 256, "d": 256, "l": 128, "_": 1}
_FULL = _COMPACT | {"t": 512, "l": 8192}


def _product(
    arch: Arch,
    axes: contraction.Contraction,
    sizes: dict[str, int],
    algorithm: str = "auto",
    limbs: int = 0,
) -> tuple[KernelConfig, ...]:
    """A forward product with a prepared weight or, with `limbs`, a gradient."""
    a_shape, b_shape, c_shape = (tuple(sizes[letter] for letter in x) for x in axes[:3])
    b = dense_layout(None, b_shape, INT8)
    if not limbs:
        b = dense_layout(None, b.transposed().shape, INT8).transposed()
    a = dense_layout(None, a_shape, FLOAT32 if limbs else INT8)
    x, c = axes.arrange(a, b, dense_layout(None, c_shape, FLOAT32))
    method = contraction.Method(algorithm, "Gradient" if limbs else "Forward", limbs or 1)
    config, splits = contraction.configure(Target(arch, MULTIPROCESSORS), x, c, method)
    return split_kernels(config) if splits > 1 else (config,)


def kernels(arch: Arch) -> Iterator[KernelConfig]:
    yield configs.Measure(False, FLOAT32, dense=True)
    yield configs.Measure(True, BFLOAT16, dense=False)
    yield configs.Settle(False)
    yield configs.Encode(FLOAT32, True, "kNearest")
    yield configs.Encode(BFLOAT16, False, "kTernary")
    yield configs.Decode(True, "kPowerOfTwo")
    yield configs.Decode(False, "kAnyLength")
    yield configs.PackState(FLOAT32, True, run_lanes=8)
    yield configs.PackState(FLOAT32, False, run_lanes=0)
    yield configs.Words(True, pack=True)
    yield configs.Words(False, pack=False)
    yield configs.Relayout()
    yield configs.RAW_DP4A
    yield from _product(arch, LOWRANK.axes, _COMPACT)
    yield from _product(arch, LOWRANK.axes, _FULL)
    yield from _product(arch, LOWRANK.axes, _FULL, "dp4a")
    yield from _product(arch, DECODER.axes, _FULL)
    yield from _product(arch, gradients.LOWRANK_SHARED_INPUT, _FULL, limbs=3)
    yield from _product(arch, gradients.LOWRANK_WEIGHT, _FULL, limbs=3)
    yield from _product(arch, gradients.DECODER_INPUT, _COMPACT, limbs=2)
    if arch.features["wgmma"]:
        yield from _product(arch, gradients.DECODER_INPUT, _FULL, limbs=3)
    yield from _product(arch, gradients.DECODER_INPUT, _FULL, "fma", limbs=3)


def choices(arch: Arch) -> dict[str, str]:
    return {
        "lowbit: forward products": _product(arch, LOWRANK.axes, _COMPACT)[0].name,
        "lowbit: gradients": _product(arch, gradients.DECODER_INPUT, _COMPACT, limbs=3)[0].name,
    }
