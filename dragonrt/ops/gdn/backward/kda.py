"""The backward pass for a decay by channel: two scans, then kernels/gdn/kda/gradients.cuh."""

from dragonrt.ops.gdn import kda
from dragonrt.ops.gdn.backward.arguments import Arguments, Options
from dragonrt.ops.gdn.choose import Design
from dragonrt.ops.gdn.forward.kda import scan, shape_of
from dragonrt.ops.gdn.kda import SEGMENT
from dragonrt.ops.gdn.problem import Rule
from dragonrt.ops.gdn.sequences import Sequences
from dragonrt.ops.gdn.stages.gather import vector_rows
from dragonrt.runtime.dtypes import INT8
from dragonrt.runtime.script import Script


def launch(
    script: Script, design: Design, x: Arguments, sequences: Sequences, options: Options
) -> None:
    """All rows but g's are in aligned vectors already."""
    shared = sequences, x.output_scale, options.normalize_qk, options.head_map == "cyclic"
    g, result = vector_rows(script, x.g, x.g.dtype), x.v_gradient
    errors = Rule(x.q, x.k, x.v, g, x.beta, result, x.initial_state, None, *shared)
    first, last = x.grad_state, x.initial_state_gradient
    reverse = Rule(x.q, x.k, x.grad_output, g, x.beta, result, first, last, *shared)
    shape = shape_of(script, design.kernels, errors)
    scratch = scan(script, design, shape, errors, reverse)

    segments, key_heads, heads = sequences.chunks(SEGMENT), x.q.shape[2], x.v.shape[2]
    finish, unfinished = kda.Finish(*shape), None
    if options.normalize_qk or heads != key_heads:
        unfinished = script.scratch(INT8, segments, heads, finish.key_gradient_bytes)
    gradients = kda.GRADIENTS(
        dq=x.q_gradient,
        dk=x.k_gradient,
        dg=x.g_gradient,
        dbeta=x.beta_gradient,
        unfinished=unfinished,
    )
    arguments = errors.call(), scratch, gradients
    script.launch(kda.Within(*shape), segments * heads, *arguments)
    script.launch(kda.Across(*shape), segments * heads, *arguments)
    script.launch(finish, segments * key_heads if unfinished else 0, *arguments)
