"""chunk_mma for a decay by channel: one kernel prepares every chunk, and another scans them."""

from typing import TypeAlias

from dragonrt.ops.gdn import kda, split
from dragonrt.ops.gdn.choose import LEAST_TENSOR_CORE_HEAD, Design, Kernels
from dragonrt.ops.gdn.forward.sm90 import can_tile_output, token_window
from dragonrt.ops.gdn.kda import SEGMENT, TOKEN_BLOCKS
from dragonrt.ops.gdn.pieces import Schedule
from dragonrt.ops.gdn.problem import Rule
from dragonrt.ops.gdn.stages.gather import vector_rows
from dragonrt.runtime.dtypes import BFLOAT16, INT8, DType
from dragonrt.runtime.params import Packed
from dragonrt.runtime.script import Script

# The fields of a `kda.Shape`.
Shape: TypeAlias = tuple[
    DType, DType, DType, DType, int, int, bool, bool, bool, bool, int, int, int
]


def launch(script: Script, design: Design, x: Rule) -> None:
    q, k, v, g = [vector_rows(script, rows, rows.dtype) for rows in x[:4]]
    x = Rule(q, k, v, g, *x[4:])
    scan(script, design, shape_of(script, design.kernels, x), x)


def shape_of(script: Script, kernels: Kernels, x: Rule) -> Shape:
    tensor_cores = kernels is not Kernels.MULTIPLY_ADD
    wide = min(x.q.shape[3], x.v.shape[3]) >= LEAST_TENSOR_CORE_HEAD
    limbs = 1 if tensor_cores and wide and x.q.dtype == BFLOAT16 else 2
    token_blocks = TOKEN_BLOCKS if kernels is Kernels.SM90 else 1
    return *x.problem, tensor_cores, limbs, token_blocks, script.target.arch.shared_bytes


def scan(script: Script, design: Design, shape: Shape, *passes: Rule) -> Packed:
    """The backward pass gives two passes. Returns the scratch memory that the kernels fill."""
    x, is_backward, prepare = passes[0], len(passes) == 2, kda.Prepare(*shape)
    entries = x.sequences.chunks(SEGMENT), x.v.shape[2]
    chunks = TOKEN_BLOCKS // prepare.token_blocks
    scratch = kda.SCRATCH(
        prepared=script.scratch(INT8, *entries, chunks * prepare.prepared_bytes),
        saved=script.scratch(INT8, *entries, prepare.saved_bytes) if is_backward else None,
        segment_index=x.sequences.chunk_index(SEGMENT),
    )
    script.launch(prepare, entries[0] * entries[1], x.call(), scratch)

    def scan_pass(name: str, rule: Rule, schedule: Schedule) -> None:
        _scan_on_wgmma(script, shape, scratch, {name: rule}, schedule)

    if prepare.token_blocks == 1:
        portable = kda.Scan(*shape, is_backward, x.out.holds_quads)
        script.launch(portable, len(passes) * x.heads * portable.parts, _calls(*passes), scratch)
    elif design.cut:
        split.forward(script, scan_pass, x, design.cut)
    elif design.backward_cut:
        split.backward(script, scan_pass, x, passes[1], design.backward_cut)
    else:
        names = ("Errors", "Reverse") if is_backward else ("Output",)
        _scan_on_wgmma(script, shape, scratch, dict(zip(names, passes, strict=True)), Schedule(0))
    return scratch


def _scan_on_wgmma(
    script: Script, shape: Shape, scratch: Packed, passes: dict[str, Rule], schedule: Schedule
) -> None:
    """Each job has a cluster of its own, and the card takes them as it has room."""
    (name, x), reverse = next(iter(passes.items())), passes.get("Reverse")
    is_backward, is_transitions = name in ("Errors", "Reverse"), name == "Transitions"
    tiled_output = not is_transitions and can_tile_output(x)
    config = kda.ScanSm90(*shape, is_backward, tiled_output, is_transitions)
    maps = kda.TENSOR_MAPS(
        v=token_window(x.v),
        grad_out=reverse and token_window(reverse.v),
        result=token_window(x.out) if tiled_output else None,
    )
    blocks = schedule.jobs(x) * config.parts
    script.launch(
        config,
        len(passes) * blocks,
        maps,
        _calls(x, reverse or x) if is_backward else _calls(x),
        scratch,
        kda.SCHEDULE(
            pieces=schedule.packed(),
            reverse_blocks=blocks if reverse else 0,
            concurrent=schedule.concurrent,
        ),
        pdl=not schedule.joined,
    )


def _calls(*passes: Rule) -> Packed:
    calls = {field: x.call() for field, x in zip(kda.SCAN_CALLS, passes, strict=False)}
    return kda.SCANS[len(passes) - 1](**calls)
