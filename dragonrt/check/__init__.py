"""`dragonrt check`: every kernel, on the user's card, against float64."""

from dragonrt.check import bdh, dragon, gdn, gdn_layer, lowbit, matmul
from dragonrt.check.case import Check, Transfer
from dragonrt.runtime.arch import Arch

__all__ = ["Check", "Transfer", "checks"]


def checks(arch: Arch) -> list[Check]:
    return [
        check
        for family in (gdn, gdn_layer, matmul, lowbit, dragon, bdh)
        for check in family.checks(arch)
    ]
