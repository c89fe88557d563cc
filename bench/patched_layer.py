"""A Qwen3.5 layer of transformers under `patch_transformers`, beside its own projections."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from bench import peers
from bench.measurement import Measurement
from dragonrt.bench.machine import Gpu
from dragonrt.bench.timing import device_time, host_time

_HIDDEN = 5120
_REFERENCE = "its projections"


class _Layer:
    def __init__(self) -> None:
        import torch
        import transformers
        from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

        config = transformers.Qwen3_5TextConfig(
            hidden_size=_HIDDEN,
            num_hidden_layers=2,
            layer_types=["linear_attention", "full_attention"],
            linear_num_key_heads=16,
            linear_num_value_heads=48,
            linear_key_head_dim=128,
            linear_value_head_dim=128,
        )
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.module = Qwen3_5GatedDeltaNet(config, 0).bfloat16()
        self.cache = transformers.DynamicCache(config=config)

    def whole(self, hidden: Any) -> tuple[Any, ...]:
        return (self.module(hidden),)

    def projections(self, hidden: Any) -> tuple[Any, ...]:
        """The last one takes z, so that a backward pass has the same products as the layer's."""
        module = self.module
        x, z = module.in_proj_qkv(hidden), module.in_proj_z(hidden)
        return module.out_proj(z), x, module.in_proj_a(hidden), module.in_proj_b(hidden)


@contextmanager
def _patched(gradients: bool) -> Iterator[_Layer]:
    import torch

    import dragonrt.torch

    with dragonrt.torch.patch_transformers(), torch.set_grad_enabled(gradients):
        yield _Layer()


def _hidden_states(tokens: int) -> Any:
    import torch

    return torch.randn(1, tokens, _HIDDEN, dtype=torch.bfloat16, device="cuda")


def prompt(gpu: Gpu, tokens: int, backward: bool) -> Measurement:
    """Called directly, between events. The two sides take turns, since the card's clock drifts."""
    import torch

    with _patched(backward) as layer:
        hidden = _hidden_states(tokens).requires_grad_()
        leaves = hidden, *layer.module.parameters()

        def microseconds(function: Callable[[Any], tuple[Any, ...]]) -> float:
            given = [torch.randn_like(x) for x in function(hidden)]

            def calls() -> None:
                for _ in range(gpu.settings.iters):
                    results = function(hidden)
                    if backward:
                        torch.autograd.grad(results, leaves, given, allow_unused=True)

            return 1e3 * device_time(calls, replace(gpu.settings, warmup=1, samples=3)).ms

        rounds = [list(map(microseconds, (layer.whole, layer.projections))) for _ in range(3)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    case = f"A patched Qwen3.5 layer, 1 x {tokens}, forward" + " and backward" * backward
    return Measurement(case, "us", ours, _REFERENCE, theirs)


def _decoding(layer: _Layer) -> tuple[Callable[[], object], Callable[[], object]]:
    """One cached token through the layer, and through its projections."""
    token = _hidden_states(1)
    layer.module(_hidden_states(16), layer.cache)
    return lambda: layer.module(token, layer.cache), lambda: layer.projections(token)


def cached_token(gpu: Gpu) -> Measurement:
    """Of 50 tokens in a row and one wait for the card, a token. The two sides take turns."""
    card = gpu.xp.cuda.Device()

    def microseconds(call: Callable[[], object]) -> float:
        return 1e3 * host_time(lambda: ([call() for _ in range(50)], card.synchronize()), 1).ms / 50

    with _patched(False) as layer:
        calls = _decoding(layer)
        rounds = [list(map(microseconds, calls)) for _ in range(5)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return Measurement("One cached token through it, wall time", "us", ours, _REFERENCE, theirs)


def launches(gpu: Gpu, most: int) -> Measurement:
    with _patched(False) as layer:
        ours, theirs = map(peers.launches, _decoding(layer))
    case = "Its launches beside the projections'"
    return Measurement(case, "launches", ours - theirs, "budget", most)
