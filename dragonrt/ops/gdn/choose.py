"""The one place that picks a design for a call of the delta rule, forward or backward.

Unless the caller allows a split, the choice depends on the card, the type and the head sizes alone,
so that a sequence has the same bits at any length and in any batch.
"""

from enum import Enum, auto
from typing import NamedTuple

from dragonrt.runtime.arch import Arch, Target
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32, DType
from dragonrt.runtime.sizes import ceil_div

ALGORITHMS = ("token_pipe", "token_warp", "token_fast", "chunk_fma", "chunk_mma")
SM80_CHUNK = 32
SM90_HEAD_SIZE = 128
SM90_CHUNK = 64
SM90_CONSUMER_BLOCKS = 2  # of a cluster, which scans one head at a time
SEQUENCE_PARTS = 64  # the sm90 kernel measures its share of a sequence in 64ths

# Shorter keys all resemble each other, which costs accuracy on tensor cores unless they get a
# second limb. With shorter values, preparing the chunks costs more than the tensor cores save.
LEAST_TENSOR_CORE_HEAD = 32

# A split's times on an H100. The unit is a chunk of an unsplit sequence, which always has a
# producer block where a split is possible.
_SPLIT_CHUNK_TIME = 1.25
_JOIN_TIME_PER_PIECE = 1
_EXTRA_LAUNCHES_TIME = 34
_TRANSITION_OVER_OUTPUT = 0.7  # the time of a transition's job, over that of its tokens' output


class Kernels(Enum):
    MULTIPLY_ADD = auto()
    SM80 = auto()  # mma.sync
    SM90 = auto()  # wgmma and TMA, on 16-bit rows
    SM90_FP32 = auto()  # wgmma on float32 rows, forward only


class Cut(NamedTuple):
    """A sequence as a prefix and equal pieces; see forward/split.py."""

    prefix: int  # in 64ths
    pieces: int


class Design(NamedTuple):
    kernels: Kernels
    algorithm: str
    cut: Cut | None = None


def design(
    target: Target,
    element: DType,
    head_sizes: tuple[int, int],
    algorithm: str = "auto",
    precision: str = "highest",
    *,
    backward: bool = False,
    by_channel: bool = False,
    may_split: tuple[int, int] | None = None,
) -> Design:
    """`may_split` has the value heads of all sequences, and the tokens."""
    arch = target.arch
    # These split float32 into limbs at any size, and so never have to round it.
    in_limbs = backward or by_channel
    reason = obstacle("chunk_mma", arch, element, "fast" if in_limbs else precision, head_sizes)
    if algorithm == "auto":
        narrow = not backward and min(head_sizes) < LEAST_TENSOR_CORE_HEAD
        algorithm = "token_fast" if narrow or reason else "chunk_mma"
    if algorithm != "chunk_mma":
        return Design(Kernels.MULTIPLY_ADD, algorithm)
    if reason:
        raise ValueError(f"algorithm: 'chunk_mma' cannot serve this call: {reason}")
    if by_channel:
        on_wgmma = _fits_sm90(arch, head_sizes) and element == BFLOAT16
        return Design(Kernels.SM90 if on_wgmma else Kernels.SM80, algorithm)
    if not _fits_sm90(arch, head_sizes) or (backward and element == FLOAT32):
        return Design(Kernels.SM80, algorithm)
    cut = best_cut(target.sm_count, *may_split) if may_split else None
    # Only the 16-bit kernel can split a sequence, which gains more than the rounded copies cost.
    if element == FLOAT32 and not (cut and precision == "fast"):
        return Design(Kernels.SM90_FP32, algorithm)
    return Design(Kernels.SM90, algorithm, cut)


def obstacle(
    algorithm: str,
    arch: Arch,
    element: DType,
    precision: str,
    head_sizes: tuple[int, int] = (SM90_HEAD_SIZE, SM90_HEAD_SIZE),
) -> str | None:
    """Why `algorithm` cannot serve such a forward call, if it cannot."""
    if algorithm != "chunk_mma":
        return None
    if not arch.features["mma"]:
        return f"it needs compute_80, and the architecture is {arch}"
    if element == FLOAT32 and precision != "fast" and not _fits_sm90(arch, head_sizes):
        return (
            'it rounds float32 to float16, which needs precision="fast", '
            "except on compute_90 with head sizes of 128"
        )
    return None


def _fits_sm90(arch: Arch, head_sizes: tuple[int, int]) -> bool:
    return head_sizes == (SM90_HEAD_SIZE, SM90_HEAD_SIZE) and arch.features["wgmma"]


def resident_clusters(sm_count: int) -> int:
    """How many clusters of the sm90 kernel run at once. They take its jobs in turn."""
    return max(1, sm_count // SM90_CONSUMER_BLOCKS)


def transition_jobs(heads: int, pieces: int) -> int:
    """Each piece but the last has a transition, S -> A S + B, and A and B are a job each."""
    return 2 * (pieces - 1) * heads


def best_cut(sm_count: int, heads: int, tokens: int) -> Cut | None:
    """None if unsplit sequences are faster. `heads` are counted over all sequences."""
    clusters, chunks = resident_clusters(sm_count), ceil_div(tokens, SM90_CHUNK)
    best, least_time = None, float(chunks)
    for pieces in range(2, clusters // heads + 1 if heads else 0):
        # The prefix lasts as long as the transitions take on the clusters that it leaves idle.
        rounds = ceil_div(transition_jobs(heads, pieces), clusters - heads)
        prefix = _TRANSITION_OVER_OUTPUT * rounds  # in pieces
        scanning = _SPLIT_CHUNK_TIME * chunks * (prefix + 1) / (prefix + pieces)
        time = scanning + _JOIN_TIME_PER_PIECE * pieces + _EXTRA_LAUNCHES_TIME
        if time < least_time:
            best, least_time = Cut(int(SEQUENCE_PARTS * prefix / (prefix + pieces)), pieces), time
    return best
