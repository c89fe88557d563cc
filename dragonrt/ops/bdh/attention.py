"""The layer's attention, forward and backward.

Training mostly has short sequences and no state. These are one chunk, whose scores P the backward
pass can reuse, and whose a and dQ are single products that can take epilogues. All other calls go
through the launches of `recurrent_attention`.
"""

from collections.abc import Callable
from typing import Any

from dragonrt.ops.bdh import kernels
from dragonrt.ops.bdh.norms import Norm
from dragonrt.ops.bdh.stages import Stages
from dragonrt.ops.matmul.product import apply_epilogue
from dragonrt.ops.recurrent import backward, forward, sweep
from dragonrt.ops.recurrent.chunking import UNWEIGHED
from dragonrt.ops.recurrent.steps import Steps
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.script import SCRATCH


def attend(
    stages: Stages,
    query: Layout,
    context: Layout,
    rho_out: Layout | None,
    scores: Layout | None,
    norm: Norm | None,
) -> None:
    """Writes a, and applies the norm to it. A call of one chunk leaves P in `scores`, if given."""
    fused = norm if stages.fuses_norms and stages.problem.is_one_chunk else None
    if stages.problem.is_one_chunk:
        _attend_one_chunk(stages, query, context, rho_out, scores, fused)
    else:
        arrays = sweep.Arrays(query, stages.x, context, stages.problem.inputs.rho, rho_out)
        _include(stages.exact_steps, forward.launch, arrays)
    if norm and not fused:
        stages.norm_alone(norm)


def _attend_one_chunk(
    stages: Stages,
    query: Layout,
    context: Layout,
    rho_out: Layout | None,
    scores: Layout | None,
    norm: Norm | None,
) -> None:
    steps, value = stages.exact_steps.nested(), stages.for_each_head(stages.x)
    (weights,) = steps.mask(steps.dots(query)[0], stages.problem.tokens, kept=scores)
    if norm:
        steps.product(weights, value.transposed(), context, *stages.norm_epilogue(norm))
    else:
        steps.multiply(weights, value.transposed(), context)
    stages.script.include(steps.script)
    if rho_out:
        stages.exact_steps.advance(None, rho_out, query, value, UNWEIGHED)


def attend_backward(
    stages: Stages, x: backward.Arrays, scores: Layout | None, fired: Layout
) -> None:
    """Also turns the gate's share of dX, which lies in `fired`, into the gradient of x Ex."""
    problem, kind = stages.problem, kernels.ENCODE_BACKWARD
    epilogue = kind(angles=stages.angles(problem.batch, problem.tokens))
    if x.grad_rho or not problem.is_one_chunk:
        _include(stages.steps, backward.launch, x)
        apply_epilogue(stages.script, x.query_gradient, fired, kind, epilogue)
        return
    steps = stages.steps.nested()
    gradients = steps.parts(x.grad_context, stages.for_each_head(x.value), lower=True)
    dots = scores.batched() if scores else steps.dots(x.query)[0]
    weights, mixing = steps.mask(dots, problem.tokens, gradients)
    steps.multiply(weights.transposed(), x.grad_context.transposed(), x.value_gradient)
    steps.product(mixing, x.query.transposed(), fired, kind, epilogue)
    stages.script.include(steps.script)


def _include(steps: Steps, launch: Callable[[Steps, Any], None], arrays: Any) -> None:
    """Those launches move arrays by name from chunk to chunk, so scratch arrays need their own."""
    own = {
        f"attention {field}": x for field, x in arrays._asdict().items() if x and x.name == SCRATCH
    }
    named = {name.split()[1]: x._replace(name=name, offset=0) for name, x in own.items()}
    inner = steps.nested()
    launch(inner, arrays._replace(**named))
    steps.script.include(inner.script, {name: (SCRATCH, x.offset) for name, x in own.items()})
