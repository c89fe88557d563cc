"""The one place that picks a design for a call of the delta rule, forward or backward.

Unless the caller allows a split, the choice depends on the card, the type and the head sizes alone,
so that a sequence has the same bits at any length and in any batch.
"""

from enum import Enum, auto
from typing import NamedTuple

from dragonrt.ops.gdn.cuts import BackwardCut, Cut, best_backward_cut, best_cut
from dragonrt.runtime.arch import Arch, Target
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType

ALGORITHMS = ("token_pipe", "token_warp", "token_fast", "chunk_fma", "chunk_mma")
SM80_CHUNK = 32
SM90_HEAD_SIZE = 128
SM90_CHUNK = 64
SM90_CONSUMER_BLOCKS = 2  # of a cluster, which scans one head at a time

# Shorter keys all resemble each other, which costs accuracy on tensor cores unless they get a
# second limb. With shorter values, preparing the chunks costs more than the tensor cores save.
LEAST_TENSOR_CORE_HEAD = 32


class Kernels(Enum):
    MULTIPLY_ADD = auto()
    SM80 = auto()  # mma.sync
    SM90 = auto()  # wgmma and TMA, on 16-bit rows
    SM90_FP32 = auto()  # wgmma on float32 rows, forward only


class Design(NamedTuple):
    kernels: Kernels
    algorithm: str
    cut: Cut | None = None
    backward_cut: BackwardCut | None = None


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
    types = (BFLOAT16,) if by_channel else (BFLOAT16, FLOAT16) if backward else (element,)
    if not _fits_sm90(arch, head_sizes) or element not in types:
        return Design(Kernels.SM80, algorithm)
    if backward:
        backward_cut = best_backward_cut(target.sm_count, *may_split) if may_split else None
        return Design(Kernels.SM90, algorithm, backward_cut=backward_cut)
    cut = best_cut(target.sm_count, *may_split, leads_in=not by_channel) if may_split else None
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
