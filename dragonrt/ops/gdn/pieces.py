"""One launch of a scan on wgmma, over pieces of each sequence; see kernels/gdn/pieces.cuh."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from dragonrt.ops.gdn.cuts import WHOLE
from dragonrt.ops.gdn.problem import Rule
from dragonrt.runtime.params import I32, I64, Packed, Struct

PIECES = Struct(
    "gdn::Pieces", count=I32, begin=I32, step=I32, end=I32, constants=I32, in_step=I64, out_step=I64
)


class Schedule(NamedTuple):
    """A `concurrent` launch runs beside the previous ones, of which the first is marked `joined`.

    That one then waits for an idle card: otherwise some clusters of both take half as long again,
    probably because neighbouring SMs run different kernels.
    """

    clusters: int  # the most that it may take
    pieces: int = 1
    begin: int = 0
    step: int = 0
    end: int = WHOLE
    constants: int = 0
    in_step: int = 0
    out_step: int = 0
    concurrent: bool = False
    joined: bool = False

    def jobs(self, x: Rule) -> int:
        return x.heads * (self.pieces + self.constants)

    def packed(self) -> Packed:
        _, count, begin, step, end, constants, in_step, out_step, _, _ = self
        return PIECES(
            count=count,
            begin=begin,
            step=step,
            end=end,
            constants=constants,
            in_step=in_step,
            out_step=out_step,
        )


# Adds the launch of a pass: "Output", "Transitions", "Errors" or "Reverse".
Scan: TypeAlias = Callable[[str, Rule, Schedule], None]
