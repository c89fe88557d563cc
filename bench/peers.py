"""The other libraries, called on the very arrays that dragonrt gets."""

import functools
import importlib
import os
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from dragonrt.bench.timing import Settings, Timing, device_time, host_time
from dragonrt.inputs.gdn import DeltaRuleInputs
from dragonrt.inputs.gdn_backward import BackwardInputs
from dragonrt.runtime.layout import Array

os.environ["FLA_FLASH_QLA"] = "0"  # or FLA hands its calls to FlashQLA

Call = Callable[[int], object]


def flash_qla(sets: Sequence[DeltaRuleInputs]) -> Call:
    from flash_qla import chunk_gated_delta_rule

    return _bind(chunk_gated_delta_rule, sets)


def fla_token_kernel(sets: Sequence[DeltaRuleInputs]) -> Call:
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    return _bind(fused_recurrent_gated_delta_rule, sets)


def fla_chunk_kernels(sets: Sequence[DeltaRuleInputs]) -> Call:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return _bind(chunk_gated_delta_rule, sets)


def flashinfer_decode(*arrays: Array) -> Call:
    """Call i takes row i of `slots`. The pool's further slots take the states of drafts."""
    import torch
    from flashinfer.gdn_decode import gated_delta_rule_decode_pretranspose as decode

    q, k, v, a, b, a_log, dt_bias, pool, slots = map(torch.from_dlpack, arrays)
    options = {"output": torch.empty_like(v), "initial_state": pool}
    if q.shape[1] > 1:
        states = pool[slots.numel() :].unflatten(0, q.shape[:2])
        options |= {"intermediate_states_buffer": states, "disable_state_update": True}
    rows = [row.clone() for row in slots]  # each aligned, as an engine's are
    return lambda i: decode(
        q, k, v, None, a_log, a, dt_bias, b, initial_state_indices=rows[i % len(rows)], **options
    )


def fla_kda(**tensors: Any) -> Any:
    from fla.ops.kda import chunk_kda

    return chunk_kda(**tensors, output_final_state=True)


def cudnn_kda(x: BackwardInputs) -> tuple[Callable[..., Any], BackwardInputs]:
    """Its function, and the one sequence of x as it takes it: with no batch axis, and V first."""
    import torch
    from cudnn.linear_attention.ops import kimi_delta_attention

    offsets = torch.tensor([0, x.q.shape[1]], dtype=torch.int32, device="cuda")
    arrays = *(y[0] for y in x[:6]), *(y.swapaxes(2, 3).copy() for y in x[6:])
    function = functools.partial(kimi_delta_attention, cu_seqlens=offsets, output_final_state=True)
    return function, BackwardInputs(*arrays)


def forward_pass(function: Callable[..., Any], x: BackwardInputs) -> Callable[[], Any]:
    tensors = _tensors(x)[0]
    return lambda: function(**tensors)


def backward_pass(function: Callable[..., Any], x: BackwardInputs) -> Callable[[], object]:
    """Autograd's, through both results."""
    import torch

    tensors, grads = _tensors(x)
    leaves = [tensor.requires_grad_() for tensor in tensors.values()]
    results = function(**tensors)[:2]
    return lambda: torch.autograd.grad(results, leaves, grads, retain_graph=True)


def delta_rule_backward(module: str, x: BackwardInputs) -> Callable[[], object]:
    forward = importlib.import_module(module).chunk_gated_delta_rule
    return backward_pass(functools.partial(forward, output_final_state=True), x)


def _tensors(x: BackwardInputs) -> tuple[dict[str, Any], tuple[Any, Any]]:
    """The inputs by name, and the gradients of the results."""
    import torch

    tensors = {name: torch.from_dlpack(array) for name, array in x._asdict().items()}
    return tensors, (tensors.pop("grad_output"), tensors.pop("grad_state"))


def kernel_microseconds(call: Callable[[], object], settings: Settings) -> float:
    """The sum of a call's kernel times, for a peer that may read device values on the host."""
    import torch

    for _ in range(settings.warmup + 1):
        call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(settings.iters):
            call()
        torch.cuda.synchronize()
    return float(sum(event.device_time_total for event in profile.key_averages())) / settings.iters


def launches(call: Callable[[], object]) -> int:
    """Its kernels and copies."""
    import torch

    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


def replayed(call: Call, settings: Settings, stream: Any = None) -> Timing:
    """From a PyTorch graph, between the same events as dragonrt."""
    import torch

    with torch.cuda.stream(stream):
        call(0)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for index in range(settings.iters):
            call(index)
    return device_time(graph.replay, settings)


def differentiated(
    function: Callable[..., Any], inputs: Sequence[Any], grad: Any, settings: Settings
) -> Timing:
    """The function or, given the gradient of its result, autograd's backward pass alone."""
    import torch

    if grad is None:
        return replayed(lambda _: function(*inputs), settings)
    torch.cuda.synchronize()
    # A backward pass runs on the stream of its forward pass.
    stream, leaves = torch.cuda.Stream(), [x.detach().requires_grad_() for x in inputs]
    with torch.cuda.stream(stream):
        result = function(*leaves)
    return replayed(
        lambda _: torch.autograd.grad(result, leaves, grad, retain_graph=True), settings, stream
    )


def peak_megabytes(call: Callable[[], object]) -> float:
    """What PyTorch's allocator holds beyond the call's inputs."""
    import torch

    call()  # FLA's tuning has buffers of its own
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return float(torch.cuda.max_memory_allocated() - before) / 1e6


def host_microseconds(ours: Callable[[], object], theirs: Callable[[], object]) -> list[float]:
    """The two take turns, since a host's speed drifts."""
    rounds = [[1e3 * host_time(call).ms for call in (ours, theirs)] for _ in range(5)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _bind(operation: Callable[..., Any], sets: Sequence[DeltaRuleInputs]) -> Call:
    import torch

    names = "q", "k", "v", "g", "beta", "initial_state"
    tensors = [dict(zip(names, map(torch.from_dlpack, x), strict=True)) for x in sets]
    return lambda i: operation(**tensors[i % len(tensors)], output_final_state=True)
