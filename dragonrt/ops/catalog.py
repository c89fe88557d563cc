"""Every family's kernels in one list. A new family adds its own catalog module here."""

from dragonrt.ops.gdn import catalog as gdn
from dragonrt.ops.lowbit import catalog as lowbit
from dragonrt.ops.matmul import catalog as matmul
from dragonrt.ops.recurrent import catalog as recurrent
from dragonrt.ops.rwkv8 import catalog as rwkv8
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.device import KernelConfig

_FAMILIES = (gdn, matmul, lowbit, recurrent, rwkv8)


def kernels(arch: Arch) -> list[KernelConfig]:
    return list(dict.fromkeys(x for family in _FAMILIES for x in family.kernels(arch)))


def choices(arch: Arch) -> dict[str, str]:
    """The kernel that each kind of call gets."""
    return {call: name for family in _FAMILIES for call, name in family.choices(arch).items()}
