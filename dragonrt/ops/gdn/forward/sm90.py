"""chunk_mma on wgmma and TMA, kernels/gdn/chunk_mma.cuh. The backward pass scans with it too."""

from dataclasses import dataclass

from dragonrt.ops.gdn import split
from dragonrt.ops.gdn.choose import SM90_CHUNK, SM90_CONSUMER_BLOCKS
from dragonrt.ops.gdn.cuts import Cut, Share, resident_clusters, share_card
from dragonrt.ops.gdn.pieces import PIECES, Schedule
from dragonrt.ops.gdn.problem import CALL, Problem, Rule
from dragonrt.ops.gdn.stages.gather import Gather, copied
from dragonrt.runtime.dtypes import FLOAT16, FLOAT32
from dragonrt.runtime.layout import ALIGNMENT, Layout
from dragonrt.runtime.params import I32, POINTER, TENSOR_MAP, Packed, Struct, TensorMap
from dragonrt.runtime.script import Script

_SHARE = Struct("gdn::sm90::Share", first_head=I32, heads=I32, cuts=I32)
_SCHEDULE = Struct(
    "gdn::sm90::Schedule",
    checkpoints=POINTER,
    jobs=I32,
    pieces=PIECES,
    share=_SHARE,
    concurrent=I32,
    follows_join=I32,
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
    has_producer_blocks: bool = False  # two more blocks of the cluster prepare the chunks
    scaled_output: bool = False
    leads_in: bool = False  # each piece of a sequence scans the earlier ones for its state

    @property
    def shared_bytes(self) -> int:
        tiles, vectors_and_barriers = (4 * 6 + 3) * 2 * SM90_CHUNK**2, 10 * 1024
        bounds = 1024 if self.element == FLOAT16 else 0
        return tiles + vectors_and_barriers + bounds


def launch(script: Script, x: Rule, cut: Cut | None) -> None:
    if cut is None:
        _unsplit(script, x)
        return

    def scan_pass(name: str, rule: Rule, schedule: Schedule) -> None:
        tiled_output = name == "Output" and can_tile_output(x)
        scan(script, ChunkMma(*x.problem, tiled_output, name), rule, schedule)

    split.forward(script, scan_pass, x, cut)


def precompile_unsplit(script: Script, x: Rule) -> list[ChunkMma]:
    """The plain kernel, that with producer blocks, and that with lead-ins, for any later size."""
    fields, scaled = (*x.problem, can_tile_output(x), "Output"), bool(x.out_scales)
    kinds = (False, False), (True, True), (False, _may_lead_in(x))
    configs = [ChunkMma(*fields, producer, scaled, leads_in) for producer, leads_in in kinds]
    script.precompile(*configs)
    script.target.clusters_of_four()  # the first time, this compiles a kernel too
    if _may_lead_in(x) and _same_memory(x.state_in, x.state_out):
        script.precompile(Gather(FLOAT32, FLOAT32))
    return configs


def _may_lead_in(x: Rule) -> bool:
    """A lead-in reads what other pieces would overwrite: V, or a state that a route leads to."""
    return x.routes is None and not _same_memory(x.v, x.out)


def _unsplit(script: Script, x: Rule) -> None:
    plain, with_producer, with_lead_ins = precompile_unsplit(script, x)
    shares = share_card(script.target, x.heads, _may_lead_in(x) * x.sequences.tokens)
    has_lead_ins = any(share.cuts != (0, 64) for share in shares)
    if has_lead_ins and x.state_in and _same_memory(x.state_in, x.state_out):
        x = x._replace(state_in=copied(script, x.state_in, FLOAT32))
    clusters, others = resident_clusters(script.target.sm_count), len(shares) > 1
    without_producer = with_lead_ins if has_lead_ins else plain
    for i, share in enumerate(shares):
        config = with_producer if share.has_producer_blocks else without_producer
        rule = x if share.cuts[-1] == 64 else x._replace(state_out=None)
        schedule = Schedule(
            clusters, len(share.cuts) - 1, concurrent=i > 0, joined=others and not i
        )
        scan(script, config, rule, schedule, x.out_scales, share)


def _same_memory(x: Layout | None, y: Layout | None) -> bool:
    return x is not None and y is not None and (x.name, x.offset) == (y.name, y.offset)


def can_tile_output(x: Rule) -> bool:
    return x.out.dtype == x.q.dtype and x.out.tileable


def scan(
    script: Script,
    config: ChunkMma,
    x: Rule,
    schedule: Schedule,
    checkpoints: Layout | None = None,
    share: Share | None = None,
) -> None:
    """One launch of the kernel."""
    jobs = len(share.heads) * schedule.pieces if share else schedule.jobs(x)
    q, k, v = map(token_window, x[:3])
    script.launch(
        config,
        SM90_CONSUMER_BLOCKS * (1 + config.has_producer_blocks) * min(jobs, schedule.clusters),
        x.call(),
        _SCHEDULE(
            checkpoints=checkpoints,
            jobs=jobs,
            pieces=schedule.packed(),
            share=share and _packed(share),
            concurrent=schedule.concurrent,
            follows_join=schedule.in_step != 0,
        ),
        *(q, k, v, token_window(x.out) if config.tiled_output else v),
        pdl=not schedule.joined,
    )


def _packed(share: Share) -> Packed:
    cuts = int.from_bytes(share.cuts, "little")
    return _SHARE(first_head=share.heads.start, heads=len(share.heads), cuts=cuts)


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
