"""Which architecture the templates are rendered for, and what it can do."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from dragonrt.runtime import driver, nvrtc
from dragonrt.runtime.errors import GpuUnavailableError
from dragonrt.runtime.install import OLDEST_CARD
from dragonrt.runtime.private import RAW_ENVIRONMENT

HOPPER = 90
_VARIABLES = ("DRAGONRT_ARCH", "LOW_BIT_CUDA_NVRTC_ARCH")
_RAW_NAME, _RAW_OTHER_NAME = map(os.environ.encodekey, _VARIABLES)
_SPELLING = re.compile(r"(?:sm_|compute_)?(\d{1,2})\.?(\d)[af]?", re.IGNORECASE)
# The most that a block may ask for, in KB. Any architecture not listed has at least 99.
_SHARED_KB = {61: 48, 62: 48, 70: 96, 72: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}

_forced: ContextVar[str | None] = ContextVar("forced_arch", default=None)


@dataclass(frozen=True)
class Arch:
    """A compute capability, such as 90. `str()` gives "compute_90"; `source` says who chose it."""

    number: int
    source: str = field(default="argument", compare=False)
    card_shared_bytes: int | None = field(default=None, repr=False)  # where the card has less

    def __str__(self) -> str:
        return f"compute_{self.number}"

    @cached_property
    def features(self) -> dict[str, bool]:
        """The instruction families that kernels rendered for this architecture may use."""
        hopper = self.number == HOPPER
        return {"dp4a": self.number >= 61, "mma": self.number >= 80, "wgmma": hopper, "tma": hopper}

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block can have."""
        return self.card_shared_bytes or 1024 * _SHARED_KB.get(self.number, 99)

    def fitted_to(self, capability: int) -> "Arch":
        """A newer card may have less shared memory, as 8.6 has than 8.0."""
        available = Arch(capability).shared_bytes
        if self.runs_on(capability) and available < self.shared_bytes:
            return replace(self, card_shared_bytes=available)
        return self

    def runs_on(self, capability: int) -> bool:
        return self.number == capability if self.number == HOPPER else self.number <= capability

    def _repr_markdown_(self) -> str:
        """A table, for notebooks."""
        facts = {
            "architecture": str(self),
            "source": self.source,
            **{name: "yes" if used else "no" for name, used in self.features.items()},
            "shared memory a block": f"{self.shared_bytes // 1024} KB",
        }
        lines = facts, ["---"] * len(facts), facts.values()
        return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


class Target(NamedTuple):
    """All that the choice of a call's kernels may know of its card."""

    arch: Arch
    sm_count: int
    count_clusters: Callable[[], int] | None = None  # asks the card

    def clusters_of_four(self) -> int:
        """How many run at once on 9.0, at one block an SM.

        A cluster lies within one GPC, and cards of one model differ in their GPCs' sizes.
        """
        return self.count_clusters() if self.count_clusters else self.sm_count // 4


def parse(spelling: str | int | Arch, source: str = "arch") -> Arch:
    """Reads 90, 9.0, sm_90, sm_90a or compute_90, in any letter case."""
    match = _SPELLING.fullmatch(str(spelling).strip())
    if match is None or int(match[1] + match[2]) < OLDEST_CARD[12]:
        raise ValueError(
            f"{source}: expected a compute capability from 6.1 on, such as 90, 9.0 or sm_90, "
            f"got {spelling!r}"
        )
    return Arch(int(match[1] + match[2]), source)


@contextmanager
def forced(spelling: str | None) -> Iterator[None]:
    """The command line's --arch, which goes before every other source."""
    if spelling is not None:
        parse(spelling, "--arch")
    token = _forced.set(spelling)
    try:
        yield
    finally:
        _forced.reset(token)


def requested() -> tuple[str, str] | None:
    """The spelling and the source of an architecture that the user asked for."""
    spelling = _forced.get()
    if spelling is not None:
        return spelling, "--arch"
    raw = RAW_ENVIRONMENT
    if raw is not None and _RAW_NAME not in raw and _RAW_OTHER_NAME not in raw:
        return None
    for variable in _VARIABLES:
        spelling = os.environ.get(variable)
        if spelling and not spelling.isspace():
            return spelling, variable
    return None


def arch(device: int | None = None) -> Arch:
    """The architecture that kernels are rendered for on `device`, by default the current one.

    It comes from DRAGONRT_ARCH (or LOW_BIT_CUDA_NVRTC_ARCH), else the driver, else nvidia-smi,
    else it is the oldest that the installed NVRTC can compile for.
    """
    request = requested()
    chosen = parse(*request) if request else None
    index = None if device is None else int(device)
    try:
        card = driver.card(driver.current_device() if index is None else index)
    except GpuUnavailableError:
        if chosen:
            return chosen
    else:
        return chosen.fitted_to(card.capability) if chosen else Arch(card.capability, "driver")
    spelling = driver.capability_from_nvidia_smi(index or 0)
    if spelling is not None:
        return parse(spelling, "nvidia-smi")
    version = nvrtc.version()
    return Arch(OLDEST_CARD[12 if version and version[0] == 12 else 13], "default")
