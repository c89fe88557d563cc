"""The calls that bench/host.py times. It uses public names alone, so any checkout can run it.

As a program it reads a case's name from each line of input, and answers with microseconds.
"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cupy
import ml_dtypes

import dragonrt
from dragonrt import lowbit

Call = Callable[[], object]
Rule = tuple[Any, Any, Any, Any, Any]  # q, k, v, g and beta

_BFLOAT16 = ml_dtypes.bfloat16


def _zeros(*shape: int, dtype: Any = "float32") -> Any:
    return cupy.zeros(shape, dtype)


def _rule(tokens: int) -> Rule:
    q, k, v = (_zeros(1, tokens, heads, 128, dtype=_BFLOAT16) for heads in (16, 16, 48))
    return q, k, v, _zeros(1, tokens, 48), _zeros(1, tokens, 48)


def _rule_backward(tokens: int) -> Call:
    x = _rule(tokens)
    return partial(dragonrt.gated_delta_rule_backward, *x, x[2])


def _attention(tokens: int, backward: bool = False) -> Call:
    query, value = (_zeros(2, 4, tokens, size, dtype=_BFLOAT16) for size in (1024, 256))
    states = {"decay": _zeros(4), "rho": _zeros(2, 4, 1024, 256)}
    if backward:
        return partial(dragonrt.recurrent_attention_backward, query, value, value, **states)
    return partial(dragonrt.recurrent_attention, query, value, **states)


def _warm_calls() -> Iterator[tuple[str, Call]]:
    state, gate, by_head = _zeros(1, 48, 128, 128), _zeros(64, 48), _zeros(48)
    h, z = _zeros(64, 10240, dtype=_BFLOAT16), _zeros(64, 48, 128, dtype=_BFLOAT16)
    layer = _zeros(128, 48, 128), h, gate, gate, z, _zeros(128)
    yield "gated_delta_rule", partial(dragonrt.gated_delta_rule, *_rule(64))
    yield "gated_delta_rule_backward", _rule_backward(64)
    yield "gated_delta_rule_step", partial(dragonrt.gated_delta_rule_step, *_rule(1), state)
    yield "gdn_recurrence", partial(dragonrt.gdn_recurrence, *layer)
    conv = partial(dragonrt.gdn_conv, h, _zeros(10240, 4), _zeros(10240, 3))
    yield "gdn_conv", partial(conv, key_heads=16, head_size=128)
    yield "gdn_gates", partial(dragonrt.gdn_gates, gate, gate, by_head, by_head)

    yield "recurrent_attention", _attention(1)
    yield "recurrent_attention_backward", _attention(64, backward=True)
    rows = _zeros(1, 4, 32, 128), _zeros(1, 4, 32, 128), _zeros(4, 128)
    yield "rwkv8", partial(dragonrt.rwkv8, *rows)
    yield "rwkv8_backward", partial(dragonrt.rwkv8_backward, *rows, rows[1])

    a, b, c = (_zeros(n, 256, dtype=_BFLOAT16) for n in (1, 256, 1))
    yield "MatmulPlan.execute", partial(dragonrt.MatmulPlan(1, 256, 256).execute, a, b, c)
    floats = _zeros(1, 4, 32, 128)
    x, w, u = map(lowbit.quantize, (floats, _zeros(4, 128, 128), _zeros(512, 128)))
    packed, prepared = lowbit.pack_state(floats), lowbit.prepare_lowrank_weight(w)
    words = lowbit.pack_i8x4(x.codes), lowbit.pack_i8x4(w.codes, 1)
    for function, *arguments in (
        (lowbit.quantize, floats),
        (lowbit.dequantize, x),
        (lowbit.prepare_lowrank_weight, w),
        (lowbit.lowrank_projection, x, prepared),
        (lowbit.decoder_tail, x, u),
        (lowbit.lowrank_dp4a, *words, 1.0, 1.0),
        (lowbit.lowrank_grad_input, floats, w, 4),
        (lowbit.decoder_tail_grad_weight, x, floats[:, :1]),
        (lowbit.pack_state, floats),
        (lowbit.unpack_state, packed),
        (lowbit.pack_i8x4, x.codes),
        (lowbit.unpack_i8x4, words[0], 128),
    ):
        yield f"lowbit.{function.__name__}", partial(function, *arguments)


def _tensor_calls() -> Iterator[tuple[str, Call]]:
    import torch

    from dragonrt.torch import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    def tensors(tokens: int) -> Rule:
        q, k, v, g, beta = map(torch.from_dlpack, _rule(tokens))
        return q, k, v, g, beta

    state = torch.zeros(1, 48, 128, 128, device="cuda")
    yield "gated_delta_rule_step", partial(dragonrt.gated_delta_rule_step, *tensors(1), state)
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    yield "chunk_gated_delta_rule", partial(chunk_gated_delta_rule, *tensors(64), **options)
    q, k, v, g, beta = tensors(1)
    decode = partial(fused_recurrent_gated_delta_rule, q, k, v, g, beta=beta, **options)
    yield "fused_recurrent_gated_delta_rule", decode


def _microseconds(calls: list[Call]) -> float:
    """Few enough calls that the queue never fills."""
    cupy.cuda.Device().synchronize()
    start = time.perf_counter()
    for call in calls:
        call()
    return 1e6 * (time.perf_counter() - start) / len(calls)


def _warm(call: Call) -> float:
    return statistics.median(_microseconds([call] * 50) for _ in range(9))


def _new_length(make: Callable[[int], Call], lengths: Iterator[int]) -> float:
    """The lengths fall, so that the memory pool can serve each from what the last one freed."""
    return statistics.median(_microseconds([make(n)]) for n in itertools.islice(lengths, 15))


def cases() -> dict[str, Callable[[], float]]:
    found: dict[str, Callable[[], float]] = {}
    for kind, calls in (("CuPy arrays", _warm_calls()), ("tensors", _tensor_calls())):
        found |= {f"{kind}: `{name}`": partial(_warm, call) for name, call in calls}
    makers: dict[str, Callable[[int], Call]] = {
        "gated_delta_rule": lambda n: partial(dragonrt.gated_delta_rule, *_rule(n)),
        "gated_delta_rule_backward": _rule_backward,
        "recurrent_attention": _attention,
        "recurrent_attention_backward": partial(_attention, backward=True),
    }
    for name, make in makers.items():
        found[f"new length: `{name}`"] = partial(_new_length, make, itertools.count(2040, -1))
    return found


if __name__ == "__main__":
    if sys.argv[1:] == ["--cold"]:
        print(_microseconds([_rule_backward(1024)]))
        sys.exit()
    measures = cases()
    print("\t".join(measures), flush=True)
    for line in sys.stdin:
        print(measures[line.strip()](), flush=True)
