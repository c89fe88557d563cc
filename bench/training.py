"""A training step of the gated delta rule through PyTorch's autograd, beside FlashQLA and FLA."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from bench import peers
from bench.measurement import Measurement, worst_error
from dragonrt.bench.machine import Gpu
from dragonrt.bench.timing import host_time
from dragonrt.inputs.gdn import Generator
from dragonrt.reference.accuracy import gradient_error_limit
from dragonrt.reference.gdn_backward import gated_delta_rule_backward
from dragonrt.runtime.dtypes import BFLOAT16

_NAMES = "q", "k", "v", "g", "beta", "initial_state"


class _Step:
    """Forward and backward of any function with FLA's parameters, always on the same tensors."""

    def __init__(self, gpu: Gpu, tokens: int) -> None:
        import torch

        generator = Generator(gpu.xp, 0)
        self._xp, self._arrays = gpu.xp, generator.delta_rule(1, tokens, BFLOAT16)
        self._grad_array = generator.uniform(-1, 1, *self._arrays.v.shape).astype(BFLOAT16)
        self._leaves = [torch.from_dlpack(x).requires_grad_() for x in self._arrays]
        self._grad = torch.from_dlpack(self._grad_array)
        self._keywords = dict(zip(_NAMES, self._leaves, strict=True), output_final_state=True)
        self._differentiate = torch.autograd.grad

    def __call__(self, function: Callable[..., Any]) -> Sequence[Any]:
        output, _ = function(**self._keywords)
        gradients: Sequence[Any] = self._differentiate(output, self._leaves, self._grad)
        return gradients

    def accuracy(self, function: Callable[..., Any]) -> tuple[float, float]:
        """The worst gradient's error, and the limit of the strictest."""
        q, k, v, g, beta, state = self._arrays
        expected = gated_delta_rule_backward(
            q, k, v, g, beta, self._grad_array, initial_state=state
        )
        found = map(self._xp.from_dlpack, self(function))
        return worst_error(found, expected), gradient_error_limit("highest", BFLOAT16)


def wall_time(gpu: Gpu, tokens: int, steps: int) -> Measurement:
    """Of so many steps and one wait for the card, a step. The two sides take turns."""
    import flash_qla

    import dragonrt.torch

    step, card = _Step(gpu, tokens), gpu.xp.cuda.Device()
    functions = dragonrt.torch.chunk_gated_delta_rule, flash_qla.chunk_gated_delta_rule

    def microseconds(function: Callable[..., Any]) -> float:
        def run() -> None:
            for _ in range(steps):
                step(function)
            card.synchronize()

        return 1e3 * host_time(run, calls=1).ms / steps

    rounds = [list(map(microseconds, functions)) for _ in range(5)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    waits = "each step" if steps == 1 else f"every {steps} steps"
    case = f"Forward and backward through autograd, 1 x {tokens}, waiting after {waits}"
    return Measurement(case, "us", ours, "FlashQLA", theirs, *step.accuracy(functions[0]))


def peak_memory(gpu: Gpu, tokens: int) -> Measurement:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    import dragonrt.torch

    step = _Step(gpu, tokens)
    functions = dragonrt.torch.chunk_gated_delta_rule, chunk_gated_delta_rule
    ours, theirs = (peers.peak_megabytes(partial(step, function)) for function in functions)
    case = f"Peak memory of forward and backward, 1 x {tokens}"
    return Measurement(case, "MB", ours, "FLA", theirs)
