"""The low-bit operations beside cuBLAS and the card's own limits."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bench import peers
from bench.measurement import Measurement, memory_floor, microseconds, worst_error
from dragonrt import lowbit
from dragonrt.bench.lowbit import FORWARD_LIMIT
from dragonrt.bench.machine import Gpu, Unit
from dragonrt.inputs.lowbit import OPERATIONS, SIZES, Layer, Operation, waves
from dragonrt.reference.accuracy import gradient_error_limit

_STREAMED_BYTES = 256_000_000


def _forward(gpu: Gpu, layer: Layer, operation: Operation, algorithm: str) -> tuple[float, float]:
    """Microseconds and error, with the weight prepared."""
    weight = layer.prepared(operation.right)
    out = operation.call(layer, weight, algorithm=algorithm)
    error = worst_error([out], [operation.expected(layer)])
    return microseconds(
        gpu, lambda _: operation.call(layer, weight, algorithm=algorithm, out=out)
    ), error


def _as_matrices(layer: Layer, operation: Operation, fetch: Callable[[str], Any]) -> list[Any]:
    """Each operand as one dense matrix, [tokens, features] or [H*L, E], as cuBLAS likes it best."""
    import torch

    def matrix(name: str) -> Any:
        x = torch.from_dlpack(fetch(name))
        if x.dim() == 4:
            return x.transpose(1, 2).flatten(2).flatten(0, 1).contiguous()
        return (
            (x.transpose(1, 2) if name == "w" else x)
            .reshape(-1, layer.sizes.embedding)
            .contiguous()
        )

    return [matrix(operation.left), matrix(operation.right)]


def forward(gpu: Gpu, name: str, size: str, peer_scales: bool) -> Measurement:
    import torch

    layer, operation = Layer(gpu.xp, SIZES[size]), OPERATIONS[name]
    ours, error = _forward(gpu, layer, operation, "auto")
    a, b = _as_matrices(layer, operation, lambda name: layer.get(name).codes)
    b = b if operation.right == "w" else b.T.contiguous()

    def peer(_: int) -> Any:
        sums = torch._int_mm(a, b.T)
        return sums * 0.01 if peer_scales else sums

    peer_name = "`torch._int_mm`" + ", scale" * peer_scales
    theirs = 1e3 * peers.replayed(peer, gpu.settings).ms
    return Measurement(f"`{name}`, {size}", "us", ours, peer_name, theirs, error, FORWARD_LIMIT)


def tiled_dp4a(gpu: Gpu, name: str) -> Measurement:
    layer = Layer(gpu.xp, SIZES["full"])
    ours, error = _forward(gpu, layer, OPERATIONS[name], "dp4a")
    at_peak = 1e3 * gpu.floor_ms(0, layer.sizes.operations, Unit.DP4A)
    return Measurement(
        f"`{name}`, full, dp4a", "us", ours, "dp4a's peak", at_peak, error, FORWARD_LIMIT
    )


def gradient(gpu: Gpu, name: str, size: str, precision: str) -> Measurement:
    import torch

    layer, operation = Layer(gpu.xp, SIZES[size]), OPERATIONS[name]
    error = worst_error([operation.call(layer, precision=precision)], [operation.expected(layer)])
    ours = microseconds(gpu, lambda _: operation.call(layer, precision=precision))
    a, b = _as_matrices(layer, operation, layer.floats)
    a, b = (
        (a.T if name.endswith("weight") else a),
        (b.T if name == "decoder_tail_grad_input" else b),
    )
    torch.backends.cuda.matmul.allow_tf32 = precision == "fast"
    theirs = 1e3 * peers.replayed(lambda _: a @ b, gpu.settings).ms
    peer_name = "cuBLAS TF32" if precision == "fast" else "cuBLAS float32"
    case = f'`{name}` "{precision}", {size}'
    return Measurement(case, "us", ours, peer_name, theirs, error, gradient_error_limit(precision))


def streaming(gpu: Gpu, name: str) -> Measurement:
    """`quantize` must read its input twice; the other two make one pass."""
    x = waves(gpu.xp, (_STREAMED_BYTES // np.float32().itemsize,), 0.2)
    packed = lowbit.pack_state(x)
    moved = (
        x.nbytes + packed.codes.nbytes + (x.nbytes if name == "quantize" else packed.scales.nbytes)
    )
    argument = packed if name == "unpack_state" else x
    options = {"calibration": "mean"} if name == "quantize" else {}
    ours = microseconds(gpu, lambda _: getattr(lowbit, name)(argument, **options))
    return Measurement(f"`{name}`, 256 MB", "us", ours, "memory floor", memory_floor(gpu, moved))
