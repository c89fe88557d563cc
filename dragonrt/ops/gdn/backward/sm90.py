"""The backward pass on wgmma: two scans by chunk_mma, then kernels/gdn/segment_gradients.cuh."""

from dataclasses import dataclass

from dragonrt.ops.gdn import split
from dragonrt.ops.gdn.backward.arguments import Arguments, Options
from dragonrt.ops.gdn.choose import SM90_HEAD_SIZE
from dragonrt.ops.gdn.cuts import WHOLE, BackwardCut, resident_clusters
from dragonrt.ops.gdn.forward.sm90 import ChunkMma, scan, token_window
from dragonrt.ops.gdn.pieces import Scan, Schedule
from dragonrt.ops.gdn.problem import Problem, Rule
from dragonrt.ops.gdn.sequences import CHUNK_INDEX, Sequences
from dragonrt.runtime.dtypes import FLOAT16, FLOAT32, INT8
from dragonrt.runtime.params import F32, I32, POINTER, TENSOR_MAP, Struct, View
from dragonrt.runtime.script import PendingLaunch, Script
from dragonrt.runtime.sizes import ceil_div

_SEGMENT = 128
_FEWEST_CONCURRENT_SEGMENTS = 2  # of a sequence; fewer do not repay a launch
# How much longer "Reverse" takes. A share at the larger ratio of cuts.py is slower.
_REVERSE_OVER_ERRORS = 1.2
_MATRIX = SM90_HEAD_SIZE, SM90_HEAD_SIZE
_RECORDS_BYTES = 512  # follow a float16 checkpoint; see kernels/gdn/sm90/gains.cuh

_CALL = Struct(
    "gdn::sm90_backward::Call",
    g=View(3),
    beta=View(3),
    grad_g=View(3),
    grad_beta=View(3),
    states=POINTER,
    grad_states=POINTER,
    offsets=POINTER,
    segment_index=CHUNK_INDEX,
    tokens=I32,
    key_heads=I32,
    value_heads=I32,
    cyclic_heads=I32,
    scale=F32,
    jobs=I32,
    grad_v=View(4),
)
_TENSOR_MAPS = Struct(
    "gdn::sm90_backward::TensorMaps",
    **dict.fromkeys(("q", "k", "error", "grad_v", "grad_out", "grad_q", "grad_k"), TENSOR_MAP),
)


@dataclass(frozen=True)
class SegmentGradients(Problem):
    template = "gdn/segment_gradients"
    parameters = _CALL, _TENSOR_MAPS
    pdl = True
    threads = 384
    shared_bytes = 7 * 2 * _SEGMENT * SM90_HEAD_SIZE + 3 * 1024


def launch(
    script: Script,
    x: Arguments,
    sequences: Sequences,
    options: Options,
    cut: BackwardCut | None,
    consumes_v: bool,
    pending: PendingLaunch | None,
) -> None:
    element, key_heads, heads = x.q.dtype, x.q.shape[2], x.v.shape[2]
    segments = sequences.chunks(_SEGMENT)
    error = x.v if consumes_v else script.scratch(element, *x.v.shape)
    checkpoint_bytes = element.itemsize * SM90_HEAD_SIZE**2 + _RECORDS_BYTES * (element == FLOAT16)
    states = script.scratch(INT8, segments, heads, checkpoint_bytes)
    grad_states = script.scratch(INT8, segments, heads, checkpoint_bytes)
    shared = sequences, x.output_scale, options.normalize_qk, options.head_map == "cyclic"
    errors = Rule(x.q, x.k, x.v, x.g, x.beta, error, x.initial_state, None, *shared)
    first, last = x.grad_state, x.initial_state_gradient
    reverse = Rule(x.q, x.k, x.grad_output, x.g, x.beta, x.v_gradient, first, last, *shared)

    def scan_pass(name: str, rule: Rule, schedule: Schedule) -> None:
        checkpoints = {"Errors": states, "Reverse": grad_states}.get(name)
        config = ChunkMma(*errors.problem, checkpoints is not None, name)
        scan(script, config, rule, schedule, checkpoints)

    if cut:
        split.backward(script, scan_pass, errors, reverse, cut)
    else:
        _unsplit_scans(script, scan_pass, errors, reverse, pending)

    jobs = segments * key_heads
    call = _CALL(
        g=x.g,
        beta=x.beta,
        grad_g=x.g_gradient,
        grad_beta=x.beta_gradient,
        states=states,
        grad_states=grad_states,
        offsets=sequences.offsets,
        segment_index=sequences.chunk_index(_SEGMENT),
        tokens=sequences.tokens,
        key_heads=key_heads,
        value_heads=heads,
        cyclic_heads=errors.cyclic,
        scale=errors.scale,
        jobs=jobs,
        grad_v=x.v_gradient,
    )
    maps = _TENSOR_MAPS(
        q=token_window(x.q),
        k=token_window(x.k),
        error=token_window(error),
        grad_v=token_window(x.v_gradient),
        grad_out=token_window(x.grad_output),
        grad_q=token_window(x.q_gradient),
        grad_k=token_window(x.k_gradient),
    )
    script.launch(SegmentGradients(*errors.problem), min(jobs, script.target.sm_count), call, maps)


def _unsplit_scans(
    script: Script, scan: Scan, errors: Rule, reverse: Rule, pending: PendingLaunch | None
) -> None:
    """The two passes, which leave the state and its gradient at every segment."""
    sequences, sm_count = errors.sequences, script.target.sm_count
    clusters = resident_clusters(sm_count)
    mean_tokens = sequences.tokens // (max(1, sequences.number) if sequences.offsets else 1)
    idle_clusters, share = concurrent_share(sm_count, errors.heads, mean_tokens)
    first = rest = errors
    if in_parts := 0 < share < WHOLE:
        midway = script.scratch(FLOAT32, sequences.number, errors.v.shape[2], *_MATRIX)
        first, rest = errors._replace(state_out=midway), errors._replace(state_in=midway)
    if pending and in_parts:
        # The part of "Errors" that has the card to itself goes first, and leaves SMs to `pending`.
        scan("Errors", first, Schedule(clusters, end=WHOLE - share, joined=True))
        pending(script, True)
        scan("Reverse", reverse, Schedule(clusters, joined=True))
        scan("Errors", rest, Schedule(idle_clusters, begin=WHOLE - share, concurrent=True))
        return
    if pending:
        pending(script, False)
    if share:
        scan("Errors", first, Schedule(idle_clusters, end=share, joined=True))
    scan("Reverse", reverse, Schedule(clusters, concurrent=share > 0))
    if share < WHOLE:
        scan("Errors", rest, Schedule(clusters, begin=share))


def concurrent_share(sm_count: int, jobs: int, tokens: int) -> tuple[int, int]:
    """The two passes are independent, so clusters that "Reverse" leaves idle take part of "Errors".

    Returns how many do, and their share of each sequence. Bits do not depend on it.
    """
    idle = resident_clusters(sm_count) - jobs
    if idle <= 0 or not jobs:
        return 0, 0
    rounds = ceil_div(jobs, idle)
    share = min(WHOLE, int(WHOLE * _REVERSE_OVER_ERRORS / rounds))
    if share < WHOLE and tokens * share < _FEWEST_CONCURRENT_SEGMENTS * _SEGMENT * WHOLE:
        return 0, 0
    return ceil_div(jobs, rounds), share
