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

_AGREEMENT = 5e-2  # several times what rounding to bfloat16 explains


def flash_qla(sets: Sequence[DeltaRuleInputs], normalize: bool = False) -> Call:
    from flash_qla import chunk_gated_delta_rule

    return _bind(functools.partial(chunk_gated_delta_rule, use_qk_l2norm_in_kernel=normalize), sets)


def flashinfer_rule(batch: int, tokens: int, normalize: bool) -> list[Callable[..., Any]]:
    """Its prefill in each mode of `use_cp`. Only a single sequence leaves SMs to split it over."""
    import torch
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    rule = functools.partial(
        chunk_gated_delta_rule,
        cu_seqlens=torch.arange(batch + 1, device="cuda") * tokens,
        max_seqlen=tokens,
        use_qk_l2norm_in_kernel=normalize,
    )
    return [functools.partial(rule, use_cp=x) for x in ((False, True) if batch == 1 else (False,))]


def flashinfer_prefill(sets: Sequence[DeltaRuleInputs], normalize: bool) -> list[Call]:
    """It takes the rows end to end, the decay itself, and V first. Those are made beforehand."""
    import torch

    def keywords(x: DeltaRuleInputs) -> dict[str, Any]:
        q, k, v, g, beta = (torch.from_dlpack(y).flatten(0, 1) for y in x[:5])
        state = torch.from_dlpack(x.state).mT.contiguous()
        results = {"output": torch.empty_like(v), "output_state": torch.empty_like(state)}
        return {
            "q": q,
            "k": k,
            "v": v,
            "g": g.exp(),
            "beta": beta,
            "initial_state": state,
        } | results

    def bind(rule: Callable[..., Any]) -> Call:
        return lambda i: rule(**given[i % len(given)], output_final_state=True)

    given, (batch, tokens) = list(map(keywords, sets)), sets[0].q.shape[:2]
    return list(map(bind, flashinfer_rule(batch, tokens, normalize)))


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


def cudnn(x: BackwardInputs) -> tuple[Callable[..., Any], BackwardInputs]:
    """Its function, and x as it takes it: the rows end to end, no grouped heads, and V first."""
    import torch
    from cudnn.linear_attention import ops

    (batch, tokens, heads, _), by_channel = x.v.shape, x.g.ndim == 4
    offsets = torch.arange(batch + 1, dtype=torch.int32, device="cuda") * tokens
    group = heads // x.q.shape[2]
    q, k = (y.view("uint16").repeat(group, 2).view(y.dtype) for y in x[:2])
    rows = (y.reshape(-1, *y.shape[2:]) for y in (q, k, *x[2:6]))
    arrays = BackwardInputs(*rows, *(y.swapaxes(2, 3).copy() for y in x[6:]))
    rule = ops.kimi_delta_attention if by_channel else ops.gated_delta_net
    return functools.partial(rule, cu_seqlens=offsets, output_final_state=True), arrays


def cudnn_forward(sets: Sequence[DeltaRuleInputs]) -> Call:
    # A forward pass reads no gradient, so any arrays of their shapes will do.
    calls = [forward_pass(*cudnn(BackwardInputs(*x[:5], x.v, x.state, x.state))) for x in sets]
    return lambda i: calls[i % len(calls)]()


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


def distance(x: Any, y: Any) -> float:
    """The relative L2 distance of one tensor from another, whatever their shapes."""
    return float((x.float().flatten() - y.float().flatten()).norm() / y.float().norm())


def checked(name: str, call: Call, output: Array) -> Call:
    """A peer that was called wrongly has a time that means nothing."""
    import torch

    results: Any = call(0)
    found = distance(results[0], torch.from_dlpack(output))
    if not found <= _AGREEMENT:
        raise ValueError(f"{name}'s output differs from dragonrt's by {found:.1e}")
    return call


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
    timing = device_time(graph.replay, settings)
    graph.reset()  # left to the collector, this could fall within the next capture and end it
    return timing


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
