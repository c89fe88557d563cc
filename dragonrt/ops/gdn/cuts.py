"""Where to cut long sequences with few heads, so that the scans on wgmma fill the card.

`heads` are counted over all sequences. Times were measured on an H200. Their unit is that of one
chunk of 64 tokens in a forward pass on a full card.
"""

from itertools import accumulate, product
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

_LEAD_IN_SAVING = 0.25, 0.18  # of a chunk's time, without producer blocks and with them
_SLOWER_PREFIX = 42  # the 64ths that a cluster without them takes beside one that has them
_MOST_LEAD_IN_PIECES = 3  # a fourth would have a 200th of the tokens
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


class Sharing(NamedTuple):
    """How an unsplit forward pass uses idle SMs. None of it changes a bit."""

    has_producer_blocks: bool
    # In 64ths, around the pieces that have lead-ins. A launch without producer blocks takes what
    # lies before them.
    cuts: tuple[int, ...]


def tokens_before(place: int, tokens: int) -> int:
    return min(ceil_div(tokens, _GRAIN) * place // WHOLE * _GRAIN, tokens)


def resident_clusters(sm_count: int) -> int:
    """How many clusters of two blocks run at once."""
    return max(1, sm_count // 2)


def share_card(target: Target, heads: int, tokens: int) -> Sharing:
    """Cuts the sequences where all clusters will finish together."""
    fours, twos = target.clusters_of_four(), resident_clusters(target.sm_count)
    has_producers = heads <= fours
    count = min((fours if has_producers else twos) // max(heads, 1), _MOST_LEAD_IN_PIECES)
    if tokens < _FEWEST_LEAD_IN_CHUNKS * _CHUNK:
        return Sharing(has_producers, (0, 64))
    if has_producers and count == 1 and 3 * heads <= twos:
        return Sharing(True, (_SLOWER_PREFIX, 64))
    saving = _LEAD_IN_SAVING[has_producers]
    ends = list(accumulate(saving**i for i in range(max(count, 1))))
    return Sharing(has_producers, (0, *(round(64 * end / ends[-1]) for end in ends)))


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
