"""The backward pass's launches, for the design that `choose` picks."""

from dragonrt.ops.gdn import choose
from dragonrt.ops.gdn.backward import kda, portable, sm90
from dragonrt.ops.gdn.backward.arguments import Arguments, Options
from dragonrt.ops.gdn.choose import Kernels
from dragonrt.ops.gdn.sequences import Sequences
from dragonrt.ops.gdn.stages.gather import has_vector_rows, vector_rows
from dragonrt.runtime.script import PendingLaunch, Script


def backward(
    script: Script,
    x: Arguments,
    sequences: Sequences,
    options: Options,
    consumes_v: bool = False,
    pending: PendingLaunch | None = None,
) -> None:
    """The rows of each gradient must be dense, and as aligned as in a dense array.

    With `consumes_v` it may overwrite v, which spares it scratch memory.
    `pending` is the launch that writes `grad_output`, if that has not been added yet.
    """
    element, sizes = x.q.dtype, (x.q.shape[3], x.v.shape[3])
    by_channel = len(x.g.shape) == 4
    jobs = sequences.number * x.v.shape[2], sequences.tokens
    design = choose.design(
        script.target,
        element,
        sizes,
        options.algorithm,
        backward=True,
        by_channel=by_channel,
        may_split=jobs if options.split_sequence else None,
    )
    # Only Hopper's unsplit scans can run beside it, and not if its result must be copied first.
    unsplit_sm90 = design.kernels is Kernels.SM90 and not (design.backward_cut or by_channel)
    if pending and not (unsplit_sm90 and has_vector_rows(x.grad_output)):
        pending(script, False)
        pending = None
    q, k, v, grad = [vector_rows(script, y, element) for y in (x.q, x.k, x.v, x.grad_output)]
    x = Arguments(q, k, v, x.g, x.beta, grad, *x[6:])
    if by_channel:
        kda.launch(script, design, x, sequences, options)
    elif design.kernels is Kernels.SM90:
        sm90.launch(script, x, sequences, options, design.backward_cut, consumes_v, pending)
    else:
        portable.launch(script, x, sequences, options, design.kernels is Kernels.SM80)
