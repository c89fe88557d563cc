"""Recurrent attention beside cuBLAS and PyTorch, and RWKV-8 beside its token loop and FLA."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bench import peers
from bench.measurement import (
    Measurement,
    memory_floor,
    microseconds,
    nearest_to_limit,
    scratch_megabytes,
    worst_error,
)
from dragonrt.bench.dragon import (
    ATTENTION_SHAPES,
    RWKV8_SHAPES,
    Arrays,
    attention_inputs,
    moved_bytes,
    operations,
    rwkv8_inputs,
)
from dragonrt.bench.machine import Gpu, Unit
from dragonrt.bench.timing import captured, device_time, host_time
from dragonrt.inputs.dragon import ATTENTION, RWKV8, Recurrence, Shape
from dragonrt.reference.accuracy import error_limit
from dragonrt.reference.rwkv8 import EPSILON
from dragonrt.runtime.dtypes import BFLOAT16

_TRAINING, _LONG = ATTENTION_SHAPES[-1], RWKV8_SHAPES["full"][-1]
_SMALL = (*RWKV8_SHAPES["compact"], *RWKV8_SHAPES["full"][:-1])


def _name(recurrence: Recurrence, backward: bool) -> str:
    return f"`{recurrence.name(backward)}`"


def _measure(
    gpu: Gpu, recurrence: Recurrence, sets: list[Arrays], backward: bool, **options: Any
) -> Callable[[str, str, float], Measurement]:
    """Takes (case, the reference's name, its microseconds). The error is the nearest its limit."""
    expected = recurrence.in_arrays(sets[0], backward)
    limits = recurrence.limits(
        sets[0]["query"].dtype, backward, options.get("precision", "highest")
    )
    results = recurrence.call(sets[0], backward, **options)
    worst = nearest_to_limit((y, expected[name], limits[name]) for name, y in results.items())
    del expected, results
    ours = microseconds(gpu, lambda i: recurrence.call(sets[i % len(sets)], backward, **options))
    name = _name(recurrence, backward)
    return lambda case, peer, theirs: Measurement(
        f"{name} {case}", "us", ours, peer, theirs, *worst
    )


def _attention_sets(gpu: Gpu, shape: Shape) -> list[Arrays]:
    return [
        attention_inputs(gpu, shape)
        for _ in range(gpu.input_sets(moved_bytes(ATTENTION, shape, False)))
    ]


def attention(gpu: Gpu, latent: int, precision: str) -> Measurement:
    import torch

    shape = ATTENTION_SHAPES[0]._replace(latent=latent)
    sets = _attention_sets(gpu, shape)
    result = _measure(gpu, ATTENTION, sets, False, precision=precision)
    tensors = [
        [torch.from_dlpack(x[name])[0, 0] for name in ("query", "value", "rho")] for x in sets
    ]
    decay, t = float(sets[0]["decay"][0]), torch.arange(shape.tokens, device="cuda")[:, None]
    from_start, between, to_end = (
        decay**t,
        (decay ** (t - t.T)).tril(-1),
        decay ** (shape.tokens - t),
    )

    def closed_form(i: int) -> tuple[Any, Any]:
        q, v, rho = tensors[i % len(tensors)]
        context = (q @ rho) * from_start + ((q @ q.T) * between) @ v
        return context, torch.addmm(rho, q.T, v * to_end, beta=decay**shape.tokens)

    torch.backends.cuda.matmul.allow_tf32 = precision == "fast"
    peer = "cuBLAS TF32" if precision == "fast" else "cuBLAS float32"
    return result(
        f'"{precision}", L = {latent}', peer, 1e3 * peers.replayed(closed_form, gpu.settings).ms
    )


def attention_training(gpu: Gpu, backward: bool) -> Measurement:
    import torch

    x = attention_inputs(gpu, _TRAINING)
    result = _measure(
        gpu, ATTENTION, [x], backward, **({} if backward else {"return_state": False})
    )
    *inputs, grad = (torch.from_dlpack(x[name]) for name in ("query", "value", "grad_context"))
    theirs = peers.differentiated(
        lambda q, v: (q @ q.mT).tril(-1) @ v, inputs, grad if backward else None, gpu.settings
    )
    return result(str(_TRAINING), "PyTorch", 1e3 * theirs.ms)


def attention_step(gpu: Gpu, latent: int) -> Measurement:
    shape = Shape(1, 1, 1, latent, 256)
    moved = moved_bytes(ATTENTION, shape, False)
    # Each state is half of what a call moves.
    sets = [ATTENTION.random(gpu.xp, shape, seed) for seed in range(gpu.input_sets(moved // 2))]

    def call(i: int) -> Arrays:
        return ATTENTION.call(sets[i % len(sets)], rho_out=sets[i % len(sets)]["rho"])

    expected = ATTENTION.in_arrays(sets[0])
    error = worst_error(call(0).values(), expected.values())
    case, floor = f"`recurrent_attention` T = 1, L = {latent}, in place", memory_floor(gpu, moved)
    return Measurement(
        case, "us", microseconds(gpu, call), "memory floor", floor, error, error_limit(shape.dtype)
    )


def rwkv8_against_loop(gpu: Gpu, case: int, backward: bool) -> Measurement:
    x = rwkv8_inputs(gpu, _SMALL[case])
    result = _measure(gpu, RWKV8, [x], backward)
    loop = microseconds(gpu, lambda _: RWKV8.in_arrays(x, backward, np.float32))
    return result(str(_SMALL[case]), "token loop", loop)


def rwkv8_host_time(gpu: Gpu, backward: bool, budget: float) -> Measurement:
    x = rwkv8_inputs(gpu, _SMALL[-1])
    arrays = [x[name] for name in ("query", "value", "decay", *["grad_context"] * backward)]
    ours = host_time(partial(RWKV8.backward if backward else RWKV8.forward, *arrays), samples=21)
    return Measurement(
        f"Host time of {_name(RWKV8, backward)}", "us", 1e3 * ours.ms, "budget", budget
    )


def rwkv8_on_fla(query: Any, value: Any, decay: Any) -> Any:
    """On [B,T,H,...], as FLA likes it. chunk_gla reads after it writes, so tokens move by one."""
    import torch
    from fla.ops.gla import chunk_gla
    from fla.ops.hgrn import chunk_hgrn

    g = decay.log().expand(query.shape).contiguous()
    norms = chunk_hgrn(query.flatten(2), g.flatten(2))[0].view(query.shape)
    following = query.roll(-1, 1)
    reading = following / ((following.sum(3, keepdim=True) + EPSILON) * (norms + EPSILON))
    shared = value.expand(*query.shape[:3], -1)
    read = chunk_gla(reading, query, shared, g, scale=1.0)[0]
    return torch.nn.functional.pad(read[:, :-1], (0, 0, 0, 0, 1, 0))


def rwkv8_against_fla(gpu: Gpu, backward: bool) -> Measurement:
    import torch

    x = rwkv8_inputs(gpu, _LONG)
    result = _measure(gpu, RWKV8, [x], backward)
    query, value, grad = (
        torch.from_dlpack(x[name]).transpose(1, 2).contiguous()
        for name in ("query", "value", "grad_context")
    )
    inputs = [query, value, torch.from_dlpack(x["decay"])]
    theirs = peers.differentiated(rwkv8_on_fla, inputs, grad if backward else None, gpu.settings)
    return result(str(_LONG), "FLA's `chunk_gla`", 1e3 * theirs.ms)


def _long_call(
    gpu: Gpu, operation: str, backward: bool, times: int
) -> tuple[str, Arrays, Callable[[], Arrays]]:
    """In bfloat16, with states in and out."""
    recurrence, shape = (
        (RWKV8, _LONG)
        if operation == "rwkv8"
        else (ATTENTION, Shape(1, 4, 2048, 8192, 256, BFLOAT16))
    )
    x = recurrence.random(gpu.xp, shape._replace(tokens=times * shape.tokens))
    x = x if backward else {name: x[name] for name in recurrence.inputs}
    return (
        f"{_name(recurrence, backward)}, T = {times * shape.tokens}",
        x,
        partial(recurrence.call, x, backward),
    )


def scratch_memory(gpu: Gpu, operation: str, backward: bool, times: int) -> Measurement:
    name, x, call = _long_call(gpu, operation, backward, times)
    scratch, total = scratch_megabytes(gpu, x.values(), lambda: list(call().values()))
    return Measurement(f"Scratch memory of {name}", "MB", scratch, "inputs and outputs", total)


def _one_call(gpu: Gpu, call: Callable[[], Arrays]) -> float:
    settings = dataclasses.replace(gpu.settings, iters=1, samples=5)
    return 1e3 * device_time(captured(lambda _: call(), 1).launch, settings).ms


def growth(gpu: Gpu, operation: str, backward: bool) -> Measurement:
    def timed(times: int) -> tuple[str, float]:
        name, _, call = _long_call(gpu, operation, backward, times)
        return name, _one_call(gpu, call)

    (_, short), (name, long) = timed(1), timed(10)
    return Measurement(name, "us", long, "a tenth of T", short)


def against_limit(gpu: Gpu, operation: str, backward: bool, times: int) -> Measurement:
    name, x, call = _long_call(gpu, operation, backward, times)
    moved = sum(array.nbytes for array in (*x.values(), *call().values()))
    batch, heads, tokens, latent = x["query"].shape
    shape = Shape(batch, heads, tokens, latent, x["value"].shape[3])
    limit = 1e3 * gpu.floor_ms(moved, operations(shape, backward), Unit.TENSOR_16)
    return Measurement(name, "us", _one_call(gpu, call), "hardware limit", limit)
