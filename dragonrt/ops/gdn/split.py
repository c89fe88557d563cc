"""Long sequences with few heads, cut so that several clusters of chunk_mma share each head.

A sequence is a lead, whose first state is known, and then equal pieces:

    first    the lead's output  |  beside it, what each piece but the last does to a state
    second   the pieces' first states, by kernels/gdn/join_pieces.cuh
    third    the pieces' outputs
"""

import dataclasses
import struct
from collections.abc import Sequence
from typing import NamedTuple

from dragonrt.ops.gdn import hopper
from dragonrt.ops.gdn.call import CALL_PARTS, NO_STATES
from dragonrt.ops.gdn.configs import ChunkMma, JoinPieces
from dragonrt.ops.gdn.hopper import STATE_BYTES, Schedule, scratch_states
from dragonrt.ops.sizes import ceil_div
from dragonrt.runtime.arrays import Layout, Tensor
from dragonrt.runtime.device import Device

# Times on an H100, in chunks of a whole sequence, which has a helper wherever it could be split.
_CHUNK_OF_A_SPLIT = 1.25
_JOINING_A_PIECE = 1
_FURTHER_LAUNCHES = 34

_MAP_OVER_OUTPUT = 0.7  # the time of a map's job, over that of the same tokens' output

_JOIN = struct.Struct("=2Q2i")


class Cut(NamedTuple):
    lead: int  # in 64ths of the sequence
    pieces: int


def best_cut(multiprocessors: int, heads: int, tokens: int) -> Cut | None:
    """None if whole sequences are faster. `heads` are counted over all sequences."""
    clusters, chunks = hopper.clusters_of(multiprocessors), ceil_div(tokens, ChunkMma.tile)
    best, least_time = None, float(chunks)
    for pieces in range(2, clusters // heads + 1 if heads else 0):
        # The lead lasts as long as the maps take on the clusters that it leaves.
        lead = _MAP_OVER_OUTPUT * ceil_div(_map_jobs(heads, pieces), clusters - heads)
        scanning = _CHUNK_OF_A_SPLIT * chunks * (lead + 1) / (lead + pieces)
        time = scanning + _JOINING_A_PIECE * pieces + _FURTHER_LAUNCHES
        if time < least_time:
            best, least_time = Cut(int(hopper.WHOLE * lead / (lead + pieces)), pieces), time
    return best


def _map_jobs(heads: int, pieces: int) -> int:
    return 2 * (pieces - 1) * heads


class Launches:
    """Its arrays are q, k, v and the output."""

    def __init__(
        self, device: Device, config: ChunkMma, arrays: Sequence[Layout], sequences: int, cut: Cut
    ) -> None:
        heads = arrays[2].shape[2]
        leads, maps = sequences * heads, _map_jobs(sequences * heads, cut.pieces)
        mapping = dataclasses.replace(config, scan_pass="Transitions", tiled_output=False)
        lead = Schedule(leads, end=cut.lead, leads=True)
        pieces = Schedule(leads * cut.pieces, cut.pieces, begin=cut.lead)
        beside = pieces._replace(jobs=maps, runs_beside=True)
        self._device, self._windows = device, hopper.Windows(device, config, arrays)
        self._lead = hopper.prepare_pass(device, config, lead)
        self._find_maps = hopper.prepare_pass(device, mapping, beside, busy_clusters=leads)
        self._join = device.prepare(JoinPieces(), leads * JoinPieces.blocks_a_head)
        self._pieces = hopper.prepare_pass(device, config, pieces)
        self._counts = heads, cut.pieces
        self._maps_bytes = maps * STATE_BYTES
        self._scratch_bytes = self._maps_bytes + leads * cut.pieces * STATE_BYTES

    def __call__(self, stream: int, call: bytes, arrays: Sequence[Tensor]) -> None:
        maps, _kept = self._device.scratch(self._scratch_bytes)
        starts, windows = maps + self._maps_bytes, self._windows.encode(arrays)
        by_token, initial, final, rest = CALL_PARTS.unpack(call)
        heads, pieces = self._counts
        after_lead = scratch_states(starts, pieces * heads)
        each_map, each_start = scratch_states(maps, heads), scratch_states(starts, heads)
        self._lead(stream, by_token + initial + after_lead + rest, windows)
        self._find_maps(stream, by_token + NO_STATES + each_map + rest, windows)
        self._join(stream, _JOIN.pack(maps, starts, heads, pieces))
        self._pieces(stream, by_token + each_start + final + rest, windows)
