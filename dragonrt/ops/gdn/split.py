"""Long sequences with few heads, cut so that several clusters share each head, for either gate.

Launches in one row run beside each other. The forward pass has a prefix and equal pieces:

    the prefix's output  |  the transition of each piece but the last
    the pieces' first states, by kernels/gdn/join_pieces.cuh
    the pieces' outputs

The backward pass scans both ways, and the two scans share their pieces' A:

    the last piece in reverse  |  inner pieces in reverse, for B  |  the prefix's errors  |  A and B
    the states between the pieces, and then their gradients
    all but the last piece in reverse  |  the errors after the prefix
"""

from dataclasses import dataclass
from typing import ClassVar

from dragonrt.ops.gdn.choose import SM90_HEAD_SIZE
from dragonrt.ops.gdn.cuts import WHOLE, BackwardCut, Cut, resident_clusters
from dragonrt.ops.gdn.pieces import Scan, Schedule
from dragonrt.ops.gdn.problem import Rule
from dragonrt.runtime.config import PdlConfig
from dragonrt.runtime.dtypes import FLOAT32
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import I32, Struct, View
from dragonrt.runtime.script import Script

_JOIN = Struct("gdn::join_pieces::Call", linear=View(3), states=View(3), heads=I32, steps=I32)
_STATE, _LINEAR, _GRADIENT = range(3)


@dataclass(frozen=True)
class JoinPieces(PdlConfig):
    template = "gdn/join_pieces"
    parameters = (_JOIN,)
    shared_bytes = 3 * 32 * (4 * 512 + 32) + 2 * 8 * 32 * 3 * 16 + 32
    blocks_per_head: ClassVar[int] = 8
    reverse: bool


class _Matrices:
    """For each piece: the state after it, its A, and the gradient of the state before it."""

    def __init__(self, script: Script, x: Rule, pieces: int, kinds: int) -> None:
        shape = x.sequences.number, pieces, kinds, x.v.shape[2], SM90_HEAD_SIZE, SM90_HEAD_SIZE
        self._script, self._all = script, script.scratch(FLOAT32, *shape)
        self.step = self._all.strides[1]

    def of(self, piece: int, kind: int = _STATE) -> Layout:
        """[N,Hv,K,V]. Each lies as [value, key], which is how join_pieces reads it."""
        (count, _, _, *shape), (by_sequence, _, by_kind, *rest) = self._all.shape, self._all.strides
        offset = piece * self.step + kind * by_kind
        return self._all.view((count, *shape), (by_sequence, *rest), offset).transposed()

    def join(self, known: int, steps: int, kind: int = _STATE) -> None:
        """From the matrix of one piece to those of the next few; of earlier ones for a gradient."""
        reverse = kind == _GRADIENT
        direction = -1 if reverse else 1
        states, linear = [
            x.view(
                (x.shape[0], steps, x.shape[1]), (x.strides[0], direction * self.step, x.strides[1])
            )
            for x in (self.of(known, kind), self.of(known + direction, _LINEAR))
        ]
        count, _, heads = states.shape
        blocks = count * heads * JoinPieces.blocks_per_head if steps else 0
        call = _JOIN(linear=linear, states=states, heads=heads, steps=steps)
        self._script.launch(JoinPieces(reverse), blocks, call)


def forward(script: Script, scan: Scan, x: Rule, cut: Cut) -> None:
    """The matrices count the prefix as piece 0."""
    (prefix, pieces), clusters = cut, resident_clusters(script.target.sm_count)
    matrices, step = _Matrices(script, x, pieces, kinds=2), (WHOLE - prefix) // pieces
    known, inner = matrices.of(0), pieces - 1

    scan("Output", x._replace(state_out=known), Schedule(x.heads, end=prefix, joined=True))
    places = prefix, step, prefix + inner * step
    schedule = Schedule(
        clusters - x.heads, inner, *places, inner, out_step=matrices.step, concurrent=True
    )
    scan("Transitions", x._replace(state_in=None, state_out=matrices.of(1)), schedule)
    matrices.join(0, inner)
    schedule = Schedule(clusters, pieces, prefix, step, in_step=matrices.step)
    scan("Output", x._replace(state_in=known), schedule)


def backward(script: Script, scan: Scan, errors: Rule, reverse: Rule, cut: BackwardCut) -> None:
    """What the inner pieces store in their first scan in reverse is overwritten by their second."""
    (pieces, prefix, step), heads = cut, errors.heads
    matrices, last = _Matrices(script, errors, pieces, kinds=3), pieces - 1
    others = resident_clusters(script.target.sm_count) - last * heads
    inner = Schedule(0, last - 1, step, step, last * step, out_step=matrices.step, concurrent=True)

    x = reverse._replace(state_out=matrices.of(last, _GRADIENT))
    scan("Reverse", x, Schedule(heads, begin=last * step, joined=True))
    x = reverse._replace(state_in=None, state_out=matrices.of(1, _GRADIENT))
    scan("Reverse", x, inner._replace(clusters=inner.pieces * heads))
    x = errors._replace(state_out=matrices.of(prefix - 1))
    scan("Errors", x, Schedule(heads, end=prefix * step, concurrent=True))
    x = errors._replace(state_in=None, state_out=matrices.of(1))
    scan("Transitions", x, inner._replace(clusters=others - heads, constants=last - prefix))

    matrices.join(prefix - 1, last - prefix)
    matrices.join(last, last - 1, _GRADIENT)

    rest = Schedule(last * heads, last, 0, step, last * step, in_step=matrices.step, joined=True)
    scan("Reverse", reverse._replace(state_in=matrices.of(1, _GRADIENT)), rest)
    rest = Schedule(
        others, pieces - prefix, prefix * step, step, in_step=matrices.step, concurrent=True
    )
    scan("Errors", errors._replace(state_in=matrices.of(prefix - 1)), rest)
