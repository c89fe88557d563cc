"""The gated delta rule's backward pass beside FlashQLA's, cuDNN's and FLA's."""

from collections.abc import Callable

import numpy as np

from bench import peers
from bench.measurement import Measurement, against_fastest, microseconds, nearest_to_limit
from dragonrt.bench.machine import Gpu
from dragonrt.inputs.gdn import Generator
from dragonrt.inputs.gdn_backward import BackwardInputs, gradient_limits
from dragonrt.runtime.arch import forced
from dragonrt.runtime.dtypes import BFLOAT16


def _peers_passes(x: BackwardInputs, arch: str | None) -> dict[str, Callable[[], object]]:
    """An older card's kernels are held against FLA, which runs there. cuDNN takes no float16."""
    if arch:
        return {"FLA": peers.delta_rule_backward("fla.ops.gated_delta_rule", x)}
    passes = {"FlashQLA": peers.delta_rule_backward("flash_qla", x)}
    if x.q.dtype == BFLOAT16:
        passes["cuDNN"] = peers.backward_pass(*peers.cudnn(x))
    return passes


def backward(
    gpu: Gpu, batch: int, tokens: int, arch: str | None = None, dtype: str = "bfloat16"
) -> Measurement:
    """The error is that of the gradient which comes closest to its own limit."""
    x = BackwardInputs.random(Generator(gpu.xp, 0), batch, tokens, np.dtype(dtype))
    with forced(arch):
        limits = gradient_limits(np.dtype(dtype)).values()
        error, limit = nearest_to_limit(zip(x.call(), x.expected(), limits, strict=True))
        ours = microseconds(gpu, lambda _: x.call())
    passes = _peers_passes(x, arch).items()
    times = {name: peers.kernel_microseconds(call, gpu.settings) for name, call in passes}
    case = f"`gated_delta_rule_backward` {dtype}, {batch} x {tokens}"
    case += f", rendered for {arch}" if arch else ""
    return against_fastest(case, ours, times, error, limit)
