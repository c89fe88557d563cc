"""Inputs for each operation, and its formula in plain PyTorch, which autograd differentiates."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch.nn.functional import silu, softplus
from torch.utils._python_dispatch import TorchDispatchMode

import dragonrt.torch
from dragonrt import lowbit
from dragonrt.reference.accuracy import error_limit, gradient_error_limit
from dragonrt.runtime.dtypes import dtype_from_torch

KEY_HEADS = 2
_GATES = "g", "beta", "a", "b", "a_log", "dt_bias"
_DECAYS = dict.fromkeys(_GATES, "decay") | {"decay": "channel decay"}


class Case(NamedTuple):
    function: Callable
    formula: Callable
    draw: Callable  # takes the number of tokens; gives the activations, and the other tensors

    def inputs(self, place, dtype=torch.float32, tokens=19, seed=0):
        """Leaves that want gradients, by the names of their arguments."""
        torch.manual_seed(seed)
        activations, others = self.draw(tokens)
        other_type = torch.promote_types(dtype, torch.float32)
        tensors = {name: x.to(place, dtype) for name, x in activations.items()}
        tensors |= {name: x.to(place, other_type) for name, x in others.items()}
        return {name: x.requires_grad_() for name, x in tensors.items()}

    def __call__(self, **arguments):
        return as_tuple(self.function(**arguments))

    def exactly(self, **arguments):
        wide = {name: x.double() if torch.is_tensor(x) else x for name, x in arguments.items()}
        return as_tuple(self.formula(**wide))


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple) else (results,)


def delta_rule(q, k, v, g, beta, initial_state=None, scale=None, normalize_qk=False):
    if normalize_qk:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    state, outputs = 0 if initial_state is None else initial_state, []
    for t in range(v.shape[1]):
        state, key = state * g[:, t].exp().reshape(*beta[:, t].shape, -1, 1), k[:, t, :, :, None]
        delta = beta[:, t, :, None] * (v[:, t] - (key * state).sum(2))
        state = state + key * delta[:, :, None]
        outputs.append((q[:, t, :, :, None] * state).sum(2))
    return torch.stack(outputs, 1) * (scale or q.shape[3] ** -0.5), state


def convolution(x, weight, bias, history):
    """The output, and all the inputs that it read, [B,C,W-1+T]."""
    inputs = torch.cat([history, x.mT], 2)
    taps = (inputs[..., i : i + x.shape[1]] * tap[:, None] for i, tap in enumerate(weight.T))
    return sum(taps).mT + bias, inputs


def _layer_formula(
    x, a, b, z, conv_weight, a_log, dt_bias, gamma, conv_bias=0, history=None, initial_state=None,
    gate="silu", eps=1e-6, beta_scale=1.0, lower_bound=None,
):  # fmt: skip
    if history is None:
        history = x.new_zeros(len(x), x.shape[2], conv_weight.shape[1] - 1)
    h, inputs = convolution(x, conv_weight, conv_bias, history)
    values = z.shape[2] * z.shape[3]
    q, k = silu(h[..., :-values]).unflatten(2, (2, KEY_HEADS, -1)).unbind(2)
    v = silu(h[..., -values:]).reshape(z.shape)
    rate = a_log.exp().reshape(-1, *[1] * (dt_bias.ndim - 1))
    g = -rate * softplus(a + dt_bias)
    if lower_bound is not None:
        g = lower_bound * (rate * (a + dt_bias)).sigmoid()
    o, state = delta_rule(q, k, v, g, beta_scale * b.sigmoid(), initial_state, normalize_qk=True)
    o = o * (o.square().mean(3, keepdim=True) + eps).rsqrt() * gamma
    return o * (silu(z) if gate == "silu" else z.sigmoid()), inputs[..., x.shape[1] :], state


def _layer(
    x, a, b, z, conv_weight, a_log, dt_bias, gamma, history=None, initial_state=None,
    cu_seqlens=None, return_state=True, group=None, **options,
):  # fmt: skip
    weights = conv_weight, a_log, dt_bias, gamma
    layer = dragonrt.torch.DeltaLayer(*weights, key_heads=KEY_HEADS, **options)
    states = {"history": history, "initial_state": initial_state, "return_state": return_state}
    return layer.forward(x, a, b, z, cu_seqlens=cu_seqlens, group=group, **states)


def _attention(query, value, decay=None, rho=0):
    contexts = []
    for q, v in zip(query[..., None].unbind(2), value[..., None, :].unbind(2), strict=True):
        contexts.append((q * rho * torch.ones_like(v)).sum(2))
        rho = (rho + q * v) * (1 if decay is None else decay[:, None, None])
    return torch.stack(contexts, 2), rho


def _rwkv8(query, value, decay, rho, rho_norm):
    contexts = []
    for q, v in zip(query.unbind(2), value[..., None, :].unbind(2), strict=True):
        weights = q / (q.sum(-1, keepdim=True) + 1e-6) / (rho_norm + 1e-6)
        contexts.append((weights[..., None] * rho).sum(2))
        rho, rho_norm = decay[..., None] * rho + q[..., None] * v, decay * rho_norm + q
    return torch.stack(contexts, 2), rho, rho_norm


def _rounded(x, format, **options):
    """The quantised values, with the gradient of x itself."""
    quantized = lowbit.quantize(x.detach().float().cpu().numpy(), format, **options)
    return x + (torch.from_numpy(lowbit.dequantize(quantized)).to(x) - x).detach()


def _lowrank(x, weight, weight_format="ternary", calibration="max"):
    x = _rounded(x, "int8", calibration=calibration, per_token=True)
    return x @ _rounded(weight, weight_format, calibration=calibration)


def _decoder(y, weight, **options):
    return _lowrank(y.transpose(1, 2).flatten(2)[:, None], weight, **options)


def _draw_delta_rule(tokens, batch=2, size=32):
    q, k = torch.nn.functional.normalize(torch.randn(2, batch, tokens, 2, size), dim=-1)
    gates = {"g": -0.3 * torch.rand(batch, tokens, 4), "beta": torch.rand(batch, tokens, 4)}
    activations = {"q": q.clone(), "k": k.clone(), "v": torch.randn(batch, tokens, 4, 48)}
    return activations, gates | {"initial_state": torch.randn(batch, 4, size, 48)}


def _draw_layer(tokens):
    """With the heads of the delta rule's case and of the small models, which so share kernels."""
    channels = 2 * KEY_HEADS * 32 + 4 * 48
    activations = {
        "x": torch.randn(2, tokens, channels),
        "a": torch.randn(2, tokens, 4),
        "b": torch.randn(2, tokens, 4),
        "z": torch.randn(2, tokens, 4, 48),
        "conv_weight": torch.randn(channels, 4) / 2,
        "conv_bias": torch.randn(channels) / 2,
        "a_log": -1 - 2 * torch.rand(4),
        "dt_bias": torch.randn(4),
        "gamma": 0.5 + torch.rand(48),
        "history": torch.randn(2, channels, 3),
    }
    return activations, {"initial_state": torch.randn(2, 4, 32, 48)}


def _draw_kda(tokens):
    activations, others = _draw_delta_rule(tokens)
    return activations, others | {"g": -0.3 * torch.rand(2, tokens, 4, 32)}


def _draw_kda_layer(tokens):
    activations, others = _draw_layer(tokens)
    return activations | {"a": torch.randn(2, tokens, 4, 32), "dt_bias": torch.randn(4, 32)}, others


def _draw_attention(tokens):
    activations = {"query": torch.rand(2, 3, tokens, 24), "value": torch.randn(2, 1, tokens, 16)}
    return activations, {"decay": 1 - 0.2 * torch.rand(3), "rho": torch.randn(2, 3, 24, 16)}


def _draw_rwkv8(tokens):
    activations, others = _draw_attention(tokens)
    decay, rho_norm = 1 - 0.2 * torch.rand(3, 24), 1 + torch.rand(2, 3, 24)
    return activations, others | {"decay": decay, "rho_norm": rho_norm}


def _draw_lowrank(tokens):
    return {"x": torch.randn(2, 1, tokens, 32)}, {"weight": torch.randn(3, 32, 48)}


def _draw_decoder(tokens):
    return {"y": torch.randn(2, 3, tokens, 48)}, {"weight": torch.randn(3 * 48, 32)}


RECURRENCES = {
    "gated_delta_rule": Case(dragonrt.torch.gated_delta_rule, delta_rule, _draw_delta_rule),
    "recurrent_attention": Case(dragonrt.torch.recurrent_attention, _attention, _draw_attention),
    "rwkv8": Case(dragonrt.torch.rwkv8, _rwkv8, _draw_rwkv8),
}
PRODUCTS = {
    "lowrank_projection": Case(dragonrt.torch.lowrank_projection, _lowrank, _draw_lowrank),
    "decoder_tail": Case(dragonrt.torch.decoder_tail, _decoder, _draw_decoder),
}
CASES = RECURRENCES | PRODUCTS
GDN = CASES["gated_delta_rule"]
LAYER = Case(_layer, _layer_formula, _draw_layer)
KDA, KDA_LAYER = GDN._replace(draw=_draw_kda), LAYER._replace(draw=_draw_kda_layer)


def with_gradients(function, inputs, **options):
    """Each result, and each input's gradient for fixed random gradients of the results, by name."""
    results = [x for x in function(**inputs, **options) if x is not None]
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in results]
    gradients = torch.autograd.grad(results, list(inputs.values()), weights)
    named = {f"result {index}": x.detach() for index, x in enumerate(results)}
    return named | dict(zip(inputs, gradients, strict=True))


def error(result, reference):
    assert result.shape == reference.shape
    result, reference = (x.detach().cpu().double() for x in (result, reference))
    return float((result - reference).norm() / reference.norm())


def assert_within_limits(found, expected, dtype=torch.float32, times=1):
    assert found.keys() == expected.keys()
    for name, x in found.items():
        limit = gradient_error_limit("highest", dtype_from_torch(dtype), _DECAYS.get(name, "input"))
        if name.startswith("result"):
            limit = error_limit(dtype_from_torch(dtype))
        assert error(x, expected[name]) <= times * limit, name


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


class Calls(TorchDispatchMode):
    """The operators that run, with their arguments."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.seen.append((operator, arguments))
        return operator(*arguments, **(keywords or {}))

    def ours(self):
        return [call for call in self.seen if call[0].namespace == "dragonrt"]
