"""The whole delta-rule layer, beside FLA's convolution, gate and norm around a peer's rule."""

import functools
import importlib
import json
from collections.abc import Callable, Sequence
from typing import Any

from bench import peers
from bench.measurement import (
    Measurement,
    against_fastest,
    cold_seconds,
    memory_floor,
    microseconds,
    nearest_to_limit,
)
from dragonrt.bench.machine import Gpu
from dragonrt.bench.timing import device_time
from dragonrt.inputs.gdn import random_offsets
from dragonrt.inputs.gdn_layer import (
    Geometry,
    LayerInputs,
    gradient_errors,
    gradient_limit,
    output_limit,
)
from dragonrt.ops.gdn.layer.backward import LAYER_BACKWARD
from dragonrt.ops.gdn.layer.forward import LAYER_FORWARD
from dragonrt.ops.gdn.layer.problem import Options
from dragonrt.reference.gdn_layer import Gradients
from dragonrt.runtime.dtypes import BFLOAT16
from dragonrt.runtime.script import Script

# The heads, beta's scale, and the module of the fastest peer's delta rule.
_MODELS = {
    "Qwen3.5": (Geometry(), 1.0, "flash_qla"),
    "Olmo": (Geometry(30, 30, 96, 192), 2.0, "fla.ops.gated_delta_rule"),
    "Kimi": (Geometry(32, 32, by_channel=True), 1.0, "fla.ops.kda"),
}
_PEER_NAMES = {"Qwen3.5": "FLA around FlashQLA", "Olmo": "FLA", "Kimi": "FLA"}
_LEAVES = "x", "a", "b", "z", "conv_weight", "a_log", "dt_bias", "gamma"
_FIRST_CALL = """
import json, sys, time, torch
key_heads, shapes = json.loads(sys.argv[1])
x = [torch.randn(n, device="cuda", dtype=torch.bfloat16, requires_grad=True) for n in shapes]
torch.cuda.synchronize()
start = time.perf_counter()
from dragonrt.torch import DeltaLayer
DeltaLayer(*x[4:], key_heads=key_heads).forward(*x[:4]).output.backward(x[3].detach())
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def _inputs(gpu: Gpu, tokens: int, geometry: Geometry) -> LayerInputs:
    """One set is several times L2."""
    return LayerInputs.random(gpu.xp, geometry, 1, tokens, BFLOAT16).as_in_training()


class Layers:
    """Ours and the peers' on the same values, which are leaves of autograd."""

    def __init__(self, gpu: Gpu, tokens: int, model: str) -> None:
        import torch

        self.geometry, self._beta_scale, self._rule = _MODELS[model]
        self._gate = "sigmoid" if self.geometry.by_channel else "silu"
        self._xp, self._arrays = gpu.xp, _inputs(gpu, tokens, self.geometry)
        self._leaves = [
            torch.from_dlpack(getattr(self._arrays, x)).requires_grad_() for x in _LEAVES
        ]
        # As in FLA's own layer, q, k and v each have an array and a convolution, so none is copied.
        x, a, b, z, weight, *others = self._leaves
        key_heads, heads, key_size, size = self.geometry[:4]
        self._heads, widths = (key_heads, key_heads, heads), [key_heads * key_size] * 2
        parts = *x.split([*widths, heads * size], 2), *weight.split([*widths, heads * size])
        apart = (part.detach().contiguous().requires_grad_() for part in parts)
        self._their_leaves = [a, b, z, *others, *apart]
        self._grad = torch.from_dlpack(self._arrays.grad_output)

    def ours(self) -> Any:
        from dragonrt.torch import DeltaLayer

        x, a, b, z, *weights = self._leaves
        options = {"beta_scale": self._beta_scale, "gate": self._gate}
        layer = DeltaLayer(*weights, key_heads=self.geometry.key_heads, **options)  # type: ignore[arg-type]
        return layer.forward(x, a, b, z, return_state=False).output

    def theirs(self, rule: Callable[..., Any] | None = None) -> Any:
        """`rule` has FLA's parameters, and takes the place of the model's usual peer."""
        from fla.modules.causal_conv1d import causal_conv1d
        from fla.modules.norm.fused_norm_gate import rms_norm_gated
        from fla.ops.gated_delta_rule.gate import fused_gdn_gate

        a, b, z, a_log, dt_bias, gamma, *parts = self._their_leaves
        q, k, v = (
            causal_conv1d(x, weight, activation="silu")[0].unflatten(-1, (heads, -1))
            for x, weight, heads in zip(parts[:3], parts[3:], self._heads, strict=True)
        )
        module = importlib.import_module(self._rule)
        if self.geometry.by_channel:  # its kernels compute the gate
            rule, gate = module.chunk_kda, {"g": a, "A_log": a_log, "dt_bias": dt_bias.flatten()}
            gate["use_gate_in_kernel"] = True
        else:
            rule = rule or module.chunk_gated_delta_rule
            gate = {"g": fused_gdn_gate(a, a_log, dt_bias)}
        beta = self._beta_scale * b.float().sigmoid()
        o, _ = rule(q, k, v, **gate, beta=beta, use_qk_l2norm_in_kernel=True)
        return rms_norm_gated(o, z, gamma, None, activation=self._gate)

    def step(self, layer: Callable[[], Any]) -> Sequence[Any]:
        import torch

        leaves = self._leaves if layer == self.ours else self._their_leaves
        gradients: Sequence[Any] = torch.autograd.grad(layer(), leaves, self._grad)
        return gradients

    def accuracy(self) -> tuple[float, float]:
        """The error and the limit of the gradient that is nearest to its limit."""
        found = dict(zip(_LEAVES, map(self._xp.from_dlpack, self.step(self.ours)), strict=True))
        terms = self._arrays.expected_terms(beta_scale=self._beta_scale, gate=self._gate)
        errors = gradient_errors(Gradients(*map(found.get, Gradients._fields)), terms)
        pairs = [(error, gradient_limit(name, BFLOAT16)) for name, error in errors.items()]
        return max(pairs, key=lambda pair: (pair[0] != pair[0], pair[0] / pair[1]))


def _timed_forward(
    gpu: Gpu, x: LayerInputs, offsets: list[int] | None
) -> tuple[float, float, float]:
    """Microseconds, error and its limit."""
    options = {"cu_seqlens": offsets and gpu.xp.asarray(offsets), "return_state": False}
    check = (
        x.forward(**options).output,
        x.expected(cu_seqlens=offsets).output,
        output_limit(BFLOAT16),
    )
    return microseconds(gpu, lambda _: x.forward(**options)), *nearest_to_limit([check])


def _like_fla(flashinfer: Callable[..., Any]) -> Callable[..., Any]:
    """FlashInfer's prefill takes no batch axis, and the decay itself."""
    import torch

    def rule(q: Any, k: Any, v: Any, g: Any, beta: Any, **options: Any) -> tuple[Any, None]:
        given = {"q": q[0], "k": k[0], "v": v[0], "g": g[0].exp(), "beta": beta[0]} | options
        output = flashinfer(**given, output=torch.empty_like(v[0]), output_final_state=False)
        return output[None], None

    return rule


def forward(gpu: Gpu, tokens: int) -> Measurement:
    import torch

    ours, *accuracy = _timed_forward(gpu, _inputs(gpu, tokens, Geometry()), None)
    layers = Layers(gpu, tokens, "Qwen3.5")

    def theirs(rule: Callable[..., Any] | None) -> float:
        with torch.no_grad():
            return peers.kernel_microseconds(lambda: layers.theirs(rule), gpu.settings)

    modes = map(_like_fla, peers.flashinfer_rule(1, tokens, normalize=True))
    times = {_PEER_NAMES["Qwen3.5"]: theirs(None), "FLA around FlashInfer": min(map(theirs, modes))}
    return against_fastest(f"`DeltaLayer.forward`, 1 x {tokens}", ours, times, *accuracy)


def packed(gpu: Gpu, tokens: int, sequences: int) -> Measurement:
    x = _inputs(gpu, tokens, Geometry())
    whole = microseconds(gpu, lambda _: x.forward(return_state=False))
    ours, *accuracy = _timed_forward(gpu, x, random_offsets(tokens, sequences))
    case = f"`DeltaLayer.forward`, {tokens} tokens packed in {sequences} sequences"
    return Measurement(case, "us", ours, "one sequence", whole, *accuracy)


def training(gpu: Gpu, tokens: int, model: str) -> Measurement:
    import torch

    layers = Layers(gpu, tokens, model)
    ours = peers.replayed(lambda _: layers.step(layers.ours), gpu.settings, torch.cuda.Stream())
    layers = Layers(gpu, tokens, model)  # autograd ties leaves to the stream of their first use
    theirs = peers.kernel_microseconds(lambda: layers.step(layers.theirs), gpu.settings)
    case = f"{model}'s layer, forward and backward through autograd, 1 x {tokens}"
    return Measurement(case, "us", 1e3 * ours.ms, _PEER_NAMES[model], theirs, *layers.accuracy())


def peak_memory(gpu: Gpu, tokens: int, model: str = "Qwen3.5") -> Measurement:
    layers = Layers(gpu, tokens, model)
    steps = (functools.partial(layers.step, layer) for layer in (layers.ours, layers.theirs))
    ours, theirs = map(peers.peak_megabytes, steps)
    case = f"Peak memory of the layer's forward and backward, 1 x {tokens}"
    return Measurement(case, "MB", ours, _PEER_NAMES[model], theirs)


def kernel_microseconds(gpu: Gpu, x: LayerInputs, names: Sequence[str]) -> float:
    """Of those launches alone, in the backward pass."""

    class Part(type(LAYER_BACKWARD)):  # type: ignore[misc]
        def launches(self, script: Script, x: Any, options: Options) -> None:
            super().launches(script, x, options)
            first, *rest = (step for step in script.launches() if step.config.name in names)
            # A kernel that runs beside a scan would otherwise overlap the previous call.
            script.steps = [first._replace(pdl=False), *rest]

    inputs, options, part = (*x[:11], None), Options(x.key_heads, save=True), Part()
    saved = LAYER_FORWARD.run(inputs, options)[3:]
    arguments = *inputs, x.grad_output, None, None, *saved

    LAYER_BACKWARD.run(arguments, options)  # leaves real gradients in the pool's scratch memory

    def calls() -> None:
        for _ in range(gpu.settings.iters):
            part.run(arguments, options)

    return 1e3 * device_time(calls, gpu.settings).ms


def backward_kernel(gpu: Gpu, tokens: int, kernel: str) -> Measurement:
    """With the launch that adds up the weights' gradients."""
    x = _inputs(gpu, tokens, Geometry())
    # x, h's gradient and x's; or o, z, the output's gradient, and those of o and z.
    moved = 3 * x.x.nbytes if kernel == "conv_backward" else 5 * x.z.nbytes
    ours = kernel_microseconds(gpu, x, (kernel, "sum_partials"))
    return Measurement(
        f"`{kernel}`, 1 x {tokens}", "us", ours, "memory floor", memory_floor(gpu, moved)
    )


def first_call(gpu: Gpu, seconds: float, model: str = "Qwen3.5") -> Measurement:
    x = _inputs(gpu, 1024, _MODELS[model][0])
    shapes = [getattr(x, name).shape for name in _LEAVES]
    took = cold_seconds(_FIRST_CALL, json.dumps([x.key_heads, shapes]))
    case = "First forward and backward of `DeltaLayer` on a cold cache"
    return Measurement(case, "s", took, "budget", seconds)
