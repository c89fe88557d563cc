"""chunk_mma for a decay by channel: one kernel prepares every chunk, and another scans them."""

from typing import TypeAlias

from dragonrt.ops.gdn import kda
from dragonrt.ops.gdn.choose import LEAST_TENSOR_CORE_HEAD, Kernels
from dragonrt.ops.gdn.forward.sm90 import can_tile_output, token_window
from dragonrt.ops.gdn.kda import SEGMENT, TOKEN_BLOCKS
from dragonrt.ops.gdn.problem import Rule
from dragonrt.ops.gdn.stages.gather import vector_rows
from dragonrt.runtime.dtypes import BFLOAT16, INT8, DType
from dragonrt.runtime.params import Packed
from dragonrt.runtime.script import Script

# The fields of a `kda.Shape`.
Shape: TypeAlias = tuple[
    DType, DType, DType, DType, int, int, bool, bool, bool, bool, int, int, int
]


def launch(script: Script, kernels: Kernels, x: Rule) -> None:
    q, k, v, g = [vector_rows(script, rows, rows.dtype) for rows in x[:4]]
    x = Rule(q, k, v, g, *x[4:])
    scan(script, shape_of(script, kernels, x), x)


def shape_of(script: Script, kernels: Kernels, x: Rule) -> Shape:
    tensor_cores = kernels is not Kernels.MULTIPLY_ADD
    wide = min(x.q.shape[3], x.v.shape[3]) >= LEAST_TENSOR_CORE_HEAD
    limbs = 1 if tensor_cores and wide and x.q.dtype == BFLOAT16 else 2
    token_blocks = TOKEN_BLOCKS if kernels is Kernels.SM90 else 1
    return *x.problem, tensor_cores, limbs, token_blocks, script.target.arch.shared_bytes


def scan(script: Script, shape: Shape, *passes: Rule) -> Packed:
    """The backward pass gives two passes. Returns the scratch memory that the kernels fill."""
    x, is_backward, prepare = passes[0], len(passes) == 2, kda.Prepare(*shape)
    entries = x.sequences.chunks(SEGMENT), x.v.shape[2]
    chunks = TOKEN_BLOCKS // prepare.token_blocks
    scratch = kda.SCRATCH(
        prepared=script.scratch(INT8, *entries, chunks * prepare.prepared_bytes),
        saved=script.scratch(INT8, *entries, prepare.saved_bytes) if is_backward else None,
        segment_index=x.sequences.chunk_index(SEGMENT),
    )
    calls = [rule.call() for rule in passes]
    script.launch(prepare, entries[0] * entries[1], calls[0], scratch)

    scans = kda.SCANS[is_backward](**dict(zip(kda.SCAN_CALLS, calls, strict=False)))
    jobs = len(passes) * x.heads
    if prepare.token_blocks == 1:
        portable = kda.Scan(*shape, is_backward, x.out.holds_quads)
        script.launch(portable, jobs * portable.parts, scans, scratch)
    else:
        sm90 = kda.ScanSm90(*shape, is_backward, can_tile_output(x))
        maps = kda.TENSOR_MAPS(
            v=token_window(x.v),
            grad_out=token_window(passes[1].v) if is_backward else None,
            result=token_window(x.out) if sm90.tiled_output else None,
        )
        script.launch(sm90, jobs * sm90.parts, maps, scans, scratch)
    return scratch
