"""The checks of the gated delta rule and the rest of its layer."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from dragonrt.check.case import Check, Move, Pairs
from dragonrt.inputs.gdn import Generator
from dragonrt.inputs.gdn_backward import BackwardInputs
from dragonrt.ops.catalog import target_for
from dragonrt.ops.gdn import catalog as gdn_catalog
from dragonrt.ops.gdn import choose
from dragonrt.ops.gdn.delta_rule import gated_delta_rule
from dragonrt.ops.gdn.recurrence import gdn_recurrence
from dragonrt.ops.gdn.serving.conv import gdn_conv
from dragonrt.ops.gdn.serving.gates import gdn_gates
from dragonrt.ops.gdn.serving.step import gated_delta_rule_step
from dragonrt.reference import gdn as reference
from dragonrt.reference import gdn_backward, gdn_parts, gdn_serving
from dragonrt.reference.accuracy import error_limit, gradient_error_limit
from dragonrt.runtime.arch import Arch
from dragonrt.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType


def checks(arch: Arch) -> Iterator[Check]:
    yield from _forward_checks(arch)
    yield from _backward_checks(arch)
    yield from _serving_checks(arch)
    yield from _checks_by_channel(arch)


def _forward_checks(arch: Arch) -> Iterator[Check]:
    for algorithm in choose.ALGORITHMS:
        if choose.obstacle(algorithm, arch, BFLOAT16, "fast"):
            continue
        precision, size = ("fast", 64) if algorithm == "chunk_mma" else ("highest", 128)
        for dtype in (BFLOAT16, FLOAT16):
            run = partial(_packed_sequences, algorithm, dtype)
            case = f"gated_delta_rule, {dtype}, packed"
            yield Check(f"read_offsets, {algorithm}", case, error_limit(dtype), run)
        yield Check(
            f"{'gather, ' if algorithm == 'chunk_mma' else ''}{algorithm}, norm_gate",
            f"gdn_recurrence, float32, {precision}",
            error_limit(FLOAT32, precision),
            partial(_layer, algorithm, precision, size),
        )
    if arch.features["wgmma"]:
        case = "gated_delta_rule, bfloat16, split"
        yield Check("chunk_mma, join_pieces", case, error_limit(BFLOAT16), _split_sequence)
        kernels = "chunk_mma_fp32_prepare, chunk_mma_fp32_scan"
        run = partial(_packed_sequences, "chunk_mma", FLOAT32)
        yield Check(kernels, "gated_delta_rule, float32, packed", error_limit(FLOAT32), run)
        for precision in ("highest", "fast"):
            run = partial(_layer, "chunk_mma", precision, 128)
            case = f"gdn_recurrence, float32, {precision}"
            yield Check(kernels, case, error_limit(FLOAT32, precision), run)


def _backward_checks(arch: Arch) -> Iterator[Check]:
    for dtype, sizes in (BFLOAT16, (128, 128)), (FLOAT16, (64, 96)), (FLOAT32, (40, 24)):
        case = f"gated_delta_rule_backward, {dtype}, head sizes {sizes[0]}/{sizes[1]}"
        kernels = gdn_catalog.backward_script(
            target_for(arch), gdn_catalog.Example(dtype, *sizes)
        ).kernel_names
        limit = gradient_error_limit("highest", dtype)
        yield Check(kernels, case, limit, partial(_gradients, dtype, sizes))


def _checks_by_channel(arch: Arch) -> Iterator[Check]:
    for dtype, sizes in (BFLOAT16, (128, 128)), (FLOAT16, (64, 96)):
        case = f"{dtype}, head sizes {sizes[0]}/{sizes[1]}, a decay by channel"
        example, target = gdn_catalog.Example(dtype, *sizes, by_channel=True), target_for(arch)
        kernels = gdn_catalog.forward_script(target, example).kernel_names
        run = partial(_packed_sequences, "auto", dtype, sizes=sizes, by_channel=True)
        yield Check(kernels, f"gated_delta_rule, {case}", error_limit(dtype), run)
        kernels = gdn_catalog.backward_script(target, example._replace(normalize=True)).kernel_names
        run = partial(_gradients, dtype, sizes, by_channel=True)
        limit = gradient_error_limit("highest", dtype)
        yield Check(kernels, f"gated_delta_rule_backward, {case}", limit, run)
    case = "gated_delta_rule_step, float32 pool, a decay by channel"
    yield Check("step", case, error_limit(FLOAT32), partial(_step, FLOAT32, by_channel=True))


def _gradients(
    dtype: DType, sizes: tuple[int, int], to_device: Move, by_channel: bool = False
) -> Pairs:
    x = BackwardInputs.random(
        Generator(np, 0, 1, 2, *sizes, by_channel=by_channel), 1, 160, dtype, sequences=3
    )
    options = {"cu_seqlens": [0, 5, 5, 150], "normalize_qk": True}
    gradients = BackwardInputs(*map(to_device, x)).call(**options)
    return list(zip(gradients, x.expected(form=gdn_backward.token_loop, **options), strict=True))


def _serving_checks(arch: Arch) -> Iterator[Check]:
    if arch.features["mma"]:
        run = partial(_packed_sequences, "chunk_mma", BFLOAT16, sizes=(96, 192))
        case = "gated_delta_rule, bfloat16, head sizes 96/192"
        yield Check("chunk_mma_prepare, chunk_mma_scan", case, error_limit(BFLOAT16), run)
    for pool in (FLOAT32, BFLOAT16):
        case = f"gated_delta_rule_step, {pool} pool"
        yield Check("step", case, error_limit(pool), partial(_step, pool))
    yield Check("conv", "gdn_conv, float32", error_limit(FLOAT32), _conv)
    yield Check("gates", "gdn_gates, float32", error_limit(FLOAT32), _gates)


def _step(pool: DType, to_device: Move, by_channel: bool = False) -> Pairs:
    generator = Generator(np, 0, key_heads=1, value_heads=2, by_channel=by_channel)
    x: dict[str, Any] = generator.delta_rule(3, 2, pool)._asdict() | {"slots": np.array([2, -1, 0])}
    x["state"] = x["state"].astype(pool)
    if pool == BFLOAT16:
        x |= {"a_log": generator.uniform(-2, 0, 2), "dt_bias": generator.uniform(-1, 1, 2)}
        x |= {"z": x["v"][::-1], "gamma": generator.uniform(0.5, 2, 128)}
    moved, state = {name: to_device(y) for name, y in x.items()}, x["state"].astype(np.float64)
    output = gated_delta_rule_step(**moved)
    return [(output, gdn_serving.step(**x | {"state": state})), (moved["state"], state)]


def _conv(to_device: Move) -> Pairs:
    shapes = (2, 70, 512), (512, 4), (2, 512, 3)
    arrays = [Generator(np, seed).uniform(-1, 1, *shape) for seed, shape in enumerate(shapes)]
    x, weight, history = map(to_device, arrays)
    h = gdn_conv(x, weight, history, key_heads=1, head_size=128)
    return [(h, gdn_serving.conv(arrays[0], arrays[1], arrays[2], 1, 128)), (history, arrays[2])]


def _gates(to_device: Move) -> Pairs:
    uniform = Generator(np, 0).uniform
    arrays = uniform(-9, 9, 70, 6), uniform(-9, 9, 70, 6), uniform(-2, 2, 6), uniform(-1, 1, 6)
    return list(zip(gdn_gates(*map(to_device, arrays)), gdn_parts.gates(*arrays), strict=True))


def _packed_sequences(
    algorithm: str,
    dtype: DType,
    to_device: Move,
    sizes: tuple[int, int] = (128, 128),
    by_channel: bool = False,
) -> Pairs:
    generator, offsets = Generator(np, 0, 1, 2, *sizes, by_channel=by_channel), [0, 5, 5, 330]
    inputs = generator.delta_rule(1, 340, dtype)[:5]
    state = generator.delta_rule(3, 0, dtype).state
    normalize = dtype == FLOAT16
    result = gated_delta_rule(
        *map(to_device, inputs),
        initial_state=to_device(state),
        cu_seqlens=offsets,
        normalize_qk=normalize,
        algorithm=algorithm,
    )
    expected = reference.gated_delta_rule(
        *inputs,
        initial_state=state,
        cu_seqlens=offsets,
        normalize_qk=normalize,
        form=reference.token_loop,
    )
    return list(zip(result, expected, strict=True))


def _split_sequence(to_device: Move) -> Pairs:
    x = Generator(np, 0, 1, 1).delta_rule(1, 7700, BFLOAT16, decay=False)
    *inputs, state = map(to_device, x)
    result = gated_delta_rule(*inputs, initial_state=state, split_sequence=True)
    return list(zip(result, x.expected().values(), strict=True))


def _layer(algorithm: str, precision: str, size: int, to_device: Move) -> Pairs:
    inputs = Generator(np, 1, 2, 4, size, size).recurrence(130)
    state, *rest = map(to_device, inputs)
    y, _ = gdn_recurrence(state, *rest, precision=precision, algorithm=algorithm)
    expected = reference.gdn_recurrence(*inputs, form=reference.token_loop)
    return list(zip((y, state), expected, strict=True))
