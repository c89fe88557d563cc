"""The gated delta rule beside FlashInfer, FlashQLA, cuDNN and FLA."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import dragonrt
from bench import peers
from bench.measurement import (
    Measurement,
    against_fastest,
    cold_seconds,
    memory_floor,
    microseconds,
    scratch_megabytes,
    worst_error,
)
from dragonrt.bench.gdn import delta_rule_bytes, recurrence_bytes
from dragonrt.bench.machine import Gpu
from dragonrt.inputs.gdn import DeltaRuleInputs, Generator, random_offsets
from dragonrt.reference import gdn as reference
from dragonrt.reference.accuracy import error_limit
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType


def timed_delta_rule(
    gpu: Gpu, sets: Sequence[DeltaRuleInputs], **options: Any
) -> tuple[float, float]:
    """Microseconds and error."""
    outputs = [(gpu.xp.empty_like(x.v), gpu.xp.empty_like(x.state)) for x in sets]

    def call(i: int) -> tuple[object, object]:
        x, (out, state) = sets[i % len(sets)], outputs[i % len(sets)]
        return dragonrt.gated_delta_rule(
            *x[:5], initial_state=x.state, out=out, state_out=state, **options
        )

    mathematics = {name: x for name, x in options.items() if name != "split_sequence"}
    if "cu_seqlens" in options:
        expected = reference.gated_delta_rule(
            *sets[0][:5], initial_state=sets[0].state, **mathematics
        )
    else:
        expected = tuple(sets[0].expected(**mathematics).values())
    return microseconds(gpu, call), worst_error(call(0), expected)


def _inputs(
    gpu: Gpu,
    batch: int,
    tokens: int,
    decay: bool = True,
    heads: Sequence[int] = (),
    dtype: DType = BFLOAT16,
) -> list[DeltaRuleInputs]:
    generator = Generator(gpu.xp, 0, *heads)
    sets = [generator.delta_rule(batch, tokens, dtype, decay)]
    count = gpu.input_sets(sum(x.nbytes for x in (*sets[0], sets[0].v, sets[0].state)))
    return sets + [generator.delta_rule(batch, tokens, dtype, decay) for _ in range(count - 1)]


def _peers_times(
    gpu: Gpu, sets: Sequence[DeltaRuleInputs], options: dict[str, Any], with_cudnn: bool
) -> dict[str, float]:
    """The microseconds of each at its best setting."""
    normalize = options["normalize_qk"]
    calls = {
        "FlashInfer": peers.flashinfer_prefill(sets, normalize),
        "FlashQLA": [peers.flash_qla(sets, normalize)],
    }
    if with_cudnn:
        calls["cuDNN"] = [peers.cudnn_forward(sets)]
    output, _ = dragonrt.gated_delta_rule(*sets[0][:5], initial_state=sets[0].state, **options)
    return {
        name: min(
            1e3 * peers.replayed(peers.checked(name, x, output), gpu.settings).ms for x in own
        )
        for name, own in calls.items()
    }


def delta_rule(
    gpu: Gpu,
    batch: int,
    tokens: int,
    decay: bool,
    heads: Sequence[int] = (),
    split: bool = False,
    dtype: str = "bfloat16",
    normalize: bool = False,
    with_cudnn: bool = False,
) -> Measurement:
    sets = _inputs(gpu, batch, tokens, decay, heads, np.dtype(dtype))
    options = {"split_sequence": split, "normalize_qk": normalize}
    ours, error = timed_delta_rule(gpu, sets, **options)
    times = _peers_times(gpu, sets, options, with_cudnn)
    case = f"`gated_delta_rule` {dtype}, {batch} x {tokens}"
    case += f", {heads[0]}/{heads[1]} heads" if heads else ""
    case += ", split" * split + ", no decay" * (not decay) + ", `normalize_qk`" * normalize
    return against_fastest(case, ours, times, error, error_limit(np.dtype(dtype)))


def packed(gpu: Gpu, tokens: int, sequences: int) -> Measurement:
    offsets = gpu.xp.asarray(random_offsets(tokens, sequences))
    states = Generator(gpu.xp, 1).delta_rule(sequences, 1, BFLOAT16).state
    sets = [x._replace(state=states) for x in _inputs(gpu, 1, tokens)]
    ours, error = timed_delta_rule(gpu, sets, cu_seqlens=offsets)
    moved = delta_rule_bytes(1, tokens) + delta_rule_bytes(sequences - 1, 0)
    case = f"`gated_delta_rule` bfloat16, {tokens} tokens packed in {sequences} sequences"
    floor = memory_floor(gpu, moved)
    return Measurement(case, "us", ours, "memory floor", floor, error, error_limit(BFLOAT16))


def normalized(gpu: Gpu, tokens: int) -> Measurement:
    sets = _inputs(gpu, 1, tokens)
    plain, _ = timed_delta_rule(gpu, sets)
    ours, error = timed_delta_rule(gpu, sets, normalize_qk=True)
    case = f"`gated_delta_rule` bfloat16, 1 x {tokens}, `normalize_qk`"
    return Measurement(case, "us", ours, "without", plain, error, error_limit(BFLOAT16))


def _recurrence(
    gpu: Gpu, tokens: int, precision: str, algorithm: str
) -> tuple[float, float, float]:
    """Microseconds, error and its limit."""
    x = Generator(gpu.xp, 0).recurrence(tokens)
    expected = x.expected()
    y, y16 = gpu.xp.empty_like(x.z), gpu.xp.empty(x.z.shape, FLOAT16)

    def call(_: int) -> None:
        dragonrt.gdn_recurrence(*x, precision=precision, algorithm=algorithm, out=y, out16=y16)

    call(0)
    error = worst_error((y, x.state), expected.values())
    return microseconds(gpu, call), error, error_limit(FLOAT32, precision)


def recurrence_against_floor(gpu: Gpu, tokens: int, precision: str) -> Measurement:
    time, *accuracy = _recurrence(gpu, tokens, precision, "auto")
    floor = memory_floor(gpu, recurrence_bytes(tokens))
    case = f'`gdn_recurrence` "{precision}", T = {tokens}'
    return Measurement(case, "us", time, "memory floor", floor, *accuracy)


def recurrence_against_token_kernel(gpu: Gpu, tokens: int, algorithm: str) -> Measurement:
    time, *accuracy = _recurrence(gpu, tokens, "highest", algorithm)
    peer = peers.fla_token_kernel([Generator(gpu.xp, 0).delta_rule(1, tokens, BFLOAT16)])
    peer_time = 1e3 * peers.replayed(peer, gpu.settings).ms
    case = f'`gdn_recurrence` "highest", `{algorithm}`, T = {tokens}'
    return Measurement(case, "us", time, "FLA's token kernel", peer_time, *accuracy)


def delta_rule_host_time(gpu: Gpu, tokens: int) -> Measurement:
    """Both allocate their outputs."""
    x = Generator(gpu.xp, 0).delta_rule(1, tokens, BFLOAT16)
    peer = peers.flash_qla([x])
    ours, theirs = peers.host_microseconds(
        lambda: dragonrt.gated_delta_rule(*x[:5], initial_state=x.state), lambda: peer(0)
    )
    return Measurement("Host time of `gated_delta_rule`", "us", ours, "FlashQLA", theirs)


_FIRST_CALL = """
import sys, time, cupy, numpy
from dragonrt.inputs.gdn import Generator
from dragonrt.runtime.dtypes import BFLOAT16
generator = Generator(numpy, 0)
layer = sys.argv[1] == "gdn_recurrence"
arrays = generator.recurrence(1024) if layer else generator.delta_rule(1, 1024, BFLOAT16)[:5]
arrays = [cupy.asarray(array) for array in arrays]
if sys.argv[1].endswith("backward"):
    arrays.append(arrays[2])
start = time.perf_counter()
import dragonrt
getattr(dragonrt, sys.argv[1])(*arrays, precision="fast")
cupy.cuda.Device().synchronize()
print(time.perf_counter() - start)
"""


def first_call(gpu: Gpu, operation: str, seconds: float) -> Measurement:
    took = cold_seconds(_FIRST_CALL, operation)
    return Measurement(f"First `{operation}` on a cold cache", "s", took, "budget", seconds)


def scratch_memory(gpu: Gpu, operation: str, tokens: int) -> Measurement:
    generator, layer = Generator(gpu.xp, 0), operation == "gdn_recurrence"
    inputs = (
        generator.recurrence(tokens) if layer else generator.delta_rule(1, tokens, BFLOAT16)[:5]
    )
    scratch, total = scratch_megabytes(
        gpu, inputs, lambda: getattr(dragonrt, operation)(*inputs, precision="fast")
    )
    case = f"Scratch memory of `{operation}`, T = {tokens}"
    return Measurement(case, "MB", scratch, "inputs and outputs", total)
