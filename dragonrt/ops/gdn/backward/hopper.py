"""The backward pass on Hopper: two passes of chunk_mma, then kernels/gdn/segment_gradients.cuh."""

import struct
from collections.abc import Sequence

from dragonrt.ops.gdn import hopper
from dragonrt.ops.gdn.backward.steps import Arrays, Options, whole_rows, zero_tails
from dragonrt.ops.gdn.configs import ChunkMma, Problem, SpanGradients
from dragonrt.ops.gdn.hopper import WHOLE, Schedule
from dragonrt.ops.gdn.places import Places
from dragonrt.ops.script import Addresses, Field, Pointer, Ref, Script, Step, structure, view
from dragonrt.ops.sizes import ceil_div
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.device import Device
from dragonrt.runtime.dtypes import FLOAT32

_LEAST_SPANS_BESIDE = 2  # of a sequence; fewer do not repay a launch


def serves(arch: Arch, x: Arrays, options: Options) -> bool:
    """Not float32, whose gradients keep its range even under "fast"."""
    sizes = x.q.shape[3] == x.v.shape[3] == ChunkMma.head_size
    asked = options.algorithm in ("auto", "chunk_mma")
    return arch.features["wgmma"] and sizes and asked and x.q.layout.dtype != FLOAT32


def share_beside(multiprocessors: int, jobs: int, tokens: int) -> tuple[int, int]:
    """The two passes are independent, so clusters that "Reverse" leaves idle begin "Errors".

    Returns how many do, and how many 64ths of each sequence they take. Bits do not depend on it.
    """
    idle = hopper.clusters_of(multiprocessors) - jobs
    if idle <= 0 or not jobs:
        return 0, 0
    rounds = ceil_div(jobs, idle)
    share = WHOLE // rounds
    if share < WHOLE and tokens * share < _LEAST_SPANS_BESIDE * SpanGradients.span * WHOLE:
        return 0, 0
    return ceil_div(jobs, rounds), share


def script(multiprocessors: int, x: Arrays, options: Options) -> Script:
    script, element, size = Script(), x.q.layout.dtype, ChunkMma.head_size
    q, k, v, grad_out = (whole_rows(script, y, element) for y in (x.q, x.k, x.v, x.grad_output))
    (_, tokens, key_heads, _), heads = q.shape, v.shape[2]
    problem = Problem(
        element, x.g.layout.dtype, x.beta.layout.dtype, element, size, size, options.normalize
    )
    places = Places.of(q.layout, x.sequences if x.cu_seqlens else None, SpanGradients.span)
    error = script.scratch(element, *v.shape)
    states, grad_states = (
        Pointer(script.scratch(element, places.total, heads, size, size)) for _ in range(2)
    )
    sizes = tokens, key_heads, heads, int(options.cyclic), struct.pack("=f", options.scale)
    jobs = x.sequences * heads

    def scan(
        scan_pass: str, clusters: int, first: Ref | None, last: Ref | None, schedule: Schedule
    ) -> None:
        values, out, checkpoints = (
            (v, error, states) if scan_pass == "Errors" else (grad_out, x.v_gradient, grad_states)
        )
        config = ChunkMma(**vars(problem), tiled_output=True, scan_pass=scan_pass)
        call = q, k, values, x.g, x.beta, out, view(first, 4), view(last, 4), *x.offsets, *sizes
        structures: list[Sequence[Field]] = [call, schedule.fields(checkpoints)]
        blocks = config.cluster_blocks * clusters
        _launch(script, config, blocks, structures, [q, k, values, out], not schedule.leads)

    clusters = min(jobs, hopper.clusters_of(multiprocessors))
    idle_clusters, share = share_beside(
        multiprocessors, jobs, tokens // max(1, x.sequences) if x.cu_seqlens else tokens
    )
    state = x.initial_state
    if share:
        midway = script.scratch(FLOAT32, x.sequences, heads, size, size) if share < WHOLE else None
        scan("Errors", idle_clusters, state, midway, Schedule(jobs, end=share, leads=True))
        state = midway
    reverse = Schedule(jobs, runs_beside=share > 0)
    scan("Reverse", clusters, x.grad_state, x.initial_state_gradient, reverse)
    if share < WHOLE:
        scan("Errors", clusters, state, None, Schedule(jobs, begin=share))

    arrays = x.g, x.beta, x.g_gradient, x.beta_gradient, states, grad_states
    spans = places.total * key_heads
    _launch(
        script,
        SpanGradients(**vars(problem)),
        min(spans, multiprocessors),
        [(*arrays, *x.offsets, *places, *sizes, spans)],
        [q, k, error, x.v_gradient, grad_out, x.q_gradient, x.k_gradient],
    )
    zero_tails(script, x)
    return script


def _launch(
    script: Script,
    config: Problem,
    blocks: int,
    structures: Sequence[Sequence[Field]],
    mapped: Sequence[Ref],
    may_overlap: bool = True,
) -> None:
    """Of a kernel whose parameters are these structures, then these arrays' tensor maps."""
    packers = [structure(*fields) for fields in structures]
    windows = [(hopper.Window(x.layout), x) for x in mapped]

    def bind(device: Device) -> Step:
        submit = device.prepare(config, blocks, may_overlap).submit

        def step(stream: int, addresses: Addresses) -> None:
            maps = [window.encode(device, x.address(addresses)) for window, x in windows]
            submit(stream, b"".join([*(pack(addresses) for pack in packers), *maps]))

        return step

    script.add(config, bind)
