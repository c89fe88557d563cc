"""Every kernel, read off the scripts of example calls. A new family adds its own catalog here."""

from dragonrt.ops.bdh import catalog as bdh
from dragonrt.ops.gdn import catalog as gdn
from dragonrt.ops.gdn.layer import catalog as gdn_layer
from dragonrt.ops.lowbit import catalog as lowbit
from dragonrt.ops.matmul import catalog as matmul
from dragonrt.ops.recurrent import catalog as recurrent
from dragonrt.ops.rwkv8 import catalog as rwkv8
from dragonrt.runtime.arch import Arch, Target
from dragonrt.runtime.config import KernelConfig

_FAMILIES = (gdn, gdn_layer, matmul, lowbit, recurrent, rwkv8, bdh)
_SM_COUNT = 132  # an H100's


def target_for(arch: Arch) -> Target:
    return Target(arch, _SM_COUNT)


def kernels(arch: Arch) -> list[KernelConfig]:
    """Every kernel, in configurations that between them reach all of its code."""
    scripts = (script for family in _FAMILIES for script in family.scripts(target_for(arch)))
    return list(dict.fromkeys(config for script in scripts for config in script.configs))


def choices(arch: Arch) -> dict[str, str]:
    """The kernels that each kind of call gets."""
    tables = (family.choices(target_for(arch)) for family in _FAMILIES)
    return {call: names for table in tables for call, names in table.items()}
