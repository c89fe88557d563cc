"""The launches of kernels/gdn/layer/conv_backward.cuh and conv_history_backward.cuh."""

from dataclasses import dataclass
from typing import NamedTuple

from dragonrt.ops.gdn.stages import gates
from dragonrt.ops.gdn.stages.conv import INPUTS, ConvConfig, Convolution
from dragonrt.ops.gdn.stages.sums import Sum
from dragonrt.runtime.dtypes import FLOAT32, DType
from dragonrt.runtime.layout import Layout
from dragonrt.runtime.params import I32, Struct, View
from dragonrt.runtime.script import Script
from dragonrt.runtime.sizes import ceil_div

_SHORTEST_RUN = 16  # each run recomputes W - 1 tokens, and leaves partial sums
_WAVES = 3  # of blocks; those with norms take longer, and a single wave would wait for them
_CALL = Struct(
    "gdn::conv_backward::Call",
    inputs=INPUTS,
    grad_out=View(3),
    grad_x=View(3),
    partials=View(3),
    gates=gates.BACKWARD,
    run_length=I32,
)
_HISTORY_CALL = Struct(
    "gdn::conv_history_backward::Call",
    inputs=INPUTS,
    **dict.fromkeys(("grad_out", "grad_x", "grad_new_history", "grad_history"), View(3)),
)


class Gradients(NamedTuple):
    """Those of a Convolution's arrays."""

    x: Layout
    weight: Layout
    bias: Layout | None
    history: Layout | None


@dataclass(frozen=True)
class ConvBackward(ConvConfig):
    template = "gdn/layer/conv_backward"
    parameters = (_CALL,)
    derived = *ConvConfig.derived, "in_flight", "resident"
    a: DType | None  # None where it has no gates
    b: DType | None

    @property
    def in_flight(self) -> int:
        return 4 // self.lane_quads

    @property
    def resident(self) -> int:
        """The blocks that an SM should hold at a time, which limits their registers."""
        whole_quads = self.vectorized and self.row_size == 4 * self.row_lanes
        return 3 if whole_quads and self.element != FLOAT32 and self.taps <= 4 else 2


@dataclass(frozen=True)
class ConvHistoryBackward(ConvConfig):
    template = "gdn/layer/conv_history_backward"
    parameters = (_HISTORY_CALL,)
    grad_new_history: DType


def conv_backward(
    script: Script,
    x: Convolution,
    grad_out: Layout,
    grad_new_history: Layout | None,
    found: Gradients,
    gate_blocks: gates.Blocks = gates.Blocks(),  # noqa: B008
) -> list[Sum]:
    """It leaves the gradients of the weight and the bias to `sum_partials`."""
    fields, inputs, across = x.fields(grad_out, found.x), x.pack(), x.blocks_across
    config = ConvBackward(*fields, *gate_blocks.types)  # type: ignore[call-arg]
    (batch, tokens, channels), taps = x.x.shape, config.taps
    most_runs = max(1, _WAVES * script.target.sm_count * config.resident // max(1, across))
    length = max(_SHORTEST_RUN, ceil_div(batch * tokens, most_runs))
    runs = ceil_div(batch * tokens, length) if x.sequences.number else 0
    partials = script.scratch_rows(FLOAT32, runs, taps + config.bias, channels)
    shared = {"inputs": inputs, "grad_out": grad_out, "grad_x": found.x}
    call = _CALL(**shared, partials=partials, gates=gate_blocks.call, run_length=length)
    script.launch(config, gate_blocks.number + runs * across, call)
    if found.history or grad_new_history:
        ends = ConvHistoryBackward(*fields, (grad_new_history or x.x).dtype)  # type: ignore[call-arg]
        call = _HISTORY_CALL(
            **shared, grad_new_history=grad_new_history, grad_history=found.history
        )
        script.launch(ends, x.sequences.number * across, call)
    sums = [Sum(partials.sliced(1, 0, taps), found.weight.transposed())]
    return [*sums, Sum(partials.sliced(1, taps, 1), found.bias)] if found.bias else sums
