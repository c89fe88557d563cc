"""The five launches of kernels/gdn/backward, which serve every card and head size."""

from dragonrt.ops.gdn.backward import configs
from dragonrt.ops.gdn.backward.arguments import Arguments, Options
from dragonrt.ops.gdn.backward.configs import CALL, SEGMENT
from dragonrt.ops.gdn.choose import LEAST_TENSOR_CORE_HEAD
from dragonrt.ops.gdn.sequences import Sequences
from dragonrt.runtime.dtypes import FLOAT32, INT8
from dragonrt.runtime.script import Script


def launch(
    script: Script, x: Arguments, sequences: Sequences, options: Options, tensor_cores: bool
) -> None:
    (key_heads, key_size), (heads, value_size) = x.q.shape[2:], x.v.shape[2:]
    narrow = min(key_size, value_size) < LEAST_TENSOR_CORE_HEAD
    limbs = 2 if x.q.dtype == FLOAT32 or narrow or not tensor_cores else 1
    shape = x.q.dtype, x.g.dtype, x.beta.dtype, key_size, value_size, tensor_cores, limbs
    prepare, scan, across = configs.Prepare(*shape), configs.Scan(*shape), configs.Across(*shape)
    segments = sequences.chunks(SEGMENT)
    call = CALL(
        q=x.q,
        k=x.k,
        v=x.v,
        grad=x.grad_output,
        g=x.g,
        beta=x.beta,
        dq=x.q_gradient,
        dk=x.k_gradient,
        dv=x.v_gradient,
        dg=x.g_gradient,
        dbeta=x.beta_gradient,
        state=x.initial_state,
        grad_state=x.grad_state,
        dstate=x.initial_state_gradient,
        key_segments=script.scratch(INT8, segments, key_heads, prepare.key_segment_bytes),
        value_segments=script.scratch(INT8, segments, heads, prepare.value_segment_bytes),
        offsets=sequences.offsets,
        segment_index=sequences.chunk_index(SEGMENT),
        tokens=sequences.tokens,
        key_heads=key_heads,
        value_heads=heads,
        cyclic_heads=options.head_map == "cyclic",
        normalize=options.normalize_qk,
        scale=x.output_scale,
    )
    jobs = segments * key_heads
    script.launch(prepare, jobs, call)
    script.launch(scan, 2 * sequences.number * heads * scan.parts, call)
    script.launch(configs.Within(*shape), jobs, call)
    script.launch(across, jobs * across.parts, call)
    script.launch(configs.Finish(*shape), jobs, call)
