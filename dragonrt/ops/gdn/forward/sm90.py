"""chunk_mma on wgmma and TMA, kernels/gdn/chunk_mma.cuh. The backward pass scans with it too."""

from dataclasses import dataclass
from typing import NamedTuple

from dragonrt.ops.gdn.choose import (
    SEQUENCE_PARTS,
    SM90_CHUNK,
    SM90_CONSUMER_BLOCKS,
    resident_clusters,
)
from dragonrt.ops.gdn.problem import CALL, Problem, Rule
from dragonrt.runtime.dtypes import FLOAT16
from dragonrt.runtime.layout import ALIGNMENT, Layout
from dragonrt.runtime.params import I32, POINTER, TENSOR_MAP, Struct, TensorMap
from dragonrt.runtime.script import Script

_SCHEDULE = Struct(
    "gdn::sm90::Schedule",
    checkpoints=POINTER,
    jobs=I32,
    pieces=I32,
    begin=I32,
    end=I32,
    concurrent=I32,
)
_BOX = SM90_CHUNK, 1, SM90_CHUNK, 1, 1
_ANY_END = 2**31  # the window does all the masking, so one tensor map serves every length


@dataclass(frozen=True)
class ChunkMma(Problem):
    template = "gdn/chunk_mma"
    parameters = CALL, _SCHEDULE, *[TENSOR_MAP] * 4
    pdl = True
    threads = 512
    tiled_output: bool  # TMA stores it; otherwise the threads do, element by element
    scan_pass: str = "Output"  # or another Pass of kernels/gdn/sm90/job.cuh
    has_producer_block: bool = False  # a third block of the cluster prepares the chunks
    scaled_output: bool = False

    @property
    def shared_bytes(self) -> int:
        tiles, vectors_and_barriers = (4 * 6 + 3) * 2 * SM90_CHUNK**2, 10 * 1024
        bounds = 1024 if self.element == FLOAT16 else 0
        return tiles + vectors_and_barriers + bounds


class Schedule(NamedTuple):
    """A launch covers [begin/64, end/64) of each sequence, in `pieces` equal parts.

    A `concurrent` launch runs beside the previous one, which must be marked `joined`. That one then
    waits for an idle card: otherwise some clusters of both take half as long again, probably
    because neighbouring SMs run different kernels.
    """

    jobs: int
    pieces: int = 1
    begin: int = 0
    end: int = SEQUENCE_PARTS
    concurrent: bool = False
    joined: bool = False
    checkpoints: Layout | None = None


def launch(script: Script, x: Rule) -> None:
    """A single launch, in which a cluster takes all of a sequence."""
    sm_count = script.target.sm_count
    fields, producer = (*x.problem, can_tile_output(x), "Output"), has_producer(sm_count, x.heads)
    config = ChunkMma(*fields, producer, bool(x.out_scales))
    script.precompile(ChunkMma(*fields, not producer, config.scaled_output))  # for other sizes
    scan(
        script, config, x, Schedule(x.heads, checkpoints=x.out_scales), resident_clusters(sm_count)
    )


def has_producer(sm_count: int, jobs: int) -> bool:
    """A cluster lies within one GPC, so clusters of three cannot use every SM."""
    return jobs <= sm_count // 4


def can_tile_output(x: Rule) -> bool:
    return x.out.dtype == x.q.dtype and x.out.tileable


def scan(script: Script, config: ChunkMma, x: Rule, schedule: Schedule, clusters: int) -> None:
    """One launch of the kernel, on at most so many clusters."""
    jobs, pieces, begin, end, concurrent, joined, checkpoints = schedule
    q, k, v = token_window(x.q), token_window(x.k), token_window(x.v)
    script.launch(
        config,
        (SM90_CONSUMER_BLOCKS + config.has_producer_block) * min(jobs, clusters),
        x.call(),
        _SCHEDULE(
            checkpoints=checkpoints,
            jobs=jobs,
            pieces=pieces,
            begin=begin,
            end=end,
            concurrent=concurrent,
        ),
        *(q, k, v, token_window(x.out) if config.tiled_output else v),
        pdl=not joined,
    )


def token_window(x: Layout) -> TensorMap | None:
    """The tensor map of [B,T,H,128]; kernels/gdn/sm90/window.cuh explains its axes."""
    (batch, tokens, heads, size), (by_batch, by_token, by_head, _) = x.shape, x.strides
    if not batch * tokens:  # no kernel will read it, and the driver would refuse it
        return None
    # An axis of size one may have any stride, which the driver might refuse too.
    by_batch = by_batch if batch > 1 else ALIGNMENT
    by_token = by_token if tokens > 1 else ALIGNMENT
    by_head = by_head if heads > 1 else ALIGNMENT
    sizes = size, heads, SM90_CHUNK, _ANY_END, batch
    shape = x.dtype.itemsize, sizes, (by_head, by_token, by_token, by_batch), _BOX
    return x.name, x.offset - SM90_CHUNK * by_token, shape
