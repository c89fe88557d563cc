"""Decoding and prefill on pools, beside FlashInfer's pooled decode."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

import dragonrt
from bench import peers
from bench.measurement import Measurement, microseconds, worst_error
from dragonrt.bench.decode import busy_pool
from dragonrt.bench.machine import Gpu
from dragonrt.bench.timing import captured, device_time
from dragonrt.inputs.gdn import Generator
from dragonrt.inputs.gdn_layer import Geometry, LayerInputs, output_limit
from dragonrt.reference import gdn_serving
from dragonrt.reference.accuracy import error_limit
from dragonrt.reference.gdn_pool import LOG_TOKENS
from dragonrt.runtime.dtypes import BFLOAT16, INT32
from dragonrt.runtime.layout import Array

_PEER = "FlashInfer"
_LEAST_SLOTS = 128  # several times L2


def _slot_sets(gpu: Gpu, batch: int) -> Array:
    """Successive calls take successive rows, so that no state is still in L2."""
    slots = np.random.default_rng(0).permutation(max(batch, _LEAST_SLOTS))
    return gpu.xp.asarray(slots.astype(INT32).reshape(-1, batch))


def _timed(gpu: Gpu, call: peers.Call, calls: int) -> float:
    settings = replace(gpu.settings, iters=calls)
    return 1e3 * device_time(captured(call, calls).launch, settings).ms


def _describe(batch: int, tokens: int, pool: str) -> str:
    return f"B = {batch}, " + (f"{tokens} tokens, " if tokens > 1 else "") + f"{pool} pool"


class RuleSteps:
    """The rule with its gates and norms of q and k. Several tokens each leave their state."""

    def __init__(self, gpu: Gpu, batch: int, tokens: int, pool: str) -> None:
        self._gpu, self._sets, generator = gpu, _slot_sets(gpu, batch), Generator(gpu.xp, 0)
        q, k, v, _, _, state = generator.delta_rule(batch, tokens, BFLOAT16)
        a, b = (generator.uniform(-2, 2, *v.shape[:3]).astype(BFLOAT16) for _ in range(2))
        self._tokens, self._out = (q, k, v, a, b), gpu.xp.empty_like(v)
        self._weights = generator.uniform(-4, 0, v.shape[2]), generator.uniform(-1, 1, v.shape[2])
        live, drafts = self._sets.size, batch * tokens if tokens > 1 else 0
        self.pool = gpu.xp.empty((live + drafts, *state.shape[1:]), np.dtype(pool))
        self.pool[...] = state[0].astype(self.pool.dtype)
        targets = gpu.xp.arange(live, live + drafts, dtype=INT32).reshape(batch, -1)
        self._write_slots = targets if drafts else None
        self._calls = max(len(self._sets), gpu.settings.iters)

    def _options(self, layout: str) -> dict[str, Any]:
        a_log, dt_bias = self._weights
        return {"a_log": a_log, "dt_bias": dt_bias, "normalize_qk": True, "state_layout": layout}

    def step(self, layout: str, i: int) -> Array:
        given = {"slots": self._sets[i % len(self._sets)], "write_slots": self._write_slots}
        arrays = [*self._tokens, self.pool]
        return dragonrt.gated_delta_rule_step(
            *arrays, **given | self._options(layout), out=self._out
        )

    def accuracy(self, layout: str) -> tuple[float, float]:
        """Of the first row's output."""
        state = self.pool[self._sets[0, :1]].astype(np.float64)
        arrays = [*(x[:1] for x in self._tokens), state]
        exact = gdn_serving.step(*arrays, **self._options(layout))
        return worst_error([self.step(layout, 0)[:1]], [exact]), error_limit(BFLOAT16)

    def ours(self, layout: str) -> float:
        return _timed(self._gpu, functools.partial(self.step, layout), self._calls)

    def theirs(self) -> float:
        peer = peers.flashinfer_decode(*self._tokens, *self._weights, self.pool, self._sets)
        return 1e3 * peers.replayed(peer, replace(self._gpu.settings, iters=self._calls)).ms


def rule_step(gpu: Gpu, batch: int, tokens: int, pool: str) -> Measurement:
    steps = RuleSteps(gpu, batch, tokens, pool)
    case = f"`gated_delta_rule_step`, V first, {_describe(batch, tokens, pool)}"
    accuracy = steps.accuracy("vk")
    return Measurement(case, "us", steps.ours("vk"), _PEER, steps.theirs(), *accuracy)


def rule_step_k_first(gpu: Gpu, batch: int, tokens: int, pool: str) -> Measurement:
    steps = RuleSteps(gpu, batch, tokens, pool)
    case = f"`gated_delta_rule_step`, K first, {_describe(batch, tokens, pool)}"
    accuracy = steps.accuracy("kv")
    return Measurement(case, "us", steps.ours("kv"), "V first", steps.ours("vk"), *accuracy)


class LayerSteps:
    """The whole layer on a pool from `new_pool`. The rows keep from one to all of their drafts."""

    def __init__(self, gpu: Gpu, batch: int, tokens: int, pool: str) -> None:
        self._gpu, self._sets = gpu, _slot_sets(gpu, batch)
        x = LayerInputs.random(gpu.xp, Geometry(), batch, tokens, BFLOAT16)
        self._x = x._replace(conv_bias=None)
        self._layer, self._pool = busy_pool(self._x, self._sets, np.dtype(pool))
        self._rejected = gpu.xp.arange(batch) % tokens if tokens > 1 else None

    def step(self, i: int) -> Array:
        slots = self._sets[i % len(self._sets)]
        output = self._layer.step(*self._x[:4], self._pool, slots=slots)
        if self._rejected is not None:
            self._pool.rewind(slots, self._rejected)
        return output

    def accuracy(self) -> tuple[float, float]:
        """Of the first rows' outputs."""
        rows = {name: getattr(self._x, name)[:4] for name in "xabz"}
        history, state = self._pool.read(self._sets[0, :4])
        exact = self._x._replace(**rows, history=history, initial_state=state).expected().output
        return worst_error([self.step(0)[:4]], [exact]), output_limit(BFLOAT16)

    def ours(self) -> float:
        """Over as many steps of each slot as a log holds tokens."""
        return _timed(self._gpu, self.step, LOG_TOKENS * len(self._sets))


def layer_step(gpu: Gpu, batch: int, tokens: int, pool: str) -> Measurement:
    steps = LayerSteps(gpu, batch, tokens, pool)
    ours, theirs = steps.ours(), RuleSteps(gpu, batch, tokens, pool).theirs()
    case = "`DeltaLayer.step`" + " and `rewind`" * (tokens > 1)
    case += f", {_describe(batch, tokens, pool)}"
    return Measurement(case, "us", ours, _PEER, theirs, *steps.accuracy())


def _one_row(gpu: Gpu, tokens: int) -> tuple[LayerInputs, dragonrt.DeltaLayer]:
    x = LayerInputs.random(gpu.xp, Geometry(), 1, tokens, BFLOAT16).as_in_training()
    return x, dragonrt.DeltaLayer(x.conv_weight, *x[6:9], key_heads=x.key_heads)


def draft_memory(gpu: Gpu, batch: int, tokens: int) -> Measurement:
    """Our pool has the histories too."""
    theirs, (_, layer) = RuleSteps(gpu, batch, tokens, "float32").pool.nbytes, _one_row(gpu, 1)
    memory = gpu.xp.cuda.MemoryPool()
    with gpu.xp.cuda.using_allocator(memory.malloc):
        layer.new_pool(batch)
    case = f"Memory of the pool, {_describe(batch, tokens, 'float32')}"
    return Measurement(case, "MB", memory.total_bytes() / 1e6, _PEER, theirs / 1e6)


def prefill(gpu: Gpu, prompts: int, tokens: int) -> Measurement:
    x, layer = _one_row(gpu, prompts * tokens)
    pool, xp = layer.new_pool(prompts), gpu.xp

    def call(count: int) -> peers.Call:
        offsets = xp.arange(count + 1) * (prompts * tokens // count)
        given = {"slots": xp.arange(count), "cu_seqlens": offsets, "fresh": xp.ones(count, bool)}
        return lambda _: layer.prefill(*x[:4], pool, **given)

    exact = x.expected(cu_seqlens=list(range(0, (prompts + 1) * tokens, tokens))).output
    accuracy = worst_error([call(prompts)(0)], [exact]), output_limit(BFLOAT16)
    ours, whole = microseconds(gpu, call(prompts)), microseconds(gpu, call(1))
    case = f"`DeltaLayer.prefill`, {prompts} prompts of {tokens} into a pool"
    return Measurement(case, "us", ours, "one prompt", whole, *accuracy)


def host_time(gpu: Gpu, tensors: bool) -> Measurement:
    """Both take slots, and allocate their outputs."""
    import torch

    import dragonrt.torch

    module, move = (dragonrt.torch, torch.from_dlpack) if tensors else (dragonrt, gpu.xp.asarray)
    x = _one_row(gpu, 1)[0].moved(move)
    layer = module.DeltaLayer(x.conv_weight, *x[6:9], key_heads=x.key_heads)
    rule = list(map(move, Generator(gpu.xp, 0).delta_rule(1, 1, BFLOAT16)))
    pool, slots = layer.new_pool(1), move(gpu.xp.zeros(1, INT32))
    ours, theirs = peers.host_microseconds(
        functools.partial(layer.step, *x[:4], pool, slots=slots),
        functools.partial(dragonrt.gated_delta_rule_step, *rule, slots=slots),
    )
    case = f"Host time of `DeltaLayer.step` on {'tensors' if tensors else 'CuPy arrays'}"
    return Measurement(case, "us", ours, "`gated_delta_rule_step`", theirs)
