"""One rank's share of a sequence, beside the whole sequence on one card. Nothing is sent."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from unittest.mock import patch

from bench import peers
from bench.measurement import Measurement, nearest_to_limit
from dragonrt.bench.machine import Gpu
from dragonrt.inputs.gdn import Generator
from dragonrt.inputs.gdn_backward import gradient_limits
from dragonrt.inputs.gdn_layer import Geometry, LayerInputs, gradient_limit, output_limit
from dragonrt.reference.accuracy import error_limit
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32

GEOMETRY = Geometry()

Sent = defaultdict[int, dict[int, Any]]  # in each exchange, by each rank
# From a group and the rank's tokens to its output and the gradients of its tokens.
Step = Callable[[Any, slice], Sequence[Any]]


class _WaitingError(Exception):
    """Another rank has yet to reach this exchange."""


class RecordedGroup:
    """Stands in for `dragonrt.torch.ranks.group.Group`, with all ranks in one process."""

    def __init__(self, rank: int, size: int, sent: Sent) -> None:
        self.rank, self.size, self._sent, self._exchanges = rank, size, sent, 0

    def gather(self, x: Any) -> Any:
        """It writes as many bytes as the real one."""
        import torch

        sent = self._sent[self._exchanges]
        self._exchanges += 1
        if self.rank not in sent:
            sent[self.rank] = x.clone()
        if len(sent) < self.size:
            raise _WaitingError
        return torch.stack([sent[rank] for rank in range(self.size)])


def record(step: Callable[[Any], Any], size: int) -> Callable[[int], Any]:
    """Runs `step(group)` on each rank in turn, each time one exchange further, until all can end.

    Returns a function that repeats one rank's step with what the others sent.
    """
    sent: Sent = defaultdict(dict)

    def repeat(rank: int) -> Any:
        with patch("dragonrt.torch.ranks.header.Group", lambda group, _: group):
            return step(RecordedGroup(rank, size, sent))

    ended: set[int] = set()
    while len(ended) < size:
        for rank in range(size):
            with suppress(_WaitingError):
                repeat(rank)
                ended.add(rank)
    return repeat


def rule(gpu: Gpu, tokens: int, ranks: int = 4, by_channel: bool = False) -> Measurement:
    import torch

    from dragonrt.torch import gated_delta_rule

    generator = Generator(gpu.xp, 0, *GEOMETRY[:4], by_channel=by_channel)
    x = generator.delta_rule(1, tokens, FLOAT32)
    q, k, v, grad = _narrow(x.q, x.k, x.v, generator.uniform(-1, 1, *x.v.shape))
    inputs = q, k, v, torch.from_dlpack(x.g), torch.from_dlpack(x.beta)

    def step(group: Any, own: slice) -> Sequence[Any]:
        leaves = [y[:, own].requires_grad_() for y in inputs]
        output = gated_delta_rule(*leaves, return_state=False, group=group).output
        return output.detach(), *torch.autograd.grad(output, leaves, grad[:, own])

    limits = error_limit(BFLOAT16), *list(gradient_limits(BFLOAT16).values())[:5]
    return _measure(gpu, "`gated_delta_rule`", step, limits, tokens, ranks, by_channel)


def layer(gpu: Gpu, tokens: int, ranks: int = 4, by_channel: bool = False) -> Measurement:
    import torch

    from dragonrt.torch import DeltaLayer

    x = LayerInputs.random(gpu.xp, GEOMETRY._replace(by_channel=by_channel), 1, tokens, FLOAT32)
    *inputs, grad, conv_weight, gamma = _narrow(*x[:4], x.grad_output, x.conv_weight, x.gamma)
    weights = conv_weight, torch.from_dlpack(x.a_log), torch.from_dlpack(x.dt_bias), gamma

    def step(group: Any, own: slice) -> Sequence[Any]:
        leaves = [y[:, own].requires_grad_() for y in inputs]
        trained = [y.detach().requires_grad_() for y in weights]
        made = DeltaLayer(*trained, key_heads=GEOMETRY.key_heads)
        output = made.forward(*leaves, return_state=False, group=group).output
        return output.detach(), *torch.autograd.grad(output, leaves + trained, grad[:, own])[:4]

    limits = output_limit(BFLOAT16), *(gradient_limit(name, BFLOAT16) for name in "xabz")
    return _measure(gpu, "`DeltaLayer`", step, limits, tokens, ranks, by_channel)


def _narrow(*arrays: Any) -> list[Any]:
    import torch

    return [torch.from_dlpack(x).bfloat16() for x in arrays]


def _measure(
    gpu: Gpu,
    name: str,
    step: Step,
    limits: Sequence[float],
    tokens: int,
    ranks: int,
    by_channel: bool,
) -> Measurement:
    """Of a middle rank, which can skip nothing. Its error is against the one call's results."""

    def tokens_of(rank: int) -> slice:
        return slice(tokens * rank // ranks, tokens * (rank + 1) // ranks)

    middle, everything = ranks // 2, slice(0, tokens)
    repeat = record(lambda group: step(group, tokens_of(group.rank)), ranks)
    error, limit = nearest_to_limit(
        (gpu.xp.from_dlpack(x.float()), gpu.xp.from_dlpack(y[:, tokens_of(middle)].float()), limit)
        for x, y, limit in zip(repeat(middle), step(None, everything), limits, strict=True)
    )
    ours = _microseconds(gpu, lambda _: repeat(middle))
    whole = _microseconds(gpu, lambda _: step(None, everything))
    case = f"{name}, forward and backward, one of {ranks} ranks of 1 x {tokens}"
    case += ", decay by channel" if by_channel else ""
    return Measurement(case, "us", ours, "one card", whole, error, limit)


def _microseconds(gpu: Gpu, call: peers.Call) -> float:
    """A recorded group never waits on the host, and so allows a graph."""
    import torch

    torch.cuda.synchronize()  # the inputs were made on another stream
    return 1e3 * peers.replayed(call, gpu.settings, torch.cuda.Stream()).ms
