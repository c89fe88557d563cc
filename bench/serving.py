"""The GDN layer's decoding step, its convolution, and chunk_mma on mma.sync, beside its peers."""

import dragonrt
from bench import gdn, peers, pools
from bench.measurement import Measurement, against_fastest, memory_floor, microseconds, worst_error
from dragonrt.bench.decode import input_sets, moved_bytes
from dragonrt.bench.machine import Gpu
from dragonrt.inputs.gdn import HEAD_SIZE, KEY_HEADS, VALUE_HEADS, Generator
from dragonrt.reference import gdn as reference
from dragonrt.reference import gdn_serving
from dragonrt.reference.accuracy import error_limit
from dragonrt.runtime.arch import forced
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT32


def _timed_step(gpu: Gpu, batch: int) -> tuple[str, float, float, float]:
    """The case, microseconds, error and its limit. The states are float32, as FLA's are."""
    sets = input_sets(gpu, batch, FLOAT32)
    expected, out = sets[0].expected(form=reference.token_loop), gpu.xp.empty_like(sets[0].v)

    def call(i: int) -> tuple[object, object]:
        x = sets[i % len(sets)]
        return dragonrt.gated_delta_rule_step(*x, out=out), x.state

    error, ours = worst_error(call(0), expected.values()), microseconds(gpu, call)
    return f"`gated_delta_rule_step` B = {batch}, float32 pool", ours, error, error_limit(BFLOAT16)


def step(gpu: Gpu, batch: int) -> Measurement:
    case, ours, *accuracy = _timed_step(gpu, batch)
    fla = peers.fla_token_kernel(input_sets(gpu, batch, FLOAT32))
    times = {
        "FLA": 1e3 * peers.replayed(fla, gpu.settings).ms,
        "FlashInfer": pools.RuleSteps(gpu, batch, 1, "float32").theirs(),
    }
    return against_fastest(case, ours, times, *accuracy)


def step_against_floor(gpu: Gpu, batch: int) -> Measurement:
    case, ours, error, limit = _timed_step(gpu, batch)
    floor = memory_floor(gpu, moved_bytes(batch, FLOAT32))
    return Measurement(case, "us", ours, "memory floor", floor, error, limit)


def step_host_time(gpu: Gpu) -> Measurement:
    """Both allocate their outputs."""
    x = Generator(gpu.xp, 0).delta_rule(1, 1, BFLOAT16)
    peer = peers.fla_token_kernel([x])
    ours, theirs = peers.host_microseconds(
        lambda: dragonrt.gated_delta_rule_step(*x), lambda: peer(0)
    )
    return Measurement("Host time of `gated_delta_rule_step`", "us", ours, "FLA", theirs)


def conv(gpu: Gpu, tokens: int, dtype: str) -> Measurement:
    uniform, channels = Generator(gpu.xp, 0).uniform, (2 * KEY_HEADS + VALUE_HEADS) * HEAD_SIZE
    shapes = (tokens, channels), (channels, 4), (channels, 3)
    x, weight, history = (uniform(-1, 1, *shape).astype(dtype) for shape in shapes)
    expected = gdn_serving.conv(x[None], weight, history[None].copy(), KEY_HEADS, HEAD_SIZE)
    out = gpu.xp.empty_like(x)

    def call(_: int) -> object:
        return dragonrt.gdn_conv(
            x, weight, history, key_heads=KEY_HEADS, head_size=HEAD_SIZE, out=out
        )

    error, floor = worst_error([call(0)], expected), memory_floor(gpu, 2 * x.nbytes)
    case, limit = f"`gdn_conv` {dtype}, T = {tokens}", error_limit(dtype)
    return Measurement(case, "us", microseconds(gpu, call), "memory floor", floor, error, limit)


def chunk_mma(
    gpu: Gpu, tokens: int, key_size: int, value_size: int, arch: str | None = None
) -> Measurement:
    generator = Generator(gpu.xp, 0, key_size=key_size, value_size=value_size)
    sets = [generator.delta_rule(1, tokens, BFLOAT16) for _ in range(2)]
    with forced(arch):
        ours, error = gdn.timed_delta_rule(gpu, sets)
    theirs = 1e3 * peers.replayed(peers.fla_chunk_kernels(sets), gpu.settings).ms
    case = f"`gated_delta_rule` bfloat16, 1 x {tokens}, head sizes {key_size}/{value_size}"
    case += f", rendered for {arch}" if arch else ""
    return Measurement(case, "us", ours, "FLA", theirs, error, error_limit(BFLOAT16))
