"""Inputs for each operation, and its formula in plain PyTorch, which autograd differentiates."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import dragonrt.torch
from dragonrt import lowbit
from dragonrt.reference.accuracy import error_limit, gradient_error_limit
from dragonrt.runtime.dtypes import dtype_from_torch

_DECAYS = {"g": "decay", "beta": "decay", "decay": "channel decay"}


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
        state, key = state * g[:, t, :, None, None].exp(), k[:, t, :, :, None]
        delta = beta[:, t, :, None] * (v[:, t] - (key * state).sum(2))
        state = state + key * delta[:, :, None]
        outputs.append((q[:, t, :, :, None] * state).sum(2))
    return torch.stack(outputs, 1) * (scale or q.shape[3] ** -0.5), state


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


def assert_within_limits(found, expected, dtype=torch.float32):
    assert found.keys() == expected.keys()
    for name, x in found.items():
        limit = gradient_error_limit("highest", dtype_from_torch(dtype), _DECAYS.get(name, "input"))
        if name.startswith("result"):
            limit = error_limit(dtype_from_torch(dtype))
        assert error(x, expected[name]) <= limit, name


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
