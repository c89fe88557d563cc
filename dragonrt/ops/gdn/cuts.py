"""Where to cut long sequences with few heads, so that the scans on wgmma fill the card.

`heads` are counted over all sequences. Times were measured on an H200. Their unit is that of one
chunk of 64 tokens in a forward pass on a full card.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from dragonrt.runtime.arch import Target
from dragonrt.runtime.sizes import ceil_div

WHOLE = 1 << 16  # places in a sequence are fractions of this; see kernels/gdn/pieces.cuh
_CHUNK, _GRAIN = 64, 128

_STATE_ONLY_TIME = 0.77  # of a chunk of a transition
_ERRORS_TIME, _REVERSE_TIME = 0.9, 1.16
_FEW_HEADS_TIME = 0.68  # of an unsplit chunk, with producer blocks and lead-ins
_JOIN_TIME_PER_PIECE = 0.9
_EXTRA_LAUNCHES_TIME = 14

# Where one, two and three clusters cut a sequence, in 64ths, so that they finish together. A
# lead-in saves about a fifth of a chunk's time, so a fourth would have a 200th of the tokens.
_PLAIN_CUTS = (0, 64), (0, 51, 64), (0, 51, 62, 64)
_PRODUCER_CUTS = (0, 64), (0, 54, 64), (0, 53, 62, 64)
# The same for one and two plain clusters beside one with producer blocks, which takes the rest.
_PREFIX_CUTS = (0, 42), (0, 42, 52)
_FEWEST_LEAD_IN_CHUNKS = 16


class Cut(NamedTuple):
    """The forward pass's: a prefix, and then equal pieces."""

    prefix: int  # a place
    pieces: int


class BackwardCut(NamedTuple):
    """The backward pass's: pieces of which all but the last are equal."""

    pieces: int
    prefix: int  # how many of them
    step: int  # from one to the next, in places


class Share(NamedTuple):
    """What one launch takes of an unsplit forward pass. No way of sharing it changes a bit."""

    has_producer_blocks: bool
    heads: range
    cuts: tuple[int, ...] = (0, 64)  # in 64ths, around its pieces, each of which has a lead-in


def tokens_before(place: int, tokens: int) -> int:
    return min(ceil_div(tokens, _GRAIN) * place // WHOLE * _GRAIN, tokens)


def resident_clusters(sm_count: int) -> int:
    """How many clusters of two blocks run at once."""
    return max(1, sm_count // 2)


def share_card(target: Target, heads: int, tokens: int) -> list[Share]:
    """The launches of an unsplit forward pass, which run beside each other.

    Clusters of four come first, since those of two fit wherever the others leave room.
    """
    fours, twos = target.clusters_of_four(), resident_clusters(target.sm_count)
    every = range(heads)
    if not heads or tokens < _FEWEST_LEAD_IN_CHUNKS * _CHUNK:
        return [Share(heads <= fours, every)]
    if heads > fours:
        # The SMs that no cluster of four can use may suffice for the last few heads.
        if fours and twos - 2 * fours >= len(_PLAIN_CUTS) * (heads - fours):
            return [Share(True, every[:fours]), Share(False, every[fours:], _PLAIN_CUTS[-1])]
        return [Share(False, every, _cuts(_PLAIN_CUTS, twos // heads))]
    if 2 * heads > fours and (spare := twos // heads - 2) > 0:
        prefix = _cuts(_PREFIX_CUTS, spare)
        return [Share(True, every, (prefix[-1], 64)), Share(False, every, prefix)]
    return [Share(True, every, _cuts(_PRODUCER_CUTS, fours // heads))]


def _cuts(table: Sequence[tuple[int, ...]], clusters: int) -> tuple[int, ...]:
    """For as many clusters as a head can have and use."""
    return table[min(max(clusters, 1), len(table)) - 1]


def best_cut(sm_count: int, heads: int, tokens: int, leads_in: bool = True) -> Cut | None:
    """None if unsplit sequences are faster, which may have lead-ins."""
    clusters, chunks = resident_clusters(sm_count), ceil_div(tokens, _CHUNK)
    best, least_time = None, chunks * (_FEW_HEADS_TIME if leads_in else 1.0)
    for pieces in range(2, clusters // heads + 1 if heads else 0):
        # The prefix lasts as long as the transitions take on the clusters that it leaves idle.
        rounds = ceil_div(2 * (pieces - 1) * heads, clusters - heads)
        prefix = _STATE_ONLY_TIME * rounds  # in pieces
        scanning = chunks * (prefix + 1) / (prefix + pieces)
        time = scanning + _JOIN_TIME_PER_PIECE * pieces + _EXTRA_LAUNCHES_TIME
        if time < least_time:
            best, least_time = Cut(int(WHOLE * prefix / (prefix + pieces)), pieces), time
    return best


def best_backward_cut(sm_count: int, heads: int, tokens: int) -> BackwardCut | None:
    """None if unsplit sequences are faster."""
    clusters, chunks = resident_clusters(sm_count), ceil_div(tokens, _CHUNK)
    best, least_time = None, chunks * _REVERSE_TIME
    for pieces in range(3, ceil_div(clusters, heads) if heads else 0):
        # In each half, every job in reverse has a cluster, and the others take what is left.
        others = clusters - (pieces - 1) * heads
        for prefix, last in product(range(1, min(pieces, 4)), (1, 1.25, 1.5)):
            transitions = ceil_div((2 * pieces - 3 - prefix) * heads, others - heads)
            rounds = ceil_div((pieces - prefix) * heads, others)
            # These are in pieces, and so is `last`, the last one's length.
            first = max(_REVERSE_TIME * last, _ERRORS_TIME * prefix, _STATE_ONLY_TIME * transitions)
            second = max(_REVERSE_TIME, _ERRORS_TIME * (rounds - 1 + last))
            length = pieces - 1 + last
            extra = 2 * (_JOIN_TIME_PER_PIECE * pieces + _EXTRA_LAUNCHES_TIME)
            if (time := chunks / length * (first + second) + extra) < least_time:
                best, least_time = BackwardCut(pieces, prefix, int(WHOLE / length)), time
    return best
