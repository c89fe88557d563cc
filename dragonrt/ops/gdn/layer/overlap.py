"""The layer's forward pass on one long sequence, whose scan leaves many SMs idle.

The convolution and the norm are bound by memory and the scan is not, so they take those SMs.
Launches in one row run beside each other:

    the convolution of the first tokens
    their scan                           |  the convolution of the others
    the others' scan                     |  the norm of the first tokens, and then of the others

The scan always starts first, so it never waits for an SM. Work on the right that outlasts it
spreads over the whole card. No bit changes.
"""

from collections.abc import Sequence

from dragonrt.ops.gdn.choose import SM90_HEAD_SIZE, Design, Kernels
from dragonrt.ops.gdn.cuts import WHOLE, resident_clusters, tokens_before
from dragonrt.ops.gdn.forward import sm90
from dragonrt.ops.gdn.pieces import Schedule
from dragonrt.ops.gdn.problem import Rule
from dragonrt.ops.gdn.stages.conv import ConvLaunch
from dragonrt.runtime.arch import Target
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32
from dragonrt.runtime.script import Script

_FEWEST_TOKENS = 4096  # fewer do not repay the scan's second start


def serves(target: Target, design: Design, x: Rule) -> bool:
    (number, tokens, offsets), clusters = x.sequences, resident_clusters(target.sm_count)
    return (
        design == Design(Kernels.SM90, "chunk_mma")
        and not x.by_channel
        and x.q.dtype == BFLOAT16  # float16's gains, and so its bits, would change at the cut
        and (number, offsets) == (1, None)
        and tokens >= _FEWEST_TOKENS
        and 1 / 3 < x.heads / clusters <= 0.85  # with fewer, the scan itself uses the idle SMs
    )


def launch(script: Script, convolutions: Sequence[ConvLaunch], x: Rule) -> int:
    """All but the norm. Returns how many tokens that may take at once."""
    config = sm90.precompile_unsplit(script, x)[0]
    midway = script.scratch(FLOAT32, 1, x.heads, SM90_HEAD_SIZE, SM90_HEAD_SIZE)
    # The fewer SMs are idle, the less they can convolve.
    place = int(WHOLE * (0.1 + 0.72 * x.heads / resident_clusters(script.target.sm_count)))
    tokens, first = x.sequences.tokens, tokens_before(place, x.sequences.tokens)
    for part, rule, schedule in (
        (range(first), x._replace(state_out=midway), Schedule(x.heads, end=place)),
        (range(first, tokens), x._replace(state_in=midway), Schedule(x.heads, begin=place)),
    ):
        for convolution in convolutions:
            convolution.add_to(script, part)
        sm90.scan(script, config, rule, schedule._replace(joined=True))
    return first
