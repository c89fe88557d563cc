"""The Dragon Hatchling layer, beside `torch.compile` of plain PyTorch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from bench import peers
from bench.measurement import Measurement, memory_floor, microseconds, worst_error
from dragonrt.bench.bdh import token_bytes
from dragonrt.bench.machine import Gpu
from dragonrt.inputs.bdh import BDHInputs, Sizes, gradient_limit, output_limit
from dragonrt.runtime.dtypes import BFLOAT16

_SIZES, _DROPOUT, _PEER = Sizes(), 0.1, "`torch.compile`"
_CHECKED_ROWS = 2  # of the batch, since the float64 reference is large


@functools.cache
def _compiled() -> Any:
    import torch

    from bench import plain_bdh

    return torch.compile(plain_bdh.layer)


class Layers:
    """Ours and the peer's on the same arrays, which are leaves of autograd."""

    def __init__(self, gpu: Gpu, batch: int, tokens: int) -> None:
        import torch

        self._xp, self._arrays = gpu.xp, BDHInputs.random(gpu.xp, _SIZES, batch, tokens, BFLOAT16)
        self._leaves = [torch.from_dlpack(x).requires_grad_() for x in self._arrays[:4]]
        self._grad = torch.from_dlpack(self._arrays.grad_output)

    def ours(self, seed: int | None = None) -> Any:
        from dragonrt.torch import BDHLayer

        x, *weights = self._leaves
        return BDHLayer(*weights).forward(x, dropout=_DROPOUT, seed=seed, return_state=False).output

    def theirs(self) -> Any:
        return _compiled()(*self._leaves, self._tables, _DROPOUT)

    def step(self, layer: Callable[[], Any]) -> Any:
        import torch

        return torch.autograd.grad(layer(), self._leaves, self._grad)

    def accuracy(self, backward: bool) -> tuple[float, float]:
        """Of the first rows' output, or of their gradient."""
        x, rows, seeded = self._arrays, slice(_CHECKED_ROWS), functools.partial(self.ours, 1)
        first = x._replace(x=x.x[rows], grad_output=x.grad_output[rows])
        found = self.step(seeded)[0] if backward else seeded().detach()
        exact = (first.expected_gradients if backward else first.expected)(dropout=_DROPOUT, seed=1)
        limit = (gradient_limit if backward else output_limit)(BFLOAT16)
        return worst_error([self._xp.from_dlpack(found)[rows]], [exact[0]]), limit

    @functools.cached_property
    def _tables(self) -> list[Any]:
        from bench import plain_bdh

        x = self._leaves[0]
        return [y.to(x.dtype) for y in plain_bdh.rope_tables(x.shape[1], _SIZES.neurons, x.device)]


def _replayed(gpu: Gpu, batch: int, tokens: int, side: str, backward: bool) -> float:
    """In microseconds, on new leaves: autograd ties them to the stream of their first use."""
    import torch

    layers, settings = Layers(gpu, batch, tokens), dataclasses.replace(gpu.settings, iters=2)
    layer = getattr(layers, side)
    call = functools.partial(layers.step, layer) if backward else layer
    return 1e3 * peers.replayed(lambda _: call(), settings, torch.cuda.Stream()).ms


def training(gpu: Gpu, batch: int, tokens: int, backward: bool) -> Measurement:
    ours, theirs = (_replayed(gpu, batch, tokens, side, backward) for side in ("ours", "theirs"))
    case = f"`BDHLayer`, {batch} x {tokens}, forward" + " and backward" * backward
    return Measurement(
        case, "us", ours, _PEER, theirs, *Layers(gpu, batch, tokens).accuracy(backward)
    )


def saved_memory(gpu: Gpu, batch: int, tokens: int) -> Measurement:
    import torch

    def megabytes(layer: Callable[[], Any]) -> float:
        layer()
        before, output = torch.cuda.memory_allocated(), layer()
        return float(torch.cuda.memory_allocated() - before - output.nbytes) / 1e6

    layers = Layers(gpu, batch, tokens)
    case = f"Memory saved for the backward pass, {batch} x {tokens}"
    return Measurement(case, "MB", megabytes(layers.ours), _PEER, megabytes(layers.theirs))


def _peak_megabytes(gpu: Gpu, batch: int, tokens: int, side: str) -> float:
    layers = Layers(gpu, batch, tokens)
    return peers.peak_megabytes(functools.partial(layers.step, getattr(layers, side)))


def peak_memory(gpu: Gpu, batch: int, tokens: int) -> Measurement:
    ours, theirs = (_peak_megabytes(gpu, batch, tokens, side) for side in ("ours", "theirs"))
    return Measurement(f"Peak memory of a step, {batch} x {tokens}", "MB", ours, _PEER, theirs)


def time_growth(gpu: Gpu, tokens: int) -> Measurement:
    long, short = (_replayed(gpu, 1, n, "ours", True) for n in (tokens, tokens // 10))
    case = f"`BDHLayer`, 1 x {tokens}, forward and backward"
    return Measurement(case, "us", long, "a tenth of T", short)


def memory_growth(gpu: Gpu, tokens: int) -> Measurement:
    long, short = (_peak_megabytes(gpu, 1, n, "ours") for n in (tokens, tokens // 10))
    return Measurement(f"Peak memory of a step, 1 x {tokens}", "MB", long, "a tenth of T", short)


def one_token(gpu: Gpu, batch: int) -> Measurement:
    """Calls take turns through weights and states that exceed L2 several times over."""
    moved = token_bytes(_SIZES, batch)
    count = gpu.input_sets(moved) + 1
    sets = [BDHInputs.random(gpu.xp, _SIZES, batch, 1, BFLOAT16, True, i) for i in range(count)]
    positions = 1000 + gpu.xp.arange(batch)

    def step(i: int) -> Any:
        return sets[i % count].forward(position=positions, rho_out=sets[i % count].rho)

    exact = sets[0].expected(positions)
    accuracy = worst_error(step(0), exact), output_limit(BFLOAT16)
    case, floor = f"`BDHLayer`, one token in place, B = {batch}", memory_floor(gpu, moved)
    return Measurement(case, "us", microseconds(gpu, step), "memory floor", floor, *accuracy)
