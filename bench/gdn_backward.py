"""The gated delta rule's backward pass beside FlashQLA's and FLA's."""

import numpy as np

from bench import peers
from bench.measurement import Measurement, microseconds, nearest_to_limit
from dragonrt.bench.machine import Gpu
from dragonrt.inputs.gdn import Generator
from dragonrt.inputs.gdn_backward import BackwardInputs, gradient_limits
from dragonrt.runtime.arch import forced

_PEERS = {"FlashQLA": "flash_qla", "FLA": "fla.ops.gated_delta_rule"}


def backward(
    gpu: Gpu,
    batch: int,
    tokens: int,
    against: str = "FlashQLA",
    arch: str | None = None,
    dtype: str = "bfloat16",
) -> Measurement:
    """The error is that of the gradient which comes closest to its own limit."""
    x = BackwardInputs.random(Generator(gpu.xp, 0), batch, tokens, np.dtype(dtype))
    with forced(arch):
        limits = gradient_limits(np.dtype(dtype)).values()
        error, limit = nearest_to_limit(zip(x.call(), x.expected(), limits, strict=True))
        ours = microseconds(gpu, lambda _: x.call())
    theirs = peers.kernel_microseconds(peers.delta_rule_backward(_PEERS[against], x), gpu.settings)
    case = f"`gated_delta_rule_backward` {dtype}, {batch} x {tokens}"
    case += f", rendered for {arch}" if arch else ""
    return Measurement(case, "us", ours, against, theirs, error, limit)
