"""The launches of kernels/gdn/backward/call.cuh, which serve every card and head size."""

import struct

from dragonrt.ops.gdn.backward import configs
from dragonrt.ops.gdn.backward.configs import SPAN
from dragonrt.ops.gdn.backward.steps import Arrays, Options, whole_rows, zero_tails
from dragonrt.ops.gdn.places import Places
from dragonrt.ops.script import Pointer, Script, view
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.dtypes import INT8


def script(arch: Arch, x: Arrays, options: Options) -> Script:
    (tokens, key_heads, key_size), (heads, value_size) = x.q.shape[1:], x.v.shape[2:]
    element, sequences = x.q.layout.dtype, x.sequences
    limbs = configs.limbs(options.algorithm, arch, element, min(key_size, value_size))
    shape = element, x.g.layout.dtype, x.beta.layout.dtype, key_size, value_size, limbs
    places = Places.of(x.q.layout, sequences if x.cu_seqlens else None, SPAN)
    prepare, scan, across = configs.Prepare(*shape), configs.Scan(*shape), configs.Across(*shape)

    steps = Script()
    # fmt: off
    call = (
        *(whole_rows(steps, rows, element) for rows in (x.q, x.k, x.v, x.grad_output)),
        x.g, x.beta,
        x.q_gradient, x.k_gradient, x.v_gradient, x.g_gradient, x.beta_gradient,
        *(view(state, 4) for state in (x.initial_state, x.grad_state, x.initial_state_gradient)),
        Pointer(steps.scratch(INT8, places.total, key_heads, prepare.key_segment_bytes)),
        Pointer(steps.scratch(INT8, places.total, heads, prepare.value_segment_bytes)),
        *x.offsets,
        *places, tokens, key_heads, heads,
        options.cyclic, options.normalize, struct.pack("=f", options.scale),
    )
    # fmt: on
    spans = places.total * key_heads
    steps.launch(prepare, spans, *call)
    steps.launch(scan, 2 * sequences * heads * scan.parts, *call)
    steps.launch(configs.Within(*shape), spans, *call)
    steps.launch(across, spans * across.parts, *call)
    steps.launch(configs.Finish(*shape), spans, *call)
    zero_tails(steps, x)
    return steps
