"""Long sequences with few heads, cut so that several clusters of chunk_mma share each head.

A sequence is a prefix, whose first state is known, and then equal pieces:

    first    the prefix's output  |  beside it, the transition of each piece but the last
    second   the pieces' first states, by kernels/gdn/join_pieces.cuh
    third    the pieces' outputs
"""

from dataclasses import dataclass
from typing import ClassVar

from dragonrt.ops.gdn.choose import SM90_HEAD_SIZE, Cut, resident_clusters, transition_jobs
from dragonrt.ops.gdn.forward.sm90 import ChunkMma, Schedule, can_tile_output, scan
from dragonrt.ops.gdn.problem import Rule
from dragonrt.runtime.config import PdlConfig
from dragonrt.runtime.dtypes import FLOAT32
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import I32, POINTER, Struct
from dragonrt.runtime.script import Script

_JOIN = Struct("gdn::join_pieces::Call", transitions=POINTER, starts=POINTER, heads=I32, pieces=I32)


@dataclass(frozen=True)
class JoinPieces(PdlConfig):
    template = "gdn/join_pieces"
    parameters = (_JOIN,)
    shared_bytes = 4 * SM90_HEAD_SIZE * 8 * (1 + 8)
    blocks_per_head: ClassVar[int] = 16


def launch(script: Script, x: Rule, cut: Cut) -> None:
    heads, sequences, pieces = x.v.shape[2], x.sequences.number, cut.pieces
    transitions = _states(script, transition_jobs(sequences, pieces), heads)
    starts = _states(script, sequences * pieces, heads)
    first_starts = starts.view(starts.shape, (pieces * starts.strides[0], *starts.strides[1:]))
    outputs = ChunkMma(*x.problem, can_tile_output(x))
    clusters = resident_clusters(script.target.sm_count)

    prefixes = Schedule(x.heads, end=cut.prefix, joined=True)
    scan(script, outputs, x._replace(state_out=first_starts), prefixes, clusters)
    scan(
        script,
        ChunkMma(*x.problem, tiled_output=False, scan_pass="Transitions"),
        x._replace(state_in=None, state_out=transitions),
        Schedule(transition_jobs(x.heads, pieces), pieces, begin=cut.prefix, concurrent=True),
        clusters - x.heads,
    )
    join = _JOIN(transitions=transitions, starts=starts, heads=heads, pieces=pieces)
    script.launch(JoinPieces(), x.heads * JoinPieces.blocks_per_head, join)
    rest = Schedule(x.heads * pieces, pieces, begin=cut.prefix)
    scan(script, outputs, x._replace(state_in=starts), rest, clusters)


def _states(script: Script, count: int, heads: int) -> Layout:
    """Each lies as [value, key], which is how join_pieces reads it."""
    return script.scratch(FLOAT32, count, heads, SM90_HEAD_SIZE, SM90_HEAD_SIZE).transposed()
