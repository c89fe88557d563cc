"""One call on the card, and how far its results are from float64."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from dragonrt.reference.accuracy import errors
from dragonrt.runtime.layout import Array

Move: TypeAlias = Callable[[Array], Array]
Pairs: TypeAlias = list[tuple[Array, Array]]  # each a result on the device, and the float64 one


class Transfer(NamedTuple):
    """Inputs and references are made on the host, so that nothing trusts the card."""

    to_device: Move
    to_host: Move


@dataclass(frozen=True)
class Check:
    kernels: str
    case: str
    limit: float
    run: Callable[[Move], Pairs]

    def error(self, transfer: Transfer) -> float:
        pairs = self.run(transfer.to_device)
        return float(np.max([errors(transfer.to_host(x), y).relative_l2 for x, y in pairs]))
